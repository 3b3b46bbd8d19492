"""`chunk_kda` on the kernels, beside the portable path and flash-linear-attention, and its decoding."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import tables
from contenders import (
    FORWARD,
    KERNELS,
    OURS,
    Arrays,
    Contender,
    Problem,
    compare,
    machine,
    normal,
    size,
    time_calls,
)
from workers import Steps

import jax_flashattn as jfa

Shape = tuple[int, ...]
SHAPE = (4, 4096, 16, 128)
DECODED = [(64, 1, 32, 128), (64, 4, 32, 128)]


def draw(shape: Shape, one_decay: bool = False, group: int = 1) -> Arrays:
    """q, k and v are bfloat16, and g and beta float32. The decay is slow, so no history may be dropped."""
    sizes = map(size, shape, (1, 64, 2, 16))
    # Without the barrier, XLA fuses the generator into each use, which is slow to compile.
    q, k, v, z, cotangent = jax.lax.optimization_barrier(normal(0, 5, *sizes, dtype=jnp.float32))
    q, k = ((x / jnp.linalg.norm(x, axis=-1, keepdims=True))[:, :, ::group] for x in (q, k))
    g, beta = -1e-3 * jax.nn.softplus(z[..., 1] if one_decay else z), jax.nn.sigmoid(z[..., 0])
    return *(x.astype(jnp.bfloat16) for x in (cotangent, q, k, v)), g, beta


def flash_linear_attention(*inputs: Any) -> Any:
    from fla.ops.kda import chunk_kda

    return chunk_kda(*inputs)[0]


CONTENDERS = {
    OURS: Contender(lambda *inputs: jfa.chunk_kda(*inputs, implementation=KERNELS)[0]),
    "Our portable path": Contender(lambda *inputs: jfa.chunk_kda(*inputs, implementation="xla")[0]),
    "flash-linear-attention": Contender(flash_linear_attention, "fla", takes_tensors=True),
}


def label(shape: Shape) -> str:
    return ", ".join(map(str, shape))


def both_passes(shape: Shape, contenders: Mapping[str, Contender], **options: Any) -> Callable[[], Steps]:
    return functools.partial(compare, Problem(functools.partial(draw, shape, **options), 5), contenders)


def decode(shape: Shape) -> Steps:
    """Each step is given the state that the last one left, and donates it."""
    machine()  # Fails early without a GPU.
    _, *inputs = jax.jit(functools.partial(draw, shape))()
    batch, _, heads, dim = inputs[0].shape

    def stepper(implementation: Any) -> Callable[[], jax.Array]:
        call = functools.partial(jfa.chunk_kda, output_final_state=True, implementation=implementation)
        state = jnp.zeros((batch, heads, dim, dim), jnp.float32)
        jitted = jax.jit(lambda state, *inputs: call(*inputs, initial_state=state), donate_argnums=0)
        compiled = jitted.lower(state, *inputs).compile()

        def step() -> jax.Array:
            nonlocal state
            out, state = compiled(state, *inputs)
            return out

        return step

    calls = {OURS: stepper(KERNELS), "Our portable path": stepper("xla")}
    yield None
    return {"seconds": {FORWARD: time_calls(calls)}, "machine": machine()}


ALONE = {OURS: CONTENDERS[OURS]}
ROWS = {
    label(SHAPE): both_passes(SHAPE, CONTENDERS),
    **{label(shape): both_passes(shape, ALONE) for shape in ((1, 16384, 16, 128), (1, 65536, 4, 128))},
    f"{label(SHAPE)}, one decay a head": both_passes(SHAPE, ALONE, one_decay=True),
    f"{label(SHAPE)}, one decay, 8 key heads": both_passes(SHAPE, ALONE, one_decay=True, group=2),
}

WORKERS = 2
CASES = ROWS | {f"decode {label(shape)}": functools.partial(decode, shape) for shape in DECODED}


def report(results: tables.Results) -> str:
    def times(case: str, name: str) -> list[tables.Figure]:
        return [tables.seconds(results, case, each, name) for each in tables.PASSES]

    rows = [
        [
            case,
            *(tables.cell(".2f", *times(case, name), scale=1e3) for name in CONTENDERS),
            tables.cell(".2f", *map(tables.ratio, times(case, OURS), times(label(SHAPE), OURS))),
        ]
        for case in ROWS
    ]
    steps = []
    for shape in DECODED:
        ours, portable = (times(f"decode {label(shape)}", name)[0] for name in list(CONTENDERS)[:2])
        terabytes = 2 * 4 * math.prod(shape) // shape[1] * shape[3] / 1e12
        cells = (tables.cell(".3f", x, scale=1e3) for x in (ours, portable))
        steps.append([label(shape), *cells, tables.cell(".2f", tables.ratio(terabytes, ours))])
    return "\n\n".join(
        [
            tables.table(["B, T, H, D", *CONTENDERS, "Our time over the first row's"], rows),
            tables.table(["Decoding B, T, H, D", OURS, "Our portable path", "Our TB/s of state"], steps),
        ]
    )
