"""Tokenises a split or a file in bounded memory, and keeps the result for the next start.

An entry is a folder named by a hash of the text and the tokenizer. It holds `tokens.bin`, which is
memory-mapped, `index.json`, with the checksum of the tokens, and `SHA256SUMS`, with that of the index.
"""

import dataclasses
import hashlib
import itertools
import json
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import filelock
import numpy as np
from tqdm import tqdm

from . import atomic, checksums, records
from .corpus import DemoText, Text, find_files
from .documents import DocumentFile
from .errors import UserError
from .options import DataOptions
from .tokenizer import Tokenizer

FORMAT_VERSION = 1
ROW_SEPARATOR = "\n\n"

_INDEX_FIELDS = {"dtype": str, "count": int, "words": int, "digest": str, "article_starts": list[int]}
_PIECE_CHARACTERS = 1 << 15
_PIECES_PER_CALL = 64
_TITLE = re.compile(r"\s*= [^=].* =\s*")
_END_OF_WORD = re.compile(r"(?<=\S)(?=\s)")
_END_OF_WORD_OR_LINE = re.compile(r"(?<=\S)(?=\s)|(?<=\n)(?=\S)")
_CONTEXT_CHARACTERS = 128


@dataclasses.dataclass(frozen=True)
class Tokens:
    name: str  # Where the text came from.
    ids: np.ndarray  # [N]
    article_starts: np.ndarray  # Increasing indices into `ids`; the first article, at 0, is not listed.
    words: int  # Words and line ends, as WikiText counts them.
    digest: str  # Of the ids alone, so the same tokens match from any file.
    of_documents: bool = False  # Whether the articles are a file's documents, which scoring keeps apart.

    def __str__(self) -> str:
        documents = (
            f" in {len(self.article_starts) + 1:,} documents"
            if self.of_documents and self.article_starts.size
            else ""
        )
        return f"{self.name}, {len(self.ids):,} tokens{documents}"


def load_split(split: str, options: DataOptions, tokenizer: Tokenizer) -> Tokens:
    """The split of the corpus that the flags name, or the file that they give in its place."""
    if path := getattr(options, f"{split}_file", None):
        return load_tokens(DocumentFile(path), tokenizer, options.tokenized_cache)
    if not options.demo:
        return load_tokens(find_files(split, options.data_dir), tokenizer, options.tokenized_cache)
    if options.data_dir:
        raise UserError("--demo brings its own text; pass either it or --data_dir.")
    return load_tokens(DemoText(split), tokenizer, cache=None)


def load_tokens(text: Text | DocumentFile, tokenizer: Tokenizer, cache: Path | None) -> Tokens:
    """The tokens of `text`. With no `cache` folder they are made afresh and held in memory."""
    if cache is None:
        with tempfile.TemporaryDirectory() as scratch:
            tokens = load_tokens(text, tokenizer, Path(scratch))
            return dataclasses.replace(tokens, ids=np.array(tokens.ids))

    of_documents = isinstance(text, DocumentFile)
    ending = f" {tokenizer.end_id()}" if of_documents else ""
    key = hashlib.sha256(f"{text.digest()} {tokenizer.digest}{ending}".encode()).hexdigest()[:24]
    entry = cache / f"v{FORMAT_VERSION}-{key}"
    if not entry.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(entry.with_suffix(".lock")):
            if not entry.exists():  # Unless another process made it while we waited.
                with atomic.new_folder(entry) as folder:
                    _write(folder, text, tokenizer)
    return dataclasses.replace(_read(entry, text.name, tokenizer), of_documents=of_documents)


class _Piece(NamedTuple):
    text: str
    starts_article: bool
    words: int
    context: str = ""  # The text just before. It is tokenised along with the piece, and then dropped.
    ending: tuple[int, ...] = ()  # Tokens to append.


def _pieces(rows: Iterable[str]) -> Iterator[_Piece]:
    """Joins the rows and cuts the result, before each title and at the end of a word in between.

    Pre-tokenizers split at those places themselves, so the pieces give the tokens of the whole text.
    """
    text, starts_article, words = "", False, 0
    previous = None
    for row, following in itertools.pairwise(itertools.chain(rows, [""])):
        if previous is not None:
            text += ROW_SEPARATOR
        # Legends of tables also read " = ... = ", but only a title stands between blank lines.
        if not previous and not following and _TITLE.fullmatch(row) and text.strip():
            yield _Piece(text, starts_article, words)
            text, starts_article, words = "", True, 0
        # All before this row has been searched. A run of blank lines has no cut, and may be of any length.
        searched = len(text)
        text += row
        words += len(row.split()) + 1
        start = 0
        while cut := _END_OF_WORD.search(text, max(searched, start + _PIECE_CHARACTERS)):
            yield _Piece(text[start : cut.start()], starts_article, words)
            start, starts_article, words = cut.start(), False, 0
        text, previous = text[start:], row
    yield _Piece(text, starts_article, words)


