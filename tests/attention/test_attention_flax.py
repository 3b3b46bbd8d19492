"""The Flax drop-ins against Flax's own modules, with the same parameters."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import jit, normal
from flax import nnx
from flax_support import NNX, Linen, X, assert_close, decoded, each_api, exactly

import jax_flashattn as jfa

MEMORY = normal(np.random.default_rng(1), (2, 7, 32))
IDS = np.int32([[1] * 5 + [2] * 7, [1] * 9 + [0] * 3])
DISTANCE = np.arange(12)[:, None] - np.arange(12)
CAUSAL = (DISTANCE >= 0).astype(np.float32)[None, None]
PACKED_WINDOW = CAUSAL * (DISTANCE <= 3) * (IDS[:, None, :, None] == IDS[:, None, None])


@pytest.fixture(autouse=True)
def as_flax_expects():
    with jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture
def dtype(implementation):
    return jnp.float16 if implementation == "cutlass" else jnp.float32


def modulate(x, positions):
    return x * jnp.cos(positions[:, None, None] * jnp.arange(x.shape[-1]) / 7)


def out_and_gradient(model, params, *args, **kwargs):
    def function(params):
        out, vjp = jax.vjp(lambda params: model.apply(params, {}, *args, **kwargs)[0], params)
        return out, vjp(jnp.asarray(X, out.dtype))

    return exactly(function)(params)


@functools.cache
def stock_results(api):
    stock = api(api.stock)
    return stock.params, out_and_gradient(stock, stock.params, X, mask=PACKED_WINDOW)


@each_api
def test_attention_fn_in_the_stock_module_sees_the_float_mask(implementation, dtype, api):
    params, expected = stock_results(api)
    attention_fn = functools.partial(jfa.flax_attention, implementation=implementation)
    model = api(api.stock, attention_fn=attention_fn, dtype=dtype)
    assert_close(out_and_gradient(model, params, X, mask=PACKED_WINDOW), expected, dtype)


@each_api
def test_our_module_loads_stock_parameters_and_needs_no_dense_mask(implementation, dtype, api):
    params, expected = stock_results(api)
    model = api(api.ours, implementation=implementation, dtype=dtype, local_window_size=3)
    assert jax.tree.structure(model.params) == jax.tree.structure(params)
    assert_close(out_and_gradient(model, params, X, is_causal=True, segment_ids=IDS), expected, dtype)


@each_api
def test_cross_attention_with_a_mask(api):
    mask = np.arange(7) < np.reshape([3, 7], (2, 1, 1, 1))
    ours, theirs = (
        exactly(functools.partial(model.apply, mask=mask))(model.params, {}, X, MEMORY, 2 * MEMORY)[0]
        for model in (api(api.ours), api(api.stock))
    )
    assert_close(ours, theirs)


@each_api
def test_decoding_equals_the_stock_module(implementation, dtype, api):
    expected = decoded(api(api.stock, decode=True), [1] * 12)
    attention_fn = functools.partial(jfa.flax_attention, implementation=implementation)
    assert_close(
        decoded(api(api.stock, decode=True, attention_fn=attention_fn, dtype=dtype), [1] * 12),
        expected,
        dtype,
    )
    assert_close(
        decoded(api(api.ours, decode=True, implementation=implementation, dtype=dtype), [3] * 4),
        expected,
        dtype,
    )


@each_api
def test_decoding_with_positions_and_a_window_equals_the_full_pass(api):
    options = {"qk_transform": modulate, "local_window_size": (4, None), "is_causal": True}
    full = decoded(api(api.ours), [12], **options)
    assert_close(decoded(api(api.ours, decode=True), [2] * 6, **options), full)


@each_api
def test_decoding_sends_lengths_and_no_mask(lower_for_cuda, api):
    model = api(api.ours, decode=True, dtype=jnp.bfloat16)
    assert 'operands = "bounds,key,query,value"' in lower_for_cuda(
        model.apply, model.params, model.cache, X[:, :1]
    )


@each_api
@pytest.mark.slow
def test_ring_over_a_sharded_sequence_equals_the_whole(api):
    model = api(api.ours, is_causal=True)

    def apply(x, positions, **options):
        options |= {"qk_transform": modulate, "input_positions": positions}
        return model.apply(model.params, {}, x, **options)[0]

    mesh = jax.make_mesh((4,), ("ring",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:4])
    spec = jax.P(None, "ring")
    on_shards = functools.partial(apply, axis_name="ring")
    ring = jax.shard_map(on_shards, mesh=mesh, in_specs=(spec, jax.P("ring")), out_specs=spec)
    assert_close(exactly(ring)(X, np.arange(12)), exactly(apply)(X, None))
    with pytest.raises(ValueError, match="input_positions is None"):
        jax.eval_shape(ring, X, None)
    with pytest.raises(ValueError, match="ring_attention, which lacks mask"):
        jax.eval_shape(functools.partial(on_shards, mask=CAUSAL), X, np.arange(12))


@each_api
def test_overfilled_cache_shows_as_nan(api):
    model = api(api.ours, decode=True)
    step = jit(model.apply)
    first, cache = step(model.params, model.cache, X[:, :7])
    assert np.isfinite(first).all()
    assert np.isnan(step(model.params, cache, X[:, :7])[0]).all()


@pytest.mark.parametrize("stock", [False, True])
@each_api
@pytest.mark.slow
def test_dropout_follows_the_key_and_deterministic(api, stock):
    cls, kwargs = (api.stock, {"attention_fn": jfa.flax_attention}) if stock else (api.ours, {})
    kwargs |= {"keep_rngs": False} if api is NNX else {"deterministic": True}
    model, plain = api(cls, dropout_rate=0.5, **kwargs), api(cls, **kwargs)
    if api is Linen:
        model.layer = model.layer.clone(deterministic=None)

    def outputs(seed):
        rngs = nnx.Rngs(dropout=jax.random.key(seed)) if api is NNX else {"dropout": jax.random.key(seed)}
        both = [model.apply(model.params, {}, X, deterministic=flag, rngs=rngs)[0] for flag in (False, True)]
        return *both, plain.apply(model.params, {}, X)[0]

    outputs = jit(outputs)
    (dropped, deterministic, expected), again, other = outputs(0), outputs(0)[0], outputs(1)[0]
    np.testing.assert_array_equal(deterministic, expected)
    np.testing.assert_array_equal(dropped, again)
    assert not np.allclose(dropped, expected, atol=1e-3) and not np.allclose(dropped, other, atol=1e-3)


@each_api
def test_what_cannot_be_honoured_raises(api):
    def call(model, **kwargs):
        jax.eval_shape(functools.partial(model.apply, **kwargs), model.params, model.cache, X)

    for model in (api(api.ours), api(api.stock, attention_fn=jfa.flax_attention)):
        with pytest.raises(ValueError, match="sow_weights is True"):
            call(model, sow_weights=True)
    with pytest.raises(ValueError, match=r"attention_fn is .*; expected jax_flashattn\.flax_attention"):
        api(api.ours, attention_fn=print)
    with pytest.raises(ValueError, match="only it reads input_positions"):
        call(api(api.ours), input_positions=np.arange(12))
    with pytest.raises(ValueError, match="query_offset is given"):
        call(api(api.ours, decode=True), query_offset=1)
    with pytest.raises(TypeError, match="no_such_option"):
        call(api(api.ours), no_such_option=1)


@pytest.mark.parametrize("cls", [Linen.stock, Linen.ours])
def test_linen_einsum_hooks_raise(cls):
    with pytest.raises(ValueError, match="qk_attn_weights_einsum is"):
        Linen(cls, attention_fn=jfa.flax_attention, qk_attn_weights_einsum_cls=lambda: jnp.einsum)


@pytest.mark.parametrize("precision", ["highest", jax.lax.Precision.HIGHEST, ("default", "float32")])
def test_precision_reaches_the_products(precision):
    x = np.ones((3, 1, 8), np.float32)
    text = jax.jit(functools.partial(jfa.flax_attention, precision=precision)).trace(x, x, x)
    assert text.lower(lowering_platforms=("cpu",)).as_text().count("[HIGHEST, HIGHEST]") == 2
