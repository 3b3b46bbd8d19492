"""The token-by-token recurrence, hard inputs, and the comparison of the two in float64."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from element_bounds import Expected, assert_within_bounds, rounding
from kda_bounds import FLOAT32, KERNELS, reference

from jax_flashattn import chunk_kda

INPUTS = ("q", "k", "v", "g", "beta", "initial_state")
RESULTS = ("out", "state")


@jax.default_matmul_precision("highest")
def recurrence(q, k, v, g, beta, state, ids):
    def step(state, token):
        q, k, v, g, beta, restart = token
        state = jnp.exp(g)[..., None] * jnp.where(restart[:, None, None, None], 0, state)
        error = v - jnp.einsum("bhk,bhkv->bhv", k, state)
        state += jnp.einsum("bh,bhk,bhv->bhkv", beta, k, error)
        return state, jnp.einsum("bhk,bhkv->bhv", q, state) * q.shape[-1] ** -0.5

    restarts = jnp.diff(ids, prepend=ids[:, :1]) != 0
    state, out = jax.lax.scan(step, state, [x.swapaxes(0, 1) for x in (q, k, v, g, beta, restarts)])
    return out.swapaxes(0, 1), state


@functools.cache
def chunked_by(implementation, **static):
    def chunked(q, k, v, g, beta, state, ids):
        options = {"initial_state": state, "segment_ids": ids, "implementation": implementation, **static}
        return chunk_kda(q, k, v, g, beta, output_final_state=True, **options)

    return chunked


@functools.partial(jax.jit, static_argnums=0)
def with_gradients(function, inputs, ids, cotangents):
    results, pull_back = jax.vjp(lambda *inputs: function(*inputs, ids), *inputs)
    return *results, *pull_back(tuple(c.astype(x.dtype) for c, x in zip(cotangents, results, strict=True)))


def draw(
    case="random", dtype=np.float32, shape=(2, 150, 2, 16), value_dim=24, seed=0, *, group=1, one_decay=False
):
    """The six inputs, and segment ids. q and k have every `group`th of the heads in `shape`."""
    rng = np.random.default_rng(seed)
    batch, length, heads, key_dim = shape
    q, k, v = rng.normal(size=shape), rng.normal(size=shape), rng.normal(size=(*shape[:3], value_dim))
    g, beta = -rng.uniform(0, 0.1, shape), rng.uniform(0, 1, shape[:3])
    ids = np.zeros((batch, length), np.int32)
    if case in ("repeated keys", "reflections"):
        k, g = np.broadcast_to(k[:, :1], shape), g * 1e-3
        beta = (1 if case == "repeated keys" else 1.9) - beta * 1e-3
    elif case == "long memory":  # Every piece of a row passes most of its state on.
        g, beta = g * 1e-3, beta * min(key_dim / length, 1)
    elif case == "steep":
        g = g * 300
    elif case == "constant -30":
        g = np.full(shape, -30.0)
    elif case == "cliffs":  # Gentle decays after these must lose no accuracy.
        g = np.where(rng.random(shape) < 0.05, rng.choice([-30, -1e4, -1e30, -np.inf], shape), g)
    elif case == "segments":  # Inside a chunk, at its border, one token long, and with an id that returns.
        ids[0, 10:64], ids[0, 100:101], ids[-1, -1:] = 5, -1, 3
    k = k / np.linalg.norm(k, axis=-1, keepdims=True)
    q, k, g = q[:, :, ::group], k[:, :, ::group], g[..., 0] if one_decay else g
    state = rng.normal(size=(batch, heads, key_dim, value_dim))
    return [x.astype(dtype) for x in (q, k, v)] + [x.astype(np.float32) for x in (g, beta, state)], ids


def draw_documents(lengths, count, dtype, heads, key_dim, value_dim, **options):
    """`lengths` lists each row's runs of ids, and the state has `count` for each row."""
    ids = np.stack([np.repeat(np.arange(len(row), dtype=np.int32) % 2, row) for row in lengths])
    inputs, _ = draw("random", dtype, (*ids.shape, heads, key_dim), value_dim, **options)
    states = np.random.default_rng(2).normal(size=(len(ids), count, heads, key_dim, value_dim))
    return [*inputs[:5], states.astype(np.float32)], ids


