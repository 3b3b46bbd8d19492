"""Variants `kda`, `nkda`, `skda` and `snkda`. They differ only in how beta and g are made.

                             unit q and k    beta divided by |k|^2
logits from the input        kda             nkda
logits from the surprise     skda            snkda
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from .._ops.kda.convolution import unit
from ..nnx import KimiDeltaAttention
from ..nnx._kda import MakeLinear
from . import _mesh
from ._config import ModelConfig, field
from ._layers import Decoding, Mixer, Runtime, SelfAttention, SwiGLU, rotary_frequencies


@dataclasses.dataclass(frozen=True, kw_only=True)
class KDAConfig(ModelConfig):
    """Kimi Delta Attention with a SwiGLU MLP."""

    model_type = "kda"

    conv_size: int = field(4, "tokens that the convolution of q, k and v spans; 0 for none", at_least=0)
    allow_neg_eigval: bool = field(False, "let beta reach 2 rather than 1")
    hidden_ratio: int = field(4, "size of the SwiGLU MLP, as that of a plain one so many times as wide")
    attention_layers: str = field("none", "layers with softmax attention instead, counted from 0, as in 2,5")
    rope_theta: float = field(10000.0, "base of those layers' rotary frequencies; 0 for none", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_multiple("hidden_size", of="num_heads")
        head_dim = self.hidden_size // self.num_heads
        if self._layers_in("attention_layers") and self.rope_theta and head_dim % 2:
            raise ValueError(
                f"hidden_size / num_heads is {head_dim}; expected an even number, to rotate pairs."
            )

    def _make_norm(self, rngs: nnx.Rngs) -> nnx.Module:
        return nnx.RMSNorm(self.hidden_size, epsilon=self.norm_eps, dtype=jnp.float32, rngs=rngs)

    def _make_mixer(self, layer: int, runtime: Runtime, rngs: nnx.Rngs) -> Mixer:
        options: dict[str, Any] = {
            "num_heads": self.num_heads,
            "in_features": self.hidden_size,
            "kernel_init": self._initializer(),
            "out_kernel_init": self._initializer(residual=True),
            "rngs": rngs,
        }
        if layer in self._layers_in("attention_layers"):
            head_dim = self.hidden_size // self.num_heads
            frequencies = rotary_frequencies(head_dim, self.rope_theta) if self.rope_theta else None
            return SelfAttention(runtime, frequencies=frequencies, use_bias=False, **options)
        delta_attention = self._make_delta_attention(
            conv_size=self.conv_size,
            allow_neg_eigval=self.allow_neg_eigval,
            norm_eps=self.norm_eps,
            dtype=runtime.dtype,
            implementation=runtime.implementations["kda"],
            **options,
        )
        return DeltaMixer(delta_attention)

    def _make_delta_attention(self, **options: Any) -> KimiDeltaAttention:
        return KimiDeltaAttention(**options)

    def _make_feed_forward(self, runtime: Runtime, rngs: nnx.Rngs) -> nnx.Module:
        # Three matrices with as many weights as a plain MLP's two, rounded up to suit tensor cores.
        width = 64 * math.ceil(2 * self.hidden_ratio * self.hidden_size / (3 * 64))
        return SwiGLU(
            self.hidden_size,
            width,
            use_bias=False,
            dtype=runtime.dtype,
            kernel_init=self._initializer(),
            down_kernel_init=self._initializer(residual=True),
            rngs=rngs,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class NKDAConfig(KDAConfig):
    """Normalized KDA: q and k keep their lengths, and beta is divided by the key's squared norm."""

    model_type = "nkda"

    use_qk_l2norm: bool = field(False, "normalise q and k as well, which gives kda back")
    beta_norm_eps: float = field(1e-6, "the least squared norm that beta is divided by")

    def _make_delta_attention(self, **options: Any) -> KimiDeltaAttention:
        return NormalizedAttention(self.use_qk_l2norm, self.beta_norm_eps, **options)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SKDAConfig(KDAConfig):
    """Surprise-aware KDA: a small MLP makes beta and g from how surprising each token is."""

    model_type = "skda"

    use_qk_l2norm: bool = field(True, "normalise q and k")
    surprise_gate_logit_normalizer: float = field(1.0, "divides the amplitude of the decay's logits")
    surprise_stat_eps: float = field(1e-6, "epsilon of the norms among the features")
    surprise_mlp_hidden_dim: int = field(32, "width of the gates' MLP")
    surprise_head_embed_dim: int = field(4, "features that tell the heads apart")
    surprise_trainable_head_embed: bool = field(False, "train those features")
    surprise_uncertainty_bins: int = field(64, "logits whose entropy is a feature", at_least=2)
    surprise_include_margin: bool = field(False, "add the gap between the two largest logits as a feature")

    def _make_delta_attention(self, **options: Any) -> KimiDeltaAttention:
        return SurpriseAttention(self, None, **options)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SNKDAConfig(SKDAConfig):
    """The gates of `skda` with the step of `nkda`."""

    model_type = "snkda"

    use_qk_l2norm: bool = field(False, "normalise q and k; needs use_beta_norm off")
    use_beta_norm: bool = field(True, "divide beta by the key's squared norm")
    beta_norm_eps: float = field(1e-6, "the least squared norm that beta is divided by")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.use_qk_l2norm and self.use_beta_norm:
            raise ValueError("use_qk_l2norm and use_beta_norm are both True; expected at most one of them.")

    def _make_delta_attention(self, **options: Any) -> KimiDeltaAttention:
        return SurpriseAttention(self, self.beta_norm_eps if self.use_beta_norm else None, **options)


