"""A folder's `SHA256SUMS`, in the form that `sha256sum --check` reads."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

_NAME = "SHA256SUMS"


def of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write(folder: Path, files: Iterable[Path]) -> None:
    lines = [f"{of_file(path)}  {path.relative_to(folder).as_posix()}\n" for path in sorted(files)]
    (folder / _NAME).write_text("".join(lines), encoding="utf-8")


def verify(folder: Path) -> None:
    """Raises ValueError at the first file that has changed. A folder from before the lists passes."""
    if not (folder / _NAME).exists():
        return
    listing = (folder / _NAME).read_text(encoding="utf-8", errors="replace")
    for line in listing.removesuffix("\n").split("\n"):
        digest, _, name = line.partition("  ")
        if not (folder / name).is_file():
            raise ValueError(f"{_NAME} lists {name[:100]!r}, which is not there")
        if of_file(folder / name) != digest:
            raise ValueError(f"{name} does not match its checksum")