def draw_cotangents(inputs, scale=1.0):
    rng = np.random.default_rng(1)
    return [rng.normal(0, scale, inputs[i].shape).astype(inputs[i].dtype) for i in (2, 5)]


def margins_of(implementation, dtype):
    on_kernels = implementation != "xla" and dtype != np.float32 and jax.default_backend() != "cpu"
    return KERNELS if on_kernels else FLOAT32


def expect(inputs, ids, cotangents, margins):
    """`Expected` results and gradients by name, for the arguments of `with_gradients`."""
    if inputs[5].ndim == 5:
        return expect_each_segment(inputs, ids, cotangents, margins)
    arguments = dict(zip(INPUTS, inputs, strict=True), segment_ids=ids)
    return expect_by_name(arguments, dict(zip(RESULTS, cotangents, strict=True)), margins)


def expect_by_name(arguments, cotangents, margins):
    """`reference`, where value heads may share q and k, and channels a decay."""
    q, k, v, g = (arguments[name] for name in "qkvg")
    group = v.shape[2] // q.shape[2]
    wide_q, wide_k = (np.repeat(x, group, 2) for x in (q, k))
    wide_g = np.broadcast_to(g.reshape(*v.shape[:3], -1), wide_q.shape)
    expected = reference(arguments | {"q": wide_q, "k": wide_k, "g": wide_g}, cotangents, margins)

    def summed(name, shape, axis, dtype):
        """A shared input gets the sum of its copies' gradients, whose errors may all point one way."""
        value, bound = (x.reshape(shape).sum(axis) for x in expected[name])
        expected[name] = Expected(value, bound + rounding(value, dtype))

    for name in "qk" if group > 1 else "":
        summed(name, (*q.shape[:3], group, -1), 3, q.dtype)
    if g.ndim == 3:
        summed("g", wide_q.shape, 3, g.dtype)
    return expected


def expect_each_segment(inputs, ids, cotangents, margins):
    """For `max_segments`: each run of ids on its own."""
    like = dict(zip(RESULTS + INPUTS, (*cotangents, *inputs), strict=True))
    expected = {name: Expected(np.zeros(x.shape), np.zeros(x.shape)) for name, x in like.items()}
    # A state with no run is handed on, and so is its gradient.
    expected["state"].value[:], expected["initial_state"].value[:] = inputs[5], cotangents[1]
    count = inputs[5].shape[1]
    for row in range(len(ids)):
        borders = [0, *np.flatnonzero(np.diff(ids[row]))[:count] + 1, ids.shape[1]]
        for n, (start, end) in enumerate(itertools.pairwise(borders)):
            tokens, slot = np.s_[row : row + 1, start:end], np.s_[row : row + 1, min(n, count - 1)]
            first, d_last = (x[slot] * np.float32(n < count) for x in (inputs[5], cotangents[1]))
            own = [x[tokens] for x in inputs[:5]] + [first]
            for name, found in expect(own, ids[tokens], (cotangents[0][tokens], d_last), margins).items():
                if "state" not in name or n < count:
                    place = slot if "state" in name else tokens
                    expected[name].value[place], expected[name].bound[place] = found
    return expected


def assert_matches(results, inputs, ids, cotangents, implementation):
    """Holds each element of what `with_gradients` returned to its own bound."""
    assert [x.dtype for x in results] == [x.dtype for x in (*cotangents, *inputs)]
    expected = expect(inputs, ids, cotangents, margins_of(implementation, inputs[0].dtype))
    assert_within_bounds(dict(zip(RESULTS + INPUTS, results, strict=True)), expected)


def check(inputs, ids, implementation=None, cotangent_scale=1.0):
    cotangents = draw_cotangents(inputs, cotangent_scale)
    static = {"max_segments": inputs[5].shape[1]} if inputs[5].ndim == 5 else {}
    results = with_gradients(chunked_by(implementation, **static), inputs, ids, cotangents)
    assert_matches(results, inputs, ids, cotangents, implementation)


CASES = ["random", "repeated keys", "reflections", "steep", "constant -30", "cliffs", "segments"]
each_decay = pytest.mark.parametrize("one_decay", [False, True], ids=["a decay a channel", "one decay"])
