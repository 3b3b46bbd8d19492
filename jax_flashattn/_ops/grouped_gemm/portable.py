"""The grouped products in plain JAX: a loop over row tiles, none of which spans two groups.

The loop has a fixed length, so that a GPU needs no host synchronisation to end it. Tiles are a third of
the mean group, which bounds the work at about 4/3 · M·K·N whatever the sizes are.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..._core import Arrays
from ..._core.precision import accumulator_dtype
from ..quantize.portable import quantize
from ..quantize.quantized import spread
from .activations import ACTIVATIONS, GATED, Activation
from .groups import Groups
from .operands import BLOCK, BLOCK_SHAPES, Quantization, dequantized, factor


class _Tile(NamedTuple):
    group: jax.Array
    first_row: jax.Array
    in_group: jax.Array  # bool[tile rows, 1]; false throughout once the groups are used up

    def rows_of(self, x: jax.Array) -> jax.Array:
        return lax.dynamic_slice_in_dim(x, self.first_row, self.in_group.shape[0])

    def write(self, out: jax.Array, values: jax.Array) -> jax.Array:
        values = jnp.where(self.in_group, values.astype(out.dtype), self.rows_of(out))
        return lax.dynamic_update_slice_in_dim(out, values, self.first_row, axis=0)


def _fold_tiles(
    step: Callable[[Any, _Tile], Any], state: Any, groups: Groups, rows: int, in_blocks: bool = False
) -> Any:
    if rows == 0 or groups.num_groups == 0:
        return state
    if in_blocks or jax.export.is_symbolic_dim(rows):
        height = jax.core.min_dim(rows, BLOCK)
    else:
        height = min(max(rows // (3 * groups.num_groups), 1), 2048)
    starts, ends = groups.bounds(rows)
    tile_counts = (ends - starts + height - 1) // height
    tile_ends = jnp.cumsum(tile_counts)
    index = jnp.arange(jax.core.min_dim(rows // height + groups.num_groups, rows), dtype="int32")
    tile_groups = jnp.minimum(jnp.searchsorted(tile_ends, index, side="right"), groups.num_groups - 1)
    tile_starts = starts[tile_groups] + (index - (tile_ends - tile_counts)[tile_groups]) * height

    def visit(state: Any, place: tuple[jax.Array, jax.Array]) -> tuple[Any, None]:
        group, start = place
        first_row = jnp.minimum(start, rows - height)
        row = first_row + jnp.arange(height, dtype="int32")[:, None]
        return step(state, _Tile(group, first_row, (start <= row) & (row < ends[group]))), None

    return lax.scan(visit, state, (tile_groups, tile_starts))[0]


def _over_batch_axes(function: Callable[..., Arrays]) -> Callable[..., Arrays]:
    """Maps `function` over the axes that precede `lhs`'s last two. Shared weights stay shared."""

    @functools.wraps(function)
    def mapped(operands: Arrays, **params: Any) -> Arrays:
        if operands["lhs"].ndim == 2:
            return function(operands, **params)
        shared = {name: x[0] for name, x in operands.items() if x.shape[0] != operands["lhs"].shape[0]}
        own = {name: x for name, x in operands.items() if name not in shared}
        return jax.vmap(lambda own: mapped(own | shared, **params))(own)

    return mapped


@_over_batch_axes
def product(
    operands: Arrays,
    *,
    activation: Activation,
    transpose_rhs: bool,
    out_dtype: jnp.dtype,
    keep_preactivation: bool,
    precision: lax.PrecisionLike,
    quantization: Quantization = None,
    **_: Any,
) -> Arrays:
    operands = dict(operands)
    for name, blocks in BLOCK_SHAPES.items() if quantization else ():
        if f"{name}_scale" not in operands:
            operands[name], operands[f"{name}_scale"] = quantize(operands[name], blocks)
    lhs, rhs = operands["lhs"], operands["rhs"]
    rows, columns = lhs.shape[0], rhs.shape[1 if transpose_rhs else 2]
    wide = accumulator_dtype(lhs.dtype)

    def step(results: Arrays, tile: _Tile) -> Arrays:
        left = {name: tile.rows_of(x) for name, x in factor(operands, "lhs", "lhs").items()}
        right = {name: x[tile.group] for name, x in factor(operands, "rhs").items()}
        dtype = wide if "rhs_scale" in operands else lhs.dtype
        weights = dequantized(right, "rhs", dtype)["rhs"].astype(dtype)
        z = jnp.dot(
            dequantized(left, "lhs", dtype)["lhs"].astype(dtype),
            weights.T if transpose_rhs else weights,
            precision=precision,
            preferred_element_type=wide,
        )
        if "alpha" in operands:
            z *= operands["alpha"][tile.group]
        if "c" in operands:
            beta = operands["beta"][tile.group]
            z += jnp.where(beta == 0, 0, beta * tile.rows_of(operands["c"]).astype(wide))
        if "bias" in operands:
            z += operands["bias"][tile.group].astype(wide)
        values = {"out": ACTIVATIONS[activation](z), "preactivation": z}
        return {name: tile.write(result, values[name]) for name, result in results.items()}

    results = {"out": jnp.zeros((rows, columns // 2 if activation in GATED else columns), out_dtype)}
    if keep_preactivation:
        results["preactivation"] = jnp.zeros((rows, columns), out_dtype)
    return _fold_tiles(
        step, results, Groups(operands["group_sizes"], operands.get("group_offset"), len(rhs)), rows
    )


def _rounded_to_8_bits(x: jax.Array, block_shape: tuple[int, int]) -> jax.Array:
    """For a tile of up to one block of rows."""
    qvalue, scale = quantize(jnp.pad(x, [(0, BLOCK - x.shape[0]), (0, 0)]), block_shape)
    return qvalue.astype(scale.dtype) * spread(scale, block_shape, qvalue.shape)


@_over_batch_axes
def wgrad(
    operands: Arrays,
    *,
    num_groups: int,
    out_dtype: jnp.dtype,
    precision: lax.PrecisionLike,
    quantization: Quantization = None,
    **_: Any,
) -> Arrays:
    lhs, rhs = operands["lhs"], operands["rhs"]
    wide = accumulator_dtype(lhs.dtype)
    shape = (lhs.shape[1], rhs.shape[1])

    # Only the current group has an accumulator. Each of its tiles overwrites the group's matrix in `out`.
    def step(state: tuple[jax.Array, jax.Array, jax.Array], tile: _Tile) -> tuple[jax.Array, ...]:
        out, total, previous_group = state
        # Both sides are masked, since 0 · NaN is NaN.
        left, right = (jnp.where(tile.in_group, tile.rows_of(x), 0) for x in (lhs, rhs))
        if quantization:  # A tile is then one block of the sum.
            left, right = _rounded_to_8_bits(left, (BLOCK, 1)), _rounded_to_8_bits(right, (BLOCK, BLOCK))
        term = jnp.dot(left.T, right, precision=precision, preferred_element_type=wide)
        if "alpha" in operands:
            term *= jnp.where(tile.in_group.any(), operands["alpha"][tile.group], 0)
        total = jnp.where(tile.group == previous_group, total, 0) + term
        return lax.dynamic_update_index_in_dim(out, total.astype(out_dtype), tile.group, 0), total, tile.group

    state = jnp.zeros((num_groups, *shape), out_dtype), jnp.zeros(shape, wide), jnp.int32(0)
    groups = Groups(operands["group_sizes"], operands.get("group_offset"), num_groups)
    return {"out": _fold_tiles(step, state, groups, lhs.shape[0], in_blocks=bool(quantization))[0]}
