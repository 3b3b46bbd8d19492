"""Top-k routing for an expert layer, with no scatter in either direction."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from .permute import permute_rows


class Routing(NamedTuple):
    """Where T tokens go. Assignment t · k + i is token t's i-th choice of an expert."""

    weights: jax.Array  # float[T, k]
    group_sizes: jax.Array  # int32[experts]
    order: jax.Array  # int32[T · k]: the assignments, sorted by expert
    inverse: jax.Array  # int32[T · k]: where each assignment is in `order`
    balance_loss: jax.Array

    def dispatch(self, tokens: jax.Array) -> jax.Array:
        """From [T, D] to [T · k, D], sorted by expert."""
        return permute_rows(jnp.repeat(tokens, self.weights.shape[1], axis=0), self.order, self.inverse)

    def combine(self, rows: jax.Array) -> jax.Array:
        """From [T · k, D], sorted by expert, to each token's weighted sum, [T, D]."""
        choices = permute_rows(rows, self.inverse, self.order).reshape(*self.weights.shape, rows.shape[-1])
        return (choices.astype(self.weights.dtype) * self.weights[..., None]).sum(1).astype(rows.dtype)


def route(logits: jax.Array, top_k: int, normalize_weights: bool, mesh_axes: tuple[str, ...] = ()) -> Routing:
    """Sends each token to the `top_k` experts with the largest `logits`, [T, experts].

    Under `shard_map`, the balance loss is that of the tokens of all devices along `mesh_axes`.
    """
    tokens, num_experts = logits.shape
    _, experts = jax.lax.top_k(jax.lax.stop_gradient(logits), top_k)
    chosen = experts[..., None] == jnp.arange(num_experts, dtype=experts.dtype)  # [T, k, experts]
    scores = logits if normalize_weights else jax.nn.softmax(logits)
    weights = jnp.where(chosen, scores[:, None], 0).sum(-1)
    weights = jax.nn.softmax(weights) if normalize_weights else weights
    group_sizes = chosen.sum((0, 1), dtype=jnp.int32)
    order = jnp.argsort(experts.ravel())

    # The Switch Transformer's loss, scaled so that even routing gives 1 for any `top_k`.
    load = group_sizes.astype(logits.dtype) / max(tokens * top_k, 1)
    mean_probability = jax.nn.softmax(logits).sum(0) / max(tokens, 1)
    load, mean_probability = jax.lax.pmean((load, mean_probability), mesh_axes)
    balance_loss = num_experts * (load * mean_probability).sum()
    return Routing(weights, group_sizes, order, jnp.argsort(order, stable=False), balance_loss)
