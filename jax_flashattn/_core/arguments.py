"""The argument checks of all operators. Each error names the argument, its value and what was expected."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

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


def as_reals(name: str, x: Any, integers_to: DTypeLike) -> jax.Array:
    """Floats keep their dtype, and integers are converted."""
    x = as_array(name, x)
    if jnp.issubdtype(x.dtype, jnp.integer):
        return x.astype(integers_to)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"{name} has dtype {x.dtype}; expected a floating-point one")
    return x


def as_mask(name: str, x: Any) -> jax.Array:
    x = as_array(name, x)
    if x.dtype != jnp.bool_:
        raise TypeError(
            f"{name} has dtype {x.dtype}; expected bool, True where visible. Pass additive terms as bias"
        )
    return x


def as_key(name: str, x: Any) -> jax.Array:
    """One typed key, from that or from the raw data of one."""
    message = f"{name} is {describe(x)}; expected one key from jax.random.key"
    if not isinstance(x, jax.Array | np.ndarray):
        raise ValueError(message)
    try:
        key = x if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(jnp.asarray(x))
    except TypeError as error:
        raise TypeError(message) from error
    if key.shape:
        raise ValueError(message)
    return jnp.asarray(key)


def check_same_dtype(name: str, x: jax.Array, other_name: str, other: jax.Array) -> None:
    if x.dtype != other.dtype:
        raise TypeError(f"{name} has dtype {x.dtype}; expected {other.dtype}, the dtype of {other_name}")


def shaped(name: str, x: jax.Array, sizes: Mapping[str, int], *allowed: str) -> jax.Array:
    """Checks that `x` has one of the `allowed` shapes, each written as letters of `sizes`, such as "gn"."""
    shapes = {
        f"[{', '.join(axes.upper())}]" if axes else "a scalar": tuple(sizes[axis] for axis in axes)
        for axes in allowed
    }
    if x.shape not in shapes.values():
        expected = " or ".join(f"{axes} = {shape}" for axes, shape in shapes.items())
        raise ValueError(f"{name} has shape {x.shape}; expected {expected}")
    return x


def broadcastable(name: str, x: jax.Array, shape: Sequence[int], axes: str) -> jax.Array:
    """`x` with the rank of `shape`, whose `axes` the error names. Extra axes of 1 are dropped."""
    padded = (1,) * (len(shape) - x.ndim) + x.shape
    extra = len(padded) - len(shape)
    if any(size not in (1, full) for size, full in zip(padded, (*[1] * extra, *shape), strict=True)):
        raise ValueError(
            f"{name} has shape {x.shape}; expected one that broadcasts to {axes} = {tuple(shape)}"
        )
    return x.reshape(padded[extra:])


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


def as_flag(name: str, x: Any) -> bool:
    if not isinstance(static(x), int) or static(x) not in (0, 1):
        raise TypeError(f"{name} is {describe(x)}; expected True or False, not traced")
    return bool(x)


def check_counts(**counts: object) -> None:
    for name, count in counts.items():
        if isinstance(count, bool) or not hasattr(count, "__index__") or count.__index__() < 1:
            raise ValueError(f"{name} is {count!r}; expected a positive integer")


def as_number(name: str, x: Any) -> float:
    """A finite number that is known while tracing."""
    value = static(x)
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{name} is {describe(x)}; expected a number, not traced")
    if not math.isfinite(value) or abs(float(value)) > float(np.finfo(np.float32).max):
        raise ValueError(f"{name} is {value}; expected a number that is finite in float32")
    return float(value)
