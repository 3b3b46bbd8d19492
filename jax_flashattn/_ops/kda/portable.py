"""The chunk-parallel form in plain JAX. All but the state's passage is computed for every chunk at once.

In a chunk with incoming state S, let D_ij be the decay of each channel from token j to token i. Then

    L_ij = beta_i sum(k_i k_j D_ij), for i > j          P_ij = sum(q_i k_j D_ij), for i >= j
    N = (I + L)^-1 beta (V - (K decayed from the start) S)
    O = (Q decayed from the start) S + P N
    S' = (S decayed over the chunk) + (K decayed to the end)^T N

Each decay is the exponential of a sum of g, never of a difference of running sums. So nothing overflows, and
a steep decay costs the gentle ones after it no accuracy.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

CHUNK = 64
INPUTS = ("q", "k", "v", "g", "beta", "initial_state")

Arrays = dict[str, jax.Array]
Entry = TypeVar("Entry")

# The log decay that restarts the state: its exponential is 0 even in float64. Unlike -inf, it can be
# multiplied by 0, and passes jax.debug_infs.
FORGET = -1000.0

# For the sums of g and the inverse, whose errors would grow along a chunk.
_exact_matmul = functools.partial(jnp.matmul, precision="highest")


class _Chunks(NamedTuple):
    """What does not depend on the state. Each starts with the axes [chunks, B, H]."""

    values: jax.Array  # [C, V]: N if S were 0.
    erasers: jax.Array  # [C, K]: N = values - erasers S.
    queries: jax.Array  # [C, K], decayed from the start.
    scores: jax.Array  # [C, C]: P.
    keys: jax.Array  # [C, K], decayed to the end.
    decay: jax.Array  # [K], over the whole chunk.


@functools.partial(jax.jit, static_argnames="precision")
def chunk_kda(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    g: jax.Array,
    beta: jax.Array,
    scale: jax.Array,
    initial_state: jax.Array | None,
    precision: str,
) -> tuple[jax.Array, jax.Array]:
    """The output and the final state."""
    batch, length, heads, _ = q.shape
    dtype = scale.dtype
    # One token makes a chunk of one, for which the form is the recurrence itself.
    size = min(CHUNK, 1 << max(length - 1, 0).bit_length())
    count = max(-(-length // size), 1)

    def split(x: jax.Array) -> jax.Array:
        """[B, T, H, D] -> [chunks, B, H, C, D]. Padding, with g = 0 and beta = 0, leaves the state alone."""
        x = jnp.pad(x, ((0, 0), (0, count * size - length), (0, 0), (0, 0)))
        return x.reshape(batch, count, size, *x.shape[2:]).transpose(1, 0, 3, 2, 4)

    @jax.checkpoint
    def prepare(*inputs: jax.Array) -> _Chunks:
        q, k, v, g, beta, scale = (x.astype(dtype) for x in inputs)
        g = jnp.where(g < FORGET, FORGET, g)
        q, k, v, g, beta = map(split, (scale * q, k, v, g, beta[..., None]))
        return _prepare(q, k, v, g, beta, precision)

    with jax.numpy_rank_promotion("allow"):
        chunks = prepare(q, k, v, g, beta, scale)
        # Made from the inputs, so that it is sharded as they are.
        state = jnp.zeros_like(chunks.decay[0, ..., None] * chunks.values[0, :, :, :1])
        if initial_state is not None:
            state += initial_state.astype(dtype)
        advance = functools.partial(_advance, precision=precision)
        state, out = jax.lax.scan(jax.checkpoint(advance, prevent_cse=False), state, chunks)
    out = out.transpose(1, 0, 3, 2, 4).reshape(batch, count * size, heads, v.shape[-1])
    return out[:, :length].astype(v.dtype), state


def inputs_of(arrays: Mapping[str, Entry]) -> dict[str, Entry]:
    return {name: arrays[name] for name in INPUTS if name in arrays}


def forward(arrays: Arrays, *, scale: float, precision: str) -> Arrays:
    """`chunk_kda` as the primitives call it: heads come before tokens, after any number of batch axes."""
    inputs = inputs_of(arrays)
    if arrays["q"].ndim > 4:
        return jax.vmap(functools.partial(forward, scale=scale, precision=precision))(inputs)
    q, k, v, g, beta = (inputs[name].swapaxes(1, 2) for name in INPUTS[:5])
    out, state = chunk_kda(q, k, v, g, beta, jnp.float32(scale), inputs.get("initial_state"), precision)
    return {"out": out.swapaxes(1, 2), "final_state": state}


def backward(arrays: Arrays, **params: Any) -> Arrays:
    results, pull_back = jax.vjp(functools.partial(forward, **params), inputs_of(arrays))
    (gradients,) = pull_back(
        {name: arrays.get(f"d_{name}", jnp.zeros_like(x)) for name, x in results.items()}
    )
    return {f"d_{name}": x for name, x in gradients.items()}


def tangent(arrays: Arrays, **params: Any) -> Arrays:
    inputs = inputs_of(arrays)
    tangents = {name: arrays.get(f"tangent_{name}", jnp.zeros_like(x)) for name, x in inputs.items()}
    return jax.jvp(functools.partial(forward, **params), [inputs], [tangents])[1]


def _advance(state: jax.Array, chunk: _Chunks, precision: str) -> tuple[jax.Array, jax.Array]:
    matmul = functools.partial(jnp.matmul, precision=precision)
    written = chunk.values - matmul(chunk.erasers, state)
    out = matmul(chunk.queries, state) + matmul(chunk.scores, written)
    return chunk.decay[..., None] * state + matmul(chunk.keys.mT, written), out


def _prepare(
    q: jax.Array, k: jax.Array, v: jax.Array, g: jax.Array, beta: jax.Array, precision: str
) -> _Chunks:
    """From arrays [..., C, D]."""
    scores, inverse = _scores_and_inverse(q, k, g, beta, precision)
    so_far = np.tri(q.shape[-2], dtype=g.dtype)
    from_start, to_end = jnp.exp(_exact_matmul(so_far, g)), jnp.exp(_exact_matmul(1 - so_far, g))
    return _Chunks(
        values=jnp.matmul(inverse, beta * v, precision=precision),
        erasers=jnp.matmul(inverse, beta * k * from_start, precision=precision),
        queries=q * from_start,
        scores=scores,
        keys=k * to_end,
        decay=from_start[..., -1, :],
    )


def _scores_and_inverse(
    q: jax.Array, k: jax.Array, g: jax.Array, beta: jax.Array, precision: str
) -> tuple[jax.Array, jax.Array]:
    """P and (I + L)^-1, by joining diagonal blocks in pairs until one is left.

    Between the two blocks of a pair, D_ij is the decay from j to their border times that from the border to
    i. Both are at most 1, and neither involves a token after i. The inverse is joined by block substitution:
    a series in the powers of L would reach 1e17 with repeated keys.
    """
    Pair = tuple[jax.Array, jax.Array]

    def join(carry: Pair, level: Pair) -> tuple[Pair, None]:
        (scores, inverse), (to_border, across) = carry, level
        decay = jnp.exp(_exact_matmul(to_border.astype(g.dtype), g))
        keys = k * decay
        scores += jnp.where(across, jnp.matmul(q * decay, keys.mT, precision=precision), 0)
        coupling = jnp.where(across, beta * jnp.matmul(keys, keys.mT, precision=precision), 0)
        return (scores, inverse - _exact_matmul(_exact_matmul(inverse, coupling), inverse)), None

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
