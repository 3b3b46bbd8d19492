"""Cuts a token stream into training batches and evaluation windows."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .errors import UserError
from .token_cache import Tokens


class Batch(NamedTuple):
    """Arrays of one shape, [..., T]."""

    inputs: np.ndarray
    targets: np.ndarray
    scored: np.ndarray  # Whether a target counts in the loss.
    segment_ids: np.ndarray | None = None


class TrainingBatches:
    """Batches as a pure function of the seed and the step, so that a checkpoint needs no state of ours.

    Each epoch cuts the stream into windows from a fresh offset, and visits each once in a fresh order.
    """

    def __init__(self, tokens: Tokens, shape: tuple[int, ...], *, seed: int, pack_articles: bool) -> None:
        *self._rows, self._seq_len = shape
        if len(tokens.ids) <= self._seq_len:
            raise UserError(
                f"{tokens.name} holds too little text: {len(tokens.ids)} tokens, where --seq_len "
                f"{self._seq_len} needs {self._seq_len + 1}."
            )
        self._tokens, self._seed, self._pack_articles = tokens, seed, pack_articles
        # One window fewer than would fit leaves room for the offset.
        self._windows_per_epoch = max(1, (len(tokens.ids) - 1) // self._seq_len - 1)
        self._epoch, self._starts = -1, np.empty(0, np.int64)

    def __getitem__(self, step: int) -> Batch:
        rows = int(np.prod(self._rows))
        # Allocated first, so that a batch too large for memory fails before its rows are drawn.
        index = np.tile(np.arange(self._seq_len + 1), (*self._rows, 1))
        index += np.reshape([self._start(step * rows + row) for row in range(rows)], (*self._rows, 1))
        ids = np.asarray(self._tokens.ids[index], np.int32)
        batch = Batch(ids[..., :-1], ids[..., 1:], np.ones(ids[..., 1:].shape, bool))
        return _packed(batch, index, self._tokens.article_starts) if self._pack_articles else batch

    def _start(self, window: int) -> int:
        epoch, position = divmod(window, self._windows_per_epoch)
        if epoch != self._epoch:
            rng = np.random.default_rng([self._seed, epoch])
            offset = rng.integers(len(self._tokens.ids) - self._windows_per_epoch * self._seq_len)
            self._starts = offset + rng.permutation(self._windows_per_epoch) * self._seq_len
            self._epoch = epoch
        return int(self._starts[position])


class Window(NamedTuple):
    """Reads the tokens [begin, end) and scores those from `first_target` on."""

    begin: int
    first_target: int
    end: int


def evaluation_windows(count: int, seq_len: int, stride: int) -> list[Window]:
    """Windows that start at multiples of `stride`, the last one short. None scores a target twice."""
    windows: list[Window] = []
    scored_until = 0
    for begin in range(0, count - 1, stride):
        end = min(begin + seq_len, count)
        windows.append(Window(begin, max(begin + 1, scored_until), end))
        scored_until = end
        if end == count:
            break
    return windows


def evaluation_batches(
    ids: np.ndarray, windows: list[Window], shape: tuple[int, int], article_starts: np.ndarray | None = None
) -> Iterator[Batch]:
    """All of one shape, so that they compile once. Padding comes last in a row and is never scored.

    With `article_starts`, the articles are packed as in training.
    """
    for first in range(0, len(windows), shape[0]):
        batch = Batch(np.zeros(shape, np.int32), np.zeros(shape, np.int32), np.zeros(shape, bool))
        index = np.tile(np.arange(shape[1] + 1), (shape[0], 1))
        for row, (begin, first_target, end) in enumerate(windows[first : first + shape[0]]):
            length = end - begin - 1
            batch.inputs[row, :length] = ids[begin : end - 1]
            batch.targets[row, :length] = ids[begin + 1 : end]
            batch.scored[row, first_target - begin - 1 : length] = True
            index[row] += begin
        yield batch if article_starts is None else _packed(batch, index, article_starts)


def _packed(batch: Batch, index: np.ndarray, article_starts: np.ndarray) -> Batch:
    """Gives each article a segment. `index` [..., T + 1] is where a row's tokens lie in the stream."""
    article = np.searchsorted(article_starts, index, side="right").astype(np.int32)
    # Nothing in one article foretells the first token of the next.
    scored = batch.scored & (article[..., :-1] == article[..., 1:])
    return batch._replace(scored=scored, segment_ids=article[..., :-1])
