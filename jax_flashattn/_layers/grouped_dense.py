"""What the NNX and Linen `GroupedDense` share. Nothing here imports Flax."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.typing import DTypeLike

from .._core import Implementation, check_implementation
from .._core.arguments import as_floats
from .._core.precision import as_precision
from .._ops.grouped_gemm import sharding
from .._ops.grouped_gemm.activations import GATED, Activation, check_activation
from .._ops.grouped_gemm.api import group_operands


def output_axes(features: int, activation: Activation) -> tuple[int, ...]:
    """A gate and value get an axis of their own, so that sharding the features keeps pairs whole."""
    return (2, features) if activation in GATED else (features,)


def initialize_groups(
    initializer: Callable[..., Any],
    key: jax.Array,
    num_groups: int,
    inputs: tuple[int, ...],
    outputs: tuple[int, ...],
    dtype: DTypeLike,
) -> Any:
    """[G, *inputs, *outputs], each group drawn as a dense layer's would be, and so with that fan-in."""
    width = math.prod(outputs)

    def one_group(key: jax.Array) -> Any:
        return jax.tree.map(lambda x: x.reshape(*inputs, *outputs), initializer(key, (*inputs, width), dtype))

    return jax.vmap(one_group)(jax.random.split(key, num_groups))


def apply(
    x: jax.Array,
    group_sizes: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    activation: Activation,
    implementation: Implementation,
    group_offset: jax.Array | int | None = None,
) -> jax.Array:
    check_activation(activation)
    check_implementation(implementation)
    if x.ndim != 2 or x.shape[1] != kernel.shape[1]:
        raise ValueError(f"x has shape {x.shape}; expected [rows, {kernel.shape[1]}]")
    operands = {"lhs": as_floats("x", x), "rhs": kernel} | ({} if bias is None else {"bias": bias})
    return sharding.product(
        operands | group_operands(group_sizes, group_offset, len(kernel)),
        activation=activation,
        out_dtype=x.dtype,
        precision=as_precision(),
        implementation=implementation,
    )
