"""Lets sequences that are far shorter than a tile share one, as the segments of one longer sequence."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..._core import Arrays, Site
from .operands import OPERANDS

_TILE = 128
# Below so many sequences on a device, counting each head, making the ids takes longer than it saves.
_FEWEST_SEQUENCES = 2048


def sharing_tiles(kernel: Callable[..., Arrays]) -> Callable[..., Arrays]:
    """`kernel`, on neighbours along the last batch axis joined end to end, where that pays."""

    def on_joined(arrays: Arrays, *, site: Site, **params: Any) -> Arrays:
        count = _count_to_join(arrays, site)
        if count == 1:
            return kernel(arrays, **params)
        joined = {name: _join(name, x, count) for name, x in arrays.items()}
        shape = joined["key"].shape[:-1]
        ids = lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1) // arrays["key"].shape[-2]
        results = kernel({**joined, "query_segments": ids, "key_segments": ids}, **params)
        return {name: _part(name, x, count) for name, x in results.items()}

    return on_joined


def _count_to_join(arrays: Arrays, site: Site) -> int:
    """The most sequences that fit in a tile and divide one device's batch."""
    *batch, heads_per_kv, length, _ = arrays["query"].shape
    if len(batch) < 2 or any(map(jax.export.is_symbolic_dim, batch)) or site.is_exported:
        return 1
    # Joining moves each query and its keys alike, so windows hold. Any other option belongs to one sequence.
    if length != arrays["key"].shape[-2] or "key_segments" in arrays or None in map(_sequence_axis, arrays):
        return 1
    if math.prod(batch) * heads_per_kv < _FEWEST_SEQUENCES * math.prod(site.shards) * site.auto_devices:
        return 1
    devices = (site.shards[-2] if site.shards else 1) * site.auto_devices
    local = batch[-2] // math.gcd(batch[-2], devices)
    return max((count for count in range(2, _TILE // length + 1) if local % count == 0), default=1)


def _sequence_axis(name: str) -> int | None:
    """Counted from the end, for an array with one entry for each query or for each key."""
    axes = OPERANDS[name].axes
    found = [axes.index(axis) - len(axes) for axis in "ts" if axis in axes]
    return found[0] if len(found) == 1 else None


def _axes(name: str, x: jax.Array) -> tuple[int, int]:
    """The last batch axis before the KV heads, and the sequence axis."""
    sequence = _sequence_axis(name)
    assert sequence is not None
    return x.ndim - len(OPERANDS[name].axes) - 2, x.ndim + sequence


# The kernels' large arrays have the sequence right after the batch in memory, so these two copy nothing.
def _join(name: str, x: jax.Array, count: int) -> jax.Array:
    batch, sequence = _axes(name, x)
    x = jnp.moveaxis(x, sequence, batch + 1)
    x = x.reshape(*x.shape[:batch], x.shape[batch] // count, -1, *x.shape[batch + 2 :])
    return jnp.moveaxis(x, batch + 1, sequence)


def _part(name: str, x: jax.Array, count: int) -> jax.Array:
    batch, sequence = _axes(name, x)
    x = jnp.moveaxis(x, sequence, batch + 1)
    x = x.reshape(*x.shape[:batch], x.shape[batch] * count, -1, *x.shape[batch + 2 :])
    return jnp.moveaxis(x, batch + 1, sequence)
