"""What the NNX and Linen `GroupedDense` share. Nothing here imports Flax."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from .._core import Arrays, Implementation, check_implementation
from .._core.arguments import as_floats
from .._core.precision import as_precision
from .._ops.grouped_gemm import sharding
from .._ops.grouped_gemm.activations import GATED, Activation, check_activation
from .._ops.grouped_gemm.api import check_quantization, group_operands
from .._ops.grouped_gemm.operands import BLOCK, Quantization
from .._ops.quantize.quantized import Quantized, as_quantized, is_quantized

Kernel = jax.Array | Quantized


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


def values_of(kernel: Kernel) -> jax.Array:
    """The array that has the kernel's shape and sharding."""
    values: Any = getattr(kernel, "qvalue", kernel)
    return values


def check_unquantized(x: object) -> None:
    if is_quantized(x):
        raise TypeError("the input is Quantized; expected an array, which quantization='fp8' then quantises")


def compute_dtype(dtype: DTypeLike | None, x: jax.Array, parameters: Any) -> jnp.dtype:
    """As in Flax, by default that of the input and the parameters together. Quantised ones do not count."""
    floats = [leaf for leaf in jax.tree.leaves(parameters, is_quantized) if not is_quantized(leaf)]
    return jnp.dtype(dtype or jnp.result_type(x, *floats))


def kernel_operands(name: str, kernel: Kernel, dtype: jnp.dtype, quantization: Quantization) -> Arrays:
    """The kernel under this name, and its scales as <name>_scale."""
    if not is_quantized(kernel):  # Weights that are to be quantised are rounded only once.
        return {name: jnp.asarray(kernel, None if quantization else dtype)}
    label, shape = "kernel" if name == "rhs" else f"{name}.kernel", jnp.shape(values_of(kernel))
    if len(shape) == 4 and shape[-1] % BLOCK:
        raise ValueError(
            f"{label} is Quantized and has shape {shape}; expected a multiple of {BLOCK} in its last axis. "
            "Otherwise reshape it to [G, K, 2N] before you quantise it."
        )
    blocks = (1, BLOCK, 1, BLOCK) if len(shape) == 4 else (1, BLOCK, BLOCK)
    checked = jax.lax.stop_gradient(as_quantized(label, kernel, blocks))
    return {name: checked.qvalue, f"{name}_scale": checked.scale}


def apply(
    x: jax.Array,
    group_sizes: jax.Array,
    kernel: Kernel,
    bias: jax.Array | None,
    *,
    activation: Activation,
    dtype: DTypeLike | None,
    quantization: Quantization,
    implementation: Implementation,
    group_offset: jax.Array | int | None = None,
) -> jax.Array:
    check_activation(activation)
    check_quantization(quantization)
    check_implementation(implementation)
    check_unquantized(x)
    dtype = compute_dtype(dtype, x, (kernel, bias))
    operands = {
        "lhs": as_floats("x", jnp.asarray(x, dtype)),
        **kernel_operands("rhs", kernel, dtype, quantization),
    }
    count, features, *outputs = operands["rhs"].shape
    if x.ndim != 2 or x.shape[1] != features:
        raise ValueError(f"x has shape {x.shape}; expected [rows, {features}]")
    if bias is not None:
        operands["bias"] = jax.lax.collapse(jnp.asarray(bias, dtype), 1, bias.ndim + 1 - len(outputs))
    return sharding.product(
        operands | group_operands(group_sizes, group_offset, count),
        activation=activation,
        out_dtype=operands["lhs"].dtype,
        precision=as_precision(),
        implementation=implementation,
        quantization=quantization,
    )
