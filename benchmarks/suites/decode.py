"""`dot_product_attention` with few queries on a long dense cache, beside cuDNN and the hardware's limit."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import tables
from contenders import CUDNN, FORWARD, KERNELS, OURS, Arrays, Contender, Problem, compare, normal, size

import jax_flashattn as jfa

BYTES_PER_SECOND, FLOPS = 3e12, 600e12  # What an H100 sustains.


class Shape(NamedTuple):
    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    dim: int
    is_uneven: bool = False

    def __str__(self) -> str:
        sizes = f"{self.batch}, {self.queries}, {self.keys}, {self.heads}/{self.kv_heads}, {self.dim}"
        return sizes + (", uneven" if self.is_uneven else "")

    def lengths(self) -> np.ndarray:
        """Uneven ones are log-normal, with a median of a sixteenth of the cache."""
        if not self.is_uneven:
            return np.full(self.batch, self.keys, np.int32)
        drawn = np.random.default_rng(3).lognormal(np.log(self.keys / 16), 1.2, self.batch)
        return drawn.clip(1, self.keys).astype(np.int32)

    def least_seconds(self) -> float:
        """The longer of reading the cache and doing the products."""
        per_channel = max(self.kv_heads / BYTES_PER_SECOND, self.queries * self.heads / FLOPS)
        return 4 * int(self.lengths().sum()) * self.dim * per_channel


SHAPES = (
    Shape(1, 1, 131072, 32, 8, 128),
    Shape(17, 1, 16384, 32, 8, 128),
    Shape(64, 1, 32768, 32, 8, 128, is_uneven=True),
    Shape(1, 32, 65536, 32, 8, 128),
    Shape(1, 256, 65536, 8, 2, 128),
    Shape(64, 1, 16384, 71, 1, 64),
    Shape(64, 1, 2048, 12, 12, 64),
    Shape(8, 1, 32768, 8, 4, 256),
)


def draw(shape: Shape) -> Arrays:
    shape = shape._replace(
        batch=size(shape.batch, 2), queries=size(shape.queries, 2), keys=size(shape.keys, 32)
    )
    query = normal(0, shape.batch, shape.queries, shape.heads, shape.dim)
    key, value = (normal(seed, shape.batch, shape.keys, shape.kv_heads, shape.dim) for seed in (1, 2))
    lengths = jnp.full(shape.batch, shape.queries, jnp.int32), jnp.asarray(shape.lengths())
    return query, query, key, value, *lengths


CONTENDERS = {
    OURS: Contender(
        lambda q, k, v, _, n: jfa.dot_product_attention(
            q, k, v, key_value_seq_lengths=n, implementation=KERNELS
        )
    ),
    "cuDNN": Contender(
        lambda q, k, v, m, n: jax.nn.dot_product_attention(
            q, k, v, query_seq_lengths=m, key_value_seq_lengths=n, implementation=CUDNN
        ),
        "jax",
    ),
}

WORKERS = 2
CASES = {
    str(shape): functools.partial(compare, Problem(functools.partial(draw, shape), 0), CONTENDERS, [FORWARD])
    for shape in SHAPES
}


def report(results: tables.Results) -> str:
    rows = []
    for shape in SHAPES:
        seconds = [tables.seconds(results, str(shape), FORWARD, name) for name in CONTENDERS]
        times = (tables.cell(".3f", x, scale=1e3) for x in (*seconds, shape.least_seconds()))
        rows.append([str(shape), *times, tables.cell(".2f", tables.ratio(seconds[0], shape.least_seconds()))])
    return tables.table(["B, T, S, heads, D", *CONTENDERS, "Limit", "Ours over the limit"], rows)
