"""Parts that variants share."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from .._layers import kv_cache
from .._ops.attention.api import dot_product_attention
from ..nnx import MultiHeadAttention
from . import _linear, _mesh
from ._linear import Biased

# The operators that a model can call, and the implementations of each.
OPERATORS = {
    "attention": ("cutlass", "xla", "cudnn"),
    "grouped_matmul": ("cutlass", "xla"),
    "kda": ("cutlass", "xla"),
}

Implementation = str | Mapping[str, str | None] | None


@dataclasses.dataclass(frozen=True)
class Runtime:
    """How layers compute. Unlike a config, it is no part of a saved model."""

    dtype: jnp.dtype
    implementations: Mapping[str, Any]  # By operator.
    quantization: Any = None  # Of the experts.

    def __hash__(self) -> int:
        return hash((self.dtype, self.quantization, *self.implementations.items()))

    @property
    def fuses(self) -> bool:
        """Whether the layers between the operators use kernels too, where those can serve."""
        return self.dtype.itemsize == 2 and "xla" not in self.implementations.values()


def implementations_by_operator(implementation: Implementation) -> dict[str, str | None]:
    """A single name applies to the operators that have it, and leaves the others to choose."""
    if isinstance(implementation, Mapping):
        for operator, name in implementation.items():
            if operator not in OPERATORS or name not in (None, *OPERATORS[operator]):
                raise ValueError(
                    f"implementation maps {operator!r} to {name!r}; expected one of {OPERATORS}."
                )
        return {operator: implementation.get(operator) for operator in OPERATORS}
    known = sorted(set().union(*OPERATORS.values()))
    if implementation not in (None, *known):
        raise ValueError(f"implementation is {implementation!r}; expected None, a mapping or one of {known}.")
    return {
        operator: implementation if implementation in names else None for operator, names in OPERATORS.items()
    }


class Decoding(NamedTuple):
    """Where the tokens of a call go. All layers share it, so positions are worked out once a step."""

    start: jax.Array  # int32[] or int32[B]: the tokens that the cache holds.
    lengths: jax.Array | None  # int32[B], if the rows are padded on the right. The cache must then be empty.


class Mixer(nnx.Module):
    """A causal layer through which positions exchange information."""

    @abc.abstractmethod
    def __call__(self, x: jax.Array, segment_ids: jax.Array | None, decode: Decoding | None) -> jax.Array:
        """[B, T, F] -> [B, T, F]. With `decode`, x continues the cache, which skips its padding."""

    def fused(self, x: jax.Array, segment_ids: jax.Array | None) -> Biased:
        """The same without `decode`, for a `Runtime` that fuses."""
        return Biased(self(x, segment_ids, None))

    @abc.abstractmethod
    def init_cache(self, batch_size: int, max_length: int) -> None: ...


class SelfAttention(Mixer):
    """Causal softmax attention, with rotary positions if given `frequencies`. Other options are Flax's."""

    def __init__(self, runtime: Runtime, *, frequencies: np.ndarray | None = None, **options: Any) -> None:
        self.frequencies = None if frequencies is None else tuple(frequencies.tolist())
        self.attention = MultiHeadAttention(
            dtype=runtime.dtype, implementation=runtime.implementations["attention"], **options
        )
        self.cached_key: Any = nnx.data(None)
        self.cached_value: Any = nnx.data(None)
        self.joint_kernel: Any = nnx.data(None)

    def __call__(self, x: jax.Array, segment_ids: jax.Array | None, decode: Decoding | None) -> jax.Array:
        if decode is not None:
            return self._decode(x, decode)
        # Rotated products depend on distances alone, so positions need not restart with each segment.
        rotary = functools.partial(rotate, frequencies=self.frequencies) if self.frequencies else None
        options: dict[str, Any] = {"is_causal": True, "qk_transform": rotary}
        if not _mesh.splits("sequence"):
            return self.attention(x, segment_ids=segment_ids, **options)

        def in_ring(attention: MultiHeadAttention, x: jax.Array, segment_ids: jax.Array | None) -> jax.Array:
            positions = (
                jax.lax.axis_index("sequence") * x.shape[1] + jnp.arange(x.shape[1]) if rotary else None
            )
            return attention(
                x, segment_ids=segment_ids, input_positions=positions, axis_name="sequence", **options
            )

        return _mesh.on_each_device(in_ring, self.attention, x, segment_ids)

    def fused(self, x: jax.Array, segment_ids: jax.Array | None) -> Biased:
        attention = self.attention
        if (
            type(attention) is not MultiHeadAttention
            or attention.attention_fn is not nnx.dot_product_attention
        ):
            return super().fused(x, segment_ids)
        layers = attention.query, attention.key, attention.value
        if not _linear.are_plain([*layers, attention.out], x):
            return super().fused(x, segment_ids)

        if self.frequencies or attention.key_ln is not None:
            # The kernels need q, k and v apart. Two of them are rewritten anyway, so one product serves.
            query, key, value = (y.total() for y in _linear.jointly(layers, x))
        else:
            query, value = _linear.linear(attention.query, x), _linear.linear(attention.value, x)
            key = _linear.before_bias(attention.key, x).values  # That bias shifts a query's logits alike.
        if attention.query_ln is not None and attention.key_ln is not None:
            query, key = attention.query_ln(query), attention.key_ln(key)
        if self.frequencies:
            query, key = (rotate(a, jnp.arange(x.shape[1]), self.frequencies) for a in (query, key))
        heads = dot_product_attention(
            query.astype(value.dtype),
            key.astype(value.dtype),
            value,
            is_causal=True,
            segment_ids=segment_ids,
            local_window_size=attention.local_window_size,
            implementation=attention.implementation,
        )
        return _linear.before_bias(attention.out, heads)

    def init_cache(self, batch_size: int, max_length: int) -> None:
        shape = (batch_size, max_length, self.attention.num_kv_heads, self.attention.head_dim)
        self.cached_key, self.cached_value = (nnx.Cache(jnp.zeros(shape, self.attention.dtype)) for _ in "kv")

    def join_projections(self) -> None:
        """Copies the matrices of q, k and v into one, to save two kernels at each step of decoding."""
        layers = self.attention.query, self.attention.key, self.attention.value
        if all(type(layer) is nnx.LinearGeneral for layer in layers):  # An adapter has to be called.
            kernels = [layer.kernel[...].astype(self.attention.dtype) for layer in layers]
            joint = jax.lax.collapse(jnp.concatenate(kernels, axis=1), 1)  # [F, (H + 2 Hkv) D]
            self.joint_kernel = nnx.Param(jax.lax.optimization_barrier(joint))

    def _project(self, x: jax.Array) -> list[jax.Array]:
        attention = self.attention
        layers = attention.query, attention.key, attention.value
        if self.joint_kernel is None:
            return [_as_matrix_product(layer, x) for layer in layers]
        parts = self.split_heads(_as_matrix_product(lambda x: x @ self.joint_kernel[...], x))
        return [
            part if layer.bias is None else part + layer.bias[...].astype(part.dtype)[None, None]
            for part, layer in zip(parts, layers, strict=True)
        ]

    def split_heads(self, joint: jax.Array) -> list[jax.Array]:
        """[B, T, (H + 2 Hkv) D] -> q, k and v."""
        attention = self.attention
        heads = joint.reshape(*joint.shape[:2], -1, attention.head_dim)
        return jnp.split(heads, [attention.num_heads, attention.num_heads + attention.num_kv_heads], axis=2)

    def _decode(self, x: jax.Array, decode: Decoding) -> jax.Array:
        query, key, value = self._project(x)
        return _as_matrix_product(self.attention.out, self.attend_to_cache(query, key, value, decode))

    def attend_to_cache(
        self, query: jax.Array, key: jax.Array, value: jax.Array, decode: Decoding
    ) -> jax.Array:
        """The layers share one index, which may differ by row. Later tokens overwrite a row's padding."""
        attention, length = self.attention, query.shape[1]
        if attention.query_ln is not None and attention.key_ln is not None:
            query, key = attention.query_ln(query), attention.key_ln(key)
        positions = decode.start[..., None] + jnp.arange(length, dtype=jnp.int32)
        if self.frequencies:
            query, key = (rotate(a, positions, self.frequencies) for a in (query, key))
        query, key = query.astype(value.dtype), key.astype(value.dtype)

        index = decode.start.squeeze()  # A lone row then needs no scatter.
        for name, cache, new in [("key", self.cached_key, key), ("value", self.cached_value, value)]:
            cache[...] = kv_cache.append_to_cache(name, cache[...], new, index)
        options: dict[str, Any] = {
            "is_causal": True,
            "local_window_size": attention.local_window_size,
            "implementation": attention.implementation,
        }
        if decode.lengths is None:  # Otherwise the new tokens are all there is to see.
            key, value = self.cached_key[...], self.cached_value[...]
            options = kv_cache.decode_options(decode.start, length, options)
        return dot_product_attention(query, key, value, **options)


