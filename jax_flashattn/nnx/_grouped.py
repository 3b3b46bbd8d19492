"""Expert layers for Flax NNX."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from flax.typing import Dtype, Initializer

from .._core import Implementation, check_implementation
from .._core.arguments import as_flag, check_counts
from .._layers import grouped_dense
from .._layers.expert_parallelism import ExpertLayout
from .._layers.routing import route
from .._ops.grouped_gemm import Activation, check_activation

_KERNEL_INIT = nnx.initializers.lecun_normal()
_BIAS_INIT = nnx.initializers.zeros_init()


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

    The parameters are `kernel`, [G, K, N], and `bias`, [G, N]. With "swiglu" they are [G, K, 2, N] and
    [G, 2, N], the gate first, and the output still has N features.

    Args:
        num_groups: G.
        in_features: K.
        out_features: N.
        use_bias: Whether each group has a bias.
        activation: None, "relu", "gelu", "silu" or "swiglu".
        dtype: The dtype of the computation; by default that of the input and the parameters together.
            The kernels need bfloat16 or float16.
        param_dtype: The dtype of the parameters.
        kernel_init: Called for each group with a matrix's shape, as `nnx.Linear` calls it. Partitioning
            metadata names the axes of the whole parameter.
        bias_init: Likewise.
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
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_counts(num_groups=num_groups, in_features=in_features, out_features=out_features)
        check_activation(activation)
        check_implementation(implementation)
        self.num_groups = num_groups
        self.in_features = in_features
        self.out_features = out_features
        self.use_bias = use_bias
        self.activation = activation
        self.dtype = dtype
        self.param_dtype = param_dtype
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
        bias = None if self.bias is None else self.bias[...]
        x, kernel, bias = promote_dtype((x, self.kernel[...], bias), dtype=self.dtype)
        return grouped_dense.apply(
            x, group_sizes, kernel, bias, self.activation, self.implementation, group_offset
        )


class MixtureOfExperts(nnx.Module):
    """A dropless layer of SwiGLU experts: every token visits its `top_k` experts, however uneven the load.

    The experts' outputs are weighted by the softmax of their router logits. The submodules are `router`, an
    `nnx.Linear` that computes in float32, and `up` and `down`, both `GroupedDense`.

    Args:
        features: The width of the input and the output.
        hidden_features: The width inside each expert.
        num_experts: How many experts there are.
        top_k: How many of them each token visits.
        normalize_weights: Whether a token's `top_k` weights are scaled to sum to 1. If not, they are its
            probabilities among all the experts.
        use_bias: Whether the experts have biases.
        dtype: The dtype of the experts' computation. The kernels need bfloat16 or float16.
        param_dtype: The dtype of the parameters.
        kernel_init: For `up`, and for `down` unless `down_kernel_init` is given.
        down_kernel_init: For `down`.
        router_kernel_init: For `router`.
        bias_init: For `up`, and for `down` unless `down_bias_init` is given.
        down_bias_init: For `down`.
        implementation: As in `grouped_matmul`.
        rngs: Draws the parameters.
    """

    def __init__(
        self,
        features: int,
        hidden_features: int,
        num_experts: int,
        top_k: int,
        *,
        normalize_weights: bool = True,
        use_bias: bool = False,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        kernel_init: Initializer = _KERNEL_INIT,
        down_kernel_init: Initializer | None = None,
        router_kernel_init: Initializer = _KERNEL_INIT,
        bias_init: Initializer = _BIAS_INIT,
        down_bias_init: Initializer | None = None,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_counts(features=features, hidden_features=hidden_features, num_experts=num_experts, top_k=top_k)
        if top_k > num_experts:
            raise ValueError(f"top_k is {top_k}; expected at most num_experts = {num_experts}")
        self.features = features
        self.hidden_features = hidden_features
        self.num_experts = num_experts
        self.top_k = top_k
        self.normalize_weights = as_flag("normalize_weights", normalize_weights)

        common: dict[str, Any] = {"param_dtype": param_dtype, "rngs": rngs}
        self.router = nnx.Linear(
            features, num_experts, use_bias=False, dtype=jnp.float32, kernel_init=router_kernel_init, **common
        )
        common |= {"use_bias": use_bias, "dtype": dtype, "implementation": implementation}
        self.up = GroupedDense(
            num_experts,
            features,
            hidden_features,
            activation="swiglu",
            kernel_init=kernel_init,
            bias_init=bias_init,
            **common,
        )
        self.down = GroupedDense(
            num_experts,
            hidden_features,
            features,
            kernel_init=down_kernel_init or kernel_init,
            bias_init=down_bias_init or bias_init,
            **common,
        )

    def __call__(
        self, x: jax.Array, *, token_sharding: jax.P | None = None, expert_axis: str | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """Routes each token to its experts, and mixes their outputs.

        Under an Explicit mesh, the two options default to the shardings at hand, and another axis may split
        the hidden width.

        Args:
            x: [..., features].
            token_sharding: On a mesh, how the leading axes of `x` are split.
            expert_axis: The mesh axis that splits the experts.

        Returns:
            The output, in the shape of `x`, and the float32 load-balancing loss, which is 1 for even routing.
        """
        if x.shape[-1:] != (self.features,):
            raise ValueError(f"x has shape {x.shape}; expected [..., {self.features}]")
        layout = ExpertLayout.find(x, self.up.kernel[...], token_sharding, expert_axis)
        return layout.on_each_device(self._mix, x, self.router, self.up, self.down)

    def _mix(
        self, layout: ExpertLayout, x: jax.Array, router: nnx.Linear, up: GroupedDense, down: GroupedDense
    ) -> tuple[jax.Array, jax.Array]:
        tokens = x.reshape(-1, self.features)
        logits = layout.gather_tokens(router(tokens))
        routing = route(logits, self.top_k, self.normalize_weights, layout.token_axes)
        # Narrowed before it is repeated `top_k` times.
        pool, down = layout.share_along_hidden(
            layout.gather_tokens(tokens.astype(up.dtype or tokens.dtype)), down
        )
        rows = routing.dispatch(pool)
        for layer in (up, down):
            rows = layer(rows, routing.group_sizes, group_offset=layout.first_expert(layer.kernel.shape[0]))
        return layout.sum_to_owners(routing.combine(rows)).reshape(x.shape), routing.balance_loss
