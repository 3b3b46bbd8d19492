"""The expert layer in NumPy, token by token. Complex inputs carry a directional derivative."""

import jax
import numpy as np
from grouped_reference import activate

STEP = 1e-20


def clamped_swiglu(z, xp=np):
    """gpt-oss's activation, with a limit low enough for the tests' values to reach it."""
    gate, value = xp.split(z, 2, axis=-1)
    gate = xp.where(gate.real > 1, 1, gate)
    value = xp.where(abs(value.real) > 1, xp.sign(value.real), value)
    return gate / (1 + xp.exp(-1.702 * gate)) * (value + 1)


def expert_mlp(x, experts, weights, up, down, up_bias=None, down_bias=None, activation="swiglu", offset=0):
    out = np.zeros(x.shape, complex)
    for e in range(len(up)):
        tokens, slots = np.nonzero(experts == e + offset)
        z = x[tokens] @ up[e] + (0 if up_bias is None else up_bias[e])
        hidden = activation(z) if callable(activation) else activate(activation, z)
        y = hidden @ down[e] + (0 if down_bias is None else down_bias[e])
        np.add.at(out, tokens, weights[tokens, slots, None] * y)
    return out


def widen(tree):
    return jax.tree.map(lambda x: np.asarray(x).astype(complex), tree)


def assert_near(actual, expected, tolerance, name=""):
    error = np.linalg.norm(np.asarray(actual).astype(float) - expected)
    assert error <= tolerance * np.linalg.norm(expected), (name, error, np.linalg.norm(expected))


def assert_gradients(objective, inputs, gradients, tolerance):
    """Compares up to 48 entries of each gradient with the complex-step derivative of `objective`."""
    inputs, rng = widen(inputs), np.random.default_rng(0)
    for (path, leaf), gradient in zip(
        jax.tree.leaves_with_path(inputs), jax.tree.leaves(gradients), strict=True
    ):
        entries, expected = rng.permutation(leaf.size)[:48], []
        for entry in entries:
            leaf.flat[entry] += STEP * 1j
            expected.append(objective(inputs).imag / STEP)
            leaf.flat[entry] -= STEP * 1j
        assert_near(np.ravel(gradient)[entries], np.array(expected), tolerance, jax.tree_util.keystr(path))
