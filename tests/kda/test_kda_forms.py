"""One decay a head, grouped values, and a state for each document, against the recurrence in float64."""

import functools
import math
import re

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
    draw_documents,
    with_gradients,
)

from jax_flashattn import chunk_kda

# With 3 states: more runs than states, fewer, and just as many; runs of one token and of whole chunks.
LENGTHS = [[1, 64, 30, 20, 35], [150], [70, 79, 1]]
GATED_DELTA_NET = {"group": 2, "one_decay": True}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"group": 4}, {"one_decay": True}], ids=["grouped", "one decay"])
def test_each_form_alone(options):
    check(*draw("segments", shape=(2, 70, 4, 8), value_dim=5, **options), "xla")


def test_gated_delta_net_with_documents_without_a_gpu():
    """16 bits go through the primitives."""
    check(*draw_documents(LENGTHS, 3, jnp.bfloat16, 4, 4, 5, **GATED_DELTA_NET))


@pytest.mark.parametrize(
    "options", [{"group": 4}, {"one_decay": True}, GATED_DELTA_NET], ids=["grouped", "one decay", "both"]
)
def test_each_form_on_the_kernels(kernels, options):
    for case in CASES:
        check(*draw(case, jnp.bfloat16, (1, 150, 4, 128), 128, **options), kernels)


@pytest.mark.parametrize("options", [{}, GATED_DELTA_NET], ids=["plain", "gated delta net"])
def test_documents_on_the_kernels(kernels, options):
    check(*draw_documents(LENGTHS, 3, jnp.bfloat16, 2, 128, 100, **options), kernels)


@pytest.mark.slow
def test_a_document_leaves_the_others_bits(implementation):
    (inputs, ids), (others, _) = (
        draw_documents([[40, 70, 40]], 3, jnp.bfloat16, 2, 128, 128, seed=seed) for seed in (0, 1)
    )
    changed = [x.copy() for x in inputs]
    for x, other in zip(changed[:5], others, strict=False):
        x[:, 40:110] = other[:, 40:110]
    changed[5][:, 1] = 0
    run = jax.jit(chunked_by(implementation, max_segments=3))
    (out, states), (changed_out, changed_states) = jax.device_get([run(*x, ids) for x in (inputs, changed)])
    np.testing.assert_array_equal((out != changed_out).any((0, 2, 3)), ids[0] == 1)
    assert (states != changed_states).any((0, 2, 3, 4)).tolist() == [False, True, False]


@pytest.mark.slow
@pytest.mark.parametrize("length", [0, 5])
def test_without_ids_a_row_is_one_document(length):
    inputs, _ = draw(shape=(2, length, 2, 4))
    out, states = jax.jit(functools.partial(chunk_kda, max_segments=2, output_final_state=True))(*inputs[:5])
    expected, state = jax.jit(functools.partial(chunk_kda, output_final_state=True))(*inputs[:5])
    np.testing.assert_allclose(out, expected, atol=1e-5)
    np.testing.assert_allclose(states, np.stack([state, 0 * state], 1), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "dtype"),
    [("vmap", "float16"), ("shard_map", "float32"), ("Auto", "float16"), ("Explicit", "float32")],
)
@pytest.mark.filterwarnings("error:.*gathers operands")
def test_rows_and_heads_can_be_split(how, dtype):
    if how != "vmap" and jax.device_count() < 4:
        pytest.skip("needs 4 devices")
    inputs, ids = draw_documents([[1, 9, 10], [20]], 2, dtype, 4, 4, 3, **GATED_DELTA_NET)
    cotangents, whole = draw_cotangents(inputs), chunked_by(None, max_segments=2)
    if how == "vmap":
        rows = jax.vmap(lambda *row: tuple(x[0] for x in whole(*(x[None] for x in row))))
        results = with_gradients(rows, inputs, ids, cotangents)
    else:
        spec = P("rows", None, "heads")
        kind = jax.sharding.AxisType.Auto if how == "Auto" else jax.sharding.AxisType.Explicit
        with jax.set_mesh(jax.make_mesh((2, 2), ("rows", "heads"), (kind, kind))):
            mapped = jax.shard_map(whole, in_specs=(*[spec] * 6, P("rows")), out_specs=spec)
            placed = jax.device_put((inputs, ids, cotangents), (spec, P("rows"), spec))
            results = with_gradients(mapped if how == "shard_map" else whole, *placed)
    assert_matches(results, inputs, ids, cotangents, None)


def test_the_kernels_get_no_repeated_heads_and_no_broadcast_decay(lower_for_cuda):
    inputs, _ = draw(dtype=jnp.bfloat16, shape=(1, 70, 6, 64), value_dim=64, **GATED_DELTA_NET)
    text = lower_for_cuda(lambda *x: chunk_kda(*x)[0], *inputs[:5])
    (operands,) = re.findall(r"custom_call @jfa_kda_forward.* : \((.*)\) ->", text)
    sizes = [math.prod(map(int, shape.split("x"))) for shape in re.findall(r"<([\dx]+)x", operands)]
    assert sorted(sizes) == sorted(x.size for x in inputs[:5])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"v": np.zeros((1, 3, 3, 4))}, "H a multiple of 2, the heads of q"),
        (
            {"v": np.zeros((1, 3, 4, 4))},
            r"g has shape \(1, 3, 2, 4\); expected \[B, T, H, K\] = \(1, 3, 4, 4\)",
        ),
        ({"max_segments": 0}, "max_segments is 0; expected a positive integer"),
        ({"max_segments": 5, "initial_state": np.zeros((1, 2, 4, 24))}, r"\[B, N, H, K, V\] = \(1, 5, 2"),
        ({"axis_name": "tokens"}, "axis_name is 'tokens'; expected an axis of an enclosing jax.shard_map"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_a_bad_argument_is_named(changes, message):
    arguments = dict(zip(("q", "k", "v", "g", "beta"), draw(shape=(1, 3, 2, 4))[0], strict=False))
    with pytest.raises(ValueError, match=message):
        chunk_kda(**arguments | changes)


@pytest.mark.slow
def test_a_document_keeps_its_nan(implementation):
    q = k = jnp.full((1, 6, 1, 8), 0.25, jnp.bfloat16)
    g, beta, ids = jnp.full(q.shape, -0.1), jnp.full((1, 6, 1), 0.5), jnp.array([[0, 0, 0, 1, 1, 1]])

    @jax.jit
    def run(v, states):
        options = {"segment_ids": ids, "max_segments": 3, "implementation": implementation}
        return chunk_kda(q, k, v, g, beta, initial_state=states, output_final_state=True, **options)

    states = jnp.ones((1, 3, 1, 8, 8))
    out, final = run(q, states)
    other_out, other_final = run(q.at[:, 4].set(jnp.inf), states.at[:, 2].set(jnp.nan))
    assert np.isfinite(np.float32(out)).all()
    np.testing.assert_array_equal(np.float32(other_out[:, :3]), np.float32(out[:, :3]))
    np.testing.assert_array_equal(other_final[:, 0], final[:, 0])


def test_documents_with_a_symbolic_batch():
    def run(x):
        ids = jnp.zeros(x.shape[:2], jnp.int32)
        return chunk_kda(x, x, x, x, x[..., 0], segment_ids=ids, max_segments=2, implementation="xla")[0]

    x = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), 4, 1, 8), jnp.float32)
    assert jax.eval_shape(run, x).shape == x.shape
