"""Variant `llama`: RMSNorm, rotary positions, grouped queries and a SwiGLU MLP."""

import dataclasses

from flax import nnx

from ._config import field
from ._layers import Runtime, SwiGLU
from ._rotary import RotaryConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaConfig(RotaryConfig):
    """A dense transformer. It also describes the hub's llama, mistral, qwen2 and qwen3 models."""

    model_type = "llama"

    intermediate_size: int = field(1408, "hidden width of the MLP")
    mlp_bias: bool = field(False, "add biases in the MLP")
    hub_type: str = field("llama", "the hub's model_type to save as; none for this package's own names")

    def _make_feed_forward(self, runtime: Runtime, rngs: nnx.Rngs) -> nnx.Module:
        return SwiGLU(
            self.hidden_size,
            self.intermediate_size,
            use_bias=self.mlp_bias,
            dtype=runtime.dtype,
            kernel_init=self._initializer(),
            down_kernel_init=self._initializer(residual=True),
            rngs=rngs,
        )
