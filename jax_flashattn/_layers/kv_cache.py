"""The key-value cache of decoding, laid out as Flax's attention modules have it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def append_to_cache(name: str, cache: jax.Array, new: jax.Array, index: jax.Array) -> jax.Array:
    """Writes new [..., T, heads, dim] at `index`. A full cache takes NaN, so that the loss shows."""
    if (
        new.shape[:-3] + new.shape[-2:] != cache.shape[:-3] + cache.shape[-2:]
        or new.shape[-3] > cache.shape[-3]
    ):
        raise ValueError(
            f"the new {name} has shape {new.shape}; expected the cache's, {cache.shape}, or a shorter length"
        )
    new = jnp.where(index + new.shape[-3] > cache.shape[-3], jnp.nan, new.astype(cache.dtype))
    return lax.dynamic_update_slice_in_dim(cache, new, index, cache.ndim - 3)


def decode_options(index: jax.Array, tokens: int, options: dict[str, Any]) -> dict[str, Any]:
    """`options`, for `tokens` new ones at `index` that see the cache's filled part, by default causally."""
    for name in ("query_offset", "key_value_seq_lengths"):
        if options.get(name) is not None:
            raise ValueError(f"{name} is given; expected None, since decoding takes it from the cache index")
    return {"is_causal": True, **options, "query_offset": index, "key_value_seq_lengths": index + tokens}
