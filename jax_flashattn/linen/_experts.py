"""A mixture of experts for Flax Linen."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from flax.typing import Dtype, Initializer

from .._core import Implementation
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
from ._grouped import grouped_param


class _Dense(linen.Module):
    """Holds the parameters of a dense layer, or of one for each of `num_groups`."""

    num_groups: int | None
    param_dtype: Dtype
    kernel_init: Initializer
    bias_init: Initializer | None = None

    @linen.compact
    def __call__(self, features: int, outputs: tuple[int, ...]) -> Dense:
        def param(name: str, initializer: Initializer, inputs: tuple[int, ...]) -> jax.Array:
            def one_layer(key: jax.Array) -> Any:
                flat = initializer(key, (*inputs, math.prod(outputs)), self.param_dtype)
                return jax.tree.map(lambda x: x.reshape(*inputs, *outputs), flat)

            if self.num_groups is None:
                return self.param(name, one_layer)
            return grouped_param(self, name, initializer, self.num_groups, inputs, outputs)

        kernel = param("kernel", self.kernel_init, (features,))
        return Dense(kernel, None if self.bias_init is None else param("bias", self.bias_init, ()))


class MixtureOfExperts(linen.Module):
    """A dropless layer of experts, with the parameters and options of `jax_flashattn.nnx.MixtureOfExperts`.

    As in `linen.Dense`, the input's width is read from the first call. `balancing_bias` is in the collection
    "batch_stats". Linen checks the parameters' shapes, so inside your own `shard_map` they must be whole.
    """

    hidden_features: int
    num_experts: int
    top_k: int
    score_function: ScoreFunction = "softmax"
    normalize_weights: bool = True
    weight_scale: float = 1.0
    expert_groups: int = 1
    top_groups: int | None = None
    use_router_bias: bool = False
    use_balancing_bias: bool = False
    router: Router | None = None
    activation: ExpertActivation = "swiglu"
    shared_features: int | None = None
    use_bias: bool = False
    dtype: Dtype | None = None
    param_dtype: Dtype = jnp.float32
    kernel_init: Initializer = linen.initializers.lecun_normal()
    down_kernel_init: Initializer | None = None
    router_kernel_init: Initializer = linen.initializers.lecun_normal()
    shared_kernel_init: Initializer = linen.initializers.lecun_normal()
    shared_down_kernel_init: Initializer | None = None
    bias_init: Initializer = linen.initializers.zeros_init()
    down_bias_init: Initializer | None = None
    implementation: Implementation = None
    quantization: Quantization = dataclasses.field(default=None, kw_only=True)

    @linen.compact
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
        """Gives the output and the load-balancing loss, as the NNX module's call does.

        With `balancing_rate`, "batch_stats" must be mutable.
        """
        check_router(self.router, self.use_router_bias)
        rate = checked_rate(balancing_rate, self.use_balancing_bias)
        widths = self.hidden_features, self.shared_features
        how = self.quantization, self.implementation
        mixture = Mixture(RoutingRule.of(self), *widths, self.activation, self.dtype, *how)
        bias = None
        if self.use_balancing_bias:
            bias = self.variable("batch_stats", "balancing_bias", jnp.zeros, self.num_experts, jnp.float32)
        out, balance_loss, load = mixture(
            self._parameters(x.shape[-1], None if bias is None else bias.value),
            x,
            mask,
            self.router,
            tokens=token_sharding,
            expert_axis=expert_axis,
            hidden_axis=hidden_axis,
        )
        if bias is not None and rate is not None and not self.is_initializing():
            bias.value = rebalance(bias.value, load, rate)
        return out, balance_loss

    @linen.nowrap
    def _parameters(self, features: int, balancing_bias: jax.Array | None) -> Parameters:
        def dense(name: str, groups: int | None, *initializers: Any) -> _Dense:
            return _Dense(groups, self.param_dtype, *initializers, name=name)

        layout, experts = layout_of(self.activation), self.num_experts
        router = shared_up = shared_down = None
        if self.router is None:
            bias_init = linen.initializers.zeros_init() if self.use_router_bias else None
            router = dense("router", None, self.router_kernel_init, bias_init)(features, (experts,))
        up_bias, down_bias = (
            (self.bias_init, self.down_bias_init or self.bias_init) if self.use_bias else (None, None)
        )
        width = self.hidden_features
        up = dense("up", experts, self.kernel_init, up_bias)(features, output_axes(width, layout))
        down = dense("down", experts, self.down_kernel_init or self.kernel_init, down_bias)(
            width, (features,)
        )
        if self.shared_features is not None:
            width, down_init = self.shared_features, self.shared_down_kernel_init or self.shared_kernel_init
            shared_up = dense("shared_up", None, self.shared_kernel_init)(
                features, output_axes(width, layout)
            )
            shared_down = dense("shared_down", None, down_init)(width, (features,))
        return Parameters(router, up, down, shared_up, shared_down, balancing_bias)
