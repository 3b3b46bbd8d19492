"""Checks of arguments that all operators share. Each error names one, what came and what was expected."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

FLOATS = (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)
FLOAT_NAMES = "bfloat16, float16, float32 or float64"

_INT32 = np.iinfo(np.int32)


def describe(x: Any) -> str:
    return f"{x.dtype}{list(x.shape)}" if isinstance(x, jax.Array | np.ndarray) else repr(x)


def as_array(name: str, x: Any) -> jax.Array:
    try:
        return jnp.asarray(x)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{name} is {describe(x):.80}; expected an array of numbers") from error


def as_floats(name: str, x: ArrayLike) -> jax.Array:
    x = as_array(name, x)
    if x.dtype not in FLOATS:
        raise TypeError(f"{name} has dtype {x.dtype.name}; expected {FLOAT_NAMES}")
    return x


def shaped(name: str, x: jax.Array, allowed: Mapping[str, tuple[int, ...]]) -> jax.Array:
    if x.shape not in allowed.values():
        expected = " or ".join(f"{axes} = {shape}" for axes, shape in allowed.items())
        raise ValueError(f"{name} has shape {x.shape}; expected {expected}")
    return x


def _integers(name: str, x: Any) -> jax.Array | np.ndarray:
    """Values from the host stay there, since JAX would silently wrap those beyond 32 bits."""
    on_host = not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x))
    array = np.asarray(x) if on_host else as_array(name, x)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} is {describe(x):.80}; expected integers")
    return array


def as_counts(name: str, x: Any) -> jax.Array:
    """Lengths, sizes or offsets as int32. They saturate, so that a huge one does not wrap to a small one."""
    x = _integers(name, x)
    limits = np.iinfo(x.dtype)
    if limits.max > _INT32.max:
        x = x.clip(x.dtype.type(max(limits.min, _INT32.min)), x.dtype.type(_INT32.max))
    return jnp.asarray(x.astype(np.int32))


def as_ids(name: str, x: Any) -> jax.Array:
    """Labels as int32, with no two made equal. A JAX array of 64 bits may be traced, and stays that wide."""
    x = _integers(name, x)
    if x.dtype.itemsize > 4 and isinstance(x, jax.Array):
        return x.astype(np.int64)
    if x.dtype.itemsize > 4 and (x != x.astype(np.int32)).any():
        raise ValueError(f"{name} ranges from {x.min()} to {x.max()}; expected values that fit in int32")
    return jnp.asarray(x.astype(np.int32))


def static(x: Any) -> Any:
    """The Python value of a scalar array that is not traced; anything else as it is."""
    is_array = isinstance(x, np.generic | np.ndarray | jax.Array) and not isinstance(x, jax.core.Tracer)
    return x.item() if is_array and x.ndim == 0 else x


def as_number(name: str, x: Any) -> float:
    """A finite number that is known while tracing."""
    value = static(x)
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{name} is {describe(x)}; expected a number, not traced")
    if not math.isfinite(value) or abs(float(value)) > float(np.finfo(np.float32).max):
        raise ValueError(f"{name} is {value}; expected a number that is finite in float32")
    return float(value)
