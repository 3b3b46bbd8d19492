"""The expert layer in NumPy, token by token. Complex inputs carry a directional derivative."""

import jax
import numpy as np
from grouped_reference import activate

STEP = 1e-20
QUICK_COMPILE = {"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else {}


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


def assert_gradients(objective, inputs, gradients, tolerance, entries=48):
    """Compares some entries of each gradient with the complex-step derivative of `objective`."""
    inputs, rng = widen(inputs), np.random.default_rng(0)
    for (path, leaf), gradient in zip(
        jax.tree.leaves_with_path(inputs), jax.tree.leaves(gradients), strict=True
    ):
        sample, expected = rng.permutation(leaf.size)[:entries], []
        for entry in sample:
            leaf.flat[entry] += STEP * 1j
            expected.append(objective(inputs).imag / STEP)
            leaf.flat[entry] -= STEP * 1j
        assert_near(np.ravel(gradient)[sample], np.array(expected), tolerance, jax.tree_util.keystr(path))


# Each router takes logits [T, E] and the balancing bias. It gives the experts, their weights, and the
# probabilities that the balance loss averages.

TOP_K = 3


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def largest(x, count):
    return np.argsort(-x.real, axis=-1)[..., :count]


def olmoe(logits, _):
    probabilities = softmax(logits)
    experts = largest(probabilities, TOP_K)
    return experts, np.take_along_axis(probabilities, experts, -1), probabilities


def mixtral(logits, _):
    experts, weights, probabilities = olmoe(logits, None)
    return experts, weights / weights.sum(-1, keepdims=True), probabilities


def gpt_oss(logits, _):
    experts = largest(logits, TOP_K)
    return experts, softmax(np.take_along_axis(logits, experts, -1)), softmax(logits)


def deepseek_v3(logits, bias):
    """With 2 of 4 groups."""
    scores = 1 / (1 + np.exp(-logits))
    biased = (scores + bias).real.reshape(len(logits), 4, -1)
    for groups in biased:
        groups[largest(np.sort(groups)[:, -2:].sum(-1), 4)[2:]] = -np.inf
    experts = largest(biased.reshape(logits.shape), TOP_K)
    weights = np.take_along_axis(scores, experts, -1)
    return experts, 2.5 * weights / weights.sum(-1, keepdims=True), scores / scores.sum(-1, keepdims=True)


def mixture(route, params, x, balancing_bias=None, activation="swiglu"):
    """The output, the balance loss and each expert's load, for `x` [T, D]."""
    logits = x @ params["router"]["kernel"] + params["router"].get("bias", 0)
    experts, weights, probabilities = route(logits, balancing_bias)
    count, up, down = logits.shape[1], params["up"], params["down"]
    biases = (up["bias"].reshape(count, -1), down["bias"]) if "bias" in up else (None, None)
    kernels = up["kernel"].reshape(count, x.shape[1], -1), down["kernel"]
    out = expert_mlp(x, experts, weights, *kernels, *biases, activation)
    if "shared_up" in params:
        z = x @ params["shared_up"]["kernel"].reshape(x.shape[1], -1)
        out += activate(activation, z) @ params["shared_down"]["kernel"]
    load = np.bincount(experts.ravel(), minlength=count)
    return out, count * (load / experts.size) @ probabilities.mean(0), load


DEEPSEEK_V3 = {
    "score_function": "sigmoid",
    "weight_scale": 2.5,
    "expert_groups": 4,
    "top_groups": 2,
    "use_balancing_bias": True,
    "shared_features": 12,
}
