"""Loss and perplexity over windows of a split, for validation during training and for evaluation."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from jax_flashattn.models import LanguageModel

from .batches import Batch, evaluation_batches, evaluation_windows
from .mesh import Placement
from .token_cache import Tokens


class Score(NamedTuple):
    loss: float  # Nats per target: the sum over all windows divided by the targets, never a mean of means.
    targets: int
    windows: int


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


class Scorer:
    """Scores any weights of `model`'s architecture, on batches [batch_size, seq_len].

    If `packed`, each article is scored as a text of its own.
    """

    def __init__(
        self,
        model: LanguageModel,
        batch_size: int,
        seq_len: int,
        placement: Placement | None = None,
        *,
        packed: bool = False,
    ) -> None:
        def row_losses(weights: dict[str, jax.Array], batch: Batch) -> jax.Array:
            losses, _ = model.with_weights(weights).losses(
                batch.inputs, batch.targets, segment_ids=batch.segment_ids
            )
            return jnp.sum(losses, axis=1, where=batch.scored)

        self._shape, self._packed = (batch_size, seq_len), packed
        ids = np.zeros(self._shape, np.int32)
        self._placement = placement or Placement()
        batch = Batch(ids, ids, ids > 0, ids if packed else None)
        self.lowered = self._placement.lower(row_losses, model.weights(), batch)
        self._compiled: jax.stages.Compiled | None = None

    def compile(self) -> jax.stages.Compiled:
        self._compiled = self._compiled or self.lowered.compile()
        return self._compiled

    def __call__(
        self,
        weights: dict[str, jax.Array],
        tokens: Tokens,
        *,
        stride: int | None = None,
        max_windows: int | None = None,
    ) -> Score:
        seq_len = self._shape[1]
        windows = evaluation_windows(len(tokens.ids), seq_len, stride or seq_len)[:max_windows]
        article_starts = tokens.article_starts if self._packed else None
        row_losses, total, targets = self.compile(), 0.0, 0
        with tqdm(desc="scoring", total=len(windows), unit="window", leave=False, disable=None) as bar:
            for batch in evaluation_batches(tokens.ids, windows, self._shape, article_starts):
                total += np.asarray(row_losses(weights, self._placement.put(batch)), np.float64).sum()
                targets += int(batch.scored.sum())
                bar.update(batch.scored.any(axis=1).sum())
        return Score(float(total) / targets, targets, len(windows))
