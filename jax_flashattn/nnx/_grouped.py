"""A grouped dense layer for Flax NNX."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype, Initializer

from .._core import Implementation, check_implementation
from .._core.arguments import check_counts
from .._layers import grouped_dense
from .._ops.grouped_gemm import Activation, check_activation
from .._ops.grouped_gemm.api import check_quantization
from .._ops.grouped_gemm.operands import Quantization

_KERNEL_INIT = nnx.initializers.lecun_normal()
_BIAS_INIT = nnx.initializers.zeros_init()


def value_of(parameter: Any) -> Any:
    """An array, a `Quantized` or None, whether or not a variable holds it."""
    return parameter.get_value() if isinstance(parameter, nnx.Variable) else parameter


def _grouped_param(initializer: Initializer, *args: Any) -> nnx.Param:
    """`nnx.with_partitioning` boxes its result in a type that cannot pass through `vmap`."""
    boxes = []

    def unboxed(*args: Any) -> jax.Array:
        value = initializer(*args)
        if not isinstance(value, nnx.VariableMetadata):
            return value
        boxes.append(value)
        return value.raw_value

    value = grouped_dense.initialize_groups(unboxed, *args)
    return nnx.Param(dataclasses.replace(boxes[0], raw_value=value) if boxes else value)


class GroupedDense(nnx.Module):
    """One dense layer for each group of consecutive rows, with the bias and the activation fused.

    The parameters are `kernel`, [G, K, N], and `bias`, [G, N]. With a gated activation they are
    [G, K, 2, N] and [G, 2, N], the gate first, and the output still has N features. `kernel` may be set to
    a `Quantized` in blocks of 128 along K and N.

    Args:
        num_groups: G.
        in_features: K.
        out_features: N.
        use_bias: Whether each group has a bias.
        activation: None, "relu", "gelu", "silu", "swiglu" or "geglu".
        dtype: The dtype of the computation; by default that of the input and the parameters together.
            The kernels need bfloat16 or float16.
        param_dtype: The dtype of the parameters.
        kernel_init: Called for each group with a matrix's shape, as `nnx.Linear` calls it. Partitioning
            metadata names the axes of the whole parameter.
        bias_init: Likewise.
        quantization: As in `grouped_matmul`. The parameters stay in `param_dtype`.
        implementation: As in `grouped_matmul`.
        rngs: Draws the parameters.
    """

    def __init__(
        self,
        num_groups: int,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = True,
        activation: Activation = None,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        kernel_init: Initializer = _KERNEL_INIT,
        bias_init: Initializer = _BIAS_INIT,
        quantization: Quantization = None,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_counts(num_groups=num_groups, in_features=in_features, out_features=out_features)
        check_activation(activation)
        check_quantization(quantization)
        check_implementation(implementation)
        self.num_groups = num_groups
        self.in_features = in_features
        self.out_features = out_features
        self.use_bias = use_bias
        self.activation = activation
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.quantization = quantization
        self.implementation = implementation

        outputs = grouped_dense.output_axes(out_features, activation)
        self.kernel = _grouped_param(
            kernel_init, rngs.params(), num_groups, (in_features,), outputs, param_dtype
        )
        self.bias: nnx.Param | None = nnx.data(None)
        if use_bias:
            self.bias = _grouped_param(bias_init, rngs.params(), num_groups, (), outputs, param_dtype)

    def __call__(
        self, x: jax.Array, group_sizes: jax.Array, *, group_offset: jax.Array | int | None = None
    ) -> jax.Array:
        """Applies each group's layer to its rows, and gives [M, N].

        Args:
            x: [M, K], sorted by group.
            group_sizes: int[G], as in `grouped_matmul`.
            group_offset: If given, the layer holds only the G groups that start at this index of a longer
                `group_sizes`.
        """
        return grouped_dense.apply(
            x,
            group_sizes,
            value_of(self.kernel),
            value_of(self.bias),
            activation=self.activation,
            dtype=self.dtype,
            quantization=self.quantization,
            implementation=self.implementation,
            group_offset=group_offset,
        )
