"""Sampling, a token at a time, with each layer's cache."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from ._language_model import LanguageModel

# XLA flushes a smaller float32 to 0.
_LEAST_TEMPERATURE = float(np.finfo(np.float32).tiny)


def generate(
    model: LanguageModel,
    prompt: ArrayLike,
    max_new_tokens: int,
    *,
    temperature: float = 0.0,
    key: jax.Array | None = None,
) -> jax.Array:
    """Continues each row of `prompt`, int[B, T], and returns the new tokens, int32[B, max_new_tokens].

    Temperature 0 takes the likeliest token; a higher one samples, with `key`. `model` is left as it is.

    An id outside the vocabulary is an error. Under `jit` it cannot be seen, and makes the logits NaN; where
    they are NaN, for whatever reason, the token is -1.
    """
    if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(prompt)):
        _check_ids(np.asarray(prompt), model.config.vocab_size)
    prompt = jnp.asarray(prompt)
    if prompt.ndim != 2 or prompt.size == 0:
        raise ValueError(
            f"prompt has shape {prompt.shape}; expected [batch, length] with at least one token."
        )
    if max_new_tokens < 1:
        raise ValueError(f"max_new_tokens is {max_new_tokens}; expected at least 1.")
    if not temperature >= 0:
        raise ValueError(f"temperature is {temperature}; expected at least 0.")
    if temperature and key is None:
        raise ValueError(f"key is None; expected a random key, since temperature is {temperature}.")

    model = nnx.clone(model)
    model.init_cache(prompt.shape[0], prompt.shape[1] + max_new_tokens - 1)  # The last token is never read.
    graph, cache, weights = nnx.graphdef(model), nnx.state(model, nnx.Cache), nnx.state(model, nnx.Param)
    keys = jax.random.split(key, max_new_tokens) if temperature and key is not None else None
    temperature = min(max(float(temperature), _LEAST_TEMPERATURE), 1 / _LEAST_TEMPERATURE)
    return _generate(graph, max_new_tokens, weights, cache, prompt, keys, temperature)


def _check_ids(prompt: np.ndarray, vocab_size: int) -> None:
    if (unknown := prompt[(prompt < 0) | (prompt >= vocab_size)]).size:
        raise ValueError(f"prompt holds the id {unknown[0]}; expected ids from 0 to {vocab_size - 1}.")


def _choose(logits: jax.Array, key: jax.Array | None, temperature: float) -> jax.Array:
    """float32[B, V] -> int32[B]."""
    # With the largest logit at 0, a small temperature overflows only the others, and to -inf.
    logits -= logits.max(-1, keepdims=True)
    token = logits.argmax(-1) if key is None else jax.random.categorical(key, logits / temperature)
    return jnp.where(jnp.isnan(logits).any(-1), -1, token)


@jax.jit(static_argnums=(0, 1))
def _generate(
    graph: nnx.GraphDef,
    count: int,
    weights: nnx.State,
    cache: nnx.State,
    prompt: jax.Array,
    keys: jax.Array | None,
    temperature: float,
) -> jax.Array:
    Carry = tuple[nnx.State, jax.Array]

    def step(carry: Carry, index: ArrayLike) -> tuple[Carry, jax.Array]:
        cache, tokens = carry
        model = nnx.merge(graph, cache, weights, copy=True)
        logits = model._logits(model._hidden_states(tokens, None, None, decode=True)[0][:, -1])
        token = _choose(logits, None if keys is None else keys[index], temperature)
        return (nnx.state(model, nnx.Cache), token[:, None]), token

    carry, first = step((cache, prompt), 0)
    _, rest = jax.lax.scan(step, carry, jnp.arange(1, count))
    return jnp.concatenate([first[None], rest]).T
