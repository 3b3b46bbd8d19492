"""What `llama` and `moe` share: RMSNorm, attention with rotary positions, and the hub's way to store them."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from flax import nnx

from . import _hub_config, _hub_weights
from ._config import ModelConfig, field
from ._layers import Mixer, Runtime, SelfAttention, rotary_frequencies


@dataclasses.dataclass(frozen=True, kw_only=True)
class RotaryConfig(ModelConfig):
    """The base of `LlamaConfig` and `MoEConfig`, which differ only in the feed-forward layer."""

    num_kv_heads: int = field(2, "key and value heads; each serves a group of query heads")
    head_dim: int = field(0, "width of a head; 0 for hidden_size / num_heads", at_least=0)
    qk_norm: bool = field(False, "apply RMSNorm to each head of the queries and keys")
    qkv_bias: bool = field(False, "add biases to the queries, keys and values")
    out_bias: bool = field(False, "add a bias to attention's output")
    sliding_window: int = field(0, "tokens that a query sees, itself included; 0 for all", at_least=0)
    full_attention_layers: str = field("none", "layers without that window, counted from 0, as in 2,5")
    rope_theta: float = field(10000.0, "base of the rotary frequencies")
    rope_factor: float = field(1.0, "Llama 3's scaling divides the low frequencies by this", at_least=1)
    rope_original_length: int = field(8192, "context length before that scaling")
    rope_low_freq_factor: float = field(1.0, "frequencies with fewer turns in that length are scaled in full")
    rope_high_freq_factor: float = field(4.0, "frequencies with more turns in that length are not scaled")
    hub_type: str = field("none", "the hub's model_type to save as; none for this package's own names")
    hub_token_ids: str = field("{}", "the hub's bos_token_id, eos_token_id and pad_token_id, as JSON")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.head_dim:
            self._require_multiple("hidden_size", of="num_heads")
        self._require_multiple("num_heads", of="num_kv_heads")
        if self._head_dim() % 2:
            name = "head_dim" if self.head_dim else "hidden_size / num_heads"
            raise ValueError(f"{name} is {self._head_dim()}; expected an even number, to rotate pairs.")
        self._layers_in("full_attention_layers")
        if self.rope_high_freq_factor <= self.rope_low_freq_factor:
            raise ValueError(
                f"rope_high_freq_factor is {self.rope_high_freq_factor}; expected more than "
                f"rope_low_freq_factor, {self.rope_low_freq_factor}."
            )
        if self.hub_type not in (known := ["none", *_hub_config.types_of(self.model_type)]):
            raise ValueError(f"hub_type is {self.hub_type!r}; expected one of {', '.join(known)}.")
        try:
            valid = json.loads(self.hub_token_ids).keys() <= set(_hub_config.TOKEN_IDS)
        except (ValueError, AttributeError):
            valid = False
        if not valid:
            raise ValueError(
                f"hub_token_ids is {self.hub_token_ids!r}; expected a JSON object with keys among "
                f"{', '.join(_hub_config.TOKEN_IDS)}."
            )

    def _head_dim(self) -> int:
        return self.head_dim or self.hidden_size // self.num_heads

    def _frequencies(self) -> np.ndarray:
        frequencies = rotary_frequencies(self._head_dim(), self.rope_theta)
        turns = frequencies * self.rope_original_length / (2 * np.pi)
        band = [self.rope_low_freq_factor, self.rope_high_freq_factor]
        return frequencies * np.interp(turns, band, [1 / self.rope_factor, 1])

    def _make_norm(self, rngs: nnx.Rngs) -> nnx.Module:
        return nnx.RMSNorm(self.hidden_size, epsilon=self.norm_eps, dtype=jnp.float32, rngs=rngs)

    def _make_mixer(self, layer: int, runtime: Runtime, rngs: nnx.Rngs) -> Mixer:
        windowed = self.sliding_window and layer not in self._layers_in("full_attention_layers")
        mixer = SelfAttention(
            runtime,
            frequencies=self._frequencies(),
            local_window_size=(self.sliding_window - 1, 0) if windowed else None,
            num_heads=self.num_heads,
            num_kv_heads=self.num_kv_heads,
            in_features=self.hidden_size,
            qkv_features=self.num_heads * self._head_dim(),
            use_bias=self.qkv_bias,
            kernel_init=self._initializer(),
            out_kernel_init=self._initializer(residual=True),
            rngs=rngs,
        )
        # Flax's module has one switch for all four biases, and its own norm of q and k is LayerNorm.
        attention = mixer.attention
        attention.out.use_bias = self.out_bias
        bias = nnx.Param(jnp.zeros(self.hidden_size, jnp.float32)) if self.out_bias else None
        attention.out.bias = nnx.data(bias)
        for name in ("query_ln", "key_ln") if self.qk_norm else ():
            norm = nnx.RMSNorm(self._head_dim(), epsilon=self.norm_eps, dtype=jnp.float32, rngs=rngs)
            setattr(attention, name, norm)
        return mixer

    def _for_saving(self) -> Self:
        """With a `hub_type` that can express the other fields, or else with none."""
        if self.hub_type == "none":
            return self
        candidates = [self.hub_type, *_hub_config.types_of(self.model_type)]
        fitting = (name for name in candidates if _hub_config.can_express(name, dataclasses.asdict(self)))
        return dataclasses.replace(self, hub_type=next(fitting, "none"))

    def _to_stored(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        return fields if self.hub_type == "none" else _hub_config.write(self.hub_type, fields)

    @classmethod
    def _from_stored(cls, model_type: str, stored: Mapping[str, Any]) -> Self:
        # "llama" is a name of both ours and the hub's. Only our own form has the field hub_type.
        if model_type not in _hub_config.TYPES or stored.get("hub_type") == "none":
            return super()._from_stored(model_type, stored)
        return cls(**_hub_config.read(model_type, stored))

    def _export_weights(self, weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return weights if self.hub_type == "none" else _hub_weights.to_hub(self, weights)

    def _ignores_stored(self, name: str) -> bool:
        return name.endswith(".rotary_emb.inv_freq") or (
            self.tie_word_embeddings and name == "lm_head.weight"
        )

    def _import_weights(self, stored: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return stored if self.hub_type == "none" else _hub_weights.from_hub(self, stored)
