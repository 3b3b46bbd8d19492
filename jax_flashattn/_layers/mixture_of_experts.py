"""What the NNX and Linen `MixtureOfExperts` share. Nothing here imports Flax."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from .._core import Arrays, Implementation, check_implementation
from .._core.arguments import as_array, as_counts, as_flag, as_floats, check_counts, describe
from .._core.precision import accumulator_dtype
from .._ops.experts import bounded, decoding
from .._ops.experts.api import check_activation, check_widths
from .._ops.experts.layer import ExpertActivation, activate
from .._ops.experts.sorting import Sorting, localize
from .._ops.grouped_gemm import Activation
from .._ops.grouped_gemm.activations import GATED
from .._ops.grouped_gemm.api import check_quantization
from .._ops.grouped_gemm.operands import Quantization
from .._ops.quantize.quantized import is_quantized
from .expert_parallelism import ExpertLayout, kernel_of
from .grouped_dense import check_unquantized, compute_dtype, kernel_operands, values_of
from .routing import Routing, RoutingRule, count_choices, router_logits

Router = Callable[[jax.Array], jax.Array | tuple[jax.Array, jax.Array]]


class Dense(NamedTuple):
    """The parameters of a submodule."""

    kernel: Any  # Those of `up` and `down` may be `Quantized`.
    bias: jax.Array | None = None


class Parameters(NamedTuple):
    """`router`, or `up` and `down` together, may be modules in place of a `Dense`, and are then called."""

    router: Any  # [D, E], or None if the caller routes
    up: Any  # [E, D, 2, F], or [E, D, F] if not gated
    down: Any  # [E, F, D]
    shared_up: Dense | None  # [D, 2, S], or [D, S] if not gated
    shared_down: Dense | None  # [S, D]
    balancing_bias: jax.Array | None  # [E]


class Mixed(NamedTuple):
    out: jax.Array
    balance_loss: jax.Array
    load: jax.Array  # int32[E]: how many tokens chose each expert


def layout_of(activation: ExpertActivation) -> Activation:
    """The named activation whose parameters have the same axes. A function is given a gate and a value."""
    return "swiglu" if callable(activation) else activation


@dataclasses.dataclass(frozen=True)
class Mixture:
    """What is static in the layer."""

    rule: RoutingRule
    hidden_features: int
    shared_features: int | None
    activation: ExpertActivation
    dtype: DTypeLike | None
    quantization: Quantization
    implementation: Implementation

    def __post_init__(self) -> None:
        check_counts(hidden_features=self.hidden_features)
        if self.shared_features is not None:
            check_counts(shared_features=self.shared_features)
        check_activation(self.activation)
        check_quantization(self.quantization)
        check_implementation(self.implementation)

    def __call__(
        self,
        parameters: Parameters,
        x: jax.Array,
        mask: jax.Array | None,
        own_router: Router | None,
        **mesh_options: Any,
    ) -> Mixed:
        check_unquantized(x)
        up, down = kernel_of(parameters.up), kernel_of(parameters.down)
        layout = ExpertLayout.find(x, values_of(up), **mesh_options)
        if is_quantized(up) or is_quantized(down):
            is_flat = layout_of(self.activation) in GATED and values_of(up).ndim == 3
            layout.check_whole_blocks(self.hidden_features, is_flat)
        layout.check_width("hidden_features", self.hidden_features, values_of(up))
        for name in ("router", "shared_up", "shared_down"):
            if isinstance(layer := getattr(parameters, name), Dense) and is_quantized(layer.kernel):
                raise TypeError(f"{name}.kernel is Quantized; expected that only of up and down")
        if parameters.shared_up and self.shared_features:
            layout.check_width("shared_features", self.shared_features, parameters.shared_up.kernel)
        tokens = {"x": x}
        if mask is not None:
            mask = _checked_mask(mask, x)
            # Padding may hold NaN, which a cotangent of 0 would not keep out of the router's gradient.
            tokens = {"x": jnp.where(mask[..., None], x, 0), "mask": mask}
        if own_router is not None:  # It runs outside `shard_map`, where it may update its own state.
            tokens |= self._checked_choice(own_router(tokens["x"]), x)
        return Mixed(*layout.on_each_device(self._mix, tokens, parameters))

    def _checked_choice(self, result: Any, x: jax.Array) -> Arrays:
        """What a router of the user's own returned, by name."""
        logits_shape, pair_shape = ((*x.shape[:-1], n) for n in (self.rule.num_experts, self.rule.top_k))
        parts = result if isinstance(result, tuple | list) else [result]
        shapes = [getattr(part, "shape", None) for part in parts]
        if shapes == [logits_shape]:
            return {"logits": as_floats("the router's logits", parts[0])}
        if shapes == [pair_shape, pair_shape]:
            experts = as_counts("the router's first result", parts[0])
            return {"experts": experts, "weights": as_floats("the router's second result", parts[1])}
        raise ValueError(
            f"router returned {', '.join(map(describe, parts)):.200}; expected logits of shape "
            f"{logits_shape}, or experts and weights of shape {pair_shape}"
        )

    def _mix(self, layout: ExpertLayout, tokens: Arrays, parameters: Parameters) -> tuple[jax.Array, ...]:
        """The layer on one device's shards."""
        shape = tokens["x"].shape
        tokens = {name: lax.collapse(x[None], 0, len(shape)) for name, x in tokens.items()}
        x, up, down = tokens["x"], parameters.up, parameters.down
        dtype = compute_dtype(self.dtype, x, (up, down))
        routing = self._route(tokens, parameters, dtype, layout.token_axes)

        x, down = layout.share_along_hidden(x.astype(dtype), down)
        pool, experts, weights = map(layout.gather_tokens, (x, routing.experts, routing.weights))
        weights, offset = (
            weights.astype(accumulator_dtype(dtype)),
            layout.first_expert(len(values_of(kernel_of(up)))),
        )
        out = layout.sum_to_owners(self._experts(pool, experts, weights, offset, up, down))
        if parameters.shared_up and parameters.shared_down:
            out += self._shared_expert(x, parameters.shared_up, parameters.shared_down, tokens.get("mask"))
        load = lax.psum(count_choices(routing.experts, self.rule.num_experts), layout.token_axes)
        return lax.psum(out, layout.hidden_axes).reshape(shape), routing.balance_loss, load

    def _route(
        self, tokens: Arrays, parameters: Parameters, dtype: jnp.dtype, mesh_axes: tuple[str, ...]
    ) -> Routing:
        x, mask, router = tokens["x"], tokens.get("mask"), parameters.router
        if "experts" in tokens:
            experts = tokens["experts"] if mask is None else jnp.where(mask[:, None], tokens["experts"], -1)
            return Routing(experts, tokens["weights"], jnp.zeros((), jnp.float32))
        if "logits" in tokens:
            logits = tokens["logits"].astype(jnp.float32)
        elif isinstance(router, Dense):
            logits = router_logits(x, router.kernel, router.bias, dtype)
        else:
            logits = router(x)
        return self.rule.route(logits, parameters.balancing_bias, mask, mesh_axes, self.implementation)

    def _experts(
        self,
        x: jax.Array,
        experts: jax.Array,
        weights: jax.Array,
        offset: jax.Array | int,
        up: Any,
        down: Any,
    ) -> jax.Array:
        here = len(values_of(kernel_of(up)))
        if not isinstance(up, Dense):
            experts, weights = localize(experts, weights, offset, here)
            sorting = Sorting.of(experts, here, implementation=self.implementation)
            rows = sorting.dispatch(x)
            for layer in (up, down):
                rows = layer(rows, sorting.group_sizes, group_offset=None)
            return sorting.combine(rows, weights)
        operands: dict[str, jax.Array] = {}
        for name, layer in (("up", up), ("down", down)):
            kernel = kernel_operands(name, layer.kernel, x.dtype, self.quantization)
            operands |= {key: lax.collapse(array, 2) for key, array in kernel.items()}
            if layer.bias is not None:
                operands[f"{name}_bias"] = lax.collapse(layer.bias, 1).astype(x.dtype)
        check_widths(self.activation, operands["up"], operands["down"])
        operands |= {"x": as_floats("x", x), "weights": weights}
        count, how = self.rule.num_experts, (self.activation, self.implementation)
        if not self.quantization and decoding.serves(operands, count, *how):
            return decoding.apply(operands, experts, offset, *how)
        experts, operands["weights"] = localize(experts, weights, offset, here)
        return bounded.apply(operands, experts, count, *how, self.quantization)

    def _shared_expert(self, x: jax.Array, up: Dense, down: Dense, mask: jax.Array | None) -> jax.Array:
        @jax.checkpoint  # It keeps the pre-activation alone, as the routed experts do.
        def second_half(z: jax.Array, kernel: jax.Array) -> jax.Array:
            return activate(self.activation, z).astype(x.dtype) @ kernel

        out = second_half(x @ lax.collapse(up.kernel, 1).astype(x.dtype), down.kernel.astype(x.dtype))
        return out if mask is None else jnp.where(mask[:, None], out, 0)


def _checked_mask(mask: Any, x: jax.Array) -> jax.Array:
    mask = as_array("mask", mask)
    if mask.dtype != jnp.bool_:
        raise TypeError(f"mask has dtype {mask.dtype}; expected bool, False for padding")
    if mask.shape != x.shape[:-1]:
        raise ValueError(f"mask has shape {mask.shape}; expected {x.shape[:-1]}, the leading axes of x")
    return mask


def check_router(router: object, use_router_bias: bool) -> None:
    if router is not None and not callable(router):
        raise TypeError(f"router is {describe(router):.80}; expected a module or a function")
    if as_flag("use_router_bias", use_router_bias) and router is not None:
        raise ValueError("use_router_bias is True; expected False with a router of your own")


def checked_rate(rate: Any, use_balancing_bias: bool) -> jax.Array | None:
    if rate is None:
        return None
    if not use_balancing_bias:
        raise ValueError(f"balancing_rate is {describe(rate)}; expected None without use_balancing_bias")
    rate = as_array("balancing_rate", rate)
    if rate.ndim:
        raise ValueError(f"balancing_rate has shape {rate.shape}; expected a scalar")
    return rate.astype(jnp.float32)
