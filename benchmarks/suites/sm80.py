"""The sm80 kernels, with PyTorch's FlashAttention-2 as attention's peer. On Hopper, build only those."""

import functools
from collections.abc import Mapping

import jax
import tables
from contenders import OURS, TINY, Contender, Problem, compare
from workers import Steps

import jax_flashattn as jfa
from suites import attention, grouped

FA2 = "FA2"
SHAPES = [shape for shape in attention.SHAPES if shape.dim <= 128]


def on_sm80(problem: Problem, contenders: Mapping[str, Contender]) -> Steps:
    _, *inputs = jax.eval_shape(problem.draw)
    for call in jfa.explain(contenders[OURS].function, *inputs):
        if not TINY and "/sm80/" not in str(call.kernel):
            raise RuntimeError(f"the call takes {call.kernel}. Build with JAX_FLASHATTN_CUDA_ARCHS=80")
    return compare(problem, contenders)


def attention_case(shape: attention.Shape) -> Steps:
    fa2 = attention.pytorch("FLASH_ATTENTION", shape.causal)
    return on_sm80(shape.problem(), {OURS: attention.ours(is_causal=shape.causal), FA2: fa2})


WORKERS = 4
CASES = {str(shape): functools.partial(attention_case, shape) for shape in SHAPES} | {
    name: functools.partial(on_sm80, shape.problem(), {OURS: grouped.ours()})
    for name, shape in grouped.LABELLED.items()
}


def report(results: tables.Results) -> str:
    def row(title: str, rates: tables.Rates, cases: list[str]) -> list[str]:
        columns = tables.rate_columns(rates, cases, (OURS, FA2), ()).values()
        return [title, *(tables.mean_cell(style, *figures) for style, figures in columns)]

    rows = [
        row(f"Attention, dimension {dim}", attention.rates(results), [str(x) for x in SHAPES if x.dim == dim])
        for dim in (64, 128)
    ]
    rows.append(row("The grouped product", grouped.rates(results), list(grouped.LABELLED)))
    return tables.table(["Geometric mean of the shapes above", OURS, FA2], rows)