class NormalizedAttention(KimiDeltaAttention):
    """Bounds the step by unit keys, by dividing beta (unless `beta_norm_eps` is None), or by both."""

    _unit_qk = False

    def __init__(self, use_qk_l2norm: bool, beta_norm_eps: float | None, **options: Any) -> None:
        super().__init__(**options)
        self.use_qk_l2norm = use_qk_l2norm
        self.beta_norm_eps = beta_norm_eps

    def _bound_step(
        self, q: jax.Array, k: jax.Array, beta: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        if self.use_qk_l2norm:
            q, k = unit(q), unit(k)
        if self.beta_norm_eps is not None:  # By the key that the operator gets, or the step could pass 2.
            beta /= jnp.maximum(jnp.sum(k * k, -1), self.beta_norm_eps)
        return q, k, beta


class SurpriseAttention(NormalizedAttention):
    """The error of a learned map from k to v stands in for that of the state, which gates may not read."""

    def __init__(self, config: SKDAConfig, beta_norm_eps: float | None, **options: Any) -> None:
        self.config = config
        super().__init__(config.use_qk_l2norm, beta_norm_eps, **options)

    def _make_gates(self, linear: MakeLinear, rngs: nnx.Rngs) -> None:
        config, width = self.config, self.config.surprise_mlp_hidden_dim
        self.proxy = linear(self.head_dim, self.head_dim, dtype=jnp.float32)
        self.uncertainty = linear(self.in_features, config.surprise_uncertainty_bins)
        shape = (self.num_heads, config.surprise_head_embed_dim)
        self.head_features = nnx.Param(jax.random.normal(rngs.params(), shape, jnp.float32))
        inputs = 4 + config.surprise_include_margin + config.surprise_head_embed_dim
        # Scaled by their fan-in: three narrow layers at initializer_range would pass on next to nothing.
        self.gate_in = nnx.Linear(inputs, width, dtype=jnp.float32, rngs=rngs)
        self.gate_hidden = nnx.Linear(width, width, dtype=jnp.float32, rngs=rngs)
        self.gate_out = linear(width, 2, use_bias=True, dtype=jnp.float32)

    def _gate_logits(
        self, x: jax.Array, k: jax.Array, v: jax.Array, positions: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        config = self.config

        def norm(a: jax.Array) -> jax.Array:
            return jnp.sqrt(jnp.sum(a * a, -1, keepdims=True) + config.surprise_stat_eps)

        log_p = jax.nn.log_softmax(self.uncertainty(x).astype(jnp.float32))[:, :, None]  # [B, T, 1, bins]
        features = [jnp.log1p(norm(self.proxy(k) - v)), -jnp.sum(jnp.exp(log_p) * log_p, -1, keepdims=True)]
        if config.surprise_include_margin:
            top = jax.lax.top_k(log_p, 2)[0]
            features.append(jax.nn.sigmoid(top[..., :1] - top[..., 1:]))
        heads = self.head_features[...].astype(jnp.float32)
        features += [
            jnp.log1p(norm(k)),
            positions.astype(jnp.float32)[:, :, None, None] / (config.max_position_embeddings - 1),
            heads if config.surprise_trainable_head_embed else jax.lax.stop_gradient(heads),
        ]
        inputs = jnp.concatenate([jnp.broadcast_to(f, (*k.shape[:3], f.shape[-1])) for f in features], -1)
        logits = self.gate_out(jax.nn.silu(self.gate_hidden(jax.nn.silu(self.gate_in(inputs)))))
        amplitude = logits[..., 1:] / config.surprise_gate_logit_normalizer
        return amplitude * k / norm(k), logits[..., 0]


class DeltaMixer(Mixer):
    def __init__(self, delta_attention: KimiDeltaAttention) -> None:
        self.kda = delta_attention

    def __call__(self, x: jax.Array, segment_ids: jax.Array | None, decode: Decoding | None) -> jax.Array:
        if decode is None and _mesh.splits("sequence") and _mesh.divides(x):

            def on_shard(kda: KimiDeltaAttention, x: jax.Array, segment_ids: jax.Array | None) -> jax.Array:
                return kda(x, segment_ids=segment_ids, axis_name="sequence")

            return _mesh.on_each_device(on_shard, self.kda, x, segment_ids)
        if decode is None or decode.lengths is None:
            return self.kda(x, segment_ids=segment_ids, decode=decode is not None)
        # The padding moves in front of each row, as zeros. Those give q = k = v = 0, which leaves the state
        # and the convolution as they start. The row's index starts below 0, so its first token is at 0.
        padding = x.shape[1] - decode.lengths
        roll = jax.vmap(functools.partial(jnp.roll, axis=0))
        is_text = jnp.arange(x.shape[1], dtype=jnp.int32) >= padding[:, None]
        self.kda.cache_index = nnx.Cache(-padding[:, None])
        return roll(self.kda(jnp.where(is_text[..., None], roll(x, padding), 0), decode=True), -padding)

    def init_cache(self, batch_size: int, max_length: int) -> None:
        self.kda.init_cache((batch_size, max_length, self.kda.in_features))
