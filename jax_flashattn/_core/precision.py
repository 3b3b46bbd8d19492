"""The `precision` argument of a matrix product."""

import contextlib
from typing import Any

import jax
from jax import lax


def as_precision(precision: Any) -> lax.PrecisionLike:
    """Any form that `lax.dot` takes, checked and hashable. None stands for `jax.default_matmul_precision`.

    That is read now: the portable paths are traced at lowering, when the caller's context may have ended.
    """
    precision = jax.default_matmul_precision.value if precision is None else precision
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
