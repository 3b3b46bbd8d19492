"""Times a scan over layers whose arrays are stacked, with each slice copied and with it read in place.

python benchmarks/slices.py
"""

import functools
import os
from collections.abc import Callable

import jax
import jax.numpy as jnp
from timing import median_seconds, print_table

import jax_flashattn as jfa

LAYERS = 4


def experts(rows: jax.Array, weights: jax.Array) -> jax.Array:
    sizes = jnp.full(len(weights), len(rows) // len(weights))
    return jfa.grouped_matmul(rows, weights, sizes, implementation="cutlass")


def decode(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    return jfa.dot_product_attention(query, key, value, implementation="cutlass")


# A layer, the shape of what it carries, and those of its own arrays.
CASES = {
    "64 experts of 2048 x 2048, 65536 rows": (experts, (65536, 2048), [(64, 2048, 2048)]),
    "The same, 256 rows": (experts, (256, 2048), [(64, 2048, 2048)]),
    "Decoding, 16 x 8192 keys, 32/8 heads of 128": (decode, (16, 1, 32, 128), [(16, 8192, 8, 128)] * 2),
}


def compile_scan(layer: Callable[..., jax.Array], trusted: bool, *arrays: jax.Array) -> Callable[[], object]:
    def model(x: jax.Array, *stacks: jax.Array) -> jax.Array:
        return jax.lax.scan(lambda x, own: (layer(x, *own), None), x, stacks)[0]

    os.environ["JAX_FLASHATTN_ALIGNED_SLICES"] = str(int(trusted))
    jax.clear_caches()
    return functools.partial(jax.jit(model).lower(*arrays).compile(), *arrays)


def main() -> None:
    rows = []
    for name, (layer, carried, own) in CASES.items():
        arrays = [jax.random.normal(jax.random.key(0), carried, jnp.bfloat16)]
        arrays += [
            jax.random.normal(jax.random.key(1), (LAYERS, *x), jnp.bfloat16) / x[-1] ** 0.5 for x in own
        ]
        seconds = median_seconds(
            {str(trusted): compile_scan(layer, trusted, *arrays) for trusted in (False, True)}
        )
        rows.append([name, *(f"{x / LAYERS * 1e3:.3f}" for x in seconds.values())])
    print_table(["Milliseconds a layer", "Copied", "Read in place"], rows)


if __name__ == "__main__":
    main()
