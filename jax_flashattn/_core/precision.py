"""The precision of the matrix products, and the dtype that they accumulate in."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike


def accumulator_dtype(dtype: DTypeLike) -> jnp.dtype:
    return jnp.dtype(jnp.float64 if jnp.dtype(dtype) == jnp.float64 else jnp.float32)


def as_precision(precision: Any = None, *, default: str | None = None) -> lax.PrecisionLike:
    """Any form that `lax.dot` takes, checked and hashable, for an operator to keep in its params.

    None stands for `jax.default_matmul_precision`, or for `default` if that is not set. The setting is read
    now, because the portable paths are traced at lowering, when the caller's context may have ended.
    """
    if precision is None:
        precision = jax.default_matmul_precision.value or default
    if precision is None or isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return precision
    if isinstance(precision, str) and precision in lax.DotAlgorithmPreset.__members__:
        return lax.DotAlgorithmPreset[precision]
    pair = precision if isinstance(precision, tuple | list) else (precision, precision)
    if all(isinstance(each, str | lax.Precision) for each in pair):
        with contextlib.suppress(ValueError):
            left, right = map(lax.Precision, pair)
            return left, right
    raise ValueError(
        f"precision is {precision!r}; expected a lax.Precision or its name, such as 'highest', a pair of "
        "those, a lax.DotAlgorithmPreset or its name, or a lax.DotAlgorithm"
    )


def precision_scope(precision: Any) -> contextlib.AbstractContextManager[Any]:
    """Sets `jax.default_matmul_precision`, unless `precision` is None. Of a pair, the higher one is set."""
    if precision is None:
        return contextlib.nullcontext()
    if isinstance(precision, tuple | list):
        precision = max(map(lax.Precision, precision), key=lambda x: x.value)
    checked = as_precision(precision)
    if isinstance(checked, lax.DotAlgorithmPreset):
        return jax.default_matmul_precision(checked.name)
    if isinstance(checked, lax.DotAlgorithm) or not isinstance(checked, tuple):
        raise ValueError(
            f"precision is {precision!r}; expected a lax.Precision, a DotAlgorithmPreset or a name"
        )
    return jax.default_matmul_precision(lax.Precision(checked[0]).name.lower())
