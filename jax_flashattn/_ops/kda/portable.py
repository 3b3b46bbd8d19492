"""The chunk-parallel form in plain JAX. Only the state's recurrence runs chunk after chunk.

In a chunk with incoming state S, let D_ij be the decay of each channel from token j to token i. Then

    A_ij = beta_i sum(k_i k_j D_ij), for i > j          P_ij = sum(q_i k_j D_ij), for i >= j
    U = (I + A)^-1 beta V                               W = (I + A)^-1 beta (K decayed from the start)
    N = U - W S, the new values
    O = (Q decayed from the start) S + P N
    S' = (S decayed over the chunk) + (K decayed to the end)^T N

W, U and A are those of the WY representation.

Each decay is the exponential of a sum of g, never of a difference of running sums. So nothing overflows, and
a steep decay costs the gentle ones after it no accuracy.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import PrecisionLike

from ..._core import Arrays
from .operands import inputs_of

CHUNK = 64

# The log decay that restarts the state: its exponential is 0 even in float64. Unlike -inf, it can be
# multiplied by 0, and passes jax.debug_infs.
FORGET = -1000.0

# For the sums of g and the inverse, whose errors would grow along a chunk.
_exact_matmul = functools.partial(jnp.matmul, precision="highest")


class _Chunks(NamedTuple):
    """What does not depend on the state. Each starts with the axes [chunks, ..., G]."""

    u: jax.Array  # [C, V]
    w: jax.Array  # [C, K]
    queries: jax.Array  # [C, K], decayed from the start.
    scores: jax.Array  # [C, C]: P.
    keys: jax.Array  # [C, K], decayed to the end.
    decay: jax.Array  # [K] or [1], over the whole chunk.


def forward(arrays: Arrays, *, scale: float | jax.Array, precision: PrecisionLike, **_: Any) -> Arrays:
    """`out` and `final_state`, on the arrays of operands.py."""
    scale = scale if isinstance(scale, jax.Array) else jnp.float32(scale)
    return _forward(**arrays, scale=scale, precision=precision)


def backward(arrays: Arrays, **params: Any) -> Arrays:
    constants = {name: x for name, x in arrays.items() if name == "segment_ends"}
    results, pull_back = jax.vjp(lambda inputs: forward(inputs | constants, **params), inputs_of(arrays))
    (gradients,) = pull_back(
        {name: arrays.get(f"d_{name}", jnp.zeros_like(x)) for name, x in results.items()}
    )
    return {f"d_{name}": x for name, x in gradients.items()}


def summary(arrays: Arrays, **params: Any) -> Arrays:
    """`final_state`, and the `transition` from the initial state to it.

    That is the final state of K more columns, which start as the identity and whose values are 0.
    """
    state, v = arrays["initial_state"], arrays["v"]
    key_dim, value_dim = state.shape[-2:]
    widths = [(0, 0)] * (state.ndim - 1) + [(0, key_dim)]
    identity = np.eye(key_dim, value_dim + key_dim, value_dim, state.dtype)
    wide = {
        "v": jnp.pad(v, widths[1:]),
        "initial_state": jnp.pad(state, widths) + jnp.expand_dims(identity, range(state.ndim - 2)),
    }
    state = forward({**arrays, **wide}, **params)["final_state"]
    return {"final_state": state[..., :value_dim], "transition": state[..., value_dim:]}


def reverse_summary(arrays: Arrays, **params: Any) -> Arrays:
    return {"d_initial_state": backward(arrays, **params)["d_initial_state"]}


@functools.partial(jax.jit, static_argnames="precision")
def _forward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    g: jax.Array,
    beta: jax.Array,
    scale: jax.Array,
    precision: PrecisionLike,
    initial_state: jax.Array | None = None,
    segment_ends: jax.Array | None = None,
) -> Arrays:
    length, dtype = q.shape[-2], scale.dtype
    # One token makes a chunk of one, for which the form is the recurrence itself.
    size = min(CHUNK, 1 << max(length - 1, 0).bit_length())
    count = max(-(-length // size), 1)

    def split(x: jax.Array) -> jax.Array:
        """[..., T, D] -> [chunks, ..., C, D]. Padding, with g = 0 and beta = 0, leaves the state alone."""
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, count * size - length), (0, 0)])
        return jnp.moveaxis(x.reshape(*x.shape[:-2], count, size, x.shape[-1]), -3, 0)

    @jax.checkpoint
    def prepare(*inputs: jax.Array) -> _Chunks:
        q, k, v, g, beta, scale = (x.astype(dtype) for x in inputs)
        g = jnp.where(g < FORGET, FORGET, g)
        q, k = (x[..., None, :, :] for x in (scale * q, k))
        q, k, v, g, beta = map(split, (q, k, v, g, beta[..., None]))
        return _prepare(q, k, v, g, beta, precision)

    with jax.numpy_rank_promotion("allow"):
        chunks = prepare(q, k, v, g, beta, scale)
        # Made from the inputs, so that it is sharded as they are.
        zeros = jnp.zeros_like(chunks.w[0, ..., 0, :, None] * chunks.u[0, ..., :1, :])
        states = zeros[..., None, :, :]
        if initial_state is not None:
            states += initial_state.astype(dtype)
        advance = functools.partial(_advance, precision=precision)
        if segment_ends is None:
            state, out = jax.lax.scan(jax.checkpoint(advance, prevent_cse=False), states.squeeze(-3), chunks)
            states = state[..., None, :, :]
        else:
            states, out = _scan_segments(advance, states, chunks, segment_ends // size)
    out = jnp.moveaxis(out, 0, -3).reshape(*v.shape[:-2], count * size, v.shape[-1])
    return {"out": out[..., :length, :].astype(v.dtype), "final_state": states}


def _scan_segments(
    advance: Callable[..., tuple[jax.Array, jax.Array]], states: jax.Array, chunks: _Chunks, ends: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A scan that takes `states[..., n, :, :]` through segment n, which ends before chunk `ends[..., n]`."""
    index = jnp.arange(len(chunks.u), dtype=jnp.int32)
    ends = ends[..., None, :, None]  # [..., G, N, chunks]
    starts = jnp.pad(ends[..., :-1, :], [(0, 0)] * (ends.ndim - 2) + [(1, 0), (0, 0)])
    is_used = starts < ends

    def step(state: jax.Array, inputs: tuple[Any, ...]) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        chunk, restarts, first = inputs
        state, out = advance(jnp.where(restarts[..., None, None], first, state), chunk)
        return state, (state, out)

    # These sums only select. Unlike a gather they are sharded as their operands are, and unlike a product
    # they keep one segment's NaN from the others.
    is_first, is_last = ((is_used & (index == x))[..., None, None] for x in (starts, ends - 1))
    firsts = jnp.moveaxis(jnp.where(is_first, states[..., None, :, :], 0).sum(-4), -3, 0)
    restarts = jnp.moveaxis((index == ends).any(-2) | (index == 0), -1, 0)
    inputs = chunks, restarts, firsts
    _, (lasts, out) = jax.lax.scan(jax.checkpoint(step, prevent_cse=False), firsts[0], inputs)
    finals = jnp.where(is_last, jnp.moveaxis(lasts, 0, -3)[..., None, :, :, :], 0).sum(-3)
    return jnp.where(is_used[..., None], finals, states), out


