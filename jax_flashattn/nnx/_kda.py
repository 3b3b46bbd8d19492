"""The Kimi Delta Attention layer for Flax NNX."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype, Initializer
from jax.typing import ArrayLike

from .._core import Implementation, check_implementation
from .._core.arguments import as_flag, check_counts
from .._ops.kda import devices
from .._ops.kda.api import chunk_kda
from .._ops.kda.convolution import convolve
from .._ops.kda.segments import segment_positions, segment_restarts

_KERNEL_INIT = nnx.initializers.lecun_normal()

MakeLinear = Callable[..., nnx.Linear]


class KimiDeltaAttention(nnx.Module):
    """The causal layer of Kimi Linear: projections, a short convolution, `chunk_kda` and a gated norm.

    Args:
        num_heads: Those of q and k.
        in_features: The width of the input and of the output.
        head_dim: D, of keys and of values; by default `in_features / num_heads`.
        num_value_heads: Those of v and of the state: a multiple of `num_heads`, and by default equal to it.
        decay_per_head: Whether a head has one decay, as in gated DeltaNet, and not one for each channel.
        conv_size: Tokens that the convolution of q, k and v spans; 0 for no convolution.
        allow_neg_eigval: Whether beta reaches 2 rather than 1, so that a step can reflect the state.
        norm_eps: Epsilon of the output's norm.
        dtype: The dtype of the projections and of q, k and v; by default that of the input and the
            parameters together. The convolution, the gates and the state are float32.
        param_dtype: The dtype of the parameters, but for `a_log` and `dt_bias`, which are float32.
        kernel_init: For the projections.
        out_kernel_init: For the last projection; by default `kernel_init`.
        implementation: As in `chunk_kda`.
        rngs: Draws the parameters.
    """

    decay_per_head, _values_per_key = False, 1  # For a module that was pickled without them.

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        *,
        head_dim: int | None = None,
        num_value_heads: int | None = None,
        decay_per_head: bool = False,
        conv_size: int = 4,
        allow_neg_eigval: bool = False,
        norm_eps: float = 1e-5,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        kernel_init: Initializer = _KERNEL_INIT,
        out_kernel_init: Initializer | None = None,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_counts(num_heads=num_heads, in_features=in_features)
        if head_dim is None:
            if in_features % num_heads:
                raise ValueError(
                    f"in_features is {in_features}; expected a multiple of num_heads, {num_heads}, "
                    "since head_dim is not given"
                )
            head_dim = in_features // num_heads
        heads = num_heads if num_value_heads is None else num_value_heads
        check_counts(head_dim=head_dim, num_value_heads=heads)
        if heads % num_heads:
            raise ValueError(f"num_value_heads is {heads}; expected a multiple of num_heads, {num_heads}")
        if isinstance(conv_size, bool) or not hasattr(conv_size, "__index__") or conv_size < 0:
            raise ValueError(f"conv_size is {conv_size!r}; expected an integer of at least 0")
        check_implementation(implementation)
        self.num_heads = num_heads
        self._values_per_key = heads // num_heads
        self.decay_per_head = as_flag("decay_per_head", decay_per_head)
        self.in_features = in_features
        self.head_dim = head_dim
        self.conv_size = conv_size
        self.allow_neg_eigval = allow_neg_eigval
        self.implementation = implementation

        linear = functools.partial(
            nnx.Linear,
            use_bias=False,
            dtype=dtype,
            param_dtype=param_dtype,
            kernel_init=kernel_init,
            rngs=rngs,
        )
        width = heads * head_dim
        self.query, self.key = (linear(in_features, num_heads * head_dim) for _ in range(2))
        self.value = linear(in_features, width)
        if conv_size:
            bound, shape = conv_size**-0.5, (conv_size, *self._conv_channels)
            self.conv_kernel = nnx.Param(jax.random.uniform(rngs.params(), shape, param_dtype, -bound, bound))

        self._make_gates(linear, rngs)
        # At first, a channel forgets between 0.001 and 1.6 nats a token.
        self.a_log = nnx.Param(jnp.log(jax.random.uniform(rngs.params(), (heads,), jnp.float32, 1, 16)))
        decays = (heads,) if self.decay_per_head else (heads, head_dim)
        log_step = jax.random.uniform(rngs.params(), decays, jnp.float32, math.log(0.001), math.log(0.1))
        self.dt_bias = nnx.Param(jnp.log(jnp.expm1(jnp.exp(log_step))))

        self.out_norm = nnx.RMSNorm(
            head_dim, epsilon=norm_eps, dtype=jnp.float32, param_dtype=param_dtype, rngs=rngs
        )
        self.out_gate_down = linear(in_features, head_dim)
        self.out_gate_up = linear(head_dim, width, use_bias=True)
        self.out = linear(width, in_features, kernel_init=out_kernel_init or kernel_init)

        self.cached_state: nnx.Cache | None = nnx.data(None)
        self.cached_conv_inputs: nnx.Cache | None = nnx.data(None)
        self.cache_index: nnx.Cache | None = nnx.data(None)

    @property
    def num_value_heads(self) -> int:
        """The heads of v and of the state."""
        return self.num_heads * self._values_per_key

    def __call__(
        self,
        x: jax.Array,
        *,
        segment_ids: ArrayLike | None = None,
        decode: bool = False,
        axis_name: Hashable | None = None,
    ) -> jax.Array:
        """Mixes each token with those before it. The output has the shape of `x`.

        Args:
            x: [B, T, in_features].
            segment_ids: int[B, T] or int[T]. The state and the convolution restart wherever the id changes.
            decode: Continue the tokens of the earlier calls since `init_cache`, and update the cache. With
                T = 1 this is one step of the recurrence.
            axis_name: Inside `jax.shard_map`, the mesh axis that splits the tokens into contiguous shards.
        """
        if x.ndim != 3 or x.shape[2] != self.in_features:
            raise ValueError(f"x has shape {x.shape}; expected [B, T, {self.in_features}]")
        batch, length, _ = x.shape
        if axis_name is not None:
            devices.check_axis(axis_name)
        positions = segment_positions(segment_restarts(segment_ids, batch, length, axis_name), axis_name)
        projections = [self._split_heads(layer(x)) for layer in (self.query, self.key, self.value)]
        dtype, state, span = projections[0].dtype, None, max(self.conv_size - 1, 0)
        histories: Sequence[jax.Array | None] = [None] * 3
        if decode:
            cached_state, cached_conv_inputs, cache_index = self._cache(batch, segment_ids, axis_name)
            state, positions = cached_state[...], positions + cache_index[...]
            histories = self._unstack(cached_conv_inputs[...].astype(dtype))
        elif axis_name is not None and length:
            histories = [devices.halo(y, span, axis_name) for y in projections]

        out, state = chunk_kda(
            *self._operands(x, projections, histories, positions),
            initial_state=state,
            output_final_state=decode,
            segment_ids=segment_ids,
            axis_name=axis_name,
            implementation=self.implementation,
        )
        if state is not None:  # Only now, so that a refused call leaves the cache as it was.
            latest = jnp.concatenate([y[:, max(length - span, 0) :] for y in projections], 2)
            latest = latest.reshape(*latest.shape[:2], *self._conv_channels).astype(jnp.float32)
            cached_conv_inputs[...] = jnp.concatenate([cached_conv_inputs[...][:, length:], latest], 1)
            cached_state[...] = state.astype(jnp.float32)
            cache_index[...] += length

        gate = self._split_heads(self.out_gate_up(self.out_gate_down(x))).astype(jnp.float32)
        out = self.out_norm(out.astype(jnp.float32)) * jax.nn.sigmoid(gate)
        return self.out(out.astype(dtype).reshape(batch, length, self.num_value_heads * self.head_dim))

    def init_cache(self, input_shape: Sequence[int]) -> None:
        """Makes an empty cache for decoding.

        Args:
            input_shape: [B, T, in_features]. The cache's size does not depend on T.
        """
        if len(input_shape) != 3 or input_shape[2] != self.in_features:
            raise ValueError(f"input_shape is {input_shape}; expected [B, T, {self.in_features}]")
        batch, heads, dim = input_shape[0], self.num_value_heads, self.head_dim
        self.cached_state = nnx.Cache(jnp.zeros((batch, heads, dim, dim), jnp.float32))
        history = max(self.conv_size - 1, 0)
        self.cached_conv_inputs = nnx.Cache(jnp.zeros((batch, history, *self._conv_channels), jnp.float32))
        self.cache_index = nnx.Cache(jnp.zeros((), jnp.int32))

    def _operands(
        self,
        x: jax.Array,
        projections: Sequence[jax.Array],
        histories: Sequence[jax.Array | None],
        positions: jax.Array,
    ) -> tuple[jax.Array, ...]:
        """q, k, v, g and beta. `histories` has the tokens before each projection's, if there are any."""
        dtype = projections[0].dtype
        taps = self.conv_kernel[...] if self.conv_size else jnp.ones((1, *self._conv_channels))
        mix = functools.partial(convolve, positions=positions, implementation=self.implementation)
        q, k, v = (
            mix(y, history, kernel, normalises=self._unit_qk and name != "v").astype(jnp.float32)
            for name, y, history, kernel in zip(
                "qkv", projections, histories, self._unstack(taps.astype(jnp.float32)), strict=True
            )
        )

        decay_logits, beta_logits = self._gate_logits(x, k, v, positions)
        bias = self.dt_bias[...]
        a_log = jax.lax.broadcast_in_dim(self.a_log[...], bias.shape, (0,))
        g = _log_decay(a_log[None, None], decay_logits.astype(jnp.float32) + bias[None, None])
        beta = (2 if self.allow_neg_eigval else 1) * jax.nn.sigmoid(beta_logits.astype(jnp.float32))
        q, k, beta = self._bound_step(q, k, beta)
        return q.astype(dtype), k.astype(dtype), v.astype(dtype), g, beta

    # The variants in `models` replace these four. None reads the state, so chunks stay parallel.

    _unit_qk = True  # Whether q and k are normalised as they are made, before the methods below see them.

    def _make_gates(self, linear: MakeLinear, rngs: nnx.Rngs) -> None:
        if self.decay_per_head:
            self.decay = linear(self.in_features, self.num_value_heads)
        else:
            self.decay_down = linear(self.in_features, self.head_dim)
            self.decay_up = linear(self.head_dim, self.num_value_heads * self.head_dim)
        self.beta = linear(self.in_features, self.num_value_heads)

    def _gate_logits(
        self, x: jax.Array, k: jax.Array, v: jax.Array, positions: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Those of g, [B, T, H, D] or [B, T, H], and of beta, [B, T, H]."""
        if self.decay_per_head:
            return self.decay(x), self.beta(x)
        return self._split_heads(self.decay_up(self.decay_down(x))), self.beta(x)

    def _bound_step(
        self, q: jax.Array, k: jax.Array, beta: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """q, k and beta such that beta * |k|^2 is at most the given beta."""
        return q, k, beta

    def _split_heads(self, x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:2], x.shape[2] // self.head_dim, self.head_dim)

    @property
    def _conv_channels(self) -> tuple[int, int, int]:
        """The heads of q, of k and of v, in blocks of `num_heads`."""
        return 2 + self._values_per_key, self.num_heads, self.head_dim

    def _unstack(self, x: jax.Array) -> list[jax.Array]:
        """From [..., *_conv_channels] to [..., heads, D] for each of q, k and v."""
        values = x[..., 2:, :, :].reshape(*x.shape[:-3], self.num_value_heads, self.head_dim)
        return [x[..., 0, :, :], x[..., 1, :, :], values]

    def _cache(
        self, batch: int, segment_ids: ArrayLike | None, axis_name: Hashable | None
    ) -> tuple[nnx.Cache, nnx.Cache, nnx.Cache]:
        if segment_ids is not None:
            raise ValueError("segment_ids came with decode=True; expected one text a row when decoding")
        if axis_name is not None:
            raise ValueError("axis_name came with decode=True; expected whole rows when decoding")
        if self.cached_state is None or self.cached_conv_inputs is None or self.cache_index is None:
            raise ValueError("decode is True, but there is no cache; expected a call to init_cache first")
        if (rows := self.cached_state.shape[0]) != batch:
            raise ValueError(f"x has {batch} rows; expected {rows}, as given to init_cache")
        return self.cached_state, self.cached_conv_inputs, self.cache_index


@jax.custom_jvp
def _log_decay(a_log: jax.Array, logits: jax.Array) -> jax.Array:
    return -jnp.exp(a_log) * jax.nn.softplus(logits)


@_log_decay.defjvp
def _log_decay_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """From g alone, which `chunk_kda` keeps anyway: the slope of softplus is 1 - exp(-softplus)."""
    g, rate = _log_decay(*primals), jnp.exp(primals[0])
    return g, g * tangents[0] + rate * jnp.expm1(g / jnp.maximum(rate, 1e-30)) * tangents[1]
