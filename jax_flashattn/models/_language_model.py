"""The decoder that every variant is: embedding, pre-norm blocks, norm, output layer."""

from collections.abc import Mapping
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from . import _mesh
from ._config import ModelConfig
from ._layers import Decoding, DenseMLP, Implementation, Mixer, Runtime, implementations_by_operator
from ._linear import Biased
from ._loss import cross_entropy, weighted_cross_entropy
from ._residual import Stream, dropout

_Module = TypeVar("_Module", bound=nnx.Module)

# Under remat, attention's result is small to keep and, on long rows, the dearest to compute again.
_KEEP_ATTENTION = jax.checkpoint_policies.save_only_these_names("flash_attention")

# KDA's decay is exponential in these, so 16 bits would be too coarse.
_ALWAYS_FLOAT32 = ("a_log", "dt_bias")


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, layer: int, runtime: Runtime, rngs: nnx.Rngs) -> None:
        self.runtime = runtime
        self.dropout = config.dropout
        self.mixer_norm = config._make_norm(rngs)
        self.mixer = config._make_mixer(layer, runtime, rngs)
        self.feed_forward_norm = config._make_norm(rngs)
        self.feed_forward = config._make_feed_forward(runtime, rngs)

    def __call__(
        self, stream: Stream, segment_ids: jax.Array | None, key: jax.Array | None, decode: Decoding | None
    ) -> tuple[Stream, jax.Array]:
        x, normed = stream.normalise(self.mixer_norm, self.runtime)
        if self.runtime.fuses and decode is None and isinstance(self.mixer, Mixer):
            y = self.mixer.fused(normed, segment_ids)
        else:
            y = Biased(self.mixer(normed, segment_ids, decode))
        stream = Stream(x, *y, self.dropout, _fold_in(key, 0))

        x, normed = stream.normalise(self.feed_forward_norm, self.runtime)
        if self.runtime.fuses and isinstance(self.feed_forward, DenseMLP):
            y, auxiliary_loss = self.feed_forward.fused(normed), jnp.zeros((), jnp.float32)
        else:
            values, auxiliary_loss = self.feed_forward(normed)
            y = Biased(values)
        return Stream(x, *y, self.dropout, _fold_in(key, 1)), auxiliary_loss

    def forgetfully(
        self, stream: Stream, segment_ids: jax.Array | None, key: jax.Array | None
    ) -> tuple[Stream, jax.Array]:
        """The same, but the backward pass computes the block again, from one array."""

        def block(x: jax.Array) -> tuple[jax.Array, jax.Array]:
            stream, auxiliary_loss = self(Stream(x), segment_ids, key, None)
            return stream.total(), auxiliary_loss

        x, auxiliary_loss = jax.checkpoint(block, policy=_KEEP_ATTENTION)(stream.total())
        return Stream(_mesh.split_tokens(x)), auxiliary_loss


