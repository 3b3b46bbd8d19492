"""What our NNX and Linen attention modules share. Imports no Flax."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from . import kv_cache
from .flax_attention import FixedAttention, boolean_mask, flax_attention, merge_options

# (queries or keys [..., T, heads, dim], their positions [T] or [..., T]) -> the same shape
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


def decode(
    cache: kv_cache.Cache, key: jax.Array, value: jax.Array, options: dict[str, Any], mask: Any, rolling: bool
) -> kv_cache.Step:
    """`kv_cache.decode`, for a module that keeps the call's `mask` apart from its other options."""
    if rolling and mask is not None:
        raise ValueError("mask is given; expected None, since a rolling cache's keys change places")
    return kv_cache.decode(cache, key, value, options, rolling)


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

    def counted(x: jax.Array) -> jax.Array:
        steps = jnp.expand_dims(jnp.arange(x.shape[-3], dtype=jnp.int32), range(jnp.ndim(start)))
        return jnp.expand_dims(start, -1) + steps

    query, key = (transform(x, counted(x) if positions is None else positions) for x in (query, key))
    return query, key


def check_ring_positions(
    options: dict[str, Any], transform: QKTransform | None, positions: jax.Array | None
) -> None:
    if options.get("axis_name") is not None and transform is not None and positions is None:
        raise ValueError("input_positions is None; expected this shard's positions, since axis_name is given")
