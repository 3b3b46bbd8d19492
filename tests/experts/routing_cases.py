"""Programs for the kernels around the expert layer's products: a function, its arrays, and a check."""

import experts_reference as reference
import jax
import jax.numpy as jnp
import numpy as np
import quantize_cases

import jax_flashattn as jfa
from jax_flashattn._ops.experts.sorting import Sorting
from jax_flashattn._ops.experts.top_k import top_k

TOLERANCES = {"bfloat16": 1e-2, "float16": 2e-3}


def best_experts(num_experts, k, implementation="cutlass", tokens=45):
    """Scores with many ties, infinities, NaN and both zeros."""
    rng = np.random.default_rng(0)
    scores = rng.standard_normal((tokens, num_experts), np.float32)
    scores[::2] = scores[::2].round()
    scores[::3] = rng.choice(np.float32([np.inf, -np.inf, np.nan, 0.0, -0.0, 1]), scores[::3].shape)
    scores[1] = -np.inf
    bits = scores.view(np.int32).astype(np.int64)
    expected = np.argsort(-np.where(bits < 0, bits ^ 0x7FFFFFFF, bits), kind="stable")[:, :k]
    return (
        lambda scores: top_k(scores, k, implementation),
        scores,
        lambda actual: np.testing.assert_array_equal(actual, expected),
    )


def sort(tokens, k, num_experts, capacity=None, implementation="cutlass"):
    """Two examples under vmap: one routed at random, and one that sends nearly all to its last expert."""
    rng = np.random.default_rng(0)
    experts = rng.integers(0, num_experts + 1, (2, tokens, k), np.int32)
    experts[1, 3:] = num_experts - 1

    def check(sorting):
        for i, ids in enumerate(experts.reshape(2, -1)):
            order = np.argsort(ids, kind="stable")
            np.testing.assert_array_equal(
                sorting.group_sizes[i], np.bincount(ids, None, num_experts + 1)[:-1]
            )
            np.testing.assert_array_equal(sorting.choices[i, :, 0], order[:capacity])
            np.testing.assert_array_equal(sorting.rows[i].ravel(), np.argsort(order))

    return jax.vmap(lambda ids: Sorting.of(ids, num_experts, capacity, implementation)), experts, check


def move(dtype, k, capacity=None, implementation="cutlass", tokens=37, width=72):
    """Dispatch, both sums, and the transposes, for two examples under vmap."""
    rng = np.random.default_rng(0)
    arrays = {
        "experts": rng.integers(0, 6, (2, tokens, k), np.int32),
        "weights": rng.standard_normal((2, tokens, k), np.float32),
        "x": rng.standard_normal((2, tokens, width)).astype(jnp.dtype(dtype)),
        "y": rng.standard_normal((2, capacity or tokens * k, width)).astype(jnp.dtype(dtype)),
    }

    def run(arrays):
        sorting = Sorting.of(arrays["experts"], 5, capacity, implementation)
        x, y = arrays["x"], arrays["y"]
        copies = sorting.dispatch(x), *jax.linear_transpose(sorting.add_up, y)(x)
        sums = sorting.add_up(y), *jax.linear_transpose(sorting.dispatch, x)(y)
        return copies, sums, sorting.combine(y, arrays["weights"])

    def check(actual):
        for i in range(2):
            copies, sums, weighted = jax.tree.map(lambda x, i=i: x[i], actual)
            order = np.argsort(arrays["experts"][i].ravel(), kind="stable")[:capacity]
            terms = np.zeros((tokens, k, width))
            terms.reshape(-1, width)[order] = arrays["y"][i]
            for x in copies:
                np.testing.assert_array_equal(x, arrays["x"][i][order // k])
            for x in sums:
                reference.assert_near(x, terms.sum(1), TOLERANCES[dtype])
            reference.assert_near(
                weighted, (terms * arrays["weights"][i, ..., None]).sum(1), TOLERANCES[dtype]
            )

    return jax.vmap(run), arrays, check


def decode(
    dtype, activation="swiglu", implementation="cutlass", tokens=13, width=1064, hidden=72, in_8_bits=False
):
    """Expert 1 has more choices than a CTA serves, some ids have no expert, and expert 0 is unused NaN."""
    rng = np.random.default_rng(0)
    count, k, columns = 12, 3, hidden * (2 if activation in ("swiglu", "geglu") else 1)
    shapes = {
        "x": (tokens, width),
        "weights": (tokens, k),
        "up": (count, width, columns),
        "down": (count, hidden, width),
        "up_bias": (count, columns),
        "down_bias": (count, width),
    }
    arrays = {
        name: rng.normal(0, shape[1] ** -0.5 if len(shape) == 3 else 1, shape).astype(jnp.dtype(dtype))
        for name, shape in shapes.items()
    }
    experts = rng.integers(1, count + 2, (tokens, k), np.int32)
    experts[:, 1] = 1
    exact = reference.widen(arrays)
    for name in ("up", "down") if in_8_bits else ():
        arrays[name], exact[name] = quantize_cases.uneven_weights(arrays[name])
    expected = reference.expert_mlp(experts=experts, **exact, activation=activation).real
    for x in jax.tree.leaves([arrays[name] for name in ("up", "down", "up_bias", "down_bias")]):
        x[0] = np.nan
    return (
        lambda arrays: jfa.expert_mlp(**arrays, activation=activation, implementation=implementation),
        arrays | {"experts": experts},
        lambda actual: reference.assert_near(actual, expected, TOLERANCES[dtype]),
    )


def for_row(name, row):
    """A program that the row of this name and these columns serves."""
    if name.startswith("experts_top_k"):
        return best_experts(int(row["most_experts"]) - 3, 7)
    if name.startswith("experts_sort"):
        return sort(1001, 5, 70)
    if name.startswith("experts_move"):
        return move(row["dtype"], int(row["terms"]))
    if row["weight_bits"] == "8":
        return decode(row["dtype"], width=1072, hidden=208, in_8_bits=True)
    return decode(row["dtype"])
