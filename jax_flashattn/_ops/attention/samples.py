"""The lengths, ids, windows and masks on which `autotune` times attention, not knowing the real ones."""

from typing import Any

import jax.numpy as jnp

from ..._core import Arrays
from . import bitmaps
from .problem import OPEN_SIDE

_SHORT_SEGMENT = 256


def full_and_short(arrays: Arrays, **_: Any) -> list[Arrays]:
    """Rows that are one full sequence, and rows of a quarter the length with many segments.

    A block mask is causal in the first, and in the second it is also a window, as a traced window is there.
    """
    queries, keys = arrays["query"].shape[-2], arrays["key"].shape[-2]

    def sample(key_length: int, segment_length: int) -> Arrays:
        query_length = queries if keys < queries else min(queries, key_length)
        offset = max(key_length - query_length, 0)
        values = {
            "bounds": jnp.array([query_length, key_length, offset]),
            "query_segments": (offset + jnp.arange(queries)) // segment_length,
            "key_segments": jnp.arange(keys) // segment_length,
            "window": jnp.full(2, OPEN_SIDE if segment_length >= max(queries, keys) else segment_length),
        }
        if "mask_blocks" in arrays:
            values |= _band(queries, keys, segment_length, arrays["mask_bitmaps"].shape[-4])
        return {
            name: jnp.broadcast_to(x.astype(arrays[name].dtype), arrays[name].shape)
            for name, x in values.items()
            if name in arrays
        }

    full = sample(keys, max(queries, keys))
    if not full:
        return [full]
    return [full, sample(-(-keys // 4) if "bounds" in arrays else keys, _SHORT_SEGMENT)]


def _band(queries: int, keys: int, width: int, room: int) -> Arrays:
    """A causal window of whole blocks that ends at the last key, with `room` bitmaps."""
    rows, columns = bitmaps.block_count(queries), bitmaps.block_count(keys)
    behind = jnp.arange(rows)[:, None] + max(columns - rows, 0) - jnp.arange(columns)[None]
    blocks = jnp.where((behind < 0) | (behind > bitmaps.block_count(width)), bitmaps.EMPTY, bitmaps.FULL)
    causal = jnp.tri(bitmaps.SIZE, dtype=bool)
    pool = jnp.concatenate([bitmaps.EMPTY_AND_FULL, bitmaps.pack(jnp.stack([causal, causal.T]))[None]])
    return {
        "mask_blocks": jnp.where(behind == 0, min(bitmaps.FIRST_PARTIAL, room - 1), blocks),
        "mask_bitmaps": pool[jnp.minimum(jnp.arange(room), bitmaps.FIRST_PARTIAL)],
    }
