"""A mixture of experts for Flax NNX."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype, Initializer

from .._core import Implementation
from .._core.arguments import as_flag, as_number, check_counts
from .._layers.grouped_dense import output_axes
from .._layers.mixture_of_experts import (
    Dense,
    Mixture,
    Parameters,
    Router,
    check_router,
    checked_rate,
    layout_of,
)
from .._layers.routing import RoutingRule, ScoreFunction, rebalance
from .._ops.experts.layer import ExpertActivation
from .._ops.grouped_gemm.operands import Quantization
from ._grouped import GroupedDense, value_of

_KERNEL_INIT = nnx.initializers.lecun_normal()
_BIAS_INIT = nnx.initializers.zeros_init()


class MixtureOfExperts(nnx.Module):
    """A dropless layer of experts: every token visits its `top_k` experts, however uneven the load.

    By default the experts are SwiGLU, and their outputs are weighted by the softmax of their router logits.
    The submodules are `router`, an `nnx.Linear` that computes in float32, and `up` and `down`, both
    `GroupedDense`, whose parameters run through `expert_mlp`. Their kernels may be set to `Quantized` ones.

    Args:
        features: The width of the input and the output.
        hidden_features: The width inside each expert.
        num_experts: How many experts there are.
        top_k: How many of them each token visits.
        score_function: "softmax" or "sigmoid": turns a token's logits into the experts' scores.
        normalize_weights: Whether a token's `top_k` weights are its scores divided by their sum, or the
            scores themselves.
        weight_scale: Multiplies the weights after that.
        expert_groups: Splits the experts into this many equal groups of consecutive ones.
        top_groups: If given, a token chooses only within this many groups: those whose two best scores sum
            highest.
        use_router_bias: Whether `router` has a bias.
        use_balancing_bias: Whether there is a `balancing_bias`, a float32 `nnx.BatchStat` of [num_experts].
            It is added to the scores for choosing groups and experts, but not for the weights.
        router: A module or function in place of the linear one. From `x` it gives logits [..., num_experts],
            to which the options above apply, or the experts' ids and their weights, both [..., top_k], which
            are used as they are, with a balance loss of 0.
        activation: As in `expert_mlp`. A function is given a gate and a value of equal width, side by side.
            If the hidden width is split, it sees one device's share, so it must not mix the columns.
        shared_features: If given, the width of one more expert, which every token visits with weight 1. It
            is `shared_up` and `shared_down`, and has no biases.
        use_bias: Whether the routed experts have biases.
        dtype: The dtype of the experts' computation. The kernels need bfloat16 or float16.
        param_dtype: The dtype of the parameters.
        kernel_init: For `up`, and for `down` unless `down_kernel_init` is given.
        down_kernel_init: For `down`.
        router_kernel_init: For `router`.
        shared_kernel_init: For `shared_up`, and for `shared_down` unless `shared_down_kernel_init` is given.
        shared_down_kernel_init: For `shared_down`.
        bias_init: For `up`, and for `down` unless `down_bias_init` is given.
        down_bias_init: For `down`.
        quantization: As in `expert_mlp`, for the routed experts. The parameters stay in `param_dtype`.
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
        score_function: ScoreFunction = "softmax",
        normalize_weights: bool = True,
        weight_scale: float = 1.0,
        expert_groups: int = 1,
        top_groups: int | None = None,
        use_router_bias: bool = False,
        use_balancing_bias: bool = False,
        router: Router | None = None,
        activation: ExpertActivation = "swiglu",
        shared_features: int | None = None,
        use_bias: bool = False,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        kernel_init: Initializer = _KERNEL_INIT,
        down_kernel_init: Initializer | None = None,
        router_kernel_init: Initializer = _KERNEL_INIT,
        shared_kernel_init: Initializer = _KERNEL_INIT,
        shared_down_kernel_init: Initializer | None = None,
        bias_init: Initializer = _BIAS_INIT,
        down_bias_init: Initializer | None = None,
        quantization: Quantization = None,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_counts(features=features)
        check_router(router, use_router_bias)
        self.features = features
        self.hidden_features = hidden_features
        self.num_experts = num_experts
        self.top_k = top_k
        self.score_function = score_function
        self.normalize_weights = as_flag("normalize_weights", normalize_weights)
        self.weight_scale = as_number("weight_scale", weight_scale)
        self.expert_groups = expert_groups
        self.top_groups = top_groups
        self.use_balancing_bias = as_flag("use_balancing_bias", use_balancing_bias)
        self.has_own_router = router is not None
        self.activation = activation
        self.shared_features = shared_features
        # Checks the options before any weight is drawn.
        self._mixture(activation, dtype, quantization, implementation)

        common: dict[str, Any] = {"param_dtype": param_dtype, "rngs": rngs}
        if router is None:
            options: dict[str, Any] = common | {
                "use_bias": use_router_bias,
                "kernel_init": router_kernel_init,
            }
            router = nnx.Linear(features, num_experts, dtype=jnp.float32, **options)
        self.router: Any = router
        common["dtype"] = dtype
        grouped: dict[str, Any] = common | {"use_bias": use_bias, "implementation": implementation}
        grouped["quantization"] = quantization
        self.up = GroupedDense(
            num_experts,
            features,
            hidden_features,
            activation=layout_of(activation),
            kernel_init=kernel_init,
            bias_init=bias_init,
            **grouped,
        )
        self.down = GroupedDense(
            num_experts,
            hidden_features,
            features,
            kernel_init=down_kernel_init or kernel_init,
            bias_init=down_bias_init or bias_init,
            **grouped,
        )
        if shared_features is not None:
            common["use_bias"] = False
            outputs = output_axes(shared_features, layout_of(activation))
            self.shared_up = nnx.LinearGeneral(features, outputs, kernel_init=shared_kernel_init, **common)
            self.shared_down = nnx.Linear(
                shared_features, features, kernel_init=shared_down_kernel_init or shared_kernel_init, **common
            )
        if use_balancing_bias:
            self.balancing_bias = nnx.BatchStat(jnp.zeros(num_experts, jnp.float32))

    def __call__(
        self,
        x: jax.Array,
        *,
        mask: jax.Array | None = None,
        balancing_rate: jax.Array | float | None = None,
        token_sharding: jax.P | None = None,
        expert_axis: str | None = None,
        hidden_axis: str | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """Routes each token to its experts, and mixes their outputs.

        Under an Explicit mesh, the last three options default to the shardings at hand.

        Args:
            x: [..., features].
            mask: bool[...], False for padding. Such a token visits no expert, gives 0, and counts neither
                in the loss nor in the load.
            balancing_rate: If given, the call ends by moving each expert's `balancing_bias` by this much:
                down if it had more tokens than the mean, and up if fewer.
            token_sharding: On a mesh, how the leading axes of `x` are split.
            expert_axis: The mesh axis that splits the experts.
            hidden_axis: The mesh axis that splits each expert's hidden width, the shared one's too.

        Returns:
            The output, in the shape of `x`, and the float32 load-balancing loss, which is 1 for even routing.
        """
        if x.shape[-1:] != (self.features,):
            raise ValueError(f"x has shape {x.shape}; expected [..., {self.features}]")
        rate = checked_rate(balancing_rate, self.use_balancing_bias)
        activation = self.activation
        if not callable(activation):
            activation = getattr(self.up, "activation", activation)
        how = (getattr(self.up, name, None) for name in ("quantization", "implementation"))
        mixture = self._mixture(activation, self.up.dtype, *how)
        out, balance_loss, load = mixture(
            self._parameters(),
            x,
            mask,
            self.router if self.has_own_router else None,
            tokens=token_sharding,
            expert_axis=expert_axis,
            hidden_axis=hidden_axis,
        )
        if rate is not None:
            self.balancing_bias[...] = rebalance(self.balancing_bias[...], load, rate)
        return out, balance_loss

    def _mixture(self, activation: ExpertActivation, dtype: Dtype, *how: Any) -> Mixture:
        widths = self.hidden_features, self.shared_features
        return Mixture(RoutingRule.of(self), *widths, activation, dtype, *how)

    def _parameters(self) -> Parameters:
        """A submodule that the user has replaced, with an adapter for example, is passed whole."""
        router: Any = None if self.has_own_router else self.router
        if type(router) is nnx.Linear and router.dtype == jnp.float32:
            router = _dense(router)
        up: Any = self.up
        down: Any = self.down
        if type(up) is type(down) is GroupedDense and _are_one_mlp(up, down):
            up, down = _dense(up), _dense(down)
        elif callable(self.activation):
            raise ValueError("activation is a function; expected a name, since up or down has been changed")
        shared_up = _dense(self.shared_up) if self.shared_features else None
        shared_down = _dense(self.shared_down) if self.shared_features else None
        bias = self.balancing_bias[...] if self.use_balancing_bias else None
        return Parameters(router, up, down, shared_up, shared_down, bias)


def _dense(layer: Any) -> Dense:
    return Dense(value_of(layer.kernel), value_of(layer.bias))


def _are_one_mlp(up: GroupedDense, down: GroupedDense) -> bool:
    options = ("dtype", "quantization", "implementation")
    return down.activation is None and all(getattr(up, name) == getattr(down, name) for name in options)
