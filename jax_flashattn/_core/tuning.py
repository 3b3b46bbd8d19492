"""The winners that `autotune` found, their file format, and the context in which programs use them."""

import contextlib
import dataclasses
import functools
import json
import os
import pathlib
import threading
import warnings
from collections.abc import Iterable, Mapping
from typing import Self

import jax

from . import dispatch, extension

FORMAT_VERSION = 1

# JAX keys its caches of traced and compiled programs on this value.
current = jax.make_user_context(None)


class _Entered(threading.local):
    def __init__(self) -> None:
        self.contexts: list[contextlib.AbstractContextManager] = []


_entered = _Entered()


@dataclasses.dataclass(frozen=True)
class Entry:
    gpu: str
    problem: str  # the custom call's target, buffers and attributes, as one device gets them
    kernel: str  # the winning plan's name
    milliseconds: Mapping[str, float] = dataclasses.field(default_factory=dict, compare=False)

    @property
    def target(self) -> str:
        return self.problem.partition("(")[0]

    def __str__(self) -> str:
        times = (
            f"    {'*' if plan == self.kernel else ' '} {ms:8.3f} ms  {plan}"
            for plan, ms in self.milliseconds.items()
        )
        return "\n".join([f"{self.problem} on {self.gpu}", *times])


class Tuning:
    """The fastest kernels that `autotune` found, for certain calls on a certain GPU.

    Programs that are traced inside `with tuning:` use them, and other calls keep the rule's choice. A tuning
    is part of `jax.jit`'s cache key. `a | b` has the entries of both, and those of `b` where both have a
    call; nested `with` statements combine likewise. An entry that this build or GPU cannot use is ignored
    with a warning.

    Args:
        entries: The `entries` of other tunings. Each has the `gpu`, the call's `target` and `problem`, the
            winning `kernel`, and every candidate's `milliseconds`, the rule's choice first.
    """

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self._entries = {(entry.gpu, entry.problem): entry for entry in entries}
        self._key = frozenset(self._entries.values())

    @property
    def entries(self) -> tuple[Entry, ...]:
        return tuple(self._entries.values())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a JSON file, which replaces any other at `path` only once it is whole."""
        content = {"format_version": FORMAT_VERSION, "entries": list(map(dataclasses.asdict, self.entries))}
        target = pathlib.Path(path).resolve()  # A link stays a link.
        partial = pathlib.Path(f"{target}.{os.getpid()}.partial")
        try:
            partial.write_text(json.dumps(content, indent=2) + "\n")
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads what `save` wrote. Raises `ValueError` for any other file."""
        try:
            content = json.loads(pathlib.Path(path).read_bytes())
            if (version := content["format_version"]) != FORMAT_VERSION:
                raise ValueError(f"its format is {version!r}, and this release reads {FORMAT_VERSION}")
            return cls(map(_read_entry, content["entries"]))
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{path} is not a tuning that can be loaded: {cause}") from None

    def __enter__(self) -> Self:
        context = current(Tuning(filter(_is_usable, ((current.value or Tuning()) | self).entries)) or None)
        context.__enter__()
        _entered.contexts.append(context)
        return self

    def __exit__(self, *_: object) -> None:
        _entered.contexts.pop().__exit__(None, None, None)

    def __or__(self, other: "Tuning") -> "Tuning":
        return Tuning(self.entries + other.entries) if isinstance(other, Tuning) else NotImplemented

    def __len__(self) -> int:
        return len(self._entries)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tuning) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"<Tuning of {len(self)} calls>"

    def __str__(self) -> str:
        return "\n".join(map(str, self.entries)) or repr(self)

    def _plan_for(self, gpu: str, problem: str) -> str | None:
        entry = self._entries.get((gpu, problem))
        return entry.kernel if entry else None


def _read_entry(fields: dict) -> Entry:
    if not all(isinstance(fields[name], str) for name in ("gpu", "problem", "kernel")):
        raise TypeError("an entry's gpu, problem and kernel must be strings")
    times = {plan: float(ms) for plan, ms in dict(fields["milliseconds"]).items()}
    return Entry(fields["gpu"], fields["problem"], fields["kernel"], times)


def _is_usable(entry: Entry) -> bool:
    kernel = entry.kernel.partition(" ")[0]  # A plan's settings follow its kernel's name.
    if entry.gpu not in (gpu.name for gpu in dispatch.gpus()):
        warn_of_unusable_entry(f"it was tuned on {entry.gpu}, which is not here")
    elif kernel not in extension.kernels:
        warn_of_unusable_entry(f"this build has no kernel {kernel}")
    else:
        return True
    return False


@functools.cache
def warn_of_unusable_entry(reason: str) -> None:
    warnings.warn(
        f"jax_flashattn ignores an entry of a Tuning: {reason}. Run autotune again to renew it.", stacklevel=2
    )
