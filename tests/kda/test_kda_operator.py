"""`chunk_kda` against the token-by-token recurrence in float64."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from kda_reference import (
    CASES,
    assert_matches,
    check,
    chunked_by,
    draw,
    draw_cotangents,
    recurrence,
    with_gradients,
)

from jax_flashattn import chunk_kda
from jax_flashattn._ops.kda.segments import segment_restarts

chunked = chunked_by(None)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16], ids=["float32", "bfloat16"])
def test_results_and_gradients(case, dtype):
    check(*draw(case, dtype), "xla")


def test_16_bits_without_a_gpu():
    """These go through the primitives."""
    check(*draw("segments", jnp.bfloat16))


@pytest.mark.slow
def test_forward_mode_and_second_derivatives():
    (q, *others), ids = draw(dtype=np.float16, shape=(1, 8, 1, 4))

    def loss(implementation):
        return lambda q: (chunked_by(implementation)(q, *others, ids)[0].astype(np.float32) ** 2).sum()

    def doubled(function):  # The loss is quadratic in q.
        return jax.jit(lambda q: jax.jvp(function, [q], [q])[1])(q)

    value = jax.jit(loss(None))(q)
    np.testing.assert_allclose(doubled(loss(None)), 2 * value, rtol=1e-2)
    np.testing.assert_allclose(np.vdot(doubled(jax.grad(loss("xla"))), q), 2 * value, rtol=1e-2)
    with pytest.raises(NotImplementedError, match="higher derivatives only with implementation='xla'"):
        doubled(jax.grad(loss(None)))


@pytest.mark.slow
@pytest.mark.parametrize("length", [1, 3, 64, 65])
def test_any_length(length):
    check(*draw(shape=(1, length, 1, 5), value_dim=3))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["random", "repeated keys", "steep"])
def test_long_rows_and_wide_heads(case):
    check(*draw(case, shape=(1, 1024, 1, 128), value_dim=128))


def test_no_tokens_leave_the_state_alone():
    inputs, ids = draw(shape=(1, 0, 1, 4))
    out, state = jax.jit(chunked)(*inputs, ids)
    assert out.shape == (1, 0, 1, 24)
    np.testing.assert_array_equal(state, inputs[5])


@pytest.mark.parametrize("cut", [1, 7, 32, 64, 101])
def test_a_changed_suffix_leaves_the_prefixs_bits(cut):
    (inputs, ids), (others, _) = draw(), draw("steep", seed=1)
    changed = [np.concatenate([a[:, :cut], b[:, cut:]], 1) for a, b in zip(inputs[:5], others, strict=False)]
    before, after = (np.asarray(jax.jit(chunked)(*x[:5], inputs[5], ids)[0]) for x in (inputs, changed))
    assert before[:, :cut].tobytes() == after[:, :cut].tobytes()
    assert (before[:, cut] != after[:, cut]).all()


def test_a_changed_segment_leaves_the_next_ones_bits():
    (inputs, ids), (others, _) = draw(), draw(seed=1)
    ids[:, 37:] = 1
    changed = [np.concatenate([b[:, :37], a[:, 37:]], 1) for a, b in zip(inputs[:5], others, strict=False)]
    before, after = jax.jit(chunked)(*inputs, ids), jax.jit(chunked)(*changed, others[5], ids)
    np.testing.assert_array_equal(before[0][:, 37:], after[0][:, 37:])
    np.testing.assert_array_equal(before[1], after[1])


def test_defaults_and_scale():
    inputs, ids = draw(shape=(2, 2, 2, 16))
    out, state = chunk_kda(*inputs[:5], scale=1)
    assert state is None
    expected, _ = jax.jit(recurrence)(*inputs[:5], 0 * inputs[5], ids)
    np.testing.assert_allclose(out, 4 * expected, atol=1e-5)


def test_ids_that_jax_holds_in_64_bits_stay_apart():
    with jax.enable_x64():
        ids = jnp.array([0, 0, 2**32, 2**32])
        np.testing.assert_array_equal(segment_restarts(ids, 1, 4), [[False, False, True, False]])


@pytest.mark.parametrize("how", ["eager", "jit", "grad"])
def test_segments_pass_debug_infs(implementation, how):
    check_under_debug_infs(implementation, how, np.float16)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["eager", "jit", "grad"])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16], ids=["32", "16"])
@pytest.mark.filterwarnings("ignore:.*slower portable path")
def test_segments_pass_debug_infs_by_default(how, dtype):
    check_under_debug_infs(None, how, dtype)


def check_under_debug_infs(implementation, how, dtype):
    """With q = k = beta = 1 and no decay, the state is v at once; with beta = 0 it is what came before."""
    ones, g = np.ones((1, 2, 1, 1), dtype), np.zeros((1, 2, 1, 1), dtype)

    def total(v):
        beta = np.float32([[[1], [0]]])
        return chunk_kda(ones, ones, v, g, beta, segment_ids=[0, 1], implementation=implementation)[0].sum()

    with jax.debug_infs(True):
        result = {"eager": total, "jit": jax.jit(total), "grad": jax.grad(total)}[how](ones)
    assert np.ravel(result).tolist() == ([1, 0] if how == "grad" else [1])


def test_the_gradient_keeps_one_state_for_each_chunk():
    inputs, ids = draw(shape=(1, 640, 1, 200), value_dim=300)
    kept = jax.eval_shape(lambda *inputs: jax.vjp(lambda *x: chunked(*x, ids), *inputs)[1], *inputs)
    states = [x.size // (200 * 300) for x in jax.tree.leaves(kept) if {200, 300} <= set(x.shape)]
    assert sum(states) == 10


@pytest.mark.slow
@pytest.mark.parametrize("how", ["vmap", "shard_map", "Auto", "Explicit"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16], ids=["32", "16"])
@pytest.mark.filterwarnings("error:.*gathers operands")
def test_rows_and_heads_can_be_split(how, dtype):
    check_split(how, dtype, None)


def test_the_kernels_under_vmap(kernels):
    check_split("vmap", np.float16, kernels)


def check_split(how, dtype, implementation):
    if how != "vmap" and jax.device_count() < 4:
        pytest.skip("needs 4 devices")
    inputs, ids = draw("segments", dtype, shape=(2, 70, 2, 4))
    cotangents, whole = draw_cotangents(inputs), chunked_by(implementation)

    def one_row(*row):
        return tuple(x[0] for x in whole(*(x[None] for x in row)))

    if how == "vmap":
        results = with_gradients(jax.vmap(one_row), inputs, ids, cotangents)
    else:
        specs = [P("rows", None, "heads")] * 5 + [P("rows", "heads")], P("rows")
        out_specs = specs[0][4:]
        kind = jax.sharding.AxisType.Auto if how == "Auto" else jax.sharding.AxisType.Explicit
        with jax.set_mesh(jax.make_mesh((2, 2), ("rows", "heads"), (kind, kind))):
            mapped = jax.shard_map(whole, in_specs=(*specs[0], specs[1]), out_specs=tuple(out_specs))
            placed = jax.device_put((inputs, ids, cotangents), (*specs, out_specs))
            results = with_gradients(mapped if how == "shard_map" else whole, *placed)
    assert_matches(results, inputs, ids, cotangents, implementation)


def test_a_gpu_warns_once_unless_the_portable_path_was_chosen(lower_for_cuda):
    inputs = draw(shape=(1, 2, 1, 4))[0][:5]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        lower_for_cuda(functools.partial(chunk_kda, implementation="xla"), *inputs)
        jax.jit(chunk_kda).trace(*inputs).lower(lowering_platforms=("cpu",))
        assert not caught
        lower_for_cuda(jax.grad(lambda *x: chunk_kda(*x)[0].sum()), *inputs)
        assert len(caught) == 1
        lower_for_cuda(chunk_kda, *inputs)
    (warning,) = caught
    assert "chunk_kda takes the slower portable path: the inputs are float32" in str(warning.message)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"implementation": "cutlass"}, ValueError, "the inputs are float32"),
        ({"implementation": "cudnn"}, ValueError, "implementation is 'cudnn'"),
        ({"q": np.zeros((3, 2, 4))}, ValueError, r"q has shape \(3, 2, 4\); expected \[B, T, H, K\]"),
        ({"q": np.zeros((1, 3, 2, 4), int)}, TypeError, "q has dtype int32"),
        ({"k": np.zeros((1, 3, 1, 4))}, ValueError, "k has shape"),
        ({"v": np.zeros((1, 2, 2, 4))}, ValueError, "v has shape"),
        ({"v": np.zeros((1, 3, 2, 4), np.float16)}, TypeError, "v has dtype float16; expected float32"),
        ({"g": np.zeros((1, 3, 2, 2))}, ValueError, "g has shape"),
        ({"beta": "one"}, TypeError, "beta is 'one'; expected an array"),
        ({"beta": 1.0}, ValueError, r"beta has shape \(\)"),
        ({"scale": np.ones(2)}, ValueError, "scale has shape"),
        ({"scale": np.nan}, ValueError, "scale is nan; expected a number that is finite"),
        ({"scale": np.array(np.inf)}, ValueError, "scale is inf; expected a number that is finite"),
        ({"segment_ids": np.int64([0, 0, 2**32])}, ValueError, "segment_ids ranges from 0 to 4294967296"),
        ({"segment_ids": [0, 0, 2**32]}, ValueError, "segment_ids ranges from 0 to 4294967296"),
        ({"initial_state": np.zeros((1, 2, 24, 4))}, ValueError, r"\[B, H, K, V\] = \(1, 2, 4, 24\)"),
        ({"segment_ids": np.zeros(3)}, TypeError, r"segment_ids is float64\[3\]; expected integers"),
        ({"segment_ids": np.zeros(4, int)}, ValueError, "segment_ids has shape"),
        ({"output_final_state": "no"}, TypeError, "output_final_state is 'no'"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_a_bad_argument_is_named(changes, error, message):
    arguments = dict(zip(("q", "k", "v", "g", "beta"), draw(shape=(1, 3, 2, 4))[0], strict=False))
    with pytest.raises(error, match=message):
        chunk_kda(**arguments | changes)
