"""Flax NNX's `MultiHeadAttention` on flash attention."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from .. import _core
from .._core.arguments import as_flag
from .._layers import attention_modules as shared
from .._layers import kv_cache
from .._layers.flax_attention import given
from .._ops.attention.api import IMPLEMENTATIONS, AttentionImplementation, Window
from .._ops.attention.block_mask import BlockMask


class MultiHeadAttention(nnx.MultiHeadAttention):
    """A drop-in for `flax.nnx.MultiHeadAttention`, with the same arguments, parameters and cache.

    As in Flax it computes in float32 by default; the kernels need `dtype=jnp.bfloat16` or `jnp.float16`.

    Args:
        *args: As for Flax's module.
        is_causal: The default for calls.
        local_window_size: The default for calls.
        implementation: As for `dot_product_attention`.
        index_per_row: Give the cache an index for each row, so that rows of different lengths decode
            together. A call's `query_seq_lengths` then says how many of each row's tokens count.
        rolling_cache: Keep only the keys of `local_window_size` in the cache, which then never fills.
        **kwargs: As for Flax's module. `attention_fn` may only be `flax_attention`, perhaps with options
            bound by `make_flax_attention` or `functools.partial`.
    """

    index_per_row = rolling_cache = False  # For a module that was pickled without them.

    def __init__(
        self,
        *args: Any,
        is_causal: bool | None = None,
        local_window_size: Window = None,
        implementation: AttentionImplementation = None,
        index_per_row: bool = False,
        rolling_cache: bool = False,
        **kwargs: Any,
    ) -> None:
        _core.check_implementation(implementation, IMPLEMENTATIONS)
        super().__init__(*args, **kwargs)
        self.is_causal = is_causal
        self.local_window_size = local_window_size
        self.implementation = implementation
        self.index_per_row = as_flag("index_per_row", index_per_row)
        self.rolling_cache = as_flag("rolling_cache", rolling_cache)
        self._with_defaults({})  # Refuses a foreign attention_fn at once.

    def __call__(  # type: ignore[override]
        self,
        inputs_q: jax.Array,
        inputs_k: jax.Array | None = None,
        inputs_v: jax.Array | None = None,
        *,
        mask: jax.Array | BlockMask | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
        sow_weights: bool = False,
        decode: bool | None = None,
        is_causal: bool | None = None,
        out_sharding: Any = None,
        qkv_sharding: Any = None,
        input_positions: jax.Array | None = None,
        local_window_size: Window = None,
        segment_ids: jax.Array | None = None,
        qk_transform: shared.QKTransform | None = None,
        **options: Any,
    ) -> jax.Array:
        """Attends from `inputs_q` to `inputs_k` and `inputs_v`, and gives [..., T, out_features].

        Args:
            inputs_q: [..., T, features].
            inputs_k: [..., S, features]; by default `inputs_q`.
            inputs_v: [..., S, features]; by default `inputs_k`.
            mask: Visible where it is not 0. Broadcasts to [..., heads, T, S]. Or a `BlockMask`.
            deterministic: Turns dropout off; by default as the module says.
            rngs: Draws the key for dropout; by default the module's.
            sow_weights: Must be False, since the attention weights never exist.
            decode: Append the T tokens to the cache, and attend to its filled part: causally, unless
                `is_causal` is False. Unlike in Flax, T may be above 1, and leaving `decode` unset both here
                and in the constructor means False.
            is_causal: As for `dot_product_attention`.
            local_window_size: Likewise.
            segment_ids: Likewise.
            out_sharding: The sharding of the output, on an Explicit mesh.
            qkv_sharding: That of the projected queries, keys and values.
            qk_transform: Called as `qk_transform(x, positions)` on the queries and on the keys,
                [..., T, heads, dim], before the cache: the place for rotary positions.
            input_positions: The positions for `qk_transform`. By default int32[T], from the cache index or 0;
                int32[..., T] when decoding with `index_per_row`.
            **options: Any other option of `dot_product_attention`, such as `bias` or `sinks`.
        """
        inputs_k, inputs_v = shared.default_inputs(inputs_q, inputs_k, inputs_v)
        if inputs_q.shape[-1] != self.in_features:
            raise ValueError(f"inputs_q has {inputs_q.shape[-1]} features; expected {self.in_features}")
        query = self.query(inputs_q, out_sharding=qkv_sharding)
        key = self.key(inputs_k, out_sharding=qkv_sharding)
        value = self.value(inputs_v, out_sharding=qkv_sharding)
        if self.query_ln is not None and self.key_ln is not None:
            query, key = self.query_ln(query), self.key_ln(key)

        options |= given(is_causal=is_causal, local_window_size=local_window_size, segment_ids=segment_ids)
        options = self._with_defaults(options)
        decode = self.decode if decode is None else decode
        index = self._cache()[2][...] if decode else 0
        shared.check_ring_positions(options, qk_transform, input_positions)
        query, key = shared.transform_query_key(qk_transform, query, key, index, input_positions)
        if decode:
            cache = kv_cache.Cache(*(variable[...] for variable in self._cache()))
            key, value, options, cache = shared.decode(cache, key, value, options, mask, self.rolling_cache)

        dropout_rng = self._dropout_rng(deterministic, rngs)
        out = shared.attend(
            query,
            key,
            value,
            options,
            mask=mask,
            dropout_rng=dropout_rng,
            dropout_rate=self.dropout_rate,
            broadcast_dropout=self.broadcast_dropout,
            deterministic=dropout_rng is None,
            dtype=self.dtype,
            precision=self.precision,
            module=self if sow_weights else None,
        )
        if decode:  # only now, so that a refused call leaves the cache as it was
            for variable, x in zip(self._cache(), cache, strict=True):
                variable[...] = x
        return self.out(out, out_sharding=out_sharding)

    def init_cache(self, input_shape: Sequence[int], dtype: DTypeLike | None = None) -> None:
        """Makes an empty key-value cache for decoding.

        Args:
            input_shape: [..., max_length, features]. A rolling cache has its window's length instead.
            dtype: The cache's; by default the module's, or else float32.
        """
        if dtype is None:
            dtype = jnp.float32 if self.dtype is None else self.dtype
        *batch, length, features = input_shape
        if self.rolling_cache:
            length = kv_cache.rolling_length(self._with_defaults({}))
        super().init_cache((*batch, length, features), dtype)
        if self.index_per_row:
            self.cache_index = nnx.Cache(jnp.zeros(batch, jnp.int32))

    def _with_defaults(self, options: dict[str, Any]) -> dict[str, Any]:
        defaults = given(
            is_causal=self.is_causal,
            local_window_size=self.local_window_size,
            implementation=self.implementation,
        )
        return shared.with_bound_options(self.attention_fn, nnx.dot_product_attention, defaults | options)

    def _cache(self) -> tuple[nnx.Cache, nnx.Cache, nnx.Cache]:
        if self.cached_key is None or self.cached_value is None or self.cache_index is None:
            raise ValueError("decode is True, but there is no cache; expected a call to init_cache first")
        return self.cached_key, self.cached_value, self.cache_index

    def _dropout_rng(self, deterministic: bool | None, rngs: Any) -> jax.Array | None:
        if self.dropout_rate == 0:
            return None
        deterministic = self.deterministic if deterministic is None else deterministic
        if deterministic is None:
            raise ValueError("deterministic is None; expected True or False, in the call or the constructor")
        if deterministic:
            return None
        stream = self.rngs if rngs is None else rngs.dropout if isinstance(rngs, nnx.Rngs) else rngs
        if stream is None:
            raise ValueError("rngs is None; expected one for dropout, since the module keeps none")
        return stream()
