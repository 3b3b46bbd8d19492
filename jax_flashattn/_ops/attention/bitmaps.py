"""How a block mask is stored. The kernels read the same form: see `BlockMask` in csrc/attention/params.h.

`blocks`, int32[..., T / 64, S / 64] rounded up, names a bitmap for each block of 64 x 64 pairs. `bitmaps` is
uint32[..., N, 2, 64, 2]. Bit b of [n, 0, q, w] says whether the block's query q sees its key 32w + b, and
[n, 1] is the transpose, for the backward pass. Bits of pairs outside T x S mean nothing.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

SIZE = 64
WORD = 32
SHAPE = (2, SIZE, SIZE // WORD)

EMPTY, FULL, FIRST_PARTIAL = 0, 1, 2
EMPTY_AND_FULL = np.stack([np.zeros(SHAPE, np.uint32), ~np.zeros(SHAPE, np.uint32)])


def block_count(length: int) -> int:
    return -(-length // SIZE)


def pack(visible: jax.Array) -> jax.Array:
    """bool[..., 64] -> uint32[..., 2]"""
    bits = visible.reshape(*visible.shape[:-1], SIZE // WORD, WORD).astype(jnp.uint32)
    return (bits << lax.broadcasted_iota(jnp.uint32, bits.shape, bits.ndim - 1)).sum(-1, dtype=jnp.uint32)


def unpack(blocks: jax.Array, bitmaps: jax.Array, rows: jax.Array, first_key: Any, keys: int) -> jax.Array:
    """bool[..., rows, keys], from `first_key` on. The leading axes of `blocks` and `bitmaps` broadcast."""
    row = rows[:, None]
    word = first_key // WORD + jnp.arange(keys // WORD + 2, dtype=jnp.int32)[None]

    def one_matrix(blocks: jax.Array, bitmaps: jax.Array) -> jax.Array:
        index = blocks.at[row // SIZE, word // SHAPE[-1]].get(mode="clip")
        words = bitmaps.at[index, 0, row % SIZE, word % SHAPE[-1]].get(mode="clip")
        bits = words[..., None] >> jnp.arange(WORD, dtype=jnp.uint32)[None, None] & 1
        return lax.dynamic_slice_in_dim(bits.reshape(len(rows), -1) == 1, first_key % WORD, keys, 1)

    with jax.numpy_rank_promotion("allow"):
        return jnp.vectorize(one_matrix, signature="(q,k),(n,o,r,w)->(t,s)")(blocks, bitmaps)


def in_one_pool(blocks: jax.Array, bitmaps: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Joins the bitmaps of all batch rows, for blocks [..., h, g, :, :] and bitmaps [..., h, N, 2, 64, 2].

    The pool keeps batch axes of size 1, so that XLA cannot split it after the indices are fixed.
    """
    leading, count = bitmaps.shape[:-4], bitmaps.shape[-4]
    pools = math.prod(leading)
    if pools != 1:
        starts = count * jnp.arange(pools, dtype=jnp.int32).reshape(*leading, 1, 1, 1)
        blocks = jnp.where(blocks < FIRST_PARTIAL, blocks, blocks + starts)
    return blocks, bitmaps.reshape(*[1] * len(leading), pools * count, *SHAPE)
