"""Every row of every table of kernels, pinned, with each of its plans, against the float64 references.

    XLA_PYTHON_CLIENT_ALLOCATOR=platform compute-sanitizer --tool memcheck --report-api-errors no \
        python -m pytest tests/test_rows.py -k cutlass
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import attention_cases
import convolution_reference
import cross_entropy_reference
import fp8_cases
import fused_cases
import gemv_reference
import grouped_reference
import jax
import kda_reference
import multi_matmul_cases
import norm_reference
import paged_cases
import paged_reference
import pinning
import pytest
import quantize_cases
import routing_cases
import scaled_reference
from element_bounds import assert_within_bounds
from fake_gpus import H100

import jax_flashattn as jfa
from jax_flashattn._core import dispatch, extension
from jax_flashattn._ops.gemv.api import gemv


class Program(NamedTuple):
    function: Callable
    arrays: object
    check: Callable


@functools.cache
def attention(dtype, key_dim, value_dim, features, decodes):
    options = {
        "plain": "sinks",
        "dropout": "dropout",
        "mask": "sparse_b1ts",
        "cap": "soft_cap",
        "terms": "traced_scale+bias_b11s+constant_bias+alibi+relative_128",
        "general": "bias+soft_cap+dropout+relative_5+sparse_1hts",
    }[features]
    # More tiles of 64 queries than an H100 has SMs, ragged at both ends.
    shape = (3, 1100) if decodes else (333, 420)
    masks = "cache" if decodes else "window+offsets+key_lengths"
    case = attention_cases.Case(f"{masks}+{options}", *shape, key_dim, value_dim, (3,), 8, 2, dtype)
    inputs = attention_cases.make_inputs(case)
    arrays, static = attention_cases.split_static(inputs)
    expect = functools.cache(lambda: attention_cases.expect(inputs))
    return Program(
        lambda arrays: attention_cases.differentiate(arrays | static, "cutlass"),
        arrays,
        lambda actual: assert_within_bounds(actual, expect()),
    )


@functools.cache
def fp8_attention(dtype, dim):
    return Program(*fp8_cases.program_for_row(dtype, dim))


@functools.cache
def decoding(dtype, key_dim, value_dim, cache_bits):
    arrays = paged_reference.make_batch(
        [700, 45],
        [1, 9],
        heads=(16, 1),
        dims=(key_dim, value_dim),
        dtype=jax.numpy.dtype(dtype),
        page_dtype=paged_reference.FLOAT8 if cache_bits == 8 else None,
        latent=key_dim > 512,
    )
    expected = paged_reference.attention(**arrays, value_dim=value_dim)["out"]
    options = {"value_dim": 512} if key_dim > 512 else {}
    return Program(
        lambda arrays: jfa.paged_attention(**arrays, **options, implementation="cutlass"),
        arrays,
        lambda out: assert_within_bounds({"out": out}, {"out": expected}),
    )


@functools.cache
def grouped(dtype, features, transposed):
    extras = {"plain": "alpha", "general": "c float32_bias"}[features]
    *arrays, options = case = grouped_reference.random_case(
        [1, 0, 615, 63], 264, 520, rows=700, dtype=dtype, extras=extras, transpose_rhs=transposed
    )
    return Program(
        lambda arrays: grouped_reference.differentiate(*arrays, implementation="cutlass", **options),
        arrays,
        lambda actual: grouped_reference.assert_matches(actual, *case),
    )


@functools.cache
def grouped_fused(dtype):
    arrays = fused_cases.draw(dtype, "swiglu", [1, 0, 615, 63], 700, 264, 264)
    return Program(
        lambda arrays: fused_cases.run(arrays, "swiglu", "cutlass"),
        arrays,
        lambda actual: fused_cases.assert_matches(actual, arrays, "swiglu"),
    )


@functools.cache
def scaled_product(dtype, features):
    quantized = {"quantized": "lhs rhs", "preferred_element_type": dtype}
    settings = {
        "plain": {"quantization": "fp8"},
        "swiglu": quantized | {"activation": "swiglu"},
        "general": quantized | {"extras": "alpha c"},
    }[features]
    *arrays, options = case = scaled_reference.product_case(
        [1, 0, 2100, 63], 288, 1152, rows=2200, dtype=dtype, **settings
    )
    return Program(
        lambda arrays: scaled_reference.differentiate(*arrays, implementation="cutlass", **options),
        arrays,
        lambda actual: scaled_reference.assert_product_matches(actual, *case),
    )


@functools.cache
def scaled_layer(dtype):
    *arrays, options = case = scaled_reference.layer_case(300, 160, 256, dtype=dtype, quantization="fp8")
    return Program(
        lambda arrays: scaled_reference.differentiate_layer(*arrays, implementation="cutlass", **options),
        arrays,
        lambda actual: scaled_reference.assert_layer_matches(actual, *case),
    )


@functools.cache
def kda(dtype, dim, length):
    inputs, ids = kda_reference.draw("segments", dtype, (2, length, 3, dim), dim)
    arrays = inputs, ids, kda_reference.draw_cotangents(inputs)
    return Program(
        lambda arrays: kda_reference.with_gradients(kda_reference.chunked_by("cutlass"), *arrays),
        arrays,
        lambda actual: kda_reference.assert_matches(actual, *arrays, "cutlass"),
    )


@functools.cache
def kda_convolution(dtype):
    arrays = convolution_reference.draw(dtype, (2, 131, 5, 128))
    return Program(
        lambda arrays: convolution_reference.with_gradients(
            *arrays, normalises=True, implementation="cutlass"
        ),
        arrays,
        lambda actual: convolution_reference.assert_matches(actual, *arrays, normalises=True),
    )


@functools.cache
def cross_entropy(dtype, features):
    """The fused kernel leaves a width that is no multiple of 8 to the others."""
    arrays = cross_entropy_reference.inputs(
        (300,), 72 if features == "fused" else 20, 7001, jax.numpy.dtype(dtype)
    )
    options = {"z_loss": 0.01, "logits_soft_cap": 4.0 if features == "soft_cap" else None}
    return Program(
        lambda arrays: cross_entropy_reference.loss_and_gradients(
            *arrays, **options, implementation="cutlass"
        ),
        arrays,
        lambda actual: cross_entropy_reference.assert_close(
            actual, cross_entropy_reference.reference(*arrays, **options), dtype
        ),
    )


@functools.cache
def matrix_vector(dtype):
    arrays, options = gemv_reference.draw("rms norm and swiglu", jax.numpy.dtype(dtype), 3, 1040, 200)
    return Program(
        lambda arrays: gemv(**arrays, **options, implementation="cutlass"),
        arrays,
        lambda actual: gemv_reference.assert_matches(actual, arrays, options),
    )


@functools.cache
def norm(dtype):
    case = norm_reference.draw((1401, 780), dtype)
    return Program(
        lambda case: norm_reference.with_gradients(*case, is_centred=True, implementation="cutlass"),
        case,
        lambda actual: norm_reference.assert_matches(actual, *case, is_centred=True),
    )


@functools.cache
def routing(name):
    return Program(*routing_cases.for_row(name, extension.rows[name]))


@functools.cache
def eight_bits(name):
    return Program(*quantize_cases.for_row(name, extension.rows[name]))


@functools.cache
def multi_matmul(dtype):
    return Program(*multi_matmul_cases.program(dtype))


@functools.cache
def paged(name):
    return Program(*paged_cases.for_row(name))


def program_for(name):
    row = extension.rows[name]
    if name.startswith(("attention_decode", "attention_wide")):
        return decoding(row["dtype"], *(int(row[x]) for x in ("key_dim", "value_dim", "cache_bits")))
    if name.startswith("cross_entropy"):
        return cross_entropy(row["dtype"], row.get("features", "fused"))
    if name.startswith(("quantize", "weight_only")):
        return eight_bits(name)
    if name.startswith("gemv"):
        return matrix_vector(row["dtype"])
    if name.startswith("multi_matmul"):
        return multi_matmul(row["dtype"])
    if name.startswith(("experts_top_k", "experts_sort", "experts_move", "experts_decode")):
        return routing(name)
    if name.startswith("attention_fp8"):
        return fp8_attention(row["dtype"], int(row["key_dim"]))
    if name.startswith("attention"):
        dims = int(row["key_dim"]), int(row["value_dim"])
        return attention(row["dtype"], *dims, row["features"], row["kind"] == "decode")
    if name.startswith("grouped_gemm_fused"):
        return grouped_fused(row["dtype"])
    if name.startswith("grouped_gemm"):
        return grouped(row["dtype"], row["features"], row["pass"] == "dgrad")
    if name.startswith("paged"):
        return paged(name)
    if name.startswith("scaled_gemm") and row["features"] != "swiglu_cast":
        return scaled_product(row["dtype"], row["features"])
    if name.startswith(("scaled_gemm", "scaled_cast")):
        return scaled_layer(row["dtype"])
    if name.startswith("norm"):
        return norm(row["dtype"])
    if name.startswith("kda_convolution"):
        return kda_convolution(row["dtype"])
    assert name.startswith("kda"), f"{name} needs a program here"
    return kda(row["dtype"], int(row["key_dim"]), int(row.get("max_tokens", 135)))


@pytest.mark.parametrize("row", extension.rows)
def test_row_gives_the_reference(kernels, row):
    if row not in extension.kernels or ("/sm90/" in row and dispatch.gpus()[0].capability != 90):
        pytest.skip("this build or this GPU cannot run the row")
    function, arrays, check = program_for(row)
    pins = pinning.pins(row, pinning.calls(function, arrays))
    assert pins

    def each_plan(arrays):
        for tuning in pins.values():
            with tuning:
                yield function(arrays)

    lowered = jax.jit(lambda arrays: list(each_plan(arrays))).lower(arrays)
    # A handler runs the plan that it is given, or fails.
    assert all(f'plan = "{plan}"' in lowered.as_text() for plan in pins)
    for actual in jax.device_get(lowered.compile()(arrays)):
        check(actual)


@pytest.mark.slow
def test_some_program_reaches_each_row(pretend):
    pretend(H100)
    calls = functools.cache(lambda function: pinning.calls(function, programs[function]))
    programs = dict(program_for(row)[:2] for row in extension.rows)
    assert [row for row in extension.rows if not pinning.pins(row, calls(program_for(row).function))] == []
