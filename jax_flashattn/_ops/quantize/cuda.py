"""Quantisation on the kernels: any array as the [A, R, H, C] of csrc/quantize/params.h, and the call."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from ..._core import Handler, Launch, Obstacle
from ..._core.planner import BlockedError
from .quantized import E4M3, count_blocks

HANDLER = Handler("jfa_grouped_product/quantize")
RUN = 8  # The kernels move this many adjacent values at once.

_LARGEST_SIZE = 2**30 - RUN

Axis = tuple[int, int]  # its size, and that of a block along it


def quantize(x: jax.Array, block_shape: Sequence[int], launch: Launch) -> tuple[jax.Array, jax.Array]:
    """The values and the scales. `block_shape` is that of the last axes, and the others are batch axes."""
    batch, shape = x.shape[: x.ndim - len(block_shape)], x.shape[x.ndim - len(block_shape) :]
    (a, _), (r, rows), (h, _), (c, columns) = _four_axes(shape, block_shape)
    padded = pad_to_runs(x.reshape(*batch, a, r, h, c), -1)
    columns = padded.shape[-1] if columns == c else columns
    counts = count_blocks((a, r, h, c), (1, rows, 1, columns))
    types = {
        "qvalue": jax.ShapeDtypeStruct(padded.shape, E4M3),
        "scale": jax.ShapeDtypeStruct((*batch, *counts), jnp.float32),
    }
    results = HANDLER(launch, {"x": padded}, types, batch_shape=batch, rows=rows, columns=columns)
    scale = results["scale"].reshape(*batch, *count_blocks(shape, block_shape))
    return results["qvalue"][..., :c].reshape(x.shape), scale


def pad_to_runs(x: jax.Array, *axes: int) -> jax.Array:
    """Zeros change no block's scale. `axes` count from the end."""
    return jnp.pad(x, [(0, -n % RUN if i in axes else 0) for i, n in enumerate(x.shape, -x.ndim)])


def _four_axes(shape: Sequence[int], block_shape: Sequence[int]) -> list[Axis]:
    if any(map(jax.export.is_symbolic_dim, shape)):
        raise BlockedError(Obstacle("a block spans a symbolic axis", "Export it with fixed sizes"))
    merged: list[Axis] = []
    for n, size in zip(shape, block_shape, strict=True):
        size = min(size, n)
        # An axis joins the one before if the blocks are still runs of the two together.
        joins = merged and (size == n if merged[-1][1] > 1 else size == 1)
        if joins and merged[-1][0] * n <= _LARGEST_SIZE:
            outer, outer_size = merged.pop()
            n, size = outer * n, outer_size * size
        merged.append((n, size))

    axes = [merged.pop() if merged else (1, 1)]
    for has_blocks in (False, True, False):
        axes.insert(0, merged.pop() if merged and (merged[-1][1] > 1) == has_blocks else (1, 1))
    c, columns = axes[-1]
    if merged or (columns % RUN and columns != c):
        raise BlockedError(
            Obstacle(
                f"no kernel takes blocks of {tuple(block_shape)} along axes of {tuple(shape)}",
                f"They take rectangles that span the last axis, or a multiple of {RUN} along it",
            )
        )
    return axes
