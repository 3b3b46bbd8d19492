"""Dropout whose pattern is a function of one random word per row and one per column.

Probability (i, j) is kept when the product of the two words, modulo 2^32, reaches a threshold. That is
multiply-shift hashing: one instruction in a kernel, linear memory, and the same under any tiling or sharding.
"""

import jax
import jax.numpy as jnp
import numpy as np


def draw_words(
    rng: jax.Array, leading: tuple[int, ...], group: int, rows: int, columns: int, broadcast: bool
) -> tuple[jax.Array, jax.Array]:
    """Words [*leading, group, rows] and [*leading, columns]: odd, as an even factor would discard bits."""
    drawn, drawn_group = ((), 1) if broadcast else (leading, group)
    words = jax.random.bits(rng, (*drawn, columns + drawn_group * rows), jnp.uint32) | 1
    return (
        jnp.broadcast_to(words[..., columns:].reshape(*drawn, drawn_group, rows), (*leading, group, rows)),
        jnp.broadcast_to(words[..., :columns], (*leading, columns)),
    )


def is_kept(row_words: jax.Array, column_words: jax.Array, rate: float) -> jax.Array:
    return row_words * column_words >= np.uint32(float(np.float32(rate)) * 2**32)
