"""Packed rows: where their segments start, and the layout in which each has a state of its own."""

from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ..._core.arguments import as_ids, shaped
from .devices import from_device_before
from .portable import CHUNK


def segment_restarts(
    segment_ids: ArrayLike | None, batch: int, length: int, axis_name: Hashable | None = None
) -> jax.Array:
    """bool[B or 1, T]: the tokens whose id differs from the one before, which may be on another device."""
    if segment_ids is None:
        return jnp.zeros((1, length), bool)
    if isinstance(segment_ids, jax.Array) and jnp.issubdtype(segment_ids.dtype, jnp.integer):
        ids = segment_ids  # Only compared, so any width will do.
    else:
        ids = as_ids("segment_ids", segment_ids)
    ids = jnp.atleast_2d(shaped("segment_ids", ids, {"b": batch, "t": length}, "bt", "t"))
    before = ids[:, :1]
    if axis_name is not None:
        before = jnp.where(
            jax.lax.axis_index(axis_name) > 0, from_device_before(ids[:, -1:], axis_name), before
        )
    return ids != jnp.concatenate([before, ids[:, :-1]], axis=1)


def segment_positions(restarts: jax.Array, axis_name: Hashable | None = None) -> jax.Array:
    """int32[B or 1, T]: how many tokens of its segment come before each, on any device."""
    index = jnp.arange(restarts.shape[1], dtype=jnp.int32)[None]
    if axis_name is None:
        return index - jax.lax.cummax(jnp.where(restarts, index, 0), axis=1)
    device = jax.lax.axis_index(axis_name)
    index += device * restarts.shape[1]
    starts = jax.lax.cummax(jnp.where(restarts, index, 0), axis=1)
    latest = jax.lax.all_gather(starts.max(1, keepdims=True, initial=0), axis_name)
    is_earlier = jnp.arange(len(latest), dtype=jnp.int32)[:, None, None] < device
    return index - jnp.maximum(starts, jnp.where(is_earlier, latest, 0).max(0))


class Alignment(NamedTuple):
    """Rows whose first N segments are padded to whole chunks, so that no state starts inside a chunk.

    The kernels' pieces start at the same multiples. Later segments follow without padding.
    """

    ends: jax.Array  # int32[B, N], in the aligned row.
    sources: (
        jax.Array
    )  # int32[B, aligned length]: each place's token, or an index beyond the row for padding.
    places: jax.Array  # int32[B, T]
    restarts: jax.Array  # bool[B, T]: those of the later segments.

    @classmethod
    def of(cls, restarts: jax.Array, count: int) -> "Alignment":
        length = restarts.shape[1]
        tokens = jnp.arange(length, dtype=jnp.int32)[None]
        segments = jnp.cumsum(restarts, 1, jnp.int32)
        ends = jnp.sum(segments[:, None] <= jnp.arange(count, dtype=jnp.int32)[None, :, None], 2, jnp.int32)
        padding = -(ends - jnp.pad(ends[:, :-1], ((0, 0), (1, 0)))) % CHUNK
        aligned_ends = ends + jnp.cumsum(padding, 1)

        def padding_before(positions: jax.Array, ends: jax.Array) -> jax.Array:
            return jnp.sum(
                jnp.where(ends[:, None] <= positions[..., None], padding[:, None], 0), 2, jnp.int32
            )

        places = jnp.arange((length // CHUNK + count + 1) * CHUNK, dtype=jnp.int32)[None]
        before = padding_before(places, aligned_ends)
        is_padding = padding_before(places, aligned_ends - padding) != before
        sources = jnp.where(is_padding, places + places.shape[1], places - before)
        return cls(
            aligned_ends, sources, tokens + padding_before(tokens, ends), restarts & (segments > count)
        )

    def align(self, x: jax.Array) -> jax.Array:
        """[B, T, ...]. The padding is zeros, which leave a state alone."""
        return _take(x, self.sources)

    def restore(self, x: jax.Array) -> jax.Array:
        return _take(x, self.places)


def _take(x: jax.Array, indices: jax.Array) -> jax.Array:
    """No index repeats, so the gradient needs no sums."""
    if x.shape[1] == 0:
        return jnp.pad(x, [(0, 0), (0, indices.shape[1])] + [(0, 0)] * (x.ndim - 2))
    numbers = jax.lax.GatherDimensionNumbers(tuple(range(2, x.ndim)), (1,), (1,), (0,), (0,))
    # One row of indices may serve all. They must be sharded as the rows of x are.
    rows = jax.typeof(x).sharding.update(spec=jax.P(jax.typeof(x).sharding.spec[0]))
    indices = jnp.broadcast_to(indices, (x.shape[0], indices.shape[1]))
    if rows.mesh.explicit_axes:
        indices = jax.sharding.reshard(indices, rows)
    return jax.lax.gather(
        x, indices[..., None], numbers, (1, 1, *x.shape[2:]), unique_indices=True, mode="fill", fill_value=0
    )
