"""What our NNX and Linen attention modules share. Imports no Flax."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .flax import FixedAttention, boolean_mask, flax_attention, merge_options

# (queries or keys [..., T, heads, dim], their positions [T]) -> the same shape
QKTransform = Callable[[jax.Array, jax.Array], jax.Array]


def with_bound_options(
    attention_fn: Callable[..., Any], stock: Callable[..., Any], options: dict[str, Any]
) -> dict[str, Any]:
    """A module's `options`, and those bound into its `attention_fn`, which must be ours or Flax's default."""
    if attention_fn is stock:
        return options
    positional = getattr(attention_fn, "args", ())
    if getattr(attention_fn, "func", attention_fn) is not flax_attention or positional:
        raise ValueError(
            f"attention_fn is {attention_fn!r}; expected jax_flashattn.flax_attention, a result of "
            "make_flax_attention, or a functools.partial that binds keywords of flax_attention. Flax's own "
            "module takes any other."
        )
    if isinstance(attention_fn, FixedAttention):
        return merge_options(attention_fn.keywords, options)
    return getattr(attention_fn, "keywords", {}) | options


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, options: dict[str, Any], **flax_keywords: Any
) -> jax.Array:
    """`flax_attention` with `options`, which win over the keywords that Flax's own module would pass."""
    # Our modules pass positions as options, so their mask must not be taken for that of Flax's decoding.
    flax_keywords["mask"] = boolean_mask(flax_keywords["mask"])
    return flax_attention(query, key, value, **merge_options(options, flax_keywords))


def default_inputs(inputs_q: jax.Array, inputs_k: Any, inputs_v: Any) -> tuple[jax.Array, jax.Array]:
    """Keys default to the queries' inputs, and values to the keys'."""
    if inputs_k is None and inputs_v is not None:
        raise ValueError("inputs_k is None; expected an array, since inputs_v is given")
    inputs_k = inputs_q if inputs_k is None else inputs_k
    return inputs_k, inputs_k if inputs_v is None else inputs_v


def transform_query_key(
    transform: QKTransform | None, query: jax.Array, key: jax.Array, start: Any, positions: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Applies `transform` at `positions`, which default to counting from `start`."""
    if transform is None:
        if positions is not None:
            raise ValueError("qk_transform is None; expected a function, since only it reads input_positions")
        return query, key
    query, key = (
        transform(x, start + jnp.arange(x.shape[-3], dtype=jnp.int32) if positions is None else positions)
        for x in (query, key)
    )
    return query, key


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


def check_ring_positions(
    options: dict[str, Any], transform: QKTransform | None, positions: jax.Array | None
) -> None:
    if options.get("axis_name") is not None and transform is not None and positions is None:
        raise ValueError("input_positions is None; expected this shard's positions, since axis_name is given")


def decode_options(index: jax.Array, tokens: int, options: dict[str, Any]) -> dict[str, Any]:
    """`options`, for `tokens` new ones at `index` that see the cache's filled part, by default causally."""
    for name in ("query_offset", "key_value_seq_lengths"):
        if options.get(name) is not None:
            raise ValueError(f"{name} is given; expected None, since decoding takes it from the cache index")
    return {"is_causal": True, **options, "query_offset": index, "key_value_seq_lengths": index + tokens}
