"""Flax Linen's `MultiHeadDotProductAttention` on flash attention."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from .._layers import attention_modules as shared
from .._layers import kv_cache
from .._layers.flax_attention import given
from .._ops.attention.api import AttentionImplementation, Window
from .._ops.attention.block_mask import BlockMask


class MultiHeadDotProductAttention(nn.MultiHeadDotProductAttention):
    """A drop-in for `flax.linen.MultiHeadDotProductAttention`, with its attributes, parameters and cache.

    As in Flax it computes in float32 by default; the kernels need `dtype=jnp.bfloat16` or `jnp.float16`.
    `attention_fn` may only be `flax_attention`, perhaps with options bound by `make_flax_attention` or
    `functools.partial`.

    Attributes:
        is_causal: The default for calls.
        local_window_size: The default for calls.
        implementation: As for `dot_product_attention`.
        index_per_row: Give the cache an index for each row, so that rows of different lengths decode
            together. A call's `query_seq_lengths` then says how many of each row's tokens count.
        rolling_cache: Keep only the keys of `local_window_size` in the cache, which then never fills.
    """

    is_causal: bool | None = None
    local_window_size: Window = None
    implementation: AttentionImplementation = None
    index_per_row: bool = False
    rolling_cache: bool = False

    @nn.compact
    def __call__(  # type: ignore[override]
        self,
        inputs_q: jax.Array,
        inputs_k: jax.Array | None = None,
        inputs_v: jax.Array | None = None,
        *,
        inputs_kv: jax.Array | None = None,
        mask: jax.Array | BlockMask | None = None,
        deterministic: bool | None = None,
        dropout_rng: jax.Array | None = None,
        sow_weights: bool = False,
        is_causal: bool | None = None,
        local_window_size: Window = None,
        segment_ids: jax.Array | None = None,
        qk_transform: shared.QKTransform | None = None,
        input_positions: jax.Array | None = None,
        **options: Any,
    ) -> jax.Array:
        """Attends from `inputs_q` to `inputs_k` and `inputs_v`, and gives [..., T, out_features].

        With `decode`, the T tokens are appended to the cache and attend to its filled part: causally, unless
        `is_causal` is False. Unlike in Flax, T may be above 1.

        Args:
            inputs_q: [..., T, features].
            inputs_k: [..., S, features]; by default `inputs_q`.
            inputs_v: [..., S, features]; by default `inputs_k`.
            inputs_kv: Flax's older way to pass one array as both.
            mask: Visible where it is not 0. Broadcasts to [..., heads, T, S]. Or a `BlockMask`.
            deterministic: Turns dropout off; by default as the module says.
            dropout_rng: The key for dropout; by default one from the "dropout" stream.
            sow_weights: Must be False, since the attention weights never exist.
            is_causal: As for `dot_product_attention`.
            local_window_size: Likewise.
            segment_ids: Likewise.
            qk_transform: Called as `qk_transform(x, positions)` on the queries and on the keys,
                [..., T, heads, dim], before the cache: the place for rotary positions.
            input_positions: The positions for `qk_transform`. By default int32[T], from the cache index or 0;
                int32[..., T] when decoding with `index_per_row`.
            **options: Any other option of `dot_product_attention`, such as `bias` or `sinks`.
        """
        if inputs_kv is not None:
            if inputs_k is not None or inputs_v is not None:
                raise ValueError("inputs_kv is given; expected None, since inputs_k or inputs_v is given too")
            inputs_k = inputs_kv
        query, key, value = self._project(inputs_q, *shared.default_inputs(inputs_q, inputs_k, inputs_v))

        defaults = given(
            is_causal=self.is_causal,
            local_window_size=self.local_window_size,
            implementation=self.implementation,
        )
        options |= given(is_causal=is_causal, local_window_size=local_window_size, segment_ids=segment_ids)
        options = shared.with_bound_options(self.attention_fn, nn.dot_product_attention, defaults | options)
        # As in Flax, the call that finds no cache makes one of its own length, and leaves it empty.
        decode = self.decode and self.has_variable("cache", "cached_key")
        variables = self._cache(key, value, options) if self.decode else []
        index = variables[2].value if decode else 0
        shared.check_ring_positions(options, qk_transform, input_positions)
        query, key = shared.transform_query_key(qk_transform, query, key, index, input_positions)
        if decode:
            cache = kv_cache.Cache(*(variable.value for variable in variables))
            key, value, options, cache = shared.decode(cache, key, value, options, mask, self.rolling_cache)
            for variable, x in zip(variables, cache, strict=True):
                variable.value = x

        deterministic = self.dropout_rate == 0 or nn.merge_param(
            "deterministic", self.deterministic, deterministic
        )
        if not deterministic and dropout_rng is None:
            dropout_rng = self.make_rng("dropout")
        out = shared.attend(
            query,
            key,
            value,
            options,
            mask=mask,
            dropout_rng=dropout_rng,
            dropout_rate=self.dropout_rate,
            broadcast_dropout=self.broadcast_dropout,
            deterministic=deterministic,
            dtype=self.dtype,
            precision=self.precision,
            module=self if sow_weights else None,
            qk_attn_weights_einsum=self.qk_attn_weights_einsum_cls,
            attn_weights_value_einsum=self.attn_weights_value_einsum_cls,
        )
        return self._dense(
            features=self.out_features or inputs_q.shape[-1],
            axis=(-2, -1),
            kernel_init=self.out_kernel_init or self.kernel_init,
            bias_init=self.out_bias_init or self.bias_init,
            dot_general=self.out_dot_general,
            dot_general_cls=self.out_dot_general_cls,
            name="out",
        )(out)

    @nn.nowrap
    def _cache(self, key: jax.Array, value: jax.Array, options: dict[str, Any]) -> list[nn.Variable]:
        batch = key.shape[:-3]

        def empty(x: jax.Array) -> jax.Array:
            length = kv_cache.rolling_length(options) if self.rolling_cache else x.shape[-3]
            return jnp.zeros((*batch, length, *x.shape[-2:]), x.dtype)

        return [
            self.variable("cache", "cached_key", empty, key),
            self.variable("cache", "cached_value", empty, value),
            self.variable("cache", "cache_index", jnp.zeros, batch if self.index_per_row else (), jnp.int32),
        ]

    @nn.nowrap
    def _dense(self, **kwargs: Any) -> nn.DenseGeneral:
        return nn.DenseGeneral(
            dtype=self.dtype,
            param_dtype=self.param_dtype,
            use_bias=self.use_bias,
            precision=self.precision,
            **kwargs,
        )

    @nn.nowrap
    def _project(
        self, inputs_q: jax.Array, inputs_k: jax.Array, inputs_v: jax.Array
    ) -> tuple[jax.Array, ...]:
        features = self.qkv_features or inputs_q.shape[-1]
        if features % self.num_heads:
            raise ValueError(
                f"qkv_features is {features}; expected a multiple of num_heads, {self.num_heads}"
            )
        dense = functools.partial(
            self._dense,
            features=(self.num_heads, features // self.num_heads),
            kernel_init=self.kernel_init,
            bias_init=self.bias_init,
            dot_general=self.qkv_dot_general,
            dot_general_cls=self.qkv_dot_general_cls,
        )
        query, key, value = (
            dense(name="query")(inputs_q),
            dense(name="key")(inputs_k),
            dense(name="value")(inputs_v),
        )
        if self.normalize_qk:
            norm = functools.partial(
                nn.LayerNorm, use_bias=False, dtype=self.dtype, param_dtype=self.param_dtype
            )
            query, key = norm(name="query_ln")(query), norm(name="key_ln")(key)
        return query, key, value
