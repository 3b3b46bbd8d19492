"""A checkpoint is a folder: the training state in Orbax's format under `state/`, and `progress.json`.

It also has `SHA256SUMS`, and a copy of the run's `best/` if that is from an earlier step. The first
checkpoints of this format have neither.
"""

import contextlib
import dataclasses
import json
import logging
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from . import atomic, checksums, mesh, records
from .errors import UserError, is_out_of_memory, writing
from .step import State

FORMAT_VERSION = 1

_PROGRESS_FIELDS = {
    "model_type": str,
    "flags": dict[str, Any],
    "data_digest": str,
    "step": int,
    "history": list[dict[str, float]],
}
_REPORT_KEYS = {"step", "loss", "tokens_per_second"}
_VALIDATION_KEYS = {"step", "validation_loss", "validation_ppl"}


def _unless_loop_closed(unraisable: Any) -> None:
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


# Orbax narrates every save. When one fails, it raises one error, and each write under way prints another.
logging.getLogger("absl").setLevel(logging.CRITICAL)
logging.getLogger("asyncio").setLevel(logging.CRITICAL)
sys.unraisablehook = _unless_loop_closed


@dataclasses.dataclass
class Progress:
    """What a run knows besides its `State`."""

    model_type: str
    flags: dict[str, Any]
    data_digest: str
    step: int = 0
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)
    best_since: int = 0  # Validations before this step cannot be the best, since their weights are gone.

    def best(self) -> dict[str, float] | None:
        """The validation whose weights `best/` holds."""
        validations = [r for r in self.history if "validation_loss" in r and r["step"] >= self.best_since]
        return min(validations, key=lambda record: record["validation_loss"], default=None)


def find_all(run: Path) -> dict[int, Path]:
    """The whole checkpoints of a run by step, oldest first."""
    matches = (re.fullmatch(r"checkpoint-(\d+)", path.name) for path in run.glob("checkpoint-*"))
    return dict(sorted((int(match[1]), run / match[0]) for match in matches if match))


def save(run: Path, state: State, progress: Progress, keep: int) -> None:
    """Every process must call it, and writes its own shards."""
    path = run / f"checkpoint-{progress.step}"
    if not mesh.is_leader():
        with writing(path):
            _write_state(atomic.folder_in_progress(path), state)
        return
    with atomic.new_folder(path) as folder:
        _write_state(folder, state)
        # A later step may replace the run's best/, and then be abandoned for this checkpoint.
        if (best := progress.best()) and best["step"] < progress.step and (run / "best").is_dir():
            atomic.copy_files(run / "best", folder / "best")
        files = [path for path in folder.rglob("*") if path.is_file()]
        sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}
        write_progress(folder / "progress.json", progress, file_sizes=sizes)
        checksums.write(folder, [*files, folder / "progress.json"])
    for old in list(find_all(run).values())[:-keep]:
        atomic.remove(old)


def _write_state(folder: Path, state: State) -> None:
    mesh.wait_for_all("the checkpoint's folder")
    try:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder.absolute() / "state", state._asdict())
    except ValueError as error:  # TensorStore's word for any failure, a full disk too.
        if not (code := re.search(r"os_error_code='(\d+)'", str(error))):
            raise
        raise OSError(int(code[1]), os.strerror(int(code[1]))) from error


def verify(folder: Path) -> Progress:
    """The progress of a checkpoint, all of whose files are as they were written."""
    with _reading(folder):
        record = _read_record(folder / "progress.json", file_sizes=dict[str, int])
        for name, size in record["file_sizes"].items():
            if not (folder / name).is_file() or (folder / name).stat().st_size != size:
                raise ValueError(f"{name} should have {size} bytes")
        checksums.verify(folder)
        return _to_progress(record)


def restore(folder: Path, like: State) -> State:
    """Call `verify` first. `like` gives the shapes and any shardings, which need not be those saved."""
    here = jax.device_put(0).sharding
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding or here), like._asdict()
    )
    try:
        with ocp.StandardCheckpointer() as checkpointer:
            return State(**checkpointer.restore(folder.absolute() / "state", shapes))
    except Exception as error:  # Orbax raises bare Exceptions.
        if is_out_of_memory(error):
            raise
        raise damaged(folder, str(error)[:200]) from error


def write_progress(path: Path, progress: Progress, **more: Any) -> None:
    record = {"format_version": FORMAT_VERSION, **dataclasses.asdict(progress), **more}
    atomic.write_text(path, json.dumps(record, indent=1, default=str) + "\n")


def read_progress(path: Path) -> Progress:
    with _reading(path):
        return _to_progress(_read_record(path))


def _read_record(path: Path, **more_fields: Any) -> dict[str, Any]:
    return records.read(path, FORMAT_VERSION, _PROGRESS_FIELDS | more_fields)


def _to_progress(record: dict[str, Any]) -> Progress:
    progress = Progress(
        **{name: record[name] for name in _PROGRESS_FIELDS}, best_since=record.get("best_since", 0)
    )
    if type(progress.best_since) is not int:
        raise ValueError(f"best_since is {progress.best_since!r}; expected int")
    for entry in progress.history:
        if not entry.keys() >= (keys := _VALIDATION_KEYS if "validation_loss" in entry else _REPORT_KEYS):
            raise ValueError(f"history holds {entry}; expected the keys {sorted(keys)}")
    reported = max((entry["step"] for entry in progress.history if "loss" in entry), default=0)
    if reported != progress.step:
        raise ValueError(f"step is {progress.step}; expected {reported}, where the history ends")
    return progress


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise damaged(path, str(error)) from error


def damaged(path: Path, detail: str) -> UserError:
    """`path` is a checkpoint, or a `run.json`: never the folder of a whole run, which must not be deleted."""
    remedy = "start afresh" if path.name == "run.json" else "resume from the checkpoint before it"
    return UserError(f"{path} is cut off or damaged ({detail}). Delete it to {remedy}.")
