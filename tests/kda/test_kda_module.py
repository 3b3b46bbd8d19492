"""`KimiDeltaAttention`. Its definition is checked in NumPy through the variant `kda`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_flashattn.nnx import KimiDeltaAttention

X = np.random.default_rng(0).normal(size=(2, 72, 12)).astype(np.float32)


@pytest.fixture(autouse=True)
def highest_precision():
    with jax.default_matmul_precision("highest"):
        yield


def layer(**options):
    """With weights from NumPy, since drawing them in JAX takes seconds to compile."""
    graph, state = nnx.split(nnx.eval_shape(lambda: KimiDeltaAttention(2, 12, **options, rngs=nnx.Rngs(0))))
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
def test_a_new_layer_forgets_gently_and_every_parameter_learns():
    module = KimiDeltaAttention(2, 12, rngs=nnx.Rngs(0))
    rate = np.exp(module.a_log[...])[:, None] * np.logaddexp(0, module.dt_bias[...])
    assert 0.001 <= rate.min() < rate.max() <= 1.6
    gradients = nnx.jit(nnx.grad(lambda module: (module(X) ** 2).sum()))(module)
    assert all(np.isfinite(x).all() and x.all() for x in jax.tree.leaves(gradients))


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
