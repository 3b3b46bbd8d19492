"""Tensors of more than 2^31 elements. Only their last rows and their last group are checked on the host."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from grouped_reference import assert_matches, differentiate, random_case

import jax_flashattn as jfa


@pytest.fixture(autouse=True)
def large_gpu():
    if (jax.devices()[0].memory_stats() or {}).get("bytes_limit", 0) < 40e9:
        pytest.skip("needs a GPU with 40 GB")


def pad_front(x, length):
    return jnp.pad(x, [(length - len(x), 0)] + [(0, 0)] * (x.ndim - 1))


def test_weights_past_32_bits(implementation):
    groups, k, n = 64, 4096, 14336
    # All but the last 64 rows of each matrix are zero, which keeps the reference small.
    last, cotangent, options = random_case([40], 64, n)

    @jax.jit
    def run(last, cotangent):
        whole = {
            "lhs": pad_front(last["lhs"].T, k).T,
            "rhs": pad_front(pad_front(last["rhs"][0], k)[None], groups),
            "group_sizes": pad_front(last["group_sizes"], groups),
        }
        results = differentiate(whole, cotangent, implementation=implementation)
        return {"out": results["out"], "lhs": results["lhs"][:, -64:], "rhs": results["rhs"][-1:, -64:]}

    assert_matches(jax.device_get(run(last, cotangent)), last, cotangent, options)


def test_rows_past_32_bits(implementation):
    rows = 2**21 + 300
    last, cotangent, options = random_case([200], 1024, 1024)

    @jax.jit
    def run(last, cotangent):
        whole = {
            "lhs": pad_front(last["lhs"], rows),
            "rhs": pad_front(last["rhs"], 2),
            "group_sizes": np.int32([rows - 200, 200]),
        }
        results = differentiate(whole, pad_front(cotangent, rows), implementation=implementation)
        return {name: x[-1:] if name == "rhs" else x[-200:] for name, x in results.items()}

    assert_matches(jax.device_get(run(last, cotangent)), last, cotangent, options)


@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="needs the GPU to itself: run it without -n")
def test_weight_gradient_with_rows_past_32_bits(kernels):
    """G K is above 2^31. With the fewest columns that takes 34 GB, so the weights themselves never exist."""
    groups, k, n = 2**17 + 1, 2**14, 8
    rng = np.random.default_rng(0)
    lhs, cotangent = (rng.integers(-2, 3, (40, width)).astype(np.float32) for width in (k, n))

    @jax.jit
    def run(lhs, cotangent, sizes):
        def product(rhs):
            return jfa.grouped_matmul(lhs, rhs, sizes, implementation=kernels)

        (gradient,) = jax.linear_transpose(product, jax.ShapeDtypeStruct((groups, k, n), lhs.dtype))(
            cotangent
        )
        return gradient[-2:]

    last = run(*(x.astype(jnp.bfloat16) for x in (lhs, cotangent)), pad_front(np.int32([40]), groups))
    np.testing.assert_array_equal(np.float32(last), [np.zeros((k, n)), lhs.T @ cotangent])
