"""Dropout whose pattern is a function of one 32-bit seed per row and one per column.

Probability (i, j) is kept when the product of the two seeds, modulo 2^32, reaches a threshold. That is
multiply-shift hashing: one instruction in a kernel, linear memory, and the same under any tiling or sharding.
"""

import jax
import jax.numpy as jnp
import numpy as np


def draw_seeds(
    rng: jax.Array, leading: tuple[int, ...], heads_per_kv: int, rows: int, columns: int, broadcast: bool
) -> tuple[jax.Array, jax.Array]:
    """Seeds [*leading, heads_per_kv, rows] and [*leading, columns]. Odd, since even factors lose bits."""
    drawn, drawn_heads = ((), 1) if broadcast else (leading, heads_per_kv)
    seeds = jax.random.bits(rng, (*drawn, columns + drawn_heads * rows), jnp.uint32) | 1
    return (
        jnp.broadcast_to(
            seeds[..., columns:].reshape(*drawn, drawn_heads, rows), (*leading, heads_per_kv, rows)
        ),
        jnp.broadcast_to(seeds[..., :columns], (*leading, columns)),
    )


def is_kept(row_seeds: jax.Array, column_seeds: jax.Array, rate: float) -> jax.Array:
    return row_seeds * column_seeds >= np.uint32(float(np.float32(rate)) * 2**32)
