"""The attention part of the suite `fp8`: the forward pass with and without the casts, and its errors."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import tables
from contenders import FORWARD, KERNELS, OURS, Arrays, Contender, Problem, compare, machine, normal, size
from workers import Steps

import jax_flashattn as jfa

WIDE, CASTS = "Our bfloat16", "Ours with the casts"
LARGE = [(4, 4096, 16, 128), (1, 16384, 16, 128), (1, 16384, 8, 256)]
NEAR_BREAK_EVEN = [(2, 8192, 16, 128), (4, 4096, 8, 256)]
LONG_KEYS = 131072

attend = functools.partial(jfa.dot_product_attention, implementation=KERNELS)


def name(shape: tuple[int, ...], is_causal: bool) -> str:
    return f"{', '.join(map(str, shape))}{', causal' * is_causal}"


def narrow(*arrays: jax.Array) -> Arrays:
    return tuple(x.astype(jnp.float8_e4m3fn) for x in arrays)


def speed(shape: tuple[int, ...], is_causal: bool) -> Steps:
    ours = functools.partial(attend, is_causal=is_causal)
    contenders = {
        OURS: Contender(ours, arrange=narrow),
        WIDE: Contender(ours),
        CASTS: Contender(functools.partial(ours, quantization="fp8")),
    }
    problem = Problem(lambda: tuple(normal(0, 4, *map(size, shape, (1, 64, 1, 16)))), 3)
    return compare(problem, contenders, [FORWARD])


def errors(keys: int, *, value_mean: float = 0, has_planted_key: bool = False) -> Steps:
    """Against float32 on one head, with the inputs rounded already and with the rounding counted."""
    keys, dim = size(keys, 256), 128
    rng = np.random.default_rng(0)
    query, key, value = (rng.standard_normal((n, 1, dim), np.float32) for n in (128, keys, keys))
    if has_planted_key:
        query[..., 0], key[..., 0], key[keys // 2] = 8, 0, 0
        key[keys // 2, 0, 0] = (np.log(keys) + 0.5) * dim**0.5 / 8
    wide = [x.astype(jnp.bfloat16) for x in (query, key, value + value_mean)]
    calls = {OURS: (narrow(*wide), None), WIDE: (wide, None), CASTS: (wide, "fp8")}
    found = {}
    for contender, (inputs, quantization) in calls.items():
        # With fewer heads, the decoding kernel would take the call.
        out = attend(inputs[0].repeat(size(64, 1), 1), *inputs[1:], quantization=quantization)
        q, k, v = (x[:, 0].astype(np.float32) for x in inputs)
        weights = np.exp(q @ k.T * np.float32(dim**-0.5))
        exact = weights @ v / weights.sum(-1, keepdims=True)
        found[contender] = float(
            np.linalg.norm(np.asarray(out, np.float32)[:, 0] - exact) / np.linalg.norm(exact)
        )
    yield None
    return {"errors": {FORWARD: found}, "machine": machine()}


SHAPES = {
    name(shape, causal): (shape, causal) for shape in (*LARGE, *NEAR_BREAK_EVEN) for causal in (False, True)
}
ERRORS = {
    "4096 keys, N(0, 1)": functools.partial(errors, 4096),
    "128k keys, values of mean 1": functools.partial(errors, LONG_KEYS, value_mean=1),
    "The same, and one key with half the mass": functools.partial(
        errors, LONG_KEYS, value_mean=1, has_planted_key=True
    ),
}
CASES = {**{case: functools.partial(speed, *x) for case, x in SHAPES.items()}, **ERRORS}


def report(results: tables.Results) -> str:
    flops = {case: 4 * b * h * s * s * d / (1 + causal) for case, ((b, s, h, d), causal) in SHAPES.items()}
    rate = functools.partial(tables.teraflops(results, flops, 1), passes=FORWARD)
    names = (OURS, CASTS, WIDE)

    def over(case: str, top: str, bottom: str) -> tables.Figure:
        return tables.ratio(rate(case, name=top), rate(case, name=bottom))

    speeds = [
        [
            case,
            *(tables.cell(".0f", rate(case, name=x)) for x in names),
            *(tables.cell(".2f", over(case, *pair)) for pair in ((OURS, WIDE), (CASTS, WIDE))),
        ]
        for case in SHAPES
    ]
    header = ["B, T, H, D", "Ours, no casts", CASTS, WIDE]

    def error(case: str, contender: str) -> str:
        found = results.get(case, {}).get("errors", {}).get(FORWARD)
        return f"{found[contender]:.1%}" if found else tables.absence(results, case)

    rows = [[case, *(error(case, x) for x in (OURS, CASTS, WIDE))] for case in ERRORS]
    return "\n\n".join(
        [
            tables.table([*header, "No casts over bfloat16", "With the casts over bfloat16"], speeds),
            tables.table(["Error against float32", "On 8-bit inputs", "With the casts", WIDE], rows),
        ]
    )
