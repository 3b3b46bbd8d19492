"""`paged_attention` on shuffled pages, beside the hardware's limit."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import tables
from contenders import FORWARD, KERNELS, OURS, Arrays, Contender, Problem, compare, normal, size

import jax_flashattn as jfa

BYTES_PER_SECOND, FLOPS = 3e12, 600e12  # What an H100 sustains.
LATENT_DIMS = 576, 512


class Batch(NamedTuple):
    runs: tuple[tuple[int, int, int], ...]  # So many sequences, of so many queries and keys.
    page_size: int
    heads: tuple[int, int] = 32, 8
    dims: tuple[int, int] = 128, 128
    page_dtype: Any = jnp.bfloat16

    def sequences(self) -> tuple[np.ndarray, np.ndarray]:
        """Each one's queries and keys."""
        counts, queries, keys = np.transpose(self.runs)
        return np.repeat(queries, counts), np.repeat(keys, counts)

    def flops(self) -> float:
        queries, keys = self.sequences()
        return float(2 * (queries * (keys - (queries - 1) / 2)).sum() * self.heads[0] * sum(self.dims))

    def bytes(self) -> int:
        channels = self.dims[0] if self.dims == LATENT_DIMS else sum(self.dims)
        return int(self.sequences()[1].sum()) * self.heads[1] * channels * jnp.dtype(self.page_dtype).itemsize


BATCHES = {
    "Even": Batch(((32, 1, 8192),), 16),
    "Skewed": Batch(((1, 1, 131072), (31, 1, 4096)), 64),
    "8-bit pages": Batch(((32, 1, 8192),), 64, page_dtype=jnp.float8_e4m3fn),
    "MLA, 16 heads": Batch(((64, 1, 8192),), 64, (16, 1), LATENT_DIMS),
    "MLA, 128 heads": Batch(((64, 1, 8192),), 64, (128, 1), LATENT_DIMS),
    "Prefill": Batch(((2, 8192, 8192),), 16),
    "Prefill, 8-bit pages": Batch(((2, 8192, 8192),), 16, page_dtype=jnp.float8_e4m3fn),
    "A chunk on long keys": Batch(((1, 256, 65536),), 64),
    "Mixed": Batch(((1, 2048, 8192), (31, 1, 8192)), 64),
}


def draw(batch: Batch) -> Arrays:
    runs = tuple((size(n, 2), size(queries, 3), size(keys, 20)) for n, queries, keys in batch.runs)
    queries, keys = batch._replace(runs=runs).sequences()
    counts = -(-keys // batch.page_size)
    table = np.zeros((len(keys), counts.max()), np.int32)
    table[np.arange(counts.max()) < counts[:, None]] = np.random.default_rng(4).permutation(counts.sum())
    query = normal(0, queries.sum(), batch.heads[0], batch.dims[0])
    key_pages, value_pages = (
        normal(seed, counts.sum(), batch.page_size, batch.heads[1], dim, dtype=batch.page_dtype)
        for seed, dim in enumerate(batch.dims, 1)
    )
    indices = (jnp.asarray(x, jnp.int32) for x in (table, keys, np.append(0, queries.cumsum())))
    return query, query, key_pages, None if batch.dims == LATENT_DIMS else value_pages, *indices


def attend(value_dim: int, *arrays: Any) -> jax.Array:
    *others, starts = arrays
    return jfa.paged_attention(*others, query_starts=starts, value_dim=value_dim, implementation=KERNELS)


WORKERS = 2
CASES = {
    name: functools.partial(
        compare,
        Problem(functools.partial(draw, batch), 0),
        {OURS: Contender(functools.partial(attend, batch.dims[1]))},
        [FORWARD],
    )
    for name, batch in BATCHES.items()
}


def report(results: tables.Results) -> str:
    def row(name: str, batch: Batch) -> list[str]:
        seconds = tables.seconds(results, name, FORWARD, OURS)
        limit = max(batch.bytes() / BYTES_PER_SECOND, batch.flops() / FLOPS)
        return [
            name,
            " + ".join(f"{count} x ({queries}, {keys})" for count, queries, keys in batch.runs),
            str(batch.page_size),
            *(tables.cell(".3f", x, scale=1e3) for x in (seconds, limit)),
            tables.cell(".2f", tables.ratio(batch.bytes() / 1e12, seconds)),
            tables.cell(".0f", tables.ratio(batch.flops() / 1e12, seconds)),
        ]

    header = ["Batch", "Sequences x (queries, keys)", "Page", "ms", "Limit", "TB/s", "TFLOP/s"]
    return tables.table(header, (row(*each) for each in BATCHES.items()), text_columns=2)