def _as_matrix_product(layer: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """`layer(x)`, for x [B, T, ...]. A lone token is padded to 8.

    Otherwise XLA's GPU backend multiplies and sums in two kernels, and writes every product to memory.
    """
    if x.shape[:2] != (1, 1):
        return layer(x)
    return layer(jnp.pad(x, [(0, 7), *[(0, 0)] * (x.ndim - 1)]))[:1]


class DenseMLP(nnx.Module):
    """A feed-forward layer with no auxiliary loss."""

    @abc.abstractmethod
    def fused(self, x: jax.Array) -> Biased:
        """Its output, for a `Runtime` that fuses."""


class SwiGLU(DenseMLP):
    """A gated MLP. The options are those of `nnx.Linear`."""

    def __init__(
        self, features: int, width: int, *, down_kernel_init: nnx.Initializer, **options: Any
    ) -> None:
        self.gate, self.up = nnx.Linear(features, width, **options), nnx.Linear(features, width, **options)
        options["kernel_init"] = down_kernel_init
        self.down = nnx.Linear(width, features, **options)

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.down(jax.nn.silu(self.gate(x)) * self.up(x)), jnp.zeros((), jnp.float32)

    def fused(self, x: jax.Array) -> Biased:
        if not _linear.are_plain([self.gate, self.up, self.down], x):
            return Biased(self(x)[0])
        # Without the checkpoint, the backward pass would keep the sigmoid and its products too.
        gated = jax.checkpoint(lambda gate, value: jax.nn.silu(gate) * value)
        return _linear.before_bias(self.down, gated(_linear.linear(self.gate, x), _linear.linear(self.up, x)))


def rotary_frequencies(head_dim: int, theta: float) -> np.ndarray:
    """Radians a position, [head_dim / 2]."""
    return float(theta) ** (-np.arange(0, head_dim, 2) / head_dim)


def rotate(x: jax.Array, positions: jax.Array, frequencies: tuple[float, ...]) -> jax.Array:
    """Turns channels (i, i + D/2) of x [..., T, H, D] by the angle positions[..., t] * frequencies[i]."""
    angles = positions.astype(jnp.float32)[..., None, None] * np.array(frequencies, np.float32)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)
