"""From T tokens to R rows sorted by expert, and back. Choice t · k + i is token t's i-th expert."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from .gather import gather_sum


def localize(
    experts: jax.Array, weights: jax.Array, offset: jax.Array | int, num_experts: int
) -> tuple[jax.Array, jax.Array]:
    """Numbers the E experts from `offset` on as 0 to E - 1. Every other choice gets id E and weight 0."""
    local = experts - offset
    is_local = (experts >= 0) & (local >= 0) & (local < num_experts)
    return jnp.where(is_local, local, num_experts), jnp.where(is_local, weights, 0)


class Sorting(NamedTuple):
    """The choices in the order of their experts. Those of other experts come last, and are in no group."""

    experts: jax.Array  # int32[T, k], from `localize`
    group_sizes: jax.Array  # int32[E]
    choices: jax.Array  # int32[R, 1]: each row's choice
    rows: jax.Array  # int32[T, k]: each choice's row, or at least R if it has none

    @classmethod
    def of(cls, experts: jax.Array, num_experts: int, capacity: int | None = None) -> "Sorting":
        """R is T · k, or else `capacity`, which must cover the choices of the E experts."""
        ids = experts.ravel()
        group_sizes = (ids[:, None] == jnp.arange(num_experts, dtype=ids.dtype)).sum(0, dtype="int32")
        order = jnp.argsort(ids).astype("int32")
        inverse = jnp.argsort(order, stable=False).astype("int32")
        return cls(experts, group_sizes, order[:capacity, None], inverse.reshape(experts.shape))

    @property
    def _tokens(self) -> jax.Array:
        return jax.lax.div(self.choices, jnp.int32(self.rows.shape[1]))

    def dispatch(self, x: jax.Array) -> jax.Array:
        """From [T, D] to [R, D]: each row is a copy of its token."""
        return gather_sum(x, self._tokens, self.rows)

    def sort_weights(self, weights: jax.Array) -> jax.Array:
        """From [T, k] to [R, 1]."""
        return gather_sum(weights.reshape(-1, 1), self.choices, self.rows.reshape(-1, 1))

    def add_up(self, rows: jax.Array) -> jax.Array:
        """From [R, D] to [T, D]: the sum of each token's rows. It is the transpose of `dispatch`."""
        return gather_sum(rows, self.rows, self._tokens)

    def combine(self, rows: jax.Array, weights: jax.Array) -> jax.Array:
        """As `add_up`, with `weights` [T, k], in whose dtype it sums."""
        terms = gather_sum(rows, self.rows.reshape(-1, 1), self.choices)
        terms = terms.reshape(*weights.shape, rows.shape[-1]).astype(weights.dtype)
        return (terms * weights[..., None]).sum(1).astype(rows.dtype)