class LanguageModel(nnx.Module):
    """A causal language model. Its residual stream is float32, whatever `dtype` is.

    Args:
        config: The variant and its sizes.
        dtype: What the layers compute in. The kernels need bfloat16 or float16.
        param_dtype: What the weights are held in: float32, bfloat16 or float16. 16 bits suit inference.
        quantization: "fp8" runs the experts' products in 8 bits, in both passes.
        implementation: As for the operators, or a mapping from "attention", "grouped_matmul" and "kda"
            to that.
        remat: Whether the backward pass computes each block again instead of keeping its activations.
        rngs: Draws the initial weights.
    """

    def __init__(
        self,
        config: ModelConfig,
        *,
        dtype: DTypeLike = jnp.float32,
        param_dtype: DTypeLike = jnp.float32,
        quantization: str | None = None,
        implementation: Implementation = None,
        remat: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        self.config = config
        self.remat = remat
        self.dtype = jnp.dtype(dtype)
        if jnp.dtype(param_dtype).name not in ("float32", "bfloat16", "float16"):
            raise ValueError(
                f"param_dtype is {jnp.dtype(param_dtype)}; expected float32, bfloat16 or float16."
            )
        if quantization and not hasattr(config, "num_experts"):
            raise ValueError(
                f"quantization is {quantization!r}; expected None for a {config.model_type} model, which "
                "has no experts to quantise."
            )
        self._runtime = runtime = Runtime(
            self.dtype, implementations_by_operator(implementation), quantization
        )

        def table(rows: int) -> nnx.Param:
            values = config._initializer()(rngs.params(), (rows, config.hidden_size), jnp.float32)
            return nnx.Param(values.astype(param_dtype))

        self.token_embedding = table(config.vocab_size)
        if config.learned_positions:
            self.position_embedding = table(config.max_position_embeddings)

        def block(layer: int) -> Block:
            def make(rngs: nnx.Rngs) -> Block:
                return _narrowed(Block(config, layer, runtime, rngs), param_dtype)

            # Under `jit` or `eval_shape`, each key that Flax draws costs a pass over all that has been traced
            # so far. A trace for each block keeps the total linear in the depth, and draws the same keys.
            traced = isinstance(self.token_embedding.get_value(), jax.core.Tracer)
            return nnx.jit(make)(rngs) if traced else make(rngs)

        self.blocks = nnx.List([block(layer) for layer in range(config.num_hidden_layers)])
        self.final_norm = _narrowed(config._make_norm(rngs), param_dtype)
        if not config.tie_word_embeddings:
            self.output_embedding = table(config.vocab_size)
        self.cache_index: nnx.Cache | None = nnx.data(None)

    def __call__(
        self, tokens: ArrayLike, *, segment_ids: ArrayLike | None = None, decode: bool = False
    ) -> jax.Array:
        """The next token's logits: int[B, T] -> float32[B, T, V].

        A run of equal `segment_ids` [B, T] is a text of its own. With `decode`, `tokens` continue those of
        the earlier calls since `init_cache`. A token outside the vocabulary makes its row's logits NaN.
        """
        hidden, _ = self._hidden_states(tokens, segment_ids, None, decode)
        return project(hidden, self._output_table())

    def losses(
        self,
        tokens: ArrayLike,
        targets: ArrayLike,
        *,
        segment_ids: ArrayLike | None = None,
        dropout_key: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """Each target's cross-entropy [B, T], and the auxiliary loss that training adds to their mean.

        The [B, T, V] logits are never held whole. Dropout applies if there is a `dropout_key`. A target
        outside the vocabulary has the loss NaN.
        """
        _check_like_tokens("targets", targets, tokens)
        hidden, auxiliary_loss = self._hidden_states(tokens, segment_ids, dropout_key, decode=False)
        targets = self._token_ids(targets)
        losses = _mesh.on_each_device(
            lambda table, hidden, targets: cross_entropy(hidden, table, targets),
            self._output_table().astype(jnp.float32),
            hidden,
            targets,
        )
        return jnp.where(targets < self.config.vocab_size, losses, jnp.nan), auxiliary_loss

    def loss(
        self,
        tokens: ArrayLike,
        targets: ArrayLike,
        *,
        weights: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        dropout_key: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """The sum of `losses` times `weights` [B, T], by default their mean, and the auxiliary loss.

        Train with this: through `linear_cross_entropy`, its gradient costs less than that of `losses`. A
        target of weight 0 may be any integer.
        """
        _check_like_tokens("targets", targets, tokens)
        if weights is None:
            weights = jnp.full(jnp.shape(tokens), 1 / max(jnp.size(tokens), 1), jnp.float32)
        _check_like_tokens("weights", weights, tokens)
        hidden, auxiliary_loss = self._hidden_states(tokens, segment_ids, dropout_key, decode=False)
        loss = weighted_cross_entropy(
            hidden,
            self._output_table(),
            self._token_ids(targets),
            jnp.asarray(weights).astype(jnp.float32),
            None if self._runtime.fuses else "xla",
        )
        return loss, auxiliary_loss

    def init_cache(self, batch_size: int, max_length: int) -> None:
        """Starts an empty cache for `decode=True`, with room for `max_length` tokens."""
        self._check_length(max_length)
        self.cache_index = nnx.Cache(jnp.zeros((), jnp.int32))
        for block in self.blocks:
            block.mixer.init_cache(batch_size, max_length)

    def weights(self) -> dict[str, jax.Array]:
        """The parameters by name, such as "blocks.0.mixer_norm.scale"."""
        return {
            _name(path): value.get_value() for path, value in nnx.to_flat_state(nnx.state(self, nnx.Param))
        }

    def with_weights(self, weights: Mapping[str, jax.Array]) -> Self:
        """A copy with other parameters. As a function of `weights`, it suits `jax.jit` and `jax.grad`."""
        model = nnx.clone(self)
        for path, parameter in nnx.to_flat_state(nnx.state(model, nnx.Param)):
            parameter.set_value(weights[_name(path)])
        return model

    def _hidden_states(
        self,
        tokens: ArrayLike,
        segment_ids: ArrayLike | None,
        key: jax.Array | None,
        decode: bool,
        lengths: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """The last norm's output [B, T, F], and the auxiliary loss. `lengths` is that of `Decoding`."""
        given = jnp.asarray(tokens)
        if given.ndim != 2 or not jnp.issubdtype(given.dtype, jnp.integer):
            raise ValueError(f"tokens is {given.dtype}{list(given.shape)}; expected int[batch, length].")
        tokens = self._token_ids(tokens)
        self._check_length(tokens.shape[1])
        positions, segments, decoding = jnp.arange(tokens.shape[1]), None, None
        if segment_ids is not None:
            if decode:
                raise ValueError("segment_ids came with decode=True; expected one text a row when decoding.")
            if jnp.shape(segment_ids) != tokens.shape:
                raise ValueError(f"segment_ids has shape {jnp.shape(segment_ids)}; expected {tokens.shape}.")
            segments = _segment_starts(_unnarrowed(segment_ids))
            positions = positions - segments
        if decode:
            if self.cache_index is None:
                raise ValueError("decode=True needs a cache; call init_cache first.")
            decoding = Decoding(self.cache_index[...], lengths)
            positions += decoding.start[..., None].astype(positions.dtype)
            self.cache_index.set_value(decoding.start + (tokens.shape[1] if lengths is None else lengths))

        # An id outside the vocabulary gives NaN rather than a neighbour's embedding.
        x = jnp.take(_mesh.whole(self.token_embedding[...]), tokens, axis=0).astype(jnp.float32)
        if self.config.learned_positions:
            x += jnp.take(self.position_embedding[...], positions, axis=0).astype(jnp.float32)
        stream = Stream(dropout(_mesh.split_tokens(x), self.config.dropout, _fold_in(key, 0)))

        auxiliary_losses = []
        for layer, block in enumerate(self.blocks, 1):
            if self.remat and not decode:
                stream, auxiliary_loss = block.forgetfully(stream, segments, _fold_in(key, layer))
            else:
                stream, auxiliary_loss = block(stream, segments, _fold_in(key, layer), decoding)
            auxiliary_losses.append(auxiliary_loss)
        return stream.normalise(self.final_norm, self._runtime)[1], jnp.mean(jnp.stack(auxiliary_losses))

    def _token_ids(self, ids: ArrayLike) -> jax.Array:
        """As int32, with `vocab_size` for every id outside the vocabulary: indexing would wrap -1 around."""
        ids = _unnarrowed(ids)
        narrow = ids.astype(np.int32)
        known = (narrow.astype(ids.dtype) == ids) & (narrow >= 0) & (narrow < self.config.vocab_size)
        return jnp.where(known, narrow, self.config.vocab_size)

    def _output_table(self) -> jax.Array:
        return (self.token_embedding if self.config.tie_word_embeddings else self.output_embedding)[...]

    def _check_length(self, length: int) -> None:
        limit = self.config.max_position_embeddings
        if self.config.learned_positions and length > limit:
            raise ValueError(f"the length is {length}; expected at most max_position_embeddings, {limit}.")


def project(hidden: jax.Array, table: jax.Array) -> jax.Array:
    """The logits: [..., F], [V, F] -> float32[..., V]."""
    return jnp.matmul(hidden, table.astype(hidden.dtype).T, preferred_element_type=jnp.float32)


def _check_like_tokens(name: str, x: ArrayLike, tokens: ArrayLike) -> None:
    if jnp.shape(x) != jnp.shape(tokens):
        raise ValueError(f"{name} has shape {jnp.shape(x)}; expected tokens', {jnp.shape(tokens)}.")


def _narrowed(module: _Module, param_dtype: DTypeLike) -> _Module:
    """Weights are drawn in float32 and then rounded, so a seed gives the same model in every dtype."""
    for path, parameter in nnx.to_flat_state(nnx.state(module, nnx.Param)):
        if path[-1] not in _ALWAYS_FLOAT32:
            parameter.set_value(parameter.get_value().astype(param_dtype))
    return module


def _name(path: tuple) -> str:
    return ".".join(map(str, path))


def _unnarrowed(ids: ArrayLike) -> np.ndarray | jax.Array:
    """Leaves a NumPy array as it is, since JAX would keep only the low half of a 64-bit id."""
    return ids if isinstance(ids, np.ndarray) else jnp.asarray(ids)


def _segment_starts(segment_ids: np.ndarray | jax.Array) -> jax.Array:
    """For each token, where its run of equal ids begins. That also tells apart two runs that share an id."""
    changed = jnp.pad(segment_ids[:, 1:] != segment_ids[:, :-1], ((0, 0), (1, 0)))
    return jax.lax.cummax(jnp.where(changed, jnp.arange(segment_ids.shape[1]), 0), axis=1)


def _fold_in(key: jax.Array | None, index: int) -> jax.Array | None:
    return None if key is None else jax.random.fold_in(key, index)
