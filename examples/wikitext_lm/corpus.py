"""Finds a split's text and reads it as rows.

A row is what the hub's WikiText holds: a line with its newline, or "" for a blank line. Every source is
brought to that form here, so the same text gives the same tokens whatever file it came in.
"""

import codecs
import dataclasses
import hashlib
import io
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

import huggingface_hub
import pyarrow
import pyarrow.parquet

from .errors import UserError

SPLITS = ("train", "validation", "test")

HUB_DATASET = "Salesforce/wikitext"
HUB_REVISION = "b08601e04326c79dfdd32d625aee71d232d685c3"
HUB_FOLDER = "wikitext-103-raw-v1"
HUB_SHARDS = {"train": 2, "validation": 1, "test": 1}

# What "surrogateescape" makes of undecodable bytes; NUL betrays binary data, or UTF-16 without its mark.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")

Advance = Callable[[int], object]


class Text(Protocol):
    """One split of a corpus."""

    @property
    def name(self) -> str: ...

    def size(self) -> int:
        """Bytes to read."""

    def digest(self) -> str:
        """A hash of the content."""

    def rows(self, advance: Advance) -> Iterator[str]:
        """Streams the rows, telling `advance` of the bytes read."""


def find_files(split: str, data_dir: Path | None) -> "Files":
    """In `data_dir`, or with none, WikiText-103 raw on the hub."""
    return Files(_download(split) if data_dir is None else _search(data_dir, split))


@dataclasses.dataclass
class Files:
    paths: list[Path]

    @property
    def name(self) -> str:
        return ", ".join(map(str, self.paths))

    def size(self) -> int:
        return sum(path.stat().st_size for path in self.paths)

    def digest(self) -> str:
        digest = hashlib.sha256()
        for path in self.paths:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def rows(self, advance: Advance) -> Iterator[str]:
        for path in self.paths:
            read = _parquet_lines if path.suffix == ".parquet" else text_lines
            yield from map(_row, read(path, advance))


class DemoText:
    """The prose of Python's `help()`, an article a topic. The last two twentieths validate and test."""

    def __init__(self, split: str) -> None:
        from pydoc_data.topics import topics

        self.name = f"pydoc_data.topics ({split})"
        seen: set[str] = set()
        lines = []
        for title, body in sorted(topics.items()):
            # Topics quote one another. A paragraph is kept once, so that none leaks between the splits.
            paragraphs = [" ".join(paragraph.split()) for paragraph in body.split("\n\n")]
            fresh = [p for p in dict.fromkeys(paragraphs) if p not in seen and any(map(str.isalpha, p))]
            seen.update(fresh)
            lines += ["", f" = {title} = ", "", *fresh]
        begin, end = {"train": (0, 18), "validation": (18, 19), "test": (19, 20)}[split]
        self._lines = lines[len(lines) * begin // 20 : len(lines) * end // 20]

    def size(self) -> int:
        return sum(map(len, self._lines))

    def digest(self) -> str:
        return hashlib.sha256("\n".join(self._lines).encode()).hexdigest()

    def rows(self, advance: Advance) -> Iterator[str]:
        yield from map(_row, self._lines)
        advance(self.size())


def _row(line: str) -> str:
    line = line.removeprefix("\ufeff").rstrip("\r\n")
    return line + "\n" if line.strip() else ""


def text_lines(path: Path, advance: Advance) -> Iterator[str]:
    """Every kind of line end comes as a newline."""
    with path.open("rb") as file:
        utf16 = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        lines = io.TextIOWrapper(file, "utf-16" if utf16 else "utf-8", errors="surrogateescape")
        position = 0
        try:
            for number, line in enumerate(lines, 1):
                if found := _NOT_TEXT.search(line):
                    raise UserError(
                        f"{path}, line {number}, is not UTF-8 text: it holds the byte "
                        f"{ord(found[0]) & 0xFF:#04x}. Save the file as UTF-8."
                    )
                yield line
                advance(file.tell() - position)
                position = file.tell()
        except UnicodeDecodeError as error:
            raise UserError(f"{path} is not whole UTF-16 text; save the file as UTF-8.") from error


def _parquet_lines(path: Path, advance: Advance) -> Iterator[str]:
    return ((text or "").replace("\r\n", "\n") for text in parquet_column(path, advance))


def parquet_column(path: Path, advance: Advance) -> Iterator[str | None]:
    """The values of the column `text`."""
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            columns = file.schema_arrow.names
            if "text" not in columns:
                raise UserError(f"{path} has the columns {columns}; expected one named 'text'.")
            for batch in file.iter_batches(4096, columns=["text"]):
                yield from batch["text"].cast(pyarrow.large_string()).to_pylist()
                advance(path.stat().st_size * len(batch) // file.metadata.num_rows)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not a whole parquet file of text: {error}") from error


def _search(folder: Path, split: str) -> list[Path]:
    if not folder.is_dir():
        raise UserError(f"--data_dir {folder} is not a folder.")
    short = "valid" if split == "validation" else split
    patterns = [f"wiki.{short}.raw", f"wiki.{short}.tokens", f"{short}*.parquet"]
    found = [paths for pattern in patterns if (paths := sorted(folder.glob(pattern)))]
    if not found:
        raise UserError(f"--data_dir {folder} has no {split} split; expected {' or '.join(patterns)}.")
    if len(found) > 1:
        names = " and ".join(paths[0].name for paths in found)
        raise UserError(f"--data_dir {folder} holds the {split} split as both {names}; keep one kind.")
    [paths] = found
    shards = re.search(r"-of-(\d+)", paths[0].name)
    if shards and int(shards[1]) != len(paths):
        raise UserError(f"--data_dir {folder} holds {len(paths)} of the {int(shards[1])} {split} shards.")
    return paths


def _download(split: str) -> list[Path]:
    count = HUB_SHARDS[split]
    names = [f"{HUB_FOLDER}/{split}-{index:05d}-of-{count:05d}.parquet" for index in range(count)]
    try:
        return [
            Path(huggingface_hub.hf_hub_download(HUB_DATASET, n, repo_type="dataset", revision=HUB_REVISION))
            for n in names
        ]
    except Exception as error:  # The hub's client lets the errors of its HTTP library through.
        raise UserError(
            f"could not download {HUB_DATASET} from the Hugging Face hub ({type(error).__name__}). Pass "
            "--data_dir with a folder of wiki.*.raw, wiki.*.tokens or parquet files, or try --demo."
        ) from error
