"""The 8-bit products and their casts on small ragged shapes. test_grouped_sanitizer.py has the command."""

import functools

import jax
import jax.numpy as jnp
import pytest
import scaled_reference as reference


def test_ragged_products(kernels):
    sizes, both = [1, 0, 215, 63], {"quantized": "lhs rhs", "transpose_rhs": True}
    cases = [
        reference.product_case(sizes, 160, 288, **both, extras="alpha c", preferred_element_type=jnp.float32),
        reference.product_case([3] * 150, 32, 32, **both),  # Several tiles for each cluster.
        reference.product_case(sizes, 32, 384, rows=250, **both, activation="swiglu"),
        reference.product_case([0, 129, 0, 63, 0], 160, 96, rows=200, quantization="fp8"),
    ]
    for operands, cotangent, options in cases:
        run = jax.jit(functools.partial(reference.differentiate, implementation=kernels, **options))
        reference.assert_product_matches(
            jax.device_get(run(operands, cotangent)), operands, cotangent, options
        )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_ragged_layer(kernels, dtype):
    operands, cotangent, options = case = reference.layer_case(150, 160, 128, dtype=dtype, quantization="fp8")
    run = jax.jit(functools.partial(reference.differentiate_layer, implementation=kernels, **options))
    reference.assert_layer_matches(jax.device_get(run(operands, cotangent)), *case)
