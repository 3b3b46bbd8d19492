"""Failures that the user can mend end in one line; faults of the program keep their traceback."""

import contextlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path


class UserError(Exception):
    """Says what is wrong with the input or the run, and what to do about it."""


@contextlib.contextmanager
def as_user_error(*kinds: type[Exception]) -> Iterator[None]:
    """Marks a call whose errors of these kinds describe the user's input."""
    try:
        yield
    except kinds as error:
        raise UserError(str(error)) from error


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names `path` in a failure, since a full disk is reported with no file's name."""
    try:
        yield
    except OSError as error:
        raise UserError(f"could not write {path}: {error.strerror or error}.") from error


def is_out_of_memory(error: BaseException) -> bool:
    """XLA's failure to allocate has no class of its own, and Orbax wraps it in others."""
    if isinstance(error, MemoryError) or re.search("RESOURCE_EXHAUSTED|Out of memory", str(error)):
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)


@contextlib.contextmanager
def exit_on_user_error() -> Iterator[None]:
    try:
        yield
    except (UserError, OSError) as error:
        sys.exit("error: " + " ".join(str(error).split()))
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        detail = str(error).partition("\n")[0][:200] or type(error).__name__
        sys.exit(
            f"error: out of memory ({detail}). Lower --batch_size or --seq_len, or the model's size; in "
            "training, --gradient_accumulation_steps makes up for a smaller batch, and --remat and --fsdp "
            "save memory."
        )