def _advance(state: jax.Array, chunk: _Chunks, precision: PrecisionLike) -> tuple[jax.Array, jax.Array]:
    matmul = functools.partial(jnp.matmul, precision=precision)
    new_values = chunk.u - matmul(chunk.w, state)
    out = matmul(chunk.queries, state) + matmul(chunk.scores, new_values)
    return chunk.decay[..., None] * state + matmul(chunk.keys.mT, new_values), out


def _prepare(
    q: jax.Array, k: jax.Array, v: jax.Array, g: jax.Array, beta: jax.Array, precision: PrecisionLike
) -> _Chunks:
    """From arrays [..., C, D]."""
    scores, inverse = _scores_and_inverse(q, k, g, beta, precision)
    so_far = np.tri(q.shape[-2], dtype=g.dtype)
    from_start, to_end = jnp.exp(_exact_matmul(so_far, g)), jnp.exp(_exact_matmul(1 - so_far, g))
    return _Chunks(
        u=jnp.matmul(inverse, beta * v, precision=precision),
        w=jnp.matmul(inverse, beta * k * from_start, precision=precision),
        queries=q * from_start,
        scores=scores,
        keys=k * to_end,
        decay=from_start[..., -1, :],
    )


def _scores_and_inverse(
    q: jax.Array, k: jax.Array, g: jax.Array, beta: jax.Array, precision: PrecisionLike
) -> tuple[jax.Array, jax.Array]:
    """P and (I + A)^-1, by joining diagonal blocks in pairs until one is left.

    Between the two blocks of a pair, D_ij is the decay from j to their border times that from the border to
    i. Both are at most 1, and neither involves a token after i. The inverse is joined by block substitution:
    a series in the powers of A would reach 1e17 with repeated keys.
    """
    Pair = tuple[jax.Array, jax.Array]

    def join(carry: Pair, level: Pair) -> tuple[Pair, None]:
        (scores, inverse), (to_border, across) = carry, level
        decay = jnp.exp(_exact_matmul(to_border.astype(g.dtype), g))
        keys = k * decay
        scores += jnp.where(across, jnp.matmul(q * decay, keys.mT, precision=precision), 0)
        a = jnp.where(across, beta * jnp.matmul(keys, keys.mT, precision=precision), 0)
        return (scores, inverse - _exact_matmul(_exact_matmul(inverse, a), inverse)), None

    identity = np.eye(q.shape[-2], dtype=q.dtype)
    # The zeros give the carry the sharding of what is added to it.
    zeros = jnp.zeros_like(jnp.sum(q * k * g * beta, -1, keepdims=True) * identity)
    diagonal = zeros + jnp.sum(q * k, -1, keepdims=True) * identity, zeros + identity
    return jax.lax.scan(jax.checkpoint(join, prevent_cse=False), diagonal, _levels(q.shape[-2]))[0]


def _levels(size: int) -> tuple[jax.Array, jax.Array]:
    """Two masks [levels, C, C], for blocks of 1, 2, 4, ... tokens.

    The first holds the j whose g lie between i and its pair's border. The second holds the (i, j) with i in
    the later block of a pair and j in the earlier.
    """
    block = 1 << np.arange(size.bit_length() - 1)[:, None, None]
    i, j = np.ogrid[:size, :size]
    later = i // block % 2 == 1
    to_border = (i // block == j // block) & np.where(later, j <= i, j > i)
    return jnp.asarray(to_border), jnp.asarray(later & (j // block == i // block - 1))
