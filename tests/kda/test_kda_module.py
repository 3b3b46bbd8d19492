"""`KimiDeltaAttention`. Its definition is checked in NumPy through the variant `kda`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_flashattn.nnx import KimiDeltaAttention
from jax_flashattn.nnx._kda import _log_decay

X = np.random.default_rng(0).normal(size=(2, 72, 12)).astype(np.float32)


@pytest.fixture(autouse=True)
def highest_precision():
    with jax.default_matmul_precision("highest"):
        yield


def layer(heads=2, **options):
    """With weights from NumPy, since drawing them in JAX takes seconds to compile."""
    graph, state = nnx.split(
        nnx.eval_shape(lambda: KimiDeltaAttention(heads, 12, **options, rngs=nnx.Rngs(0)))
    )
    rng = np.random.default_rng(1)
    return nnx.merge(graph, jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape).astype(x.dtype), state))


apply = nnx.jit(lambda module, x, ids=None: module(x, segment_ids=ids))
decode = nnx.jit(lambda module, x: module(x, decode=True))


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"conv_size": 0, "allow_neg_eigval": True}, marks=pytest.mark.slow),
        pytest.param({"conv_size": 1, "head_dim": 5}, marks=pytest.mark.slow),
        pytest.param({"num_value_heads": 4, "decay_per_head": True}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_steps_and_a_long_piece_equal_the_full_pass(options):
    module = layer(**options)
    expected = apply(module, X)
    module.init_cache(X.shape)
    pieces = [decode(module, piece) for piece in np.split(X, [1, 2, 68, 69, 70, 71], axis=1)]
    np.testing.assert_allclose(np.concatenate(pieces, axis=1), expected, atol=1e-4)


@pytest.mark.slow
def test_packed_texts_equal_the_texts_alone():
    packed = apply(layer(), X, np.repeat([4, 1, 4], 24))
    np.testing.assert_allclose(packed.reshape(6, 24, 12), apply(layer(), X.reshape(6, 24, 12)), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bits_follow_float32(dtype):
    out, expected = apply(layer(dtype=dtype), X), apply(layer(), X)
    assert out.dtype == dtype
    assert np.linalg.norm(np.asarray(out, np.float32) - expected) < 5e-2 * np.linalg.norm(expected)


@pytest.mark.slow
def test_gated_delta_net_is_the_layer_with_repeated_weights():
    small, grouped = layer(num_value_heads=4, decay_per_head=True, head_dim=12), layer(heads=4, head_dim=12)

    def each_twice(x, axis):
        heads = x.reshape(*x.shape[:axis], 2, -1)
        return np.repeat(heads, 2, axis).reshape(*x.shape[:axis], -1)

    for name in ("value", "beta", "a_log", "out_norm", "out_gate_down", "out_gate_up", "out"):
        setattr(grouped, name, getattr(small, name))
    for name in ("query", "key"):
        getattr(grouped, name).kernel.set_value(each_twice(getattr(small, name).kernel[...], 1))
    taps = small.conv_kernel[...]
    keys = np.repeat(taps[:, :2], 2, 2)
    grouped.conv_kernel.set_value(np.concatenate([keys, taps[:, 2:].reshape(4, 1, 4, 12)], 1))
    grouped.decay_down.kernel.set_value(np.eye(12, dtype=np.float32))
    grouped.decay_up.kernel.set_value(np.repeat(small.decay.kernel[...], 12, 1))
    grouped.dt_bias.set_value(np.repeat(small.dt_bias[...][:, None], 12, 1))
    np.testing.assert_allclose(apply(small, X), apply(grouped, X), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("length", [16, 72], ids=["shards shorter than the convolution", "longer"])
def test_a_split_sequence_equals_the_whole(length):
    if jax.device_count() < 8:
        pytest.skip("needs 8 devices")
    module, x, tokens = layer(), X[:, :length], jax.P(None, "tokens")
    ids = np.int32([[0], [1]]) * (np.arange(length) > length // 2)

    def split(x):
        call = functools.partial(module, axis_name="tokens")
        return jax.shard_map(lambda x, ids: call(x, segment_ids=ids), in_specs=tokens, out_specs=tokens)(
            x, ids
        )

    def both_ways(function):
        return jax.jit(lambda x: (function(x), jax.vjp(function, x)[1](x)[0]))(x)

    expected = both_ways(functools.partial(module, segment_ids=ids))
    with jax.set_mesh(jax.make_mesh((8,), ("tokens",), (jax.sharding.AxisType.Auto,))):
        np.testing.assert_allclose(both_ways(split), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_a_new_layer_forgets_gently_and_every_parameter_learns():
    module = KimiDeltaAttention(2, 12, rngs=nnx.Rngs(0))
    rate = np.exp(module.a_log[...])[:, None] * np.logaddexp(0, module.dt_bias[...])
    assert 0.001 <= rate.min() < rate.max() <= 1.6
    gradients = nnx.jit(nnx.grad(lambda module: (module(X) ** 2).sum()))(module)
    assert all(np.isfinite(x).all() and x.all() for x in jax.tree.leaves(gradients))


def test_the_decays_gradients_hold_for_gentle_and_steep_gates():
    a_log, logits = np.meshgrid(np.float32([-3, 0, 3]), np.float32([-30, -7, 0, 5, 100]))
    d_a_log, d_logits = jax.jit(jax.grad(lambda *x: _log_decay(*x).sum(), (0, 1)))(a_log, logits)
    np.testing.assert_allclose(d_a_log, -np.exp(a_log) * np.logaddexp(0, logits), rtol=1e-5)
    np.testing.assert_allclose(d_logits, -np.exp(a_log) / (1 + np.exp(-np.float64(logits))), rtol=1e-5)


def test_the_parameters_keep_their_names_and_shapes():
    state = nnx.to_flat_state(nnx.state(layer(head_dim=5), nnx.Param))
    assert {".".join(path): x.shape for path, x in state} == {
        **{f"{name}.kernel": (12, 10) for name in ("query", "key", "value")},
        **{f"{name}_down.kernel": (12, 5) for name in ("decay", "out_gate")},
        **{f"{name}_up.kernel": (5, 10) for name in ("decay", "out_gate")},
        "conv_kernel": (4, 3, 2, 5),
        "beta.kernel": (12, 2),
        "a_log": (2,),
        "dt_bias": (2, 5),
        "out_gate_up.bias": (10,),
        "out_norm.scale": (5,),
        "out.kernel": (10, 12),
    }


def decode_other_rows():
    module = layer()
    module.init_cache((3, 1, 12))
    decode(module, X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: KimiDeltaAttention(5, 12, rngs=None), "in_features is 12; expected a multiple of num_heads"),
        (lambda: layer(head_dim=0), "head_dim is 0"),
        (lambda: layer(num_value_heads=3), "num_value_heads is 3; expected a multiple of num_heads, 2"),
        (lambda: layer(conv_size=-1), "conv_size is -1"),
        (lambda: layer(implementation="fast"), "implementation is 'fast'"),
        (lambda: apply(layer(implementation="cutlass"), X), "the inputs are float32"),
        (lambda: apply(layer(), X[0]), r"x has shape \(72, 12\); expected \[B, T, 12\]"),
        (lambda: apply(layer(), X, np.zeros(3, int)), "segment_ids has shape"),
        (lambda: decode(layer(), X), "expected a call to init_cache"),
        (lambda: jax.jit(lambda: layer()(X, segment_ids=np.zeros(72, int), decode=True))(), "came with"),
        (lambda: layer().init_cache((2, 12)), "input_shape is"),
        (decode_other_rows, "x has 2 rows; expected 3"),
    ],
    ids=lambda value: "",
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_layer_pickled_before_grouped_values_still_runs():
    module = layer()
    del vars(module)["decay_per_head"], vars(module)["_values_per_key"]
    assert jax.eval_shape(lambda: module(X)).shape == X.shape
