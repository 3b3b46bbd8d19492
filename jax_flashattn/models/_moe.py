"""Variant `moe`: RMSNorm, rotary positions, grouped queries and dropless SwiGLU experts."""

import dataclasses

import jax
from flax import nnx

from ..nnx import MixtureOfExperts
from . import _mesh
from ._config import field
from ._layers import Runtime
from ._rotary import RotaryConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class MoEConfig(RotaryConfig):
    """A mixture-of-experts transformer. It also describes the hub's mixtral and qwen3_moe models."""

    model_type = "moe"

    num_experts: int = field(8, "experts in each block")
    top_k: int = field(2, "experts that each token visits")
    expert_hidden_size: int = field(512, "hidden width of an expert")
    normalize_expert_weights: bool = field(True, "scale the weights of a token's experts to sum to 1")
    balance_loss_weight: float = field(0.01, "weight of the router's load-balancing loss", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_k > self.num_experts:
            raise ValueError(f"top_k is {self.top_k}; expected at most num_experts, {self.num_experts}.")

    def _make_feed_forward(self, runtime: Runtime, rngs: nnx.Rngs) -> nnx.Module:
        return RoutedFeedForward(self, runtime, rngs)


class RoutedFeedForward(nnx.Module):
    def __init__(self, config: MoEConfig, runtime: Runtime, rngs: nnx.Rngs) -> None:
        self.balance_loss_weight = config.balance_loss_weight
        self.experts = MixtureOfExperts(
            config.hidden_size,
            config.expert_hidden_size,
            config.num_experts,
            config.top_k,
            normalize_weights=config.normalize_expert_weights,
            dtype=runtime.dtype,
            kernel_init=config._initializer(),
            down_kernel_init=config._initializer(residual=True),
            router_kernel_init=config._initializer(),
            quantization=runtime.quantization,
            implementation=runtime.implementations["grouped_matmul"],
            rngs=rngs,
        )

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        y, balance_loss = self.experts(x, **_mesh.expert_options())
        return y, self.balance_loss_weight * balance_loss
