"""Checks on what the user passed. Each error names the argument, what came and what was expected."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._core.arguments import as_array, as_counts, as_ids, as_number, describe, static
from .problem import MAX_DISTANCE


def query_key_value(query: Any, key: Any, value: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    query, key, value = as_array("query", query), as_array("key", key), as_array("value", value)
    if query.dtype not in (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64):
        raise TypeError(f"query has dtype {query.dtype}; expected bfloat16, float16, float32 or float64")
    for name, x in (("query", query), ("key", key), ("value", value)):
        if x.ndim < 3 or 0 in x.shape[-2:]:
            raise ValueError(
                f"{name} has shape {x.shape}; expected [..., length, heads, dim] with heads and dim above 0"
            )
        if x.dtype != query.dtype:
            raise TypeError(f"{name} has dtype {x.dtype}; expected the query's, {query.dtype}")
        if x.shape[:-3] != query.shape[:-3]:
            raise ValueError(
                f"{name} has batch axes {x.shape[:-3]}; expected the query's, {query.shape[:-3]}"
            )
    if key.shape[-1] != query.shape[-1]:
        raise ValueError(f"key has head dimension {key.shape[-1]}; expected the query's, {query.shape[-1]}")
    if value.shape[-3:-1] != key.shape[-3:-1]:
        raise ValueError(
            f"value has length and heads {value.shape[-3:-1]}; expected the key's, {key.shape[-3:-1]}"
        )
    if query.shape[-2] % key.shape[-2]:
        raise ValueError(
            f"query has {query.shape[-2]} heads; expected a multiple of the key's {key.shape[-2]}"
        )
    return query, key, value


def broadcastable(name: str, x: jax.Array, shape: Sequence[int], axes: str) -> jax.Array:
    """`x` with the rank of `shape`. As in jax.nn, an unbatched call may still give it a batch axis of 1."""
    padded = (1,) * (len(shape) - x.ndim) + x.shape
    extra = len(padded) - len(shape)
    if any(size not in (1, full) for size, full in zip(padded, (*[1] * extra, *shape), strict=True)):
        raise ValueError(
            f"{name} has shape {x.shape}; expected one that broadcasts to {axes} = {tuple(shape)}"
        )
    return x.reshape(padded[extra:])


def mask(x: Any, shape: Sequence[int]) -> jax.Array:
    x = as_array("mask", x)
    if x.dtype != jnp.bool_:
        raise TypeError(
            f"mask has dtype {x.dtype}; expected bool, True where visible. Pass additive terms as bias"
        )
    return broadcastable("mask", x, shape, "[..., heads, queries, keys]")


def real(name: str, x: Any, shape: Sequence[int], axes: str) -> jax.Array:
    x = as_array(name, x)
    if jnp.issubdtype(x.dtype, jnp.integer):
        x = x.astype(jnp.float32)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"{name} has dtype {x.dtype}; expected a floating-point one")
    return broadcastable(name, x, shape, axes)


def positions(name: str, x: Any, batch: Sequence[int]) -> jax.Array:
    """Lengths or offsets, one for each batch entry, saturated to int32."""
    return broadcastable(name, as_counts(name, x), batch, "the batch axes")


def segment_ids(name: str, x: Any, batch: Sequence[int], length: int) -> jax.Array:
    x = as_ids(name, x)
    if x.shape[-1:] != (length,):
        raise ValueError(f"{name} has shape {x.shape}; expected [..., length] = {(*batch, length)}")
    return broadcastable(name, x, (*batch, length), "[..., length]")


def flag(name: str, x: Any) -> bool:
    if not isinstance(static(x), int) or static(x) not in (0, 1):
        raise TypeError(f"{name} is {describe(x)}; expected True or False, not traced")
    return bool(x)


def window(size: Any, is_causal: Any) -> tuple[int | None, int | None]:
    """How far a query sees to its left and to its right. None is an open side."""
    sides = [static(side) for side in (size if isinstance(size, tuple | list) else (size, size))]
    expected = "expected a non-negative int, or a (left, right) pair of them with None for an open side"
    if len(sides) != 2 or any(side is not None and type(side) is not int for side in sides):
        raise TypeError(f"local_window_size is {describe(size)}; {expected}, not traced")
    if any(side is not None and side < 0 for side in sides):
        raise ValueError(f"local_window_size is {size}; {expected}")
    left, right = (None if side is None else min(side, MAX_DISTANCE) for side in sides)
    return left, 0 if flag("is_causal", is_causal) else right


def soft_cap(x: Any) -> float | None:
    if x is None:
        return None
    if not np.float32(cap := as_number("logits_soft_cap", x)) > 0:
        raise ValueError(f"logits_soft_cap is {x}; expected a positive number, or None for no cap")
    return cap


def dropout_rate(x: Any) -> float:
    if not 0 <= np.float32(rate := as_number("dropout_rate", x)) < 1:
        raise ValueError(f"dropout_rate is {x}; expected at least 0 and below 1")
    return rate


def dropout_rng(x: Any) -> jax.Array:
    expected = "expected one key from jax.random.key, since dropout_rate is above 0"
    if not isinstance(x, jax.Array | np.ndarray):
        raise ValueError(f"dropout_rng is {x!r}; {expected}")
    try:
        key = x if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(jnp.asarray(x))
    except TypeError as error:
        raise TypeError(f"dropout_rng is {describe(x)}; {expected}") from error
    if key.shape:
        raise ValueError(f"dropout_rng is {describe(x)}; {expected}")
    return jnp.asarray(key)
