"""Folders and files that appear and vanish whole, whenever the process is killed."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from .errors import writing


def _partial(path: Path) -> Path:
    return path.with_name(path.name + ".partial")


def folder_in_progress(path: Path) -> Path:
    """What `new_folder(path)` yields, for the processes that help to fill it."""
    return _partial(path)


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder that becomes `path` once the block has ended. Admits one writer at a time."""
    partial = _partial(path)
    shutil.rmtree(partial, ignore_errors=True)
    try:
        with writing(path):
            partial.mkdir(parents=True)
            yield partial
            partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(_partial(path), ignore_errors=True)
        shutil.rmtree(path.rename(_partial(path)))
    else:
        path.unlink(missing_ok=True)


def copy_files(source: Path, folder: Path) -> None:
    """Fills a folder in progress. `shutil.copytree` would go on after a failure, and report them all."""
    folder.mkdir(exist_ok=True)
    for path in source.iterdir():
        if path.is_file():
            shutil.copyfile(path, folder / path.name)


def write_text(path: Path, text: str) -> None:
    try:
        _partial(path).write_text(text, encoding="utf-8")
        os.replace(_partial(path), path)
    finally:
        _partial(path).unlink(missing_ok=True)
