"""The recurrence and its gradients in float64 NumPy, with a bound on each element's rounding error.

Beside each sum runs the sum of its terms' squares. Rounding the terms moves the sum by about the root of that
times the roundoff, however far they cancel. A bound is several times as much.
"""

from typing import NamedTuple

import numpy as np
from element_bounds import Expected, rounding

CHUNK = 32  # The kernels'.


class Margins(NamedTuple):
    """How far a result may move, in units of its terms' root sum of squares."""

    products: float
    saved_states: float  # More for the gradients of q, k and g.
    running_sum: float  # The kernels get each token's gradient of g from the one before, in float32.


# Products are in TF32, and states are saved in bfloat16.
KERNELS = Margins(products=12 * 2.0**-11, saved_states=4 * 2.0**-8, running_sum=2.0**-19)
FLOAT32 = Margins(products=2.0**-15, saved_states=0, running_sum=0)
UNDERFLOW = 1e-30  # A product of decays is flushed to 0 before it meets a large factor.


def outer(key, value):
    return key[..., None] * value[..., None, :]


def over_keys(key, matrix):
    return (key[..., None, :] @ matrix)[..., 0, :]


def over_values(matrix, value):
    return (matrix @ value[..., None])[..., 0]


class Sum(NamedTuple):
    """An element of a result, the squares of its terms, and those of the terms that read a saved state."""

    value: np.ndarray
    squares: np.ndarray
    saved_squares: np.ndarray


class State(NamedTuple):
    """A sum of outer products, [B, H, K, V]: the state, or its gradient."""

    value: np.ndarray
    squares: np.ndarray  # Of every term so far.
    chunk_squares: np.ndarray  # Of the state that entered the chunk, and of the terms since.
    keys: np.ndarray  # [B, H, n, K]: the latest terms' keys, decayed since.
    value_squares: np.ndarray  # [B, H, n, V]: the squares of their values.

    @classmethod
    def start(cls, value):
        return cls(value, value**2, value**2, value.mT[..., :0, :], value[..., :0, :])

    def enter_chunk(self):
        return self._replace(chunk_squares=self.value**2)

    def decay(self, factor):
        rows, keys = factor[..., None], self.keys * factor[..., None, :]
        return State(
            rows * self.value, rows**2 * self.squares, rows**2 * self.chunk_squares, keys, self.value_squares
        )

    def read(self, key):
        """key @ state, and its terms' squares. Where keys align, a term's channels share one error."""
        aligned = over_keys(over_values(self.keys, key) ** 2, self.value_squares)
        return over_keys(key, self.value), over_keys(key**2, self.squares) + aligned

    def read_values(self, value, value_squares):
        """state @ value, where `value` is itself a sum of terms with these squares."""
        squares = over_values(self.squares, value**2) + over_values(self.chunk_squares, value_squares)
        return Sum(over_values(self.value, value), squares, over_values(self.chunk_squares, value**2))

    def add(self, key, value):
        term = outer(key**2, value**2)
        keys, recent = (
            np.concatenate([old[..., -2 * CHUNK :, :], new[..., None, :]], -2)
            for old, new in ((self.keys, key), (self.value_squares, value**2))
        )
        return State(
            self.value + outer(key, value), self.squares + term, self.chunk_squares + term, keys, recent
        )

    def mix(self, key, beta):
        """A stable step moves errors among the key's channels, and does not make them grow."""
        length = (key**2).sum(-1, keepdims=True)
        share = key**2 / np.where(length == 0, 1, length)
        moved = share * np.minimum((beta * length) ** 2, 1)
        squares = (1 - moved[..., None]) * self.squares + outer(moved, over_keys(share, self.squares))
        return self._replace(squares=squares)


def forward_step(state, q, k, v, decay, beta):
    """The next state, the output, and what the backward step needs."""
    before = state.decay(decay)
    recalled, recalled_squares = before.read(k)
    error = v - recalled
    state = before.mix(k, beta).add(k, beta * error)
    return state, Sum(*state.read(q), 0 * v), (before, error, error**2 + recalled_squares)


