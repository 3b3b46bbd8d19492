"""Biases, logits and sinks at the ends of float32, on every implementation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import DTYPES, HUGE_BIASES, Case, check, expect, make_inputs, over_implementations, run
from element_bounds import Expected, assert_within_bounds

import jax_flashattn as jfa

KERNEL_DIMS = (64, 128, 256)
LOWEST = np.finfo(np.float32).min


def filled(value, shape, dtype="bfloat16"):
    return np.full(shape, value, jnp.dtype(dtype))


def as_floats(x):
    return np.asarray(x, np.float32)


@over_implementations(
    quick=[Case(f"{bias}+d_lse", 300, 300, 16, heads=1) for bias in HUGE_BIASES],
    thorough=[
        Case(f"{bias}{more}", t, s, d, dtype=DTYPES[i % 2])
        for i, (bias, d) in enumerate(zip(HUGE_BIASES, KERNEL_DIMS, strict=True))
        for more, t, s in (("", 333, 333), ("+sinks+dropout+key_lengths", 200, 333), ("+d_lse", 3, 2100))
    ],
)
def test_huge_bias(implementation, case):
    check(case, implementation)


@over_implementations(
    quick=[Case("huge_logits", 300, 300, 24, heads=1), Case("large_logits+causal", 300, 300, 24, heads=1)],
    thorough=[
        # Short rows, long rows and decoding have kernels of their own, as do dropout and the other options.
        Case(f"{logits}+{more}", t, s, d, heads=2, dtype=DTYPES[(i + j) % 2])
        for i, d in enumerate(KERNEL_DIMS)
        for j, (logits, more, t, s) in enumerate(
            (
                ("huge_logits", "causal+sinks", 333, 333),
                ("large_logits", "documents", 333, 333),
                ("huge_logits", "bottom_right+query_lengths", 150, 1400),
                ("large_logits", "d_lse", 150, 1400),
                ("large_logits", "soft_cap+key_lengths", 554, 138),
                ("huge_logits", "cache", 3, 2100),
                ("huge_logits", "dropout", 200, 200),
                ("huge_logits", "mask+traced_scale", 200, 200),
            )
        )
    ]
    + [Case("huge_logits", 130, 1100, 72, 8, batch=(4,), heads=17, key_heads=17)],
)
def test_huge_logits(implementation, case):
    check(case, implementation)


def test_one_bias_throughout_leaves_each_value_its_share(implementation):
    x, bias = filled(0, (1, 8, 1, 8)), filled(-1e9, (8, 8), "float32")

    def total(value):
        return jfa.dot_product_attention(x, x, value, bias, implementation=implementation).sum()

    np.testing.assert_array_equal(as_floats(jax.grad(total)(x)), 1)


@pytest.mark.parametrize("queries", [3, 128])
def test_both_passes_round_a_long_distance_alike(implementation, queries):
    """Each query's weights sum to 1, and so the values' gradients sum to the number of queries."""
    query, key = filled(0, (1, queries, 1, 8)), filled(0, (1, 200, 1, 8))
    options = {"alibi_slopes": np.float32([0.5]), "query_offset": 2**28 + 5, "implementation": implementation}
    gradient = jax.grad(lambda value: jfa.dot_product_attention(query, key, value, **options).sum())(key)
    np.testing.assert_allclose(as_floats(gradient).sum(1), queries, rtol=2**-6)


def left_padding(length, padding, lowest=LOWEST):
    """As Hugging Face's models pass it."""
    return np.where(np.tri(length, dtype=bool) & (np.arange(length) >= padding), np.float32(0), lowest)


@pytest.mark.parametrize("lowest", [LOWEST, jnp.finfo(jnp.bfloat16).min], ids=["float32", "bfloat16"])
def test_left_padding_gives_what_jax_nn_gives(implementation, lowest):
    inputs = make_inputs(Case("", 512, 512, batch=(1,), heads=1))
    inputs["bias"] = left_padding(512, 100, np.float32(lowest)).astype(lowest.dtype)

    @jax.jit
    def stock(query, key, value, bias, d_out):
        with jax.default_matmul_precision("highest"):
            out, vjp = jax.vjp(jax.nn.dot_product_attention, query, key, value, bias)
            return dict(zip(("out", "query", "key", "value", "bias"), (out, *vjp(d_out)), strict=True))

    bounds, values = expect(inputs), stock(**jax.tree.map(as_floats, inputs))
    expected = {name: Expected(np.asarray(x), bounds[name].bound) for name, x in values.items()}
    assert_within_bounds(run(inputs, implementation), expected | {"lse": bounds["lse"]})


