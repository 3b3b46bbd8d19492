"""A scan over layers whose arrays are stacked, with each slice copied and with it read in place."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from unittest import mock

import jax
import jax.numpy as jnp
import tables
from contenders import FORWARD, KERNELS, Arrays, Contender, Problem, compare, normal, size
from workers import Steps

import jax_flashattn as jfa

LAYERS = 4
SETTINGS = {"Copied": "0", "Read in place": "1"}


def experts(rows: jax.Array, weights: jax.Array) -> jax.Array:
    sizes = jnp.full(len(weights), len(rows) // len(weights))
    return jfa.grouped_matmul(rows, weights, sizes, implementation=KERNELS)


def decode(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    return jfa.dot_product_attention(query, key, value, implementation=KERNELS)


@contextlib.contextmanager
def aligned_slices(setting: str) -> Iterator[None]:
    jax.clear_caches()  # The variable is no part of their keys.
    with mock.patch.dict(os.environ, JAX_FLASHATTN_ALIGNED_SLICES=setting):
        yield


def scan(layer: Callable[..., jax.Array], carried: Sequence[int], *own: Sequence[int]) -> Steps:
    """`carried` is the shape that passes from layer to layer, and `own` are those of a layer's arrays."""

    def draw() -> Arrays:
        x, *stacks = ([size(axis, 8) for axis in shape] for shape in (carried, *own))
        return None, normal(0, *x), *(normal(i, LAYERS, *s) / s[-1] ** 0.5 for i, s in enumerate(stacks, 1))

    def model(x: jax.Array, *stacks: jax.Array) -> jax.Array:
        return jax.lax.scan(lambda x, arrays: (layer(x, *arrays), None), x, stacks)[0]

    contenders = {
        k: Contender(model, tracing=functools.partial(aligned_slices, v)) for k, v in SETTINGS.items()
    }
    return compare(Problem(draw, 0), contenders, [FORWARD])


WEIGHTS, CACHE = (64, 2048, 2048), (16, 8192, 8, 128)
WORKERS = 1
CASES = {
    "64 experts of 2048 x 2048, 65536 rows": functools.partial(scan, experts, (65536, 2048), WEIGHTS),
    "The same, 256 rows": functools.partial(scan, experts, (256, 2048), WEIGHTS),
    "Decoding, 16 x 8192 keys, 32/8 heads of 128": functools.partial(
        scan, decode, (16, 1, 32, 128), CACHE, CACHE
    ),
}


def report(results: tables.Results) -> str:
    def milliseconds(case: str, name: str) -> str:
        return tables.cell(".3f", tables.seconds(results, case, FORWARD, name), scale=1e3 / LAYERS)

    return tables.table(
        ["Layer", *SETTINGS], ([x, *(milliseconds(x, name) for name in SETTINGS)] for x in CASES)
    )
