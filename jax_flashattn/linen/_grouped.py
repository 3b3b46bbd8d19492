"""A grouped dense layer for Flax Linen."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from flax.typing import Dtype, Initializer

from .._core import Implementation
from .._core.arguments import check_counts
from .._layers import grouped_dense
from .._ops.grouped_gemm import Activation
from .._ops.grouped_gemm.operands import Quantization
from .._ops.quantize.quantized import is_quantized


def grouped_param(
    module: linen.Module,
    name: str,
    initializer: Initializer,
    groups: int,
    inputs: tuple[int, ...],
    outputs: tuple[int, ...],
) -> Any:
    """[groups, *inputs, *outputs]. If the variables hold a `Quantized`, its `outputs` may be one axis."""
    stored = linen.meta.unbox(module.get_variable("params", name))
    if not is_quantized(stored):
        per_group = functools.partial(grouped_dense.initialize_groups, initializer)
        return module.param(name, per_group, groups, inputs, outputs, module.param_dtype)
    shape = (groups, *inputs, *outputs)
    if stored.qvalue.shape not in (shape, (groups, *inputs, math.prod(outputs))):
        raise ValueError(
            f"{'/'.join((*module.path, name))} has shape {stored.qvalue.shape}; expected {shape}"
        )
    return stored


class GroupedDense(linen.Module):
    """One dense layer for each group of consecutive rows, with the bias and the activation fused.

    It has the parameters of `jax_flashattn.nnx.GroupedDense`. Unlike that, it always holds every group in
    `group_sizes`. As in `linen.Dense`, the input's width, K, is read from the first call.

    Attributes:
        num_groups: G.
        features: N, the width of the output.
        use_bias: Whether each group has a bias.
        activation: None, "relu", "gelu", "silu", "swiglu" or "geglu".
        dtype: The dtype of the computation; by default that of the input and the parameters together.
            The kernels need bfloat16 or float16.
        param_dtype: The dtype of the parameters.
        kernel_init: Called for each group with a matrix's shape, as `linen.Dense` calls it.
        bias_init: Called for each group with the shape of its bias.
        quantization: As in `grouped_matmul`. The parameters stay in `param_dtype`.
        implementation: As in `grouped_matmul`.
    """

    num_groups: int
    features: int
    use_bias: bool = True
    activation: Activation = None
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    kernel_init: Initializer = linen.initializers.lecun_normal()
    bias_init: Initializer = linen.initializers.zeros_init()
    implementation: Implementation = None
    quantization: Quantization = dataclasses.field(default=None, kw_only=True)

    @linen.compact
    def __call__(self, x: jax.Array, group_sizes: jax.Array) -> jax.Array:
        """Applies each group's layer to its rows, and gives [M, N].

        Args:
            x: [M, K], sorted by group.
            group_sizes: int[G], as in `grouped_matmul`.
        """
        check_counts(num_groups=self.num_groups, features=self.features)
        outputs = grouped_dense.output_axes(self.features, self.activation)
        kernel = grouped_param(self, "kernel", self.kernel_init, self.num_groups, x.shape[-1:], outputs)
        bias = (
            grouped_param(self, "bias", self.bias_init, self.num_groups, (), outputs)
            if self.use_bias
            else None
        )
        return grouped_dense.apply(
            x,
            group_sizes,
            kernel,
            bias,
            activation=self.activation,
            dtype=self.dtype,
            quantization=self.quantization,
            implementation=self.implementation,
        )
