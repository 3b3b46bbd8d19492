"""`grouped_matmul` beside PyTorch's `_grouped_mm` and one dense cuBLAS product."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import tables
from contenders import KERNELS, OURS, Arrays, Contender, Problem, compare, normal, size

import jax_flashattn as jfa

TORCH, DENSE = "PyTorch", "Dense"
NAMES = (OURS, TORCH, DENSE)


def uneven_sizes(rows: int, groups: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    return rng.multinomial(rows, rng.dirichlet(np.full(groups, 4.0)))


class Shape(NamedTuple):
    m: int
    groups: int
    k: int
    n: int
    spread: Callable[[int, int], np.ndarray] = uneven_sizes

    def __str__(self) -> str:
        return f"{self.m}, {self.groups}, {self.k}, {self.n}"

    def sizes(self) -> np.ndarray:
        return self.spread(size(self.m, 64), size(self.groups, 4)).astype(np.int32)

    def draw(self) -> Arrays:
        """The inputs are lhs, rhs, the groups' sizes, the groups' ends (for PyTorch) and a bias."""
        sizes, k, n = self.sizes(), size(self.k, 16), size(self.n, 32)
        m, groups = int(sizes.sum()), len(sizes)
        ends = jnp.asarray(sizes.cumsum(), jnp.int32)
        lhs, rhs, bias = normal(1, m, k), normal(2, groups, k, n), normal(3, groups, n)
        return normal(0, m, n), lhs, rhs, jnp.asarray(sizes), ends, bias

    def problem(self) -> Problem:
        return Problem(self.draw, differentiable=2)

    def flops(self) -> float:
        return 2 * self.m * self.k * self.n


def ours(activation: str | None = None) -> Contender:
    """With an activation, it also adds the bias."""

    def product(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, _: jax.Array, bias: jax.Array) -> jax.Array:
        epilogue = {"bias": bias, "activation": activation} if activation else {}
        return jfa.grouped_matmul(lhs, rhs, sizes, implementation=KERNELS, **epilogue)

    return Contender(product)


def _torch_product(lhs: Any, rhs: Any, sizes: Any, ends: Any, bias: Any) -> Any:
    import torch

    return torch._grouped_mm(lhs, rhs, offs=ends)


def _first_group(cotangent: jax.Array, lhs: jax.Array, rhs: jax.Array, *_: jax.Array) -> Arrays:
    return cotangent, lhs, rhs[0]


GROUPED = {OURS: ours(), TORCH: Contender(_torch_product, "torch", takes_tensors=True)}
CUBLAS = Contender(lambda lhs, rhs: lhs @ rhs, "torch", takes_tensors=True, arrange=_first_group)

SHAPES = {
    "ten squares": Shape(20480, 10, 2048, 2048),
    "mixtral-up": Shape(16384, 8, 4096, 14336),
    "qwen3-30b-up": Shape(65536, 128, 2048, 1536),
    "qwen3-30b-down": Shape(65536, 128, 768, 2048),
    "olmoe-up": Shape(65536, 64, 2048, 2048),
    "gpt-oss-down": Shape(32768, 32, 2880, 2880),
}
LABELLED = {f"{name} ({shape})": shape for name, shape in SHAPES.items()}

WORKERS = 1
CASES = {
    name: functools.partial(compare, x.problem(), GROUPED | {DENSE: CUBLAS}) for name, x in LABELLED.items()
}


def rates(results: tables.Results, shapes: dict[str, Shape] = LABELLED) -> tables.Rates:
    return tables.teraflops(results, {name: shape.flops() for name, shape in shapes.items()}, both_factor=3)


def report(results: tables.Results) -> str:
    return tables.rate_table("Case (M, G, K, N)", rates(results), list(CASES), NAMES, TORCH)


def summary(results: tables.Results) -> str:
    return tables.rate_summary(rates(results), list(CASES), NAMES)