def test_padded_rows_do_not_blow_up_a_deep_gradient(implementation):
    """A loss on the real tokens, and a little on all of them, as a balance loss is."""
    x = make_inputs(Case("", 128, 128, 32, batch=(1,), heads=1))["query"]
    bias, is_real = left_padding(128, 30), np.arange(128)[:, None, None] >= 30

    def gradient_norm(attend, x):
        def loss(x):
            y = jax.lax.scan(lambda x, _: (x + attend(x / 4, x / 4, x / 4, bias), None), x, length=12)[0]
            squares = jnp.square(y.astype(jnp.float32))
            return jnp.where(is_real, squares, 0).mean() + 0.01 * squares.mean()

        return np.linalg.norm(as_floats(jax.jit(jax.grad(loss))(x)))

    ours = gradient_norm(functools.partial(jfa.dot_product_attention, implementation=implementation), x)
    assert ours == pytest.approx(gradient_norm(jax.nn.dot_product_attention, as_floats(x)), rel=0.02)


def test_decoding_under_one_bias_weighs_each_split_by_its_keys(implementation):
    key, value = filled(0, (2, 1, 1100, 1, 64))
    value[:, :460] = 1
    out = jfa.dot_product_attention(key[:, :1], key, value, np.float32(-1e9), implementation=implementation)
    np.testing.assert_allclose(as_floats(out), 460 / 1100, rtol=2**-8)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("dtype", "size", "dim"), [("float16", 20000, 64), ("bfloat16", 133120, 64), ("bfloat16", 1.3e18, 128)]
)
def test_equal_huge_logits_give_the_mean(implementation, dtype, size, dim, sign):
    query, key, ones = (filled(x, (1, 256, 1, dim), dtype) for x in (size, sign * size, 1))
    results = run({"query": query, "key": key, "value": ones, "d_out": ones}, implementation)
    for name, value in {"out": 1, "value": 1, "query": 0, "key": 0}.items():
        np.testing.assert_array_equal(as_floats(results[name]), value, name)
    np.testing.assert_allclose(results["lse"], sign * float(query.max()) ** 2 * dim**0.5, rtol=1e-5)


def test_rows_with_one_dominant_key_give_their_query_no_gradient(implementation):
    inputs = make_inputs(Case("causal", 256, 256, 128, batch=(1,), heads=2, key_heads=2, dtype="float16"))
    inputs["key"] *= np.float16(10000)
    query, key = (inputs[name][0].astype(np.float64) for name in ("query", "key"))
    logits = np.where(np.tri(256), np.einsum("thd,shd->hts", query, key) / 128**0.5, -np.inf)
    second, first = np.moveaxis(np.sort(logits)[..., -2:], -1, 0)
    is_settled = (first - second > 30).T
    assert is_settled.mean() > 0.95
    # What is left is float32's rounding of out . d_out, times a key. Half a bit of `out` would make it 47.
    assert np.abs(as_floats(run(inputs, implementation)["query"])[0, is_settled]).max() < 0.1


@pytest.mark.parametrize("sink", [np.inf, 3e38])
@pytest.mark.parametrize(("t", "s"), [(100, 100), (1, 1100)], ids=["rows", "decoding"])
def test_a_huge_sink_takes_all_the_weight(implementation, t, s, sink):
    results = run(make_inputs(Case("", t, s)) | {"sinks": np.float32([sink, sink])}, implementation)
    np.testing.assert_array_equal(results.pop("lse"), np.float32(sink))
    for name, x in results.items():
        np.testing.assert_array_equal(as_floats(x), 0, name)


def test_traced_segment_ids_of_64_bits_stay_apart(implementation):
    inputs = make_inputs(Case("documents", 70, 90, 8))
    wide = {name: x.astype(np.int64) << 32 for name, x in inputs.items() if name.endswith("segment_ids")}
    with jax.enable_x64():
        assert_within_bounds(run(inputs | wide, implementation), expect(inputs))
