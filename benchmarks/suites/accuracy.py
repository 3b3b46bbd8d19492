"""The error of each contender's output and gradients, against float32."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tables
from contenders import BOTH, TINY, Arrays, Contender, Problem, Programs, failure, machine
from workers import Steps

from suites import attention, grouped

EXACT = "float32"
FLOAT16 = jnp.bfloat16 if TINY else jnp.float16  # On a CPU, `jax.nn` refuses float16.
ATTENTION = attention.Shape(2, 2048, 8, 8, 128, causal=True)
GROUPED = grouped.Shape(4096, 4, 2880, 2880)


def widen(*arrays: jax.Array) -> Arrays:
    return tuple(x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in arrays)


def on_host(x: Any) -> np.ndarray:
    return np.asarray(x if isinstance(x, jax.Array) else x.detach().float().cpu(), np.float64)


def errors(problem: Problem, contenders: Mapping[str, Contender], exact: Callable[..., jax.Array]) -> Steps:
    reference = Contender(exact, arrange=widen, tracing=lambda: jax.default_matmul_precision("highest"))
    programs = Programs(problem, {EXACT: reference, **contenders}, [BOTH])
    programs.warm_up()
    yield None
    calls = programs.calls(BOTH, programs.draw())
    if EXACT not in calls:
        raise RuntimeError(f"the reference {programs.absent[BOTH][EXACT]}")
    expected = [on_host(x) for x in calls.pop(EXACT)()]
    found: dict[str, list[float] | str] = {}
    for name, call in calls.items():
        try:
            pairs = zip(map(on_host, call()), expected, strict=True)
            found[name] = [float(np.linalg.norm(x - y) / np.linalg.norm(y)) for x, y in pairs]
        except Exception as error:
            found[name] = failure(error)
    return {"errors": {BOTH: found | programs.absent[BOTH]}, "machine": machine()}


def attention_errors(dtype: Any) -> Steps:
    problem = Problem(functools.partial(ATTENTION.draw, dtype), 3)
    exact = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    return errors(problem, attention.plain_contenders(is_causal=True), exact)


def group_by_group(lhs: jax.Array, rhs: jax.Array, *_: jax.Array) -> jax.Array:
    groups = jnp.split(lhs, GROUPED.sizes().cumsum()[:-1].tolist())
    return jnp.concatenate([rows @ rhs[i] for i, rows in enumerate(groups)])


WORKERS = 1
CASES = {
    "Attention, bfloat16": functools.partial(attention_errors, jnp.bfloat16),
    "Attention, float16": functools.partial(attention_errors, FLOAT16),
    "Grouped product, bfloat16": functools.partial(
        errors, GROUPED.problem(), grouped.GROUPED, group_by_group
    ),
}


def report(results: tables.Results) -> str:
    rows = []
    for case in CASES:
        found = results.get(case, {}).get("errors", {}).get(BOTH, {"": tables.absence(results, case)})
        for name, figures in found.items():
            if isinstance(figures, str):
                rows.append([case, name, figures.partition(":")[0], ""])
            else:
                output, *gradients = (f"{x:.2e}" for x in figures)
                rows.append([case, name, output, ", ".join(gradients)])
    table = tables.table(["Case", "Contender", "Output", "Gradients, by input"], rows, text_columns=2)
    return f"Attention is {ATTENTION}, and the grouped product has M, G, K, N = {GROUPED}.\n\n{table}"
