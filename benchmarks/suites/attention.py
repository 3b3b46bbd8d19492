"""Plain and causal attention beside cuDNN, through JAX and through PyTorch, and FlashAttention-3."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import tables
from contenders import (
    CUDNN,
    FORWARD,
    KERNELS,
    OURS,
    TINY,
    Arrays,
    Contender,
    Problem,
    compare,
    normal,
    size,
)

import jax_flashattn as jfa

JAX_CUDNN, TORCH_CUDNN, FA3 = "JAX's cuDNN", "PyTorch's cuDNN", "FA3"
NAMES = (OURS, JAX_CUDNN, TORCH_CUDNN, FA3)


class Shape(NamedTuple):
    batch: int
    length: int
    heads: int
    kv_heads: int
    dim: int
    causal: bool = False
    queries: int | None = None  # Unless as many as keys.

    def __str__(self) -> str:
        length = f"q{self.queries} s{self.length}" if self.queries else f"s{self.length}"
        mask = "causal" if self.causal else "full"
        return f"b{self.batch} {length} h{self.heads}/{self.kv_heads} d{self.dim} {mask}"

    def draw(self, dtype: Any = jnp.bfloat16) -> Arrays:
        batch, keys, dim = size(self.batch, 2), size(self.length, 32), size(self.dim, 16)
        kv_heads = size(self.kv_heads, 1)
        query = batch, size(self.queries or keys, 32), kv_heads * self.heads // self.kv_heads, dim
        key = batch, keys, kv_heads, dim
        return tuple(normal(seed, *shape, dtype=dtype) for seed, shape in enumerate((query, query, key, key)))

    def problem(self) -> Problem:
        return Problem(self.draw, differentiable=3)

    def flops(self) -> float:
        return 4 * self.batch * self.heads * self.length**2 * self.dim / (2 if self.causal else 1)


def ours(**options: Any) -> Contender:
    return Contender(functools.partial(jfa.dot_product_attention, implementation=KERNELS, **options))


def jax_cudnn(**options: Any) -> Contender:
    return Contender(functools.partial(jax.nn.dot_product_attention, implementation=CUDNN, **options), "jax")


def flash_attention_3(**options: Any) -> Contender:
    def attend(*inputs: jax.Array) -> jax.Array:
        import dew_flash_attn

        return dew_flash_attn.flash_mha(*inputs, **options)

    return Contender(attend, "dew_flash_attn")


def pytorch(backend: str, is_causal: bool) -> Contender:
    """`scaled_dot_product_attention` held to one `SDPBackend`, which reads our [B, T, H, D] in place."""

    def attend(query: Any, key: Any, value: Any) -> Any:
        from torch.nn import attention, functional

        inputs = (x.transpose(1, 2) for x in (query, key, value))
        with attention.sdpa_kernel(getattr(attention.SDPBackend, "MATH" if TINY else backend)):
            out = functional.scaled_dot_product_attention(
                *inputs, is_causal=is_causal, enable_gqa=query.shape[2] != key.shape[2]
            )
        return out.transpose(1, 2)

    return Contender(attend, "torch", takes_tensors=True)


def plain_contenders(is_causal: bool) -> dict[str, Contender]:
    return {
        OURS: ours(is_causal=is_causal),
        JAX_CUDNN: jax_cudnn(is_causal=is_causal),
        TORCH_CUDNN: pytorch("CUDNN_ATTENTION", is_causal),
        FA3: flash_attention_3(is_causal=is_causal),
    }


SHAPES = (
    *(
        Shape(16384 // length, length, 2048 // dim, 2048 // dim, dim, causal)
        for dim in (64, 128, 256)
        for length in (1024, 4096, 16384)
        for causal in (False, True)
    ),
    Shape(2, 8192, 32, 8, 128, True),
    Shape(32, 1024, 12, 12, 64, True),
)
LABELS = [str(shape) for shape in SHAPES]
DENSE, DENSE_SIZE = "dense product", 8192


def draw_matrices() -> Arrays:
    side = size(DENSE_SIZE, 32)
    return None, normal(0, side, side), normal(1, side, side)


WORKERS = 7
CASES = {str(x): functools.partial(compare, x.problem(), plain_contenders(x.causal)) for x in SHAPES}
CASES[DENSE] = functools.partial(
    compare, Problem(draw_matrices, 2), {DENSE: Contender(jnp.matmul)}, [FORWARD]
)


def rates(results: tables.Results) -> tables.Rates:
    flops = {str(shape): shape.flops() for shape in SHAPES} | {DENSE: 2 * DENSE_SIZE**3}
    return tables.teraflops(results, flops, both_factor=3.5)


def report(results: tables.Results) -> str:
    return tables.rate_table("Batch, length, heads/key heads, dimension", rates(results), LABELS, NAMES, FA3)


def summary(results: tables.Results) -> str:
    return tables.rate_summary(rates(results), LABELS, NAMES)


def plot(results: tables.Results, path: Path) -> None:
    from matplotlib.figure import Figure

    rate = rates(results)
    figure = Figure(figsize=(10, 1.5 + 0.36 * len(LABELS)), layout="constrained")
    height = 0.8 / len(NAMES)
    for axes, passes in zip(figure.subplots(1, 2, sharey=True), tables.PASSES, strict=True):
        for i, name in enumerate(NAMES):
            bars = {row - 0.4 + (i + 0.5) * height: rate(x, passes, name) for row, x in enumerate(LABELS)}
            if bars := {place: x for place, x in bars.items() if not isinstance(x, str)}:
                axes.barh(list(bars), list(bars.values()), height, color=f"C{i}", label=name)
        if not isinstance(dense := rate(DENSE, FORWARD, DENSE), str):
            axes.axvline(dense, color="grey", linestyle="--", label=DENSE)
        axes.set(title=passes, xlabel="TFLOP/s", ylim=(len(LABELS) - 0.5, -0.5))
        axes.set_yticks(range(len(LABELS)), LABELS)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(path, dpi=100)
