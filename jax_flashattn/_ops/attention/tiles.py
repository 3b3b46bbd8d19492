"""The portable path's tiles: which ones a block of queries must visit, and the logits of each."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from ..._core import Arrays
from ..._core.precision import accumulator_dtype
from . import bitmaps, dropout
from .operands import LOGIT_AXES, OPERANDS, Pairs
from .problem import MAX_DISTANCE, Options
from .softmax import unfused

Carry = TypeVar("Carry")

BLOCK_SIZE = 256
# On a GPU each iteration of a loop waits for the host, so there should be fewer.
GPU_BLOCK_SIZE = 512
# A few queries take wider tiles, or the loop's overhead would dominate decoding.
MAX_BLOCK_COLUMNS = 2048


class Block(NamedTuple):
    """A run of positions along one sequence axis.

    The last block is moved back to end with the axis, so nothing needs padding. `is_new` is then false where
    it overlaps the block before; it is None if the blocks divide the axis.
    """

    start: Any
    size: int
    is_new: jax.Array | None

    @property
    def positions(self) -> jax.Array:
        return self.start + jnp.arange(self.size, dtype=jnp.int32)

    def take(self, x: jax.Array, axis: int) -> jax.Array:
        if x.shape[axis] in (1, self.size):  # broadcast, or all of the axis
            return x
        return lax.dynamic_slice_in_dim(x, self.start, self.size, axis % x.ndim, allow_negative_indices=False)

    def put(self, x: jax.Array, update: jax.Array, axis: int) -> jax.Array:
        if x.shape[axis] in (1, self.size):
            return update
        return lax.dynamic_update_slice_in_dim(
            x, update, self.start, axis % x.ndim, allow_negative_indices=False
        )

    def put_new(self, x: jax.Array, update: jax.Array, axis: int) -> jax.Array:
        """Like `put`, but leaves the positions that overlap the previous block as they are."""
        if self.is_new is not None:
            update = jnp.where(self.is_new.reshape(-1, *[1] * ~axis), update, self.take(x, axis))
        return self.put(x, update, axis)

    def add(self, x: jax.Array, update: jax.Array, axis: int) -> jax.Array:
        return self.put(x, self.take(x, axis) + update, axis)


def for_each_block(
    length: int,
    max_size: int,
    body: Callable[[Block, Carry], Carry],
    carry: Carry,
    span: Any = None,
    wanted: jax.Array | None = None,
) -> Carry:
    """Folds `body` over equal blocks of an axis.

    It may skip those that miss `span`, positions [begin, end), or hold none of `wanted`, bool[length].
    """
    if length <= max_size:
        return body(Block(0, length, None), carry)
    count = -(-length // max_size)
    size = -(-length // count)

    def step(index: jax.Array, carry: Carry) -> Carry:
        block = Block(jnp.minimum(index * size, length - size), size, None)
        if length % size:
            block = block._replace(is_new=block.positions >= index * size)
        return body(block, carry)

    begin, end = span or (0, length)
    first, last = jnp.int32(begin // size), jnp.int32(-(-end // size))
    if wanted is None:
        return lax.fori_loop(first, last, step, carry)
    # A list, since a condition inside the loop would make XLA copy the carry.
    index = jnp.arange(count, dtype=jnp.int32)
    visits = jnp.pad(wanted, (0, count * size - length)).reshape(count, size).any(1)
    visits &= (first <= index) & (index < last)
    order = jnp.sort(jnp.where(visits, index, count))
    return lax.fori_loop(jnp.int32(0), visits.sum(dtype=jnp.int32), lambda n, x: step(order[n], x), carry)


def with_logit_axes(name: str, x: jax.Array) -> jax.Array:
    """Gives the operand `name`, or its gradient, an axis of size 1 for each of g, t and s that it lacks."""
    axes = OPERANDS[name].axes
    first = x.ndim - len(axes)
    return jnp.expand_dims(x, [first + i for i, axis in enumerate(LOGIT_AXES) if axis not in axes])


class Tile(NamedTuple):
    """One block of queries against one block of keys."""

    key: jax.Array  # [..., h, columns, d], zero past the key length
    value: jax.Array  # [..., h, columns, e], likewise
    logits: jax.Array  # [..., h, g, rows, columns], -inf where hidden
    pairs: Pairs
    cap_slope: jax.Array | None  # the soft cap's derivative
    dropout_factor: jax.Array | None  # 0 or 1 / (1 - rate)


class Tiling:
    def __init__(self, arrays: Arrays, options: Options, block_size: int) -> None:
        self.arrays = arrays
        self.block_size = block_size
        self.options = options
        self.dtype = accumulator_dtype(arrays["query"].dtype)
        self.rows = arrays["query"].shape[-2]
        self.columns = arrays["key"].shape[-2]
        self.scale = arrays["scales"][..., None, None, None] if "scales" in arrays else options.scale
        # Each is [..., h].
        self.query_length = self.key_length = None
        self.offset = jnp.int32(0)
        if "bounds" in arrays:
            self.query_length, self.key_length, offset = jnp.unstack(arrays["bounds"], axis=-1)
            self.offset = jnp.clip(offset, -MAX_DISTANCE, MAX_DISTANCE)

    def product(self, subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
        """An einsum of operands in the inputs' dtype, accumulated in float32 or wider, as in the kernels."""
        a, b = (x.astype(self.arrays["query"].dtype) for x in (a, b))
        return jnp.einsum(
            subscripts, a, b, precision=self.options.precision, preferred_element_type=self.dtype
        )

    def for_each_row_block(self, body: Callable[[Block, Carry], Carry], carry: Carry) -> Carry:
        return for_each_block(self.rows, self.block_size, body, carry)

    def for_each_column_block(
        self, rows: Block, body: Callable[[Block, Carry], Carry], carry: Carry
    ) -> Carry:
        size = min(self.block_size**2 // rows.size, MAX_BLOCK_COLUMNS)
        return for_each_block(
            self.columns, size, body, carry, self.visible_span(rows), self.unmasked_keys(rows)
        )

    def unmasked_keys(self, rows: Block) -> jax.Array | None:
        """bool[keys], False where the mask hides a key from all of `rows`, in every batch entry and head."""
        if "mask" in self.arrays:
            seen = rows.take(self.arrays["mask"], -2)
            return jnp.broadcast_to(seen.any(range(seen.ndim - 1)), self.columns)
        if "mask_blocks" not in self.arrays:
            return None
        first = rows.start // bitmaps.SIZE
        index = first + jnp.arange(bitmaps.block_count(rows.size) + 1, dtype=jnp.int32)
        index = jnp.minimum(index, (rows.start + rows.size - 1) // bitmaps.SIZE)
        seen = self.arrays["mask_blocks"][..., index, :] != bitmaps.EMPTY
        return seen.any(range(seen.ndim - 1)).repeat(bitmaps.SIZE)[: self.columns]

    def visible_span(self, rows: Block) -> tuple[jax.Array, jax.Array] | None:
        """Keys outside [begin, end) are hidden from all of `rows`, in every batch entry. None is all keys."""
        left, right = self.options.window_left, self.options.window_right
        if left is None and right is None and not {"bounds", "key_segments", "window"} & self.arrays.keys():
            return None
        begin, end = jnp.int32(0), jnp.int32(self.columns)

        def first_key(left: Any) -> jax.Array:
            return rows.start + jnp.minimum(self.offset - left, self.columns)

        def end_of_keys(right: Any) -> jax.Array:
            return rows.start + rows.size + jnp.minimum(self.offset + right, self.columns)

        if left is not None:
            begin = jnp.maximum(begin, first_key(left))
        if right is not None:
            end = jnp.minimum(end, end_of_keys(right))
        if "window" in self.arrays:  # A side beyond MAX_DISTANCE could overflow, and counts as open.
            before, after = jnp.unstack(self.arrays["window"], axis=-1)
            begin = jnp.where(before > MAX_DISTANCE, begin, jnp.maximum(begin, first_key(before)))
            end = jnp.where(after > MAX_DISTANCE, end, jnp.minimum(end, end_of_keys(after)))
        if self.key_length is not None:
            end = jnp.where(rows.start < self.query_length, jnp.minimum(end, self.key_length), 0)
        if "key_segments" in self.arrays:
            ids, key_ids = rows.take(self.arrays["query_segments"], -1), self.arrays["key_segments"]
            may_match = (key_ids >= ids.min(-1, keepdims=True)) & (key_ids <= ids.max(-1, keepdims=True))
            index = jnp.arange(self.columns, dtype=jnp.int32)
            begin = jnp.maximum(begin, jnp.where(may_match, index, self.columns).min(-1))
            end = jnp.minimum(end, jnp.where(may_match, index + 1, 0).max(-1))
        return jnp.where(begin < end, begin, self.columns).min(), jnp.where(begin < end, end, 0).max()

    def take_rows(self, x: jax.Array, rows: Block) -> jax.Array:
        """A block of x [..., h, g, t, :], zero past the query length so that NaN there stays out."""
        x = rows.take(x, -2)
        if self.query_length is None:
            return x
        return jnp.where(rows.positions[:, None] < self.query_length[..., None, None, None], x, 0)

    def part(self, name: str, rows: Block, columns: Block) -> jax.Array:
        """A tile's part of an operand, as the functions of its row take it."""
        x, axis = with_logit_axes(name, self.arrays[name]), self.arrays["query"].ndim - 2
        return columns.take(rows.take(x, axis), axis + 1)

    def tile(self, query: jax.Array, rows: Block, columns: Block) -> Tile:
        arrays, options = self.arrays, self.options
        key, value = columns.take(arrays["key"], -2), columns.take(arrays["value"], -2)
        if self.key_length is not None:
            in_range = columns.positions[:, None] < self.key_length[..., None, None]
            key, value = jnp.where(in_range, key, 0), jnp.where(in_range, value, 0)

        logits = unfused(self.scale * self.product("...gtd,...sd->...gts", query, key))
        cap_slope = None
        if options.soft_cap is not None:
            ratio = logits / options.soft_cap
            # The slope is 1 - tanh^2, which would cancel near the cap.
            logits, cap_slope = unfused(options.soft_cap * jnp.tanh(ratio)), jnp.cosh(ratio) ** -2
        query_index, key_index = rows.positions[:, None], columns.positions
        pairs = Pairs(query_index, key_index, key_index - query_index - self.offset[..., None, None, None])
        conditions = self._conditions(rows, columns, pairs.distance)
        for row in OPERANDS.rows:
            if row.term and row.name in arrays:
                logits += row.term(self.part(row.name, rows, columns).astype(self.dtype), pairs)
            if row.visible and row.name in arrays:
                conditions.append(row.visible(self.part(row.name, rows, columns), pairs))
        if conditions:
            logits = jnp.where(functools.reduce(jnp.logical_and, conditions), logits, -jnp.inf)

        dropout_factor = None
        if "dropout_rows" in arrays:
            kept = dropout.is_kept(
                rows.take(arrays["dropout_rows"], -1)[..., None],
                columns.take(arrays["dropout_columns"], -1)[..., None, None, :],
                options.dropout_rate,
            )
            dropout_factor = kept.astype(self.dtype) / (1 - options.dropout_rate)
        return Tile(key, value, logits, pairs, cap_slope, dropout_factor)

    def _conditions(self, rows: Block, columns: Block, distance: jax.Array) -> list[jax.Array]:
        """What the static window, the lengths, the segments and a block mask demand of a visible pair."""
        arrays, options = self.arrays, self.options
        conditions = []
        if rows.is_new is not None:
            conditions.append(rows.is_new[:, None])
        if columns.is_new is not None:
            conditions.append(columns.is_new)
        if options.window_left is not None:
            conditions.append(distance >= -options.window_left)
        if options.window_right is not None:
            conditions.append(distance <= options.window_right)
        if self.query_length is not None and self.key_length is not None:
            conditions.append(rows.positions[:, None] < self.query_length[..., None, None, None])
            conditions.append(columns.positions < self.key_length[..., None, None, None])
        if "key_segments" in arrays:
            query_ids = rows.take(arrays["query_segments"], -1)[..., None, :, None]
            conditions.append(query_ids == columns.take(arrays["key_segments"], -1)[..., None, None, :])
        if "mask_blocks" in arrays:
            blocks, pool = arrays["mask_blocks"], jnp.expand_dims(arrays["mask_bitmaps"], -5)
            conditions.append(bitmaps.unpack(blocks, pool, rows.positions, columns.start, columns.size))
        return conditions
