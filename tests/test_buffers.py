"""Operands that are slices of larger arrays, and results that are written back into them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sliced_programs import PROGRAMS

from jax_flashattn._core import custom_call

needs_slice_fusion = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="XLA passes no slices yet")


def run(name, implementation, **compiler_options):
    program, shapes = PROGRAMS[name]
    rng = np.random.default_rng(0)
    arrays = [jnp.asarray(rng.standard_normal(shape, np.float32), jnp.bfloat16) for shape in shapes]
    function = jax.jit(functools.partial(program, implementation), compiler_options=compiler_options)
    return np.asarray(function(*arrays), np.float32)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_call_on_a_slice_equals_the_call_on_a_copy(kernels, name):
    expected = run(name, kernels, xla_gpu_enable_dynamic_slice_fusion=False)
    assert np.isfinite(expected).all() and expected.any()
    np.testing.assert_array_equal(run(name, kernels), expected)


@pytest.fixture
def without_barriers(monkeypatch):
    """As if XLA had learnt to see through them."""
    monkeypatch.setattr(custom_call, "_own_buffer", lambda x: x)
    jax.clear_caches()
    yield
    jax.clear_caches()


@needs_slice_fusion
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("attention in place", "the result out overlaps (query|key|value)"),
        ("product in place", "the result out overlaps lhs"),
        ("misaligned weights", "rhs does not start on a multiple of 16 bytes"),
        ("misaligned kda", "does not start on a multiple of 16 bytes"),
    ],
)
def test_handlers_refuse_what_gets_through(kernels, without_barriers, name, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        run(name, kernels)
