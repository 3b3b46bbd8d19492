"""One face for `tokenizers` before and after its 1.0 release."""

import functools
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from jax_flashattn.models import find_model_file

from .errors import UserError, as_user_error

GPT2 = "openai-community/gpt2"
BYTES = "bytes"
SETTINGS = "tokenizer_config.json"


class Tokenizer:
    """Made from the text of a `tokenizer.json`. It adds no special tokens, never pads and never truncates.

    That file does not name the end token. `eos_token` does, or else the settings in the folder or the hub's
    model `home`.
    """

    def __init__(self, definition: str, home: str | Path | None = None, eos_token: str | None = None) -> None:
        self.definition, self._home, self._eos_token = definition, home, eos_token
        self.digest = hashlib.sha256(definition.encode()).hexdigest()
        unlimited = json.loads(definition) | {"padding": None, "truncation": None}
        self._special = [token["content"] for token in unlimited.get("added_tokens", ()) if token["special"]]
        backend: Any = tokenizers.Tokenizer.from_str(json.dumps(unlimited))
        self._backend = backend.compile() if hasattr(backend, "compile") else backend
        self.vocab_size: int = max(self._backend.get_vocab().values()) + 1

    @classmethod
    def load(cls, source: str | Path, eos_token: str | None = None) -> "Tokenizer":
        """From "bytes", a `tokenizer.json`, a folder that holds one, or a model's name on the hub."""
        if source == BYTES:
            return cls(_byte_definition(), None, eos_token)
        with as_user_error(FileNotFoundError):
            path = Path(source) if Path(source).is_file() else find_model_file(source, "tokenizer.json")
        home = path.parent if Path(source).is_file() else source
        try:
            return cls(path.read_text(encoding="utf-8-sig"), home, eos_token)
        except Exception as error:  # `tokenizers` raises bare Exceptions.
            raise UserError(f"{path} is not a whole tokenizer.json: {error}") from error

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """The content of `tokenizer_config.json`, which a tokenizer need not have."""
        given = {"eos_token": self._eos_token} if self._eos_token else {}
        if self._home is None:
            return given
        try:
            path = find_model_file(self._home, SETTINGS)
        except FileNotFoundError:
            return given
        try:
            return json.loads(path.read_bytes()) | given
        except (ValueError, TypeError, RecursionError) as error:
            raise UserError(f"{path} is not a whole JSON object: {error}") from error

    def end_id(self) -> int:
        """The token that ends a document."""
        token = self.settings.get("eos_token")
        if isinstance(token, dict):  # As older releases of transformers wrote it.
            token = token.get("content")
        if token is None and self.definition == _byte_definition():
            return 0
        if token is None and len(self._special) == 1:  # GPT-2's settings leave it unnamed.
            [token] = self._special
        if not isinstance(token, str):
            raise UserError(
                f"the tokenizer has no {SETTINGS} that names an eos_token, to end documents with. Pass "
                f"--eos_token; its first special tokens are {self._special[:8]}."
            )
        if (end_id := self._backend.get_vocab().get(token)) is None:
            raise UserError(
                f"eos_token is {token!r}; expected a token of the tokenizer, such as {self._special[:8]}."
            )
        return end_id

    def check_fits(self, vocab_size: int) -> None:
        if vocab_size < self.vocab_size:
            raise UserError(
                f"vocab_size is {vocab_size}; expected at least the tokenizer's, {self.vocab_size}."
            )

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)
        return [np.asarray(encoding.ids, np.int32) for encoding in encodings]

    def decode(self, tokens: Sequence[int]) -> str:
        known = [token for token in tokens if token < self.vocab_size]  # A model's vocabulary may be padded.
        return self._backend.decode(known, skip_special_tokens=False)


def _byte_definition() -> str:
    """A byte-level BPE with no merges, whose token ids are the bytes of UTF-8."""
    # The format spells a printable byte as itself, and the others as the characters from U+0100 on.
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = sorted(set(range(256)) - set(printable))
    vocab = {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    model = {"type": "BPE", "vocab": vocab, "merges": []}
    return json.dumps({"version": "1.0", "pre_tokenizer": byte_level, "decoder": byte_level, "model": model})
