"""The kernels against the recurrence in float64. Most cases share a shape, and so a compilation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kda_reference import CASES, check, chunked_by, draw, each_decay, recurrence, with_gradients

from jax_flashattn import chunk_kda

wide = functools.partial(draw, dtype=jnp.bfloat16, shape=(2, 150, 3, 128), value_dim=128)
narrow = functools.partial(draw, dtype=np.float16, shape=(2, 150, 3, 64), value_dim=64)


def bits(x):
    return np.asarray(x).tobytes()


def splice(first, second, cut):
    return [np.concatenate([a[:, :cut], b[:, cut:]], 1) for a, b in zip(first[:5], second, strict=False)]


@each_decay
@pytest.mark.parametrize("make", [wide, narrow], ids=["128", "64"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_results_and_gradients(kernels, make, dtype, one_decay):
    for case in CASES:
        check(*make(case, dtype=jnp.dtype(dtype), one_decay=one_decay), kernels)


@each_decay
def test_nothing_inside_is_held_to_the_range_of_float16(kernels, one_decay):
    """The state and what is written to it pass 1e5."""
    (q, k, v, g, beta, state), ids = narrow(one_decay=one_decay)
    check([q / 1000, k / 100, v * 1000, g, beta * 1e4, state * 1e5], ids, kernels, cotangent_scale=1e-4)


@each_decay
def test_tiny_gradients(kernels, one_decay):
    check(*wide(one_decay=one_decay), kernels, cotangent_scale=1e-20)


@each_decay
def test_a_long_row_of_repeated_keys(kernels, one_decay):
    for case in ("repeated keys", "reflections"):
        check(*wide(case, shape=(1, 1024, 1, 128), one_decay=one_decay), kernels)


def test_the_portable_path_on_a_gpu_holds_one_key_repeated_8192_times(kernels):
    """In TF32 it would be 9% off."""
    inputs, ids = wide("reflections", shape=(1, 8192, 1, 128))
    inputs[3] *= 0
    out, _ = jax.jit(chunked_by("xla"))(*inputs, ids)
    with jax.enable_x64():
        exact = np.asarray(jax.jit(recurrence)(*(x.astype(np.float64) for x in inputs), ids)[0])
    assert np.linalg.norm(np.asarray(out, np.float64) - exact) < 3e-3 * np.linalg.norm(exact)


@each_decay
def test_what_a_token_cannot_see_leaves_its_bits(kernels, one_decay):
    run = jax.jit(chunked_by(kernels))
    (inputs, ids), (others, _) = wide(one_decay=one_decay), wide("steep", seed=1, one_decay=one_decay)
    before = np.asarray(run(*inputs, ids)[0])
    for cut in (1, 7, 32, 64, 101):
        after = np.asarray(run(*splice(inputs, others, cut), inputs[5], ids)[0])
        assert bits(before[:, :cut]) == bits(after[:, :cut])
        assert (before[:, cut] != after[:, cut]).mean() > 0.9

    ids[:, 37:] = 1
    before, after = run(*inputs, ids), run(*splice(others, inputs, 37), others[5], ids)
    np.testing.assert_array_equal(np.asarray(before[0])[:, 37:], np.asarray(after[0])[:, 37:])
    np.testing.assert_array_equal(before[1], after[1])


@each_decay
def test_runs_repeat_bit_for_bit(kernels, one_decay):
    """With more blocks than a GPU holds at once, to give a race its chance."""
    inputs, ids = wide(shape=(2, 640, 8, 128), one_decay=one_decay)
    arguments = jax.device_put((inputs, ids, [inputs[2], inputs[5]]))
    first, *others = (with_gradients(chunked_by(kernels), *arguments) for _ in range(3))
    assert all(np.isfinite(np.asarray(x, np.float32)).all() for x in first)
    assert all(list(map(bits, results)) == list(map(bits, first)) for results in others)


def test_defaults_scales_vmap_and_remat(kernels):
    """The plain call has no state at either end. Each variation must agree with the call that has."""
    inputs, ids = narrow(shape=(2, 40, 3, 64))
    inputs[5] *= 0
    cotangents = [inputs[2], inputs[5]]
    out, _, *gradients, _ = with_gradients(chunked_by(kernels), inputs, ids, cotangents)
    call = functools.partial(chunk_kda, implementation=kernels)

    @jax.jit
    def variations(inputs, scale):
        def both_ways(function):
            out, pull_back = jax.vjp(function, *inputs)
            return out, *pull_back(inputs[2])

        return [
            both_ways(lambda *x: call(*x)[0]),
            both_ways(lambda *x: call(*x, scale=-0.25)[0] / -2),
            both_ways(lambda *x: call(*x, scale=scale)[0] / 2),
            both_ways(jax.checkpoint(jax.vmap(lambda *row: call(*(x[None] for x in row))[0][0]))),
        ]

    for results in variations(inputs[:5], 0.25):
        for result, expected in zip(results, map(np.asarray, (out, *gradients)), strict=True):
            np.testing.assert_allclose(result, expected, rtol=0, atol=1e-3 * np.abs(expected).max())
