"""`chunk_kda` on the kernels, beside the portable path and flash-linear-attention."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import tables
from contenders import KERNELS, OURS, Arrays, Contender, Problem, compare, normal, size

import jax_flashattn as jfa

SHAPE = (4, 4096, 16, 128)


def draw() -> Arrays:
    """The inputs are q, k and v in bfloat16, and g and beta in float32."""
    shape = map(size, SHAPE, (1, 64, 1, 16))
    # Without the barrier, XLA fuses the generator into each use, which is slow to compile.
    q, k, v, z, cotangent = jax.lax.optimization_barrier(normal(0, 5, *shape, dtype=jnp.float32))
    q, k = (x / jnp.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    g, beta = -jax.nn.softplus(z - 3), jax.nn.sigmoid(z[..., 0])
    return *(x.astype(jnp.bfloat16) for x in (cotangent, q, k, v)), g, beta


def flash_linear_attention(*inputs: Any) -> Any:
    from fla.ops.kda import chunk_kda

    return chunk_kda(*inputs)[0]


CONTENDERS = {
    OURS: Contender(lambda *inputs: jfa.chunk_kda(*inputs, implementation=KERNELS)[0]),
    "Our portable path": Contender(lambda *inputs: jfa.chunk_kda(*inputs, implementation="xla")[0]),
    "flash-linear-attention": Contender(flash_linear_attention, "fla", takes_tensors=True),
}
CASE = ", ".join(map(str, SHAPE))

WORKERS = 1
CASES = {CASE: functools.partial(compare, Problem(draw, 5), CONTENDERS)}


def report(results: tables.Results) -> str:
    pairs = ([tables.seconds(results, CASE, each, name) for each in tables.PASSES] for name in CONTENDERS)
    return tables.table(
        ["B, T, H, D", *CONTENDERS], [[CASE, *(tables.cell(".2f", *x, scale=1e3) for x in pairs)]]
    )
