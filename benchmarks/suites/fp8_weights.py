"""The part of the suite `fp8` that memory bounds: `quantize`, and 16-bit rows on 8-bit weights."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import tables
from contenders import FORWARD, KERNELS, OURS, Arrays, Contender, Problem, compare, normal, size
from workers import Steps

import jax_flashattn as jfa
from suites.experts import Shape as Layer
from suites.grouped import Shape

WIDE = "Our bfloat16"

CASTS = {
    "Rows [32768, 4096] in (1, 128)": ((32768, 4096), (1, 128)),
    "Weights [32, 2048, 2048] in (1, 128, 128)": ((32, 2048, 2048), (1, 128, 128)),
    "Keys [16, 4096, 16, 128] by batch row and head": ((16, 4096, 16, 128), (1, None, 1, None)),
}
LAYERS = {
    f"Layer: {name} {tuple(x)}": x
    for name, x in {
        "qwen3-30b": Layer(8, 128, 8, 2048, 768),
        "olmoe": Layer(32, 64, 8, 2048, 1024),
        "mixtral": Layer(1, 4, 2, 4096, 14336),
        "qwen3-30b, sorted": Layer(256, 128, 8, 2048, 768),
    }.items()
}
PRODUCTS = {
    f"Product: {x.m // x.groups} rows a group ({x})": x
    for x in (Shape(rows * 8, 8, 4096, 14336) for rows in (8, 64, 256, 1024))
}


def cast_speed(shape: tuple[int, ...], blocks: tuple[int | None, ...]) -> Steps:
    problem = Problem(lambda: (jnp.zeros(()), normal(0, *(size(n, 8) for n in shape))), 1)
    cast = functools.partial(jfa.quantize, block_shape=blocks, implementation=KERNELS)
    return compare(problem, {OURS: Contender(cast)}, [FORWARD])


def in_8_bits(kernel: jax.Array) -> jfa.Quantized:
    return jfa.quantize(jax.lax.collapse(kernel, 2), (1, 128, 128))


def layer_speed(shape: Layer) -> Steps:
    """The whole `MixtureOfExperts`, router included."""
    from flax import nnx

    shape = Layer(*map(size, shape, (2, 4, 2, 16, 16)))
    graph, state = nnx.split(nnx.eval_shape(shape.make_layer))

    def apply(weights: list[Any], x: jax.Array) -> jax.Array:
        return nnx.merge(graph, jax.tree.unflatten(jax.tree.structure(state), weights))(x)[0]

    def contender(convert: Callable[[jax.Array], Any]) -> Contender:
        def arrange(cotangent: Any, weights: Any, x: jax.Array) -> Arrays:
            """As a list, since flattening a state at each call could leave the GPU waiting."""
            return cotangent, [convert(w) if w.ndim > 2 else w for w in jax.tree.leaves(weights)], x

        return Contender(apply, arrange=arrange)

    return compare(shape.problem(), {OURS: contender(in_8_bits), WIDE: contender(lambda w: w)}, [FORWARD])


def product_speed(shape: Shape) -> Steps:
    def draw() -> Arrays:
        sizes, k, n = shape.sizes(), size(shape.k, 32), size(shape.n, 32)
        return jnp.zeros(()), normal(1, int(sizes.sum()), k), normal(2, len(sizes), k, n), jnp.asarray(sizes)

    product = functools.partial(jfa.grouped_matmul, implementation=KERNELS)
    narrow = Contender(product, arrange=lambda d_out, lhs, rhs, sizes: (d_out, lhs, in_8_bits(rhs), sizes))
    return compare(Problem(draw, 2), {OURS: narrow, WIDE: Contender(product)}, [FORWARD])


CASES = {
    **{case: functools.partial(cast_speed, *x) for case, x in CASTS.items()},
    **{case: functools.partial(layer_speed, x) for case, x in LAYERS.items()},
    **{case: functools.partial(product_speed, x) for case, x in PRODUCTS.items()},
}


def report(results: tables.Results) -> str:
    def seconds(case: str, name: str = OURS) -> tables.Figure:
        return tables.seconds(results, case, FORWARD, name)

    casts = [
        [case, tables.cell(".2f", tables.ratio(3e-12 * math.prod(shape), seconds(case)))]
        for case, (shape, _) in CASTS.items()
    ]
    products = [
        [
            case,
            *(tables.cell(".3f", seconds(case, name), scale=1e3) for name in (OURS, WIDE)),
            tables.cell(".2f", tables.ratio(seconds(case, WIDE), seconds(case))),
        ]
        for case in LAYERS | PRODUCTS
    ]
    header = ["16-bit rows, forward, ms", "On 8-bit weights, no casts", WIDE, "Speed over bfloat16"]
    return "\n\n".join(
        [tables.table(header, products), tables.table(["`quantize` from bfloat16", "TB/s"], casts)]
    )
