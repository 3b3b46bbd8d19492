"""Long rows, which the kernels cut into pieces."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from element_bounds import Expected, assert_within_bounds, excess, rounding
from fake_gpus import H100
from kda_bounds import KERNELS
from kda_reference import (
    CASES,
    INPUTS,
    RESULTS,
    assert_matches,
    chunked_by,
    draw,
    draw_cotangents,
    each_decay,
    with_gradients,
)

import jax_flashattn as jfa
from jax_flashattn._core import dispatch
from jax_flashattn._core.explain import find_uses
from jax_flashattn._core.tuning import Entry


def choices(*arrays):
    uses = find_uses(functools.partial(with_gradients, chunked_by("cutlass")), *arrays)
    return [choice for use in uses for choice in use.decision.choices]


def pieces_in(plan):
    return int(plan.name.partition("pieces=")[2])


def pinned(pick, *arrays):
    """`with_gradients`, compiled with the count that `pick` takes from the planner's, in both passes."""
    (gpu,) = dispatch.gpus()
    entries = [Entry(gpu.name, str(x.call), pick(x.rivals, key=pieces_in).name) for x in choices(*arrays)]
    with jfa.Tuning(entries):
        return with_gradients.lower(chunked_by("cutlass"), *arrays).compile()


@pytest.mark.parametrize(
    ("shape", "pieces"),
    [((4, 4096, 16), 1), ((1, 16384, 16), 5), ((1, 65536, 4), 17), ((2, 8192, 16), 3), ((1, 128, 1), 1)],
)
def test_the_planner_cuts_rows_only_to_fill_the_gpu(pretend, shape, pieces):
    pretend(H100)
    x = jax.ShapeDtypeStruct((*shape, 128), jnp.bfloat16)
    (record,) = jfa.explain(lambda x: jfa.chunk_kda(x, x, x, x, x[..., 0]), x)
    assert record.kernel.endswith(f" pieces={pieces}")


@each_decay
def test_every_case_in_pieces(kernels, one_decay):
    run = None
    for case in (*CASES, "long memory"):
        inputs, ids = draw(case, jnp.bfloat16, (1, 150, 2, 128), 128, one_decay=one_decay)
        arrays = inputs, ids, draw_cotangents(inputs)
        run = run or pinned(max, *arrays)
        assert {max(map(pieces_in, x.rivals)) for x in choices(*arrays)} == {3}
        assert_matches(run(*arrays), *arrays, kernels)


@each_decay
@pytest.mark.parametrize("dim", [64, 128])
def test_one_piece_that_reuses_every_stage(kernels, dim, one_decay):
    inputs, ids = draw("long memory", jnp.bfloat16, (1, 610, 1, dim), dim, one_decay=one_decay)
    arrays = inputs, ids, draw_cotangents(inputs)
    assert_matches(pinned(min, *arrays)(*arrays), *arrays, kernels)


@each_decay
def test_later_tokens_and_other_segments_leave_the_bits(kernels, one_decay):
    (inputs, ids), (others, _) = (
        draw("long memory", jnp.bfloat16, (1, 4096, 1, 128), 128, seed, one_decay=one_decay)
        for seed in (0, 1)
    )
    assert pieces_in(choices(inputs, ids, draw_cotangents(inputs))[0].plan) > 4
    run = jax.jit(chunked_by(kernels))

    def outputs(first, second, cut):
        spliced = [
            np.concatenate([a[:, :cut], b[:, cut:]], 1) for a, b in zip(first[:5], second, strict=False)
        ]
        return np.asarray(run(*spliced, first[5], ids)[0]).view(np.uint16)

    before = outputs(inputs, inputs, 0)
    for cut in (1, 256, 1000, 2048, 4095):
        after = outputs(inputs, others, cut)
        np.testing.assert_array_equal(before[:, :cut], after[:, :cut])
        assert (before[:, cut] != after[:, cut]).mean() > 0.9
    ids[:, 1500:] = 1
    np.testing.assert_array_equal(
        outputs(inputs, inputs, 0)[:, 1500:], outputs(others, inputs, 1500)[:, 1500:]
    )


@jax.jit
def long_recurrence(inputs, cotangents):
    """The results and gradients of one head in one row. It keeps a state for every 256 tokens."""

    def step(state, token):
        q, k, v, g, beta = token
        state *= jnp.exp(g)[:, None]
        state += jnp.outer(beta * k, v - k @ state)
        return state, q @ state * len(q) ** -0.5

    def run(*inputs):
        blocks = [x[0, :, 0].reshape(-1, 256, *x.shape[3:]) for x in inputs[:5]]
        state, out = jax.lax.scan(
            jax.checkpoint(functools.partial(jax.lax.scan, step)), inputs[5][0, 0], blocks
        )
        return out.reshape(inputs[2].shape), state[None, None]

    results, pull_back = jax.vjp(run, *inputs)
    return *results, *pull_back(tuple(cotangents))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["random", "long memory"])
@each_decay
def test_65536_tokens_are_no_worse_than_in_one_piece(kernels, case, one_decay):
    """Each element is a sum of many terms with random signs, so their root sum of squares, which its bound is
    made from, is the typical size of its neighbours. One decay's gradient sums those of its channels."""
    inputs, ids = draw(case, jnp.bfloat16, (1, 65536, 1, 128), 128, one_decay=one_decay)
    inputs[3][:] = -1e-5
    arrays = inputs, ids, draw_cotangents(inputs)
    assert pieces_in(choices(*arrays)[0].plan) > 16
    split, whole = jax.device_get(
        (with_gradients(chunked_by(kernels), *arrays), pinned(min, *arrays)(*arrays))
    )
    inputs[3] = np.full(inputs[0].shape, -1e-5, np.float32)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        exact = jax.device_get(long_recurrence(*jax.tree.map(np.float64, arrays[::2])))

    for name, ours, theirs, value in zip(RESULTS + INPUTS, split, whole, exact, strict=True):
        blocks = value.reshape(-1, 128)
        typical = np.broadcast_to(np.sqrt((blocks**2).mean(1, keepdims=True)), blocks.shape).reshape(
            value.shape
        )
        if name == "g" and one_decay:
            value, typical = value.sum(-1), np.linalg.norm(value, axis=-1)
        margin = KERNELS.products + (KERNELS.saved_states if name in ("q", "k", "g") else 0)
        bound = margin * (typical + np.abs(value)) + 2 * rounding(value, ours.dtype) + 1e-30
        assert_within_bounds({name: ours}, {name: Expected(value, bound)})
        ours_error, their_error = (np.linalg.norm(excess(x, Expected(value, bound))) for x in (ours, theirs))
        # One decay's gradient has an error for each saved state. Two norms of 1,024 errors differ
        # by chance, with a standard deviation of 3%.
        chance = 0.1 if name == "g" and one_decay else 0.02
        assert ours_error <= (1 + chance) * their_error, name
