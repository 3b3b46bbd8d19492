"""The forward pass of `dot_product_attention` at head dimension 512, beside the portable path."""

import functools
from typing import NamedTuple

import tables
from contenders import FORWARD, KERNELS, OURS, Arrays, Contender, Problem, compare, normal, size

import jax_flashattn as jfa

DIM = 512


class Shape(NamedTuple):
    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    is_causal: bool

    def __str__(self) -> str:
        sizes = f"{self.batch}, {self.queries}, {self.keys}, {self.heads}/{self.kv_heads}"
        return sizes + (", causal" if self.is_causal else "")

    def flops(self) -> float:
        return 4 * self.batch * self.queries * self.keys * self.heads * DIM / (1 + self.is_causal)


SHAPES = (
    Shape(1, 4096, 4096, 16, 4, is_causal=False),
    Shape(1, 8192, 8192, 8, 2, is_causal=True),
    Shape(16, 1, 8192, 16, 2, is_causal=False),
)


def draw(shape: Shape) -> Arrays:
    query = normal(0, size(shape.batch, 2), size(shape.queries, 8), shape.heads, DIM)
    key, value = (normal(seed, len(query), size(shape.keys, 8), shape.kv_heads, DIM) for seed in (1, 2))
    return query, query, key, value


def contenders(shape: Shape) -> dict[str, Contender]:
    attend = functools.partial(jfa.dot_product_attention, is_causal=shape.is_causal)
    paths = {OURS: KERNELS, "Portable": "xla"}
    return {name: Contender(functools.partial(attend, implementation=path)) for name, path in paths.items()}


WORKERS = 1
CASES = {
    str(shape): functools.partial(
        compare, Problem(functools.partial(draw, shape), 0), contenders(shape), [FORWARD]
    )
    for shape in SHAPES
}


def report(results: tables.Results) -> str:
    rows = []
    for shape in SHAPES:
        seconds = [tables.seconds(results, str(shape), FORWARD, name) for name in contenders(shape)]
        rate = tables.cell(".0f", tables.ratio(shape.flops() / 1e12, seconds[0]))
        rows.append([str(shape), *(tables.cell(".3f", x, scale=1e3) for x in seconds), rate])
    return tables.table(["B, T, S, heads", "Ours, ms", "Portable, ms", "Ours, TFLOP/s"], rows)