def backward_step(d_state, kept, d_out, q, k, decay, beta):
    """The gradient of the state before the token, and those of its k, v, g and beta."""
    before, error, error_squares = kept
    d_after = d_state.add(q, d_out)
    d_write, d_write_squares = d_after.read(k)
    d_before = d_after.mix(k, beta).add(k, -beta * d_write)
    by_write, by_read = (
        d_after.read_values(error, error_squares),
        before.read_values(d_write, d_write_squares),
    )
    gradients = {
        "k": Sum(
            beta * (by_write.value - by_read.value),
            beta**2 * (by_write.squares + by_read.squares),
            beta**2 * (by_write.saved_squares + by_read.saved_squares),
        ),
        "v": Sum(beta * d_write, beta**2 * d_write_squares, 0 * error),
        "g": Sum(
            np.vecdot(d_before.value, before.value),
            np.vecdot(d_before.squares, before.chunk_squares)
            + np.vecdot(d_before.chunk_squares, before.squares),
            np.vecdot(d_before.chunk_squares, before.chunk_squares),
        ),
        "beta": Sum(
            np.vecdot(d_write, error),
            np.vecdot(d_write_squares, error**2) + np.vecdot(d_write**2, error_squares),
            0 * beta[..., 0],
        ),
    }
    return d_before.decay(decay), gradients


def reference(inputs, cotangents, margins):
    """`Expected` results and gradients by name, for `chunk_kda`'s arguments and cotangents by name."""
    q, k, v, g, beta = (np.asarray(inputs[name], np.float64) for name in ("q", "k", "v", "g", "beta"))
    d_out, scale = np.asarray(cotangents["out"], np.float64), float(inputs.get("scale", q.shape[-1] ** -0.5))
    batch, length, heads, key_dim = q.shape
    zeros = np.zeros((batch, heads, key_dim, v.shape[-1]))
    ids = np.broadcast_to(inputs.get("segment_ids", 0), (batch, length))
    continues = ids == np.concatenate([ids[:, :1], ids[:, :-1]], 1)
    q, beta, decay = scale * q, beta[..., None], np.exp(g) * continues[..., None, None]

    state, d_state = (
        State.start(zeros + inputs.get("initial_state", 0)),
        State.start(zeros + cotangents.get("state", 0)),
    )
    tokens, kept = [], []
    for t in range(length):
        state = state if t % CHUNK else state.enter_chunk()
        state, out, keep = forward_step(state, *(x[:, t] for x in (q, k, v, decay, beta)))
        tokens.append({"out": out, "q": state.read_values(scale * d_out[:, t], 0 * d_out[:, t])})
        kept.append(keep)
    for t in reversed(range(length)):
        d_state = d_state if (t + 1) % CHUNK else d_state.enter_chunk()
        d_state, gradients = backward_step(
            d_state, kept.pop(), *(x[:, t] for x in (d_out, q, k, decay, beta))
        )
        tokens[t] |= gradients

    sums = {name: Sum(*np.stack([token[name] for token in tokens], 2)) for name in tokens[0]}
    sums |= {name: Sum(x.value, x.squares, 0) for name, x in (("state", state), ("initial_state", d_state))}
    errors = {
        name: np.sqrt(margins.products**2 * x.squares + margins.saved_states**2 * x.saved_squares)
        for name, x in sums.items()
    }
    for chunk in (np.s_[:, t : t + CHUNK] for t in range(0, length, CHUNK)):
        errors["g"][chunk] += margins.running_sum * np.sqrt(sums["g"].saved_squares[chunk].cumsum(1))

    dtypes = {name: inputs[name].dtype for name in sums if name in inputs}
    dtypes |= {name: x.dtype for name, x in cotangents.items()}
    results = {
        name: Expected(sums[name].value, errors[name] + 2 * rounding(sums[name].value, dtype) + UNDERFLOW)
        for name, dtype in dtypes.items()
    }
    if isinstance(inputs.get("scale"), np.ndarray):
        out, bound = results["out"]
        results["scale"] = Expected(np.vdot(out, d_out) / scale, 2 * np.linalg.norm(bound * d_out / scale))
    return results
