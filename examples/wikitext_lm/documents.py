"""Reads a user's file as documents, exactly as written: plain text, JSON Lines or parquet."""

import dataclasses
import json
import re
import reprlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from .corpus import Advance, Files, parquet_column, text_lines
from .errors import UserError

_KINDS = {".jsonl": "JSON Lines", ".ndjson": "JSON Lines", ".json": "JSON Lines", ".parquet": "parquet"}
_TABLES = (".csv", ".tsv")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclasses.dataclass
class DocumentFile:
    """A file of plain text is one document. In the other kinds, each record's `text` is one."""

    path: Path

    def __post_init__(self) -> None:
        if not self.path.is_file():
            raise UserError(f"{self.path} is not a file; expected plain text, JSON Lines or parquet.")
        if self.path.suffix.lower() in _TABLES:
            raise UserError(f"{self.path} is a table; save it as JSON Lines or parquet, with a field 'text'.")

    @property
    def name(self) -> str:
        return str(self.path)

    @property
    def kind(self) -> str:
        return _KINDS.get(self.path.suffix.lower(), "plain text")

    def size(self) -> int:
        return self.path.stat().st_size

    def digest(self) -> str:
        return f"{self.kind} {Files([self.path]).digest()}"

    def documents(self, advance: Advance) -> Iterator[Iterable[str]]:
        """Each document in consecutive parts, so that a large file is never held whole."""
        if self.kind == "plain text":
            yield (line.removeprefix("\ufeff") for line in text_lines(self.path, advance))
            return
        read = _parquet_records if self.kind == "parquet" else _json_records
        for place, text in read(self.path, advance):
            if not isinstance(text, str):
                raise UserError(f"{self.path}, {place}: text is {reprlib.repr(text)}; expected a string.")
            if found := _SURROGATE.search(text):
                raise UserError(f"{self.path}, {place}: text holds {found[0]!a}, which is half a character.")
            if text.strip():
                yield [text]


def _parquet_records(path: Path, advance: Advance) -> Iterator[tuple[str, object]]:
    for number, text in enumerate(parquet_column(path, advance), 1):
        yield f"row {number}", text


def _json_records(path: Path, advance: Advance) -> Iterator[tuple[str, object]]:
    expected = 'expected one object on each line, such as {"text": "..."}.'
    for number, line in enumerate(text_lines(path, advance), 1):
        # Files that were joined end to end have a byte-order mark where each began.
        if not (line := line.removeprefix("\ufeff").rstrip()):
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = (
                f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            )
            raise UserError(f"{path}, line {number}, is not JSON ({reason}); {expected}") from error
        if not isinstance(record, dict):
            raise UserError(f"{path}, line {number}, holds {reprlib.repr(record)}; {expected}")
        if "text" not in record:
            raise UserError(f"{path}, line {number}, has the fields {reprlib.repr(list(record))}; {expected}")
        yield f"line {number}", record["text"]
