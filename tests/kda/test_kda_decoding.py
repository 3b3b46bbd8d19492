"""A few tokens from a given state."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from element_bounds import assert_within_bounds
from fake_gpus import H100
from kda_bounds import FLOAT32
from kda_reference import RESULTS, chunked_by, draw, draw_cotangents, expect

import jax_flashattn as jfa


def assert_in_float32(results, inputs, ids):
    expected = expect(inputs, ids, draw_cotangents(inputs), FLOAT32)
    assert_within_bounds(dict(zip(RESULTS, results, strict=True)), {name: expected[name] for name in RESULTS})


@pytest.mark.parametrize(("length", "operation"), [(1, "decode"), (12, "decode"), (13, "forward")])
def test_the_planner_decodes_a_few_tokens_in_place(pretend, lower_for_cuda, length, operation):
    inputs, ids = draw(dtype=jnp.bfloat16, shape=(2, length, 2, 64), value_dim=64)
    assert ("output_operand_alias" in lower_for_cuda(chunked_by(None), *inputs, ids)) == (
        operation == "decode"
    )
    pretend(H100)
    (record,) = jfa.explain(chunked_by(None), *inputs, ids)
    assert record.kernel.startswith(f"kda_{operation}/")


@pytest.mark.parametrize(
    ("length", "options"), [(1, {}), (3, {"group": 2, "one_decay": True}), (12, {})], ids=["1", "3", "12"]
)
def test_a_few_tokens_have_the_precision_of_float32(kernels, length, options):
    run = jax.jit(chunked_by(kernels))
    for case in ("random", "reflections", "cliffs", "segments"):
        inputs, ids = draw(case, jnp.bfloat16, (3, length, 4, 128), 128, **options)
        assert_in_float32(run(*inputs, ids), inputs, ids)


@pytest.mark.parametrize(("dtype", "dim"), [("bfloat16", 64), ("float16", 64), ("float16", 128)])
def test_the_other_rows(kernels, dtype, dim):
    inputs, ids = draw(dtype=dtype, shape=(2, 5, 3, dim), value_dim=dim)
    assert_in_float32(jax.jit(chunked_by(kernels))(*inputs, ids), inputs, ids)


def test_a_state_is_overwritten_only_if_it_is_donated(kernels):
    inputs, ids = draw(dtype=jnp.bfloat16, shape=(3, 1, 4, 128), value_dim=128)
    state = jnp.array(inputs[5])
    jax.jit(chunked_by(kernels))(*inputs[:5], state, ids)
    np.testing.assert_array_equal(state, inputs[5])

    step = jax.jit(chunked_by(kernels), donate_argnums=5).lower(*inputs[:5], state, ids).compile()
    assert step.memory_analysis().temp_size_in_bytes < state.nbytes / 4
    address, results = state.unsafe_buffer_pointer(), step(*inputs[:5], state, ids)
    assert results[1].unsafe_buffer_pointer() == address
    assert_in_float32(results, inputs, ids)


def test_steps_in_a_loop_continue_each_other(kernels):
    inputs, ids = draw(dtype=jnp.bfloat16, shape=(2, 9, 2, 100), value_dim=72)
    call = functools.partial(jfa.chunk_kda, output_final_state=True, implementation=kernels)

    @jax.jit
    def steps(*inputs):
        tokens = [x.swapaxes(0, 1)[:, :, None] for x in inputs[:5]]
        state, out = jax.lax.scan(lambda state, x: call(*x, initial_state=state)[::-1], inputs[5], tokens)
        return out[:, :, 0].swapaxes(0, 1), state

    assert_in_float32(steps(*inputs), inputs, ids)
