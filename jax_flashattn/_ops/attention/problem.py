"""An attention problem as the primitives see it: static `Options`, and arrays by name.

With h key heads and g query heads for each, every array starts with the same axes [..., h], so that XLA can
split batch and heads. Only query, key and value are always there.

    query, out                           [..., h, g, t, d] and [..., h, g, t, e]
    key, value                           [..., h, s, d] and [..., h, s, e]
    row_max, row_sum                     [..., h, g, t]: a row's probabilities are exp(logit - max) / sum
    lse                                  [..., h, g, t], the log-sum-exp, max + log(sum)
    bias, mask                           [..., h, g, t, s], where any axis may be 1
    bounds                               [..., h, 3]: query length, key length, query offset
    query_segments, key_segments         [..., h, t] and [..., h, s]
    scales                               [..., h], in place of `Options.scale`
    alibi_slopes, sinks                  [..., h, g]
    dropout_rows, dropout_columns        [..., h, g, t] and [..., h, s]

A gradient is named d_<array>. The backward pass reads max and sum, not lse, in which a max of -1e9 swallows
the sum. Both are finite: a row with no visible key has a sum of 0.
"""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

Arrays = Mapping[str, jax.Array]

# Windows and offsets are clamped to this, so that the sum of two fits in an int32.
MAX_DISTANCE = 2**30 - 1


@dataclasses.dataclass(frozen=True)
class Options:
    scale: float = 1.0
    window_left: int | None = None  # None is an open side
    window_right: int | None = None  # 0 is causal
    soft_cap: float | None = None
    dropout_rate: float = 0.0
    reproducible: bool = False
    precision: str | None = None  # jax.default_matmul_precision at the call, which lowering may outlive


def accumulator_dtype(dtype: DTypeLike) -> jnp.dtype:
    return jnp.dtype(jnp.float64 if jnp.dtype(dtype) == jnp.float64 else jnp.float32)


def bias_gradient_shape(arrays: Arrays, summed_axes: tuple[int, ...]) -> tuple[int, ...]:
    """The logits' shape with 1 on `summed_axes`, which count from the end so that vmap leaves them valid."""
    shape = (*arrays["query"].shape[:-1], arrays["key"].shape[-2])
    return tuple(1 if axis - len(shape) in summed_axes else size for axis, size in enumerate(shape))
