"""The public function's contract: jax.nn's behaviour, dropout, and what bad arguments are told."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import FEATURES, Case, expect, jit, make_inputs, over_implementations, run, split_static
from element_bounds import Expected, assert_within_bounds

import jax_flashattn as jfa
from jax_flashattn._ops.attention.operands import OPERANDS

QKV = ("query", "key", "value")


@over_implementations(
    quick=[
        Case("causal+query_lengths+bias+traced_scale", 20, 30, 8, heads=4, key_heads=2),
        Case("window+key_lengths+mask", 60, 200, 8),
    ],
    thorough=[
        Case("", 20, 30, 8, batch=()),
        Case("left_window+negative_scale", 60, 60, 8, heads=3, key_heads=3),
        Case("diagonal+bias_11ts", 20, 20, 8),
    ],
)
def test_agrees_with_jax_nn(implementation, case):
    inputs = make_inputs(case)
    inputs |= {
        name: np.nan_to_num(inputs[name].astype(np.float32)).astype(inputs[name].dtype) for name in QKV
    }
    arrays, static = split_static(inputs)
    wide = {
        name: arrays.pop(name).astype(np.float32)
        for name in (*QKV, "bias", "scale", "d_out")
        if name in arrays
    }

    def theirs(wide, arrays):
        d_out = wide.pop("d_out")
        with jax.default_matmul_precision("highest"):
            out, vjp = jax.vjp(lambda wide: jax.nn.dot_product_attention(**wide, **arrays, **static), wide)
            return {"out": out, **vjp(d_out)[0]}

    bounds, ours = expect(inputs), run(inputs, implementation)
    expected = {
        name: Expected(np.asarray(x, np.float64), bounds[name].bound)
        for name, x in jit(theirs)(wide, arrays).items()
    }
    assert_within_bounds({name: ours[name] for name in expected}, expected)


def test_every_array_option_is_a_feature_that_the_reference_checks():
    given = {name for feature in FEATURES for name in make_inputs(Case(feature, 4, 6, 8))}
    assert {row.argument for row in OPERANDS.arguments} <= given


def test_accepts_the_argument_forms_of_jax_nn():
    x = np.random.default_rng(0).standard_normal((6, 2, 4), np.float32)
    options = {
        "mask": np.tri(6, dtype=bool)[None, None],
        "bias": np.arange(6, dtype=np.float32),
        "key_value_seq_lengths": np.int32([5]),
        "local_window_size": (np.int64(2), 1),
        "scale": np.float32(0.3),
        "return_residual": True,
    }
    with jax.default_matmul_precision("highest"):
        ours, theirs = (
            jit(functools.partial(module.dot_product_attention, x, x, x, **options))()
            for module in (jfa, jax.nn)
        )
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5, strict=True), ours, theirs)


def test_later_keys_change_no_row_of_a_left_window(implementation):
    query, key, value = map(make_inputs(Case("", 256, 256)).get, QKV)
    attend = jit(
        functools.partial(jfa.dot_product_attention, local_window_size=(31, 0), implementation=implementation)
    )
    before = np.asarray(attend(query, key, value))
    key[:, 100:] = value[:, 100:] = 50
    np.testing.assert_array_equal(np.asarray(attend(query, key, value))[:, :100], before[:, :100])


def test_packed_documents_equal_each_alone(implementation):
    inputs = make_inputs(Case("causal+documents", 400, 400, 16))
    packed = jax.device_get(run(inputs, implementation))
    for row, ids in enumerate(inputs["segment_ids"]):
        for document in np.unique(ids):
            alone = expect(
                {name: inputs[name][row, ids == document] for name in (*QKV, "d_out")} | {"is_causal": True}
            )
            assert_within_bounds({name: x[row, ids == document] for name, x in packed.items()}, alone)


def test_nan_in_the_bias_and_mask_of_padded_keys_stays_out(implementation):
    inputs = make_inputs(Case("key_lengths+narrow_bias+traced_scale", 70, 150, 16))
    padding = np.arange(150) >= inputs["key_value_seq_lengths"][:, None, None, None]
    inputs["bias"][np.broadcast_to(padding, inputs["bias"].shape)] = np.nan
    assert_within_bounds(run(inputs, implementation), expect(inputs))


@pytest.mark.parametrize("broadcast", [False, True])
def test_dropout_keeps_its_share_with_no_pattern(implementation, broadcast):
    """Equal logits and one-hot values show the pattern itself."""
    query = np.zeros((2, 256, 2, 8), np.float16)
    value = np.broadcast_to(np.eye(256, dtype=np.float16)[:, None], (2, 256, 2, 256))
    options = {"dropout_rate": 0.25, "broadcast_dropout": broadcast, "implementation": implementation}
    attend = jit(
        lambda rng, query, value: jfa.dot_product_attention(query, query, value, dropout_rng=rng, **options)
    )
    out, other = (
        np.asarray(attend(np.uint32([0, seed]), query, value), np.float64).swapaxes(1, 2) for seed in (1, 2)
    )
    np.testing.assert_allclose(out[out != 0], 1 / 256 / 0.75, rtol=2e-3)

    def standardised(x):
        return ((x != 0) - 0.75) / np.sqrt(0.75 * 0.25)

    z = standardised(out)
    assert (z == z[:1, :1]).all() == broadcast
    products = [
        z,
        z * np.roll(z, 1, -1),
        z * np.roll(z, 1, -2),
        z * standardised(other),
        z * z.mT - np.eye(256),
    ]
    products.append(z * np.roll(z, 1, -1) * np.roll(z, 1, -2) * np.roll(z, (1, 1), (-2, -1)))
    if not broadcast:
        products += [z * np.roll(z, 1, 0), z * np.roll(z, 1, 1)]
    for product in products:  # each is a mean of at least 256 * 256 / 2 terms of variance 1
        assert abs(product.mean()) < 5 / 181
    assert np.abs(z.mean(-1)).max() < 5 / 16 and np.abs(z.mean(-2)).max() < 5 / 16


def test_lengths_beyond_32_bits_saturate():
    x = np.random.default_rng(0).standard_normal((2, 3, 1, 4), np.float32)
    attend = jit(
        lambda: [jfa.dot_product_attention(x, x, x, key_value_seq_lengths=n) for n in (2**32 + 1, [3, 3])]
    )
    np.testing.assert_array_equal(*attend())


def test_cudnn_hands_the_call_to_jax_nn(monkeypatch):
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *args, **kwargs: (args, kwargs))
    x = jnp.ones((2, 8, 2, 16), jnp.bfloat16)
    options = {"implementation": "cudnn", "is_causal": True, "scale": 0.5, "local_window_size": (3, 0)}
    args, kwargs = jfa.dot_product_attention(x, x, x, "bias", "mask", **options)
    assert args[3:] == ("bias", "mask")
    assert kwargs.items() >= options.items()


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query": ones(5, 8)}, r"query has shape \(5, 8\); expected \[..., length, heads, dim\]"),
        ({"query": "text"}, "query is 'text'; expected an array"),
        ({"key": None}, "key is None; expected an array"),
        ({"query": ones(2, 5, 4, 8, dtype=np.int32)}, "query has dtype int32; expected bfloat16"),
        (
            {"value": ones(2, 6, 2, 8, dtype=np.float16)},
            "value has dtype float16; expected float32, the dtype of query",
        ),
        ({"key": ones(3, 6, 2, 8)}, r"key has batch axes \(3,\); expected the query's, \(2,\)"),
        ({"key": ones(2, 6, 2, 9)}, "key has head dimension 9; expected the query's, 8"),
        ({"value": ones(2, 7, 2, 8)}, r"value has length and heads \(7, 2\); expected the key's, \(6, 2\)"),
        ({"query": ones(2, 5, 3, 8)}, "query has 3 heads; expected a multiple of the key's 2"),
        (
            {"bias": ones(2, 5, 6)},
            r"bias has shape \(2, 5, 6\); expected one that broadcasts to .*\(2, 4, 5, 6\)",
        ),
        ({"bias": ones(3, 2, 4, 5, 6)}, "bias has shape"),
        ({"bias": ones(5, 6, dtype=bool)}, "bias has dtype bool; expected a floating-point one"),
        ({"mask": ones(5, 6)}, "mask has dtype float32; expected bool"),
        ({"scale": jnp.ones(4)}, r"scale has shape \(4,\); expected"),
        ({"scale": float("nan")}, "scale is nan; expected a number that is finite"),
        ({"is_causal": "yes"}, "is_causal is 'yes'; expected True or False"),
        ({"query_seq_lengths": ones(2)}, r"query_seq_lengths is float32\[2\]; expected integers"),
        ({"key_value_seq_lengths": [1, 2, 3]}, r"key_value_seq_lengths has shape \(3,\); expected.*\(2,\)"),
        ({"query_offset": 1.5}, "query_offset is 1.5; expected integers"),
        (
            {"local_window_size": (-1, -1)},
            r"local_window_size is \(-1, -1\); expected a non-negative int.*None",
        ),
        ({"local_window_size": (1, 2, 3)}, r"local_window_size is \(1, 2, 3\); expected"),
        ({"local_window_size": 2.0}, "local_window_size is 2.0; expected"),
        ({"segment_ids": ones(2, 5, dtype=int)}, "key_value_segment_ids is None; expected the keys' ids"),
        ({"segment_ids": ones(2, 1, dtype=int)}, r"segment_ids has shape \(2, 1\); expected.*\(2, 5\)"),
        (
            {"segment_ids": np.arange(5) << 32},
            "segment_ids ranges from 0 to .*; expected values that fit in int32",
        ),
        ({"key_value_segment_ids": ones(2, 6, dtype=int)}, "segment_ids is None; expected the queries' ids"),
        ({"logits_soft_cap": 0}, "logits_soft_cap is 0; expected a positive number"),
        ({"sinks": ones(2)}, r"sinks has shape \(2,\); expected.*heads"),
        ({"alibi_slopes": ones(3)}, r"alibi_slopes has shape \(3,\); expected.*heads"),
        ({"dropout_rate": 1}, "dropout_rate is 1; expected at least 0 and below 1"),
        ({"dropout_rate": 1 - 1e-12}, "dropout_rate is .*; expected at least 0 and below 1"),
        ({"dropout_rate": 0.1}, "dropout_rng is None; expected one key"),
        ({"dropout_rate": 0.1, "dropout_rng": ones(3)}, r"dropout_rng is float32\[3\]; expected one key"),
        (
            {"dropout_rate": 0.1, "dropout_rng": ones(3, 2, dtype=np.uint32)},
            "dropout_rng is .*; expected one key",
        ),
        ({"implementation": "triton"}, "implementation is 'triton'; expected None or one of 'cutlass'"),
        ({"implementation": "cudnn", "sinks": ones(4), "reproducible": True}, "lacks sinks, reproducible"),
        ({"implementation": "cudnn", "local_window_size": (3, None)}, "lacks an open side"),
    ],
    ids=lambda x: "+".join(x) if isinstance(x, dict) else "",
)
def test_bad_argument_is_named(changes, message):
    arguments = {"query": ones(2, 5, 4, 8), "key": ones(2, 6, 2, 8), "value": ones(2, 6, 2, 8)}
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(lambda: jfa.dot_product_attention(**arguments | changes))


@pytest.mark.parametrize(
    ("name", "value"),
    [("is_causal", True), ("logits_soft_cap", 2.0), ("dropout_rate", 0.1)],
)
def test_static_option_that_is_traced_is_named(name, value):
    x = ones(5, 1, 8)
    with pytest.raises(TypeError, match=f"{name} is .*not traced"):
        jax.eval_shape(lambda value: jfa.dot_product_attention(x, x, x, **{name: value}), value)
