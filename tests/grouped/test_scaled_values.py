"""`grouped_matmul` and `expert_mlp` on 8-bit operands, with their gradients, against float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scaled_reference as reference
from scaled_reference import layer_case, product_case

pytestmark = pytest.mark.usefixtures("quick_compiles")

SIZES = [1, 0, 333, 70]
BOTH, FP8 = {"quantized": "lhs rhs"}, {"quantization": "fp8"}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def check(implementation, operands, cotangent, options):
    run = jax.jit(functools.partial(reference.differentiate, implementation=implementation, **options))
    actual = jax.device_get(run(operands, cotangent))
    reference.assert_product_matches(actual, operands, cotangent, options)
    return actual


@pytest.mark.parametrize(
    ("k", "n", "settings"),
    [
        pytest.param(320, 288, BOTH | {"transpose_rhs": True}, id="short last blocks"),
        slow(7168, 64, BOTH, id="a long sum"),
        slow(141, 203, BOTH | {"extras": "alpha beta c bias"}, id="odd sizes"),
        slow(0, 32, BOTH | {"extras": "bias"}, id="no terms"),
        slow(144, 384, BOTH | {"activation": "swiglu", "extras": "bias"}, id="values from half a block"),
        slow(144, 272, BOTH | {"activation": "swiglu"}, id="values from anywhere"),
        slow(144, 256, BOTH | {"activation": "geglu"}, id="geglu"),
        slow(
            160,
            160,
            BOTH | {"activation": "relu", "extras": "c", "preferred_element_type": jnp.float32},
            id="relu",
        ),
        slow(
            160,
            160,
            BOTH | {"dtype": "float16", "extras": "float32_c", "preferred_element_type": jnp.float16},
            id="float16",
        ),
        slow(272, 160, {"quantized": "rhs", "extras": "alpha"}, id="16-bit rows"),
        pytest.param(272, 160, FP8 | {"extras": "alpha bias"}, id="casts"),
        slow(200, 300, FP8 | {"transpose_rhs": True, "dtype": "float16"}, id="casts of transposed weights"),
        slow(160, 160, FP8 | {"activation": "gelu"}, id="casts and gelu"),
        slow(160, 160, FP8 | {"quantized": "rhs"}, id="casts beside quantised weights"),
        slow(160, 160, FP8 | {"quantized": "lhs"}, id="casts beside quantised rows"),
    ],
)
def test_product(implementation, k, n, settings):
    actual = check(implementation, *product_case(SIZES, k, n, rows=420, **settings))
    assert actual["out"].dtype == settings.get("preferred_element_type", settings.get("dtype", "bfloat16"))


@pytest.mark.slow
def test_rows_of_no_group_and_unused_weights_may_hold_nan(implementation):
    operands, cotangent, options = product_case(
        [150, 30, -5, 0, 2**31 - 1], 160, 160, rows=400, groups=3, **FP8
    )
    operands["group_offset"] = np.int32(2)
    operands["lhs"][:180] = cotangent[:180] = operands["rhs"][:2] = np.nan
    assert check(implementation, operands, cotangent, options)["out"][180:].any()


@pytest.mark.parametrize(
    ("width", "hidden", "settings"),
    [
        slow(160, 256, FP8 | {"biases": True}, id="swiglu"),
        slow(136, 72, FP8, id="a block of gates and values"),
        slow(136, 72, FP8 | {"activation": "relu", "dtype": "float16", "biases": True}, id="relu"),
        slow(32, 160, FP8 | {"activation": "gelu"}, id="gelu"),
        slow(32, 32, FP8 | {"activation": None}, id="no activation"),
        slow(160, 128, FP8 | {"quantized": "up down"}, id="quantised weights"),
        slow(160, 128, {"quantized": "up down", "biases": True}, id="16-bit rows"),
    ],
)
def test_layer(implementation, width, hidden, settings):
    operands, cotangent, options = case = layer_case(150, width, hidden, **settings)
    run = jax.jit(functools.partial(reference.differentiate_layer, implementation=implementation, **options))
    reference.assert_layer_matches(jax.device_get(run(operands, cotangent)), *case)
