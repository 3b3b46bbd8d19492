"""Attention's cases on inputs that e4m3 holds exactly, so that the float64 reference needs no change."""

import attention_cases
import jax.numpy as jnp
import numpy as np
from element_bounds import Expected, assert_within_bounds

import jax_flashattn as jfa

E4M3 = jnp.float8_e4m3fn
NAMES = ("query", "key", "value")

# A weight is rounded to 4 significant bits, which moves it by 2.7% on average.
ROUNDOFF, TYPICAL_ERROR = 2.0**-4, 0.035
# The FP8 products of the scores keep about 14 bits of each sum.
LOGIT_ERROR = 2e-3


def make_inputs(case):
    """Each head has a size of its own, so that each needs its own scale."""
    inputs = attention_cases.make_inputs(case)
    if "huge_logits" in case.features:
        return inputs | {"value": inputs["value"].astype(E4M3).astype(inputs["value"].dtype)}
    rng = np.random.default_rng(0)
    for name in NAMES:
        x = inputs[name].astype(E4M3).astype(np.float32)
        sizes = 2.0 ** rng.integers(-1, 2 if name != "key" else 1, (*x.shape[:-3], 1, x.shape[-2], 1))
        inputs[name] = (x * sizes).astype(inputs[name].dtype)
    return inputs


def relative_error(actual, expected):
    actual, expected = (np.asarray(x, np.float64) for x in (actual, expected))
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30)


def assert_matches(actual, expected, dtype="bfloat16"):
    """`expected` has the bounds of `dtype`. Those of e4m3 are wide, so the typical error is checked too."""
    widening = ROUNDOFF / (float(jnp.finfo(dtype).eps) / 2)
    bounds = {name: Expected(x.value, widening * x.bound) for name, x in expected.items()}
    lse = expected["lse"].value
    bounds["lse"] = Expected(lse, LOGIT_ERROR * (2 + np.abs(np.nan_to_num(lse, neginf=0))))
    assert_within_bounds(actual, {name: bounds[name] for name in actual})
    assert relative_error(actual["out"], expected["out"].value) < TYPICAL_ERROR


def program(case, implementation):
    """(function, arrays, check) for both passes under quantization="fp8"."""
    inputs = make_inputs(case)
    arrays, static = attention_cases.split_static(inputs)
    static["quantization"] = "fp8"

    def check(actual):
        assert actual["out"].dtype == inputs["query"].dtype
        expected = attention_cases.expect(inputs)
        assert actual.keys() == expected.keys()
        assert_matches(actual, expected, case.dtype)

    return lambda arrays: attention_cases.differentiate(arrays | static, implementation), arrays, check


def check(case, implementation):
    function, arrays, check_results = program(case, implementation)
    check_results(attention_cases.jit(function)(arrays))


def forward(inputs, implementation):
    """out and lse, with query, key and value passed as `Quantized`."""
    options = {name: x for name, x in inputs.items() if name != "d_out"}
    for name in NAMES:
        eighths = (8 * inputs[name].astype(np.float32)).astype(E4M3)
        options[name] = jfa.Quantized(eighths, np.full((1,) * eighths.ndim, 1 / 8, np.float32))
    out, lse = jfa.dot_product_attention(**options, implementation=implementation, return_residual=True)
    return {"out": out, "lse": lse}


def program_for_row(dtype, dim):
    """Ragged at both ends, with two runs of keys."""
    case = attention_cases.Case("bottom_right+sinks", 333, 1300, dim, dim, (1,), 4, 2, dtype)
    return program(case, "cutlass")


def long_row(kind, keys, dim, queries=128):
    """e4m3 query, key and value of one head, on which a plain FP8 kernel loses much of the sum."""
    rng = np.random.default_rng(1)
    query, key, value = (rng.standard_normal((n, 1, dim), np.float32) for n in (queries, keys, keys))
    value += 1
    if kind == "drift":
        value += np.linspace(-1, 2, keys, dtype=np.float32)[:, None, None]
    elif kind != "offset":  # One key has half of each row's mass, and a value unlike the others'.
        where = {"first_key": 0, "middle_key": keys // 2 + 77, "last_key": keys - 1}[kind]
        query[..., 0], key[..., 0], key[where], value[where] = 8, 0, 0, rng.standard_normal(dim)
        key[where, 0, 0] = (np.log(keys) + 0.5) * dim**0.5 / 8
    return [x.astype(E4M3) for x in (query, key, value)]


def long_row_error(kind, keys, dim, implementation):
    """The largest relative error of a row."""
    narrow = long_row(kind, keys, dim)
    # More equal heads than an H100 has SMs, so that some tiles follow another.
    out = jfa.dot_product_attention(narrow[0].repeat(140, 1), *narrow[1:], implementation=implementation)
    assert (out == out[:, :1]).all()
    query, key, value = (x[:, 0].astype(np.float32) for x in narrow)
    weights = np.exp(query @ key.T * np.float32(dim**-0.5))
    expected = weights @ value / weights.sum(-1, keepdims=True)
    return max(map(relative_error, np.asarray(out)[:, -1], expected))
