"""The arrays of attention, one row each. To add an array option, add a row here and an argument in api.py.

Checks, layouts, sharding, gradients, the choice of path and the portable logits all follow from the row.

Every operand starts with the axes [..., h], batch and KV heads, so that XLA can split both. A row lists the
axes after those. The user passes [..., heads] for [..., h, g], and no axis of heads where the row has no g.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..._core import DType, Operand, Table
from .softmax import unfused

LOGIT_AXES = "gts"

AXES = {
    "g": "query head",  # the query heads per KV head
    "t": "query sequence",
    "s": "key sequence",
    "d": "feature",
    "e": "value feature",
    "b": "bounds",  # query length, key length, query offset
    "w": "window",  # left, right
    "r": "distance",  # from -R to R
    # bitmaps.py describes these.
    "q": "query block",
    "k": "key block",
    "n": "bitmap",
    "o": "bitmap orientation",
    "i": "bitmap row",
    "j": "bitmap word",
}


class Pairs(NamedTuple):
    """The (query, key) pairs of a tile. Each is int32, and broadcasts to the logits, [..., h, g, t, s]."""

    query_index: jax.Array
    key_index: jax.Array
    distance: jax.Array  # the key's index minus the query's position, which is its index plus the offset


@dataclasses.dataclass(frozen=True, kw_only=True)
class Row(Operand):
    """An operand, with what it does to the logits on the portable path.

    Both functions take `(x, pairs)`, where `x` is the tile's part of the array. It has the logits' axes, of
    size 1 where the row lacks them, and then any axes of the row's own, whose sizes the user chooses.
    If such a row `broadcasts`, so do its axes g, t and s.

    Args:
        term: What is added to the logits, after the soft cap. `x` is in the accumulator's dtype. The gradient
            of a differentiable row is derived from this function.
        visible: Which pairs stay visible.
        reads_position: Whether either function reads `distance`, which Flax's own decoding cannot supply.
    """

    term: Callable[[jax.Array, Pairs], jax.Array] | None = None
    visible: Callable[[jax.Array, Pairs], jax.Array] | None = None
    reads_position: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.axes.startswith("".join(axis for axis in LOGIT_AXES if axis in self.axes)):
            raise ValueError(f"{self.name} has axes {self.axes!r}; expected g, t and s first, in that order")


def _itself(x: jax.Array, _: Pairs) -> jax.Array:
    return x


def _alibi(slopes: jax.Array, pairs: Pairs) -> jax.Array:
    return -unfused(slopes * jnp.abs(pairs.distance).astype(slopes.dtype))


def _relative_bias(table: jax.Array, pairs: Pairs) -> jax.Array:
    """Looks up each diagonal of the tile once. The gradient then has no sum whose order could vary."""
    rows, columns = pairs.distance.shape[-2:]
    table, radius = table[..., 0, 0, :], table.shape[-1] // 2
    distance = pairs.distance[..., -1, :1] + jnp.arange(rows + columns, dtype=jnp.int32)
    distance = jnp.expand_dims(distance, range(table.ndim - distance.ndim))
    inner = jnp.take_along_axis(table, jnp.clip(distance, -radius, radius) + radius, -1)
    diagonals = jnp.where(
        distance <= -radius, table[..., :1], jnp.where(distance < radius, inner, table[..., -1:])
    )
    # Cutting the repeated diagonals into rows that are one shorter shifts each row by one.
    repeated = jnp.tile(diagonals, rows)[..., rows - 1 : -1]
    return repeated.reshape(*diagonals.shape[:-1], rows, rows + columns - 1)[..., :columns]


def _in_window(sides: jax.Array, pairs: Pairs) -> jax.Array:
    return (pairs.distance >= -sides[..., 0]) & (pairs.distance <= sides[..., 1])


OPERANDS = Table(
    AXES,
    arguments=[
        Row("query", "gtd", DType.INPUT, differentiable=True, cudnn=True),
        Row("key", "sd", DType.INPUT, differentiable=True, cudnn=True),
        Row("value", "se", DType.INPUT, differentiable=True, cudnn=True),
        # Terms are added in this order, which is that of csrc/attention/score/terms.cuh.
        Row("bias", "gts", DType.REAL, broadcasts=True, differentiable=True, cudnn=True, term=_itself),
        Row("alibi_slopes", "g", DType.ACCUMULATOR, term=_alibi, reads_position=True),
        Row(
            "relative_bias",
            "gr",
            DType.ACCUMULATOR,
            differentiable=True,
            term=_relative_bias,
            reads_position=True,
        ),
        Row("mask", "gts", DType.BOOL, broadcasts=True, cudnn=True, visible=_itself),
        Row(
            "window",
            "w",
            DType.COUNT,
            argument="local_window_size",
            cudnn=True,
            visible=_in_window,
            reads_position=True,
        ),
        # These also decide which tiles are visited, so tiles.py applies them.
        Row("query_segments", "t", DType.ID, argument="segment_ids"),
        Row("key_segments", "s", DType.ID, argument="key_value_segment_ids"),
        Row("query_seq_lengths", "", DType.COUNT, cudnn=True, becomes=("bounds",)),
        Row("key_value_seq_lengths", "", DType.COUNT, cudnn=True, becomes=("bounds",)),
        Row("query_offset", "", DType.COUNT, becomes=("bounds",)),
        # These act before the soft cap, in the softmax and after it. primitives.py has their gradients.
        Row("scales", "", DType.ACCUMULATOR, argument="scale", differentiable=True, cudnn=True),
        Row("sinks", "g", DType.ACCUMULATOR, differentiable=True),
        Row("dropout_rng", "", DType.RANDOM, becomes=("dropout_rows", "dropout_columns")),
    ],
    internal=[
        Row("bounds", "b", DType.COUNT),
        Row("mask_blocks", "gqk", DType.ID, broadcasts=True),  # a BlockMask, in place of `mask`
        Row("mask_bitmaps", "noij", DType.ID, broadcasts=True, is_pooled=True),
        Row("dropout_rows", "gt", DType.RANDOM),  # the dropout seeds
        Row("dropout_columns", "s", DType.RANDOM),
        Row("out", "gte", DType.INPUT),
        Row("row_max", "gt", DType.ACCUMULATOR),  # softmax.py describes these three
        Row("row_sum", "gt", DType.ACCUMULATOR),
        Row("lse", "gt", DType.ACCUMULATOR),
    ],
)