def _document_pieces(documents: Iterable[Iterable[str]], tokenizer: Tokenizer) -> Iterator[_Piece]:
    """Cuts a long document only where the tokenizer shows that the text after changes no token before.

    No rule serves all tokenizers: some join a full stop to the next newline, and some put a space in front of
    every text, which is why a piece has a context.
    """
    ending = (tokenizer.end_id(),)

    def words(text: str) -> int:
        return len(text.split()) + text.count("\n")

    for number, parts in enumerate(documents):
        text, context, starts_article, next_cut = "", "", number > 0, _PIECE_CHARACTERS
        for part in parts:
            text += part
            start, last_cut = 0, len(text) - _CONTEXT_CHARACTERS
            while next_cut < last_cut and (found := _END_OF_WORD_OR_LINE.search(text, next_cut, last_cut)):
                cut = found.start()
                before = text[max(start, cut - _CONTEXT_CHARACTERS) : cut]
                alone, continued = tokenizer.encode([before, before + text[cut : cut + _CONTEXT_CHARACTERS]])
                next_cut = cut + 1
                if np.array_equal(alone, continued[: len(alone)]):
                    yield _Piece(text[start:cut], starts_article, words(text[start:cut]), context)
                    start, context, starts_article, next_cut = cut, before, False, cut + _PIECE_CHARACTERS
            text, next_cut = text[start:], max(next_cut, last_cut) - start
        yield _Piece(text, starts_article, words(text) + 1, context, ending)


def _encode(pieces: list[_Piece], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    for piece, ids in zip(pieces, tokenizer.encode([p.context + p.text for p in pieces]), strict=True):
        dropped = len(tokenizer.encode([piece.context])[0]) if piece.context else 0
        yield np.concatenate([ids[dropped:], np.array(piece.ending, ids.dtype)])


def _dtype(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4"


def _write(folder: Path, text: Text | DocumentFile, tokenizer: Tokenizer) -> None:
    dtype = _dtype(tokenizer)
    count, words, article_starts, digest, blank = 0, 0, [], hashlib.sha256(), True
    with (
        (folder / "tokens.bin").open("wb") as file,
        tqdm(desc="tokenising", total=text.size(), unit="B", unit_scale=True, delay=1) as bar,
    ):
        if isinstance(text, DocumentFile):
            pieces = _document_pieces(text.documents(bar.update), tokenizer)
        else:
            pieces = _pieces(text.rows(bar.update))
        while batch := list(itertools.islice(pieces, _PIECES_PER_CALL)):
            for piece, ids in zip(batch, _encode(batch, tokenizer), strict=True):
                if piece.starts_article:
                    article_starts.append(count)
                data = ids.astype(dtype).tobytes()
                file.write(data)
                digest.update(data)
                count += len(ids)
                words += piece.words
                blank = blank and not piece.text.strip()
    if blank or count < 2:
        raise UserError(f"{text.name} holds too little text: {'only white space' if blank else 'one token'}.")
    index = {
        "format_version": FORMAT_VERSION,
        "dtype": dtype,
        "count": count,
        "words": words,
        "digest": digest.hexdigest(),
        "article_starts": article_starts,
    }
    (folder / "index.json").write_text(json.dumps(index))
    checksums.write(folder, [folder / "index.json"])


def _read(entry: Path, name: str, tokenizer: Tokenizer) -> Tokens:
    try:
        index = records.read(entry / "index.json", FORMAT_VERSION, _INDEX_FIELDS)
        checksums.verify(entry)
        if index["dtype"] != _dtype(tokenizer):
            raise ValueError(f"dtype is {index['dtype']!r}; expected {_dtype(tokenizer)!r}")
        ids = np.memmap(entry / "tokens.bin", index["dtype"], mode="r")
        if len(ids) != index["count"]:
            raise ValueError(f"{len(ids)} of {index['count']} tokens")
        if checksums.of_file(entry / "tokens.bin") != index["digest"]:
            raise ValueError("tokens.bin does not match its checksum")
        starts = np.array(index["article_starts"], np.int64)
        if not index["words"] or np.any(np.diff(starts, append=len(ids)) < 0):
            raise ValueError("index.json does not describe these tokens")
        return Tokens(name, ids, starts, index["words"], index["digest"])
    except (FileNotFoundError, ValueError) as error:
        raise UserError(
            f"the token cache {entry} is cut off or damaged ({error}); delete that folder to have it rebuilt."
        ) from error
