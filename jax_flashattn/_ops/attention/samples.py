"""The lengths and segment ids on which `autotune` times attention, since it cannot know the real ones."""

from typing import Any

import jax.numpy as jnp

from ..._core import Arrays

_SHORT_SEGMENT = 256


def full_and_short(arrays: Arrays, **_: Any) -> list[Arrays]:
    """Rows that are one full sequence, and rows of a quarter the length with many segments."""
    queries, keys = arrays["query"].shape[-2], arrays["key"].shape[-2]

    def sample(key_length: int, segment_length: int) -> Arrays:
        query_length = queries if keys < queries else min(queries, key_length)
        offset = max(key_length - query_length, 0)
        values = {
            "bounds": jnp.array([query_length, key_length, offset]),
            "query_segments": (offset + jnp.arange(queries)) // segment_length,
            "key_segments": jnp.arange(keys) // segment_length,
        }
        return {
            name: jnp.broadcast_to(x.astype(arrays[name].dtype), arrays[name].shape)
            for name, x in values.items()
            if name in arrays
        }

    full = sample(keys, max(queries, keys))
    if not full:
        return [full]
    return [full, sample(-(-keys // 4) if "bounds" in arrays else keys, _SHORT_SEGMENT)]
