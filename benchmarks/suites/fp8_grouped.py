"""The part of the suite `fp8` with two 8-bit operands: the grouped product and the expert layer."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import tables
from contenders import BOTH, FORWARD, KERNELS, OURS, Arrays, Contender, Problem, compare, normal, size
from workers import Steps

import jax_flashattn as jfa
from suites.grouped import Shape

DEEPGEMM, WIDE, CASTS = "DeepGEMM", "Our bfloat16", "Ours with the casts"
ROWS, WEIGHTS = (1, 128), (1, 128, 128)

PRODUCTS = {
    "mixtral-up": Shape(16384, 8, 4096, 14336),
    "qwen3-30b-up": Shape(65536, 128, 2048, 1536),
    "qwen3-30b-down": Shape(65536, 128, 768, 2048),
    "olmoe-up": Shape(65536, 64, 2048, 2048),
    "deepseek-up": Shape(32768, 8, 7168, 4096),
}


def draw_product(shape: Shape) -> Arrays:
    """A stand-in for the cotangent, then lhs, rhs as [G, N, K], and the sizes."""
    sizes, k, n = shape.sizes(), size(shape.k, 32), size(shape.n, 32)
    return jnp.zeros(()), normal(1, int(sizes.sum()), k), normal(2, len(sizes), n, k), jnp.asarray(sizes)


def quantized(cotangent: jax.Array, lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> Arrays:
    return cotangent, jfa.quantize(lhs, ROWS), jfa.quantize(rhs, WEIGHTS), sizes


def padded(cotangent: jax.Array, lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> Arrays:
    """DeepGEMM needs each group padded to 128 rows. That counts as neither time nor work."""
    counts = np.asarray(sizes)
    groups = np.concatenate(
        [np.pad(np.full(n, g), (0, -n % 128), constant_values=-1) for g, n in enumerate(counts)]
    )
    _, rows, weights, _ = quantized(cotangent, lhs[np.cumsum(groups >= 0) - 1], rhs, sizes)
    out = jnp.zeros((len(groups), rhs.shape[1]), jnp.bfloat16)
    return (
        cotangent,
        rows.qvalue,
        rows.scale.T,
        weights.qvalue,
        weights.scale,
        out,
        jnp.asarray(groups, jnp.int32),
    )


def on_deepgemm(lhs: Any, lhs_scale: Any, rhs: Any, rhs_scale: Any, out: Any, groups: Any) -> Any:
    import deep_gemm

    factors = (lhs, lhs_scale.t()), (rhs, rhs_scale)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(*factors, out, groups, disable_ue8m0_cast=True)
    return out


def product_speed(shape: Shape) -> Steps:
    product = functools.partial(jfa.grouped_matmul, transpose_rhs=True, implementation=KERNELS)
    contenders = {
        OURS: Contender(product, arrange=quantized),
        DEEPGEMM: Contender(on_deepgemm, "deep_gemm", takes_tensors=True, arrange=padded),
        CASTS: Contender(functools.partial(product, quantization="fp8")),
        WIDE: Contender(product),
    }
    return compare(Problem(functools.partial(draw_product, shape), 2), contenders, [FORWARD])


class Layer(NamedTuple):
    """Experts of a published width, as many as one device of several would hold."""

    tokens: int
    experts: int
    top_k: int
    width: int
    expert_width: int

    def draw(self) -> Arrays:
        t, e, k, d, f = map(size, self, (16, 4, 2, 32, 32))
        experts = jax.lax.top_k(normal(0, t, e, dtype=jnp.float32), k)[1]
        up, down = normal(1, e, d, 2 * f) * d**-0.5, normal(2, e, f, d) * f**-0.5
        return normal(3, t, d), normal(4, t, d), jnp.full((t, k), 1 / k), up, down, experts

    def flops(self) -> float:
        """Of the forward pass."""
        return 6 * self.tokens * self.top_k * self.width * self.expert_width


LAYERS = {
    "olmoe": Layer(16384, 32, 8, 2048, 1024),
    "qwen3-30b": Layer(16384, 32, 8, 2048, 768),
    "deepseek": Layer(16384, 8, 2, 7168, 2048),
    "mixtral": Layer(8192, 4, 2, 4096, 14336),
    "olmoe, fewer rows": Layer(4096, 32, 8, 2048, 1024),
}


def layer_speed(layer: Layer) -> Steps:
    def apply(quantization: Any, x: jax.Array, *arrays: jax.Array) -> jax.Array:
        *floats, experts = arrays
        return jfa.expert_mlp(x, experts, *floats, quantization=quantization, implementation=KERNELS)

    contenders = {name: Contender(functools.partial(apply, x)) for name, x in ((CASTS, "fp8"), (WIDE, None))}
    return compare(Problem(layer.draw, differentiable=4), contenders, [BOTH])


_PRODUCTS = {f"{name} ({shape})": shape for name, shape in PRODUCTS.items()}
_LAYERS = {f"{name} {tuple(layer)}": layer for name, layer in LAYERS.items()}
CASES = {
    **{case: functools.partial(product_speed, shape) for case, shape in _PRODUCTS.items()},
    **{case: functools.partial(layer_speed, layer) for case, layer in _LAYERS.items()},
}


def report(results: tables.Results) -> str:
    rate = tables.teraflops(
        results, {case: x.flops() for case, x in (_PRODUCTS | _LAYERS).items()}, both_factor=3
    )

    def row(case: str, passes: str, names: tuple[str, ...], *pairs: tuple[str, str]) -> list[str]:
        rates = [tables.cell(".0f", rate(case, passes, name)) for name in names]
        ratios = (tables.ratio(rate(case, passes, top), rate(case, passes, bottom)) for top, bottom in pairs)
        return [*rates, *(tables.cell(".2f", x) for x in ratios)]

    names, pairs = (OURS, DEEPGEMM, CASTS, WIDE), ((OURS, DEEPGEMM), (CASTS, WIDE))
    products = [[case, *row(case, FORWARD, names, *pairs)] for case in _PRODUCTS]
    raced = [tables.ratio(rate(case, FORWARD, OURS), rate(case, FORWARD, DEEPGEMM)) for case in _PRODUCTS]
    products.append(["**Geometric mean**", *[""] * len(names), tables.mean_cell(".2f", raced), ""])
    layers = [
        [case, str(x.tokens * x.top_k // x.experts), *row(case, BOTH, (CASTS, WIDE), (CASTS, WIDE))]
        for case, x in _LAYERS.items()
    ]
    gain = "With the casts over bfloat16"
    product_header = ["Forward (M, G, K, N)", "Ours, no casts", f"{DEEPGEMM}, no casts", CASTS, WIDE]
    layer_header = [
        "Forward+backward (tokens, experts, top k, width, expert width)",
        "Rows an expert",
        CASTS,
        WIDE,
    ]
    return "\n\n".join(
        [
            tables.table([*product_header, f"Ours over {DEEPGEMM}", gain], products),
            tables.table([*layer_header, gain], layers),
        ]
    )
