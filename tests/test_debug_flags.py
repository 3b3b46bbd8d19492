"""`jax_debug_nans` and `jax_debug_infs` report what an operator returns, and nothing that it keeps inside."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_flashattn as jfa

ONES = np.ones((1, 8, 1, 8), jnp.bfloat16)


def attention(x, implementation, **options):
    return jfa.dot_product_attention(x, x, x, implementation=implementation, **options)


def product(x, implementation):
    return jfa.grouped_matmul(x[0, :, 0], x.reshape(1, 8, 8), [8], implementation=implementation)


def kda(x, implementation):
    implementation = None if implementation == "xla" else implementation  # or it would skip the primitive
    return jfa.chunk_kda(x, x, x, -ONES, ONES[..., 0] / 8, implementation=implementation)[0]


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("operator", [attention, product, kda])
def test_a_nan_is_a_floating_point_error(implementation, operator, transform):
    x = jnp.asarray(np.where(np.eye(8), np.inf, 0).reshape(ONES.shape), ONES.dtype)  # inf * 0 makes it.
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="nan"):
        transform(lambda x: operator(x, implementation))(x)


def test_an_overflow_is_a_floating_point_error(implementation):
    x = jnp.full(ONES.shape, 1000, jnp.float16)
    with jax.debug_infs(True), pytest.raises(FloatingPointError, match=r"inf.*grouped_matmul"):
        product(x, implementation)


@pytest.mark.parametrize("context", [contextlib.nullcontext, jax.disable_jit], ids=["eager", "op by op"])
@pytest.mark.parametrize("more", [{}, {"sinks": np.float32([0.5])}], ids=["plain", "sinks"])
def test_rows_with_no_visible_key_raise_nothing(implementation, more, context):
    def total(x):
        return attention(x, implementation, query_seq_lengths=[5], **more).sum()

    with jax.debug_nans(True), jax.debug_infs(True), context():
        gradient = np.asarray(jax.grad(total)(ONES), np.float32)
    assert gradient[0, :5].all() and np.isfinite(gradient).all()
