"""The folder that keeps a run: where it may start from, what it may replace, and its metrics."""

import contextlib
import dataclasses
import json
import shutil
from pathlib import Path
from typing import NamedTuple

import filelock

from . import atomic, checkpoint, mesh
from .checkpoint import Progress
from .errors import UserError
from .options import StartOptions
from .tokenizer import SETTINGS

_RESULTS = (
    "config.json",
    "model.safetensors",
    "tokenizer.json",
    SETTINGS,
    "best",
    "metrics.jsonl",
    "loss.png",
)


class Resumption(NamedTuple):
    run: Path
    checkpoint: Path | None  # None if the run was stopped before its first one.
    progress: Progress
    best: Path | None = None  # The saved model of `progress.best()`, if that is older than the checkpoint.


def find_resumption(request: str | None, output_dir: Path) -> Resumption | None:
    """Resolves --resume_from_checkpoint. Asking for the latest of a run that never began is no error."""
    if request is None:
        return None
    folder = output_dir if request == "latest" else Path(request).absolute()
    if (folder / "progress.json").exists() or (folder / "state").is_dir():
        return _resume_from(folder.absolute().parent, folder)
    if checkpoints := checkpoint.find_all(folder):
        return _resume_from(folder, checkpoints[max(checkpoints)])
    if (folder / "run.json").exists():
        return Resumption(folder, None, checkpoint.read_progress(folder / "run.json"))
    if request != "latest":
        raise UserError(f"--resume_from_checkpoint {request} is neither a checkpoint nor a run.")
    return None


def _resume_from(run: Path, folder: Path) -> Resumption:
    progress = checkpoint.verify(folder)
    best = progress.best()
    if best is None or best["step"] == progress.step:
        return Resumption(run, folder, progress)
    if (folder / "best").is_dir():
        return Resumption(run, folder, progress, folder / "best")
    # An older checkpoint has no copy. The run's own serves, unless a later step has replaced it.
    if (run / "best").is_dir() and _best_logged(run) == best:
        return Resumption(run, folder, progress, run / "best")
    return Resumption(run, folder, dataclasses.replace(progress, best_since=progress.step))


def _best_logged(run: Path) -> dict[str, float] | None:
    """The validation that the run's `best/` goes with, if the run's files still tell."""
    try:
        lines = (run / "metrics.jsonl").read_bytes().split(b"\n")[:-1]  # A kill may cut the last one short.
        start = checkpoint.read_progress(run / "run.json")
        return dataclasses.replace(start, history=list(map(json.loads, lines))).best()
    except (UserError, FileNotFoundError, ValueError, KeyError, TypeError):
        return None


class RunFolder:
    """Refuses, as soon as it is made, to replace a run unasked. Removes nothing before `rewind_to`."""

    def __init__(self, options: StartOptions, resumption: Resumption | None) -> None:
        self.path = options.output_dir
        self._overwrite = options.overwrite_output_dir
        self._resumption = resumption
        self._superseded()

    def _superseded(self) -> list[Path]:
        """What this run has to remove."""
        checkpoints = checkpoint.find_all(self.path)
        resumed = self._resumption
        if resumed is None or resumed.run.resolve() != self.path.resolve():
            # run.json goes last: while it is there, the folder counts as a run.
            paths = [*checkpoints.values(), *(self.path / name for name in (*_RESULTS, "run.json"))]
            problem = "already holds a run. Pass --resume_from_checkpoint to go on with it,"
        elif resumed.checkpoint is None:
            paths = [self.path / "config.json"]
            problem = "holds a finished run with no checkpoint to resume from. Pass"
        else:
            paths = [path for step, path in checkpoints.items() if step > resumed.progress.step]
            problem = f"holds checkpoints later than {resumed.checkpoint.name}. Pass"
        paths = [path for path in paths if path.exists()]
        if paths and not self._overwrite:
            raise UserError(
                f"{self.path} {problem} --overwrite_output_dir to replace it, or another --output_dir."
            )
        return paths

    def lock(self) -> contextlib.AbstractContextManager:
        mesh.wait_for_all("every process has looked at the folder")
        if not mesh.is_leader():
            return contextlib.nullcontext()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            return filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(f"another process is training in {self.path}.") from None

    def rewind_to(self, progress: Progress) -> None:
        if not mesh.is_leader():
            return
        for path in self._superseded():
            atomic.remove(path)
        for leftover in list(self.path.glob("checkpoint-*.partial")):  # Left by a killed save or removal.
            shutil.rmtree(leftover)
        self._rewind_best(progress)
        checkpoint.write_progress(self.path / "run.json", dataclasses.replace(progress, step=0, history=[]))
        atomic.write_text(
            self.path / "metrics.jsonl", "".join(json.dumps(r) + "\n" for r in progress.history)
        )

    def _rewind_best(self, progress: Progress) -> None:
        """If the best step is the checkpoint's own, the trainer saves it afterwards, from the state."""
        best, source = self.path / "best", self._resumption and self._resumption.best
        if progress.best() is None:
            atomic.remove(best)
        elif source and source.resolve() != best.resolve():
            atomic.remove(best)
            with atomic.new_folder(best) as folder:
                atomic.copy_files(source, folder)

    def log(self, progress: Progress, record: dict[str, float]) -> None:
        progress.history.append({"step": progress.step, **record})
        if not mesh.is_leader():
            return
        with (self.path / "metrics.jsonl").open("a") as file:
            print(json.dumps(progress.history[-1]), file=file)

    def plot(self, progress: Progress) -> None:
        from matplotlib.figure import Figure  # Slow to import, and not needed until the run ends.

        if not progress.history or not mesh.is_leader():
            return
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        for key, label, style in [("loss", "training", "-"), ("validation_loss", "validation", "o-")]:
            if records := [record for record in progress.history if key in record]:
                axes.plot([r["step"] for r in records], [r[key] for r in records], style, label=label)
        axes.set(title=progress.model_type, xlabel="step", ylabel="loss (nats per token)")
        axes.grid(alpha=0.3)
        axes.legend()
        figure.savefig(self.path / "loss.png")
