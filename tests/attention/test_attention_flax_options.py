"""Options bound into an `attention_fn` are honoured or refused, in Flax's modules and in ours."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import normal
from flax import nnx
from flax_support import NNX, Linen, X, assert_close, decoded, each_api, exactly

import jax_flashattn as jfa

ROW, COLUMN = np.ogrid[:12, :12]
CAUSAL = COLUMN <= ROW
PREFIX = CAUSAL | (COLUMN < 5)
PADDING = np.reshape([9, 12], (2, 1, 1, 1)) > COLUMN
SLOPES = np.float32([1, 0.5, 0.25, 0.125])


@pytest.fixture(autouse=True)
def as_flax_expects():
    with jax.numpy_dtype_promotion("standard"):
        yield


def by_partial(**options):
    return functools.partial(jfa.flax_attention, **options)


def by_make(**options):
    return jfa.make_flax_attention(**options)


each_binding = pytest.mark.parametrize("bind", [by_partial, by_make])
# For the tests that compile a layer. Both APIs share the code under test.
each_api_compiled = pytest.mark.parametrize("api", [NNX, pytest.param(Linen, marks=pytest.mark.slow)])


def output(model, *inputs, **kwargs):
    return exactly(functools.partial(model.apply, **kwargs))(model.params, model.cache, *inputs or [X])[0]


def trace(model, *inputs, **kwargs):
    return jax.jit(functools.partial(model.apply, **kwargs)).trace(model.params, model.cache, *inputs or [X])


@functools.cache
def flax_result(api, name):
    """From Flax's module with Flax's attention, under a dense mask."""
    mask = {"causal": CAUSAL, "prefix": PREFIX, "padded prefix": PREFIX & PADDING}[name]
    return output(api(api.stock), mask=np.broadcast_to(mask, (2, 1, 12, 12)))


@pytest.mark.parametrize("module", ["stock", "ours"])
@each_api_compiled
def test_flax_cannot_override_is_causal(api, module):
    model = api(getattr(api, module), attention_fn=by_make(is_causal=True))
    assert_close(output(model), flax_result(api, "causal"))


@pytest.mark.parametrize(("module", "bind"), [("stock", by_make), ("ours", by_make), ("ours", by_partial)])
@each_api_compiled
def test_a_bound_mask_applies_with_or_without_that_of_the_call(api, module, bind):
    model = api(getattr(api, module), attention_fn=bind(mask=PREFIX))
    both = exactly(lambda params: [model.apply(params, {}, X, mask=mask)[0] for mask in (None, PADDING)])
    assert_close(both(model.params), [flax_result(api, "prefix"), flax_result(api, "padded prefix")])


@pytest.mark.parametrize(("module", "bind"), [("stock", by_make), ("ours", by_make), ("ours", by_partial)])
@each_api
def test_a_bound_dtype_and_precision_reach_the_products(api, module, bind):
    model = api(getattr(api, module), attention_fn=bind(dtype=jnp.float16, precision="highest"))
    text = trace(model).lower(lowering_platforms=("cpu",)).as_text()
    assert "xf16>" in text and text.count("[HIGHEST, HIGHEST]") == 2


@each_api_compiled
def test_stock_decoding_with_is_causal_equals_the_full_pass(implementation, api):
    dtype = jnp.float16 if implementation == "cutlass" else jnp.float32
    for bind in (by_partial, by_make):
        attention_fn = bind(is_causal=True, implementation=implementation)
        model = api(api.stock, decode=True, attention_fn=attention_fn, dtype=dtype)
        assert_close(decoded(model, [1] * 12), flax_result(api, "causal"), dtype)


@pytest.mark.parametrize(("name", "value"), [("local_window_size", (3, 0)), ("alibi_slopes", SLOPES)])
@each_binding
@each_api
def test_stock_decoding_refuses_what_needs_the_position(api, bind, name, value):
    model = api(api.stock, decode=True, attention_fn=bind(**{name: value}, mask=np.ones(12, bool)))
    with pytest.raises(ValueError, match=f"{name} is given for one query .* expected query_offset"):
        trace(model, X[:, :1])


@pytest.mark.slow
@each_api_compiled
def test_our_decoding_with_a_bound_window_and_alibi_equals_the_full_pass(api):
    attention_fn = by_make(is_causal=True, local_window_size=3, alibi_slopes=SLOPES)
    full = output(api(api.stock, attention_fn=attention_fn))
    assert_close(decoded(api(api.ours, decode=True, attention_fn=attention_fn), [1] * 12), full)


@pytest.mark.slow
def test_one_query_outside_decoding_stays_at_position_0():
    mask, window = PADDING.astype(np.float32), {"local_window_size": 2}
    expected = output(NNX(NNX.stock), X[:, :1], X, mask=COLUMN[None, None] <= 2)
    for model, given_mask in [
        (NNX(NNX.ours, **window), mask),
        (NNX(NNX.stock, attention_fn=by_partial(**window)), PADDING),
        (NNX(NNX.stock, attention_fn=by_partial(**window, query_offset=0)), mask),
    ]:
        assert_close(output(model, X[:, :1], X, mask=given_mask), expected)


@each_api_compiled
def test_decoding_without_is_causal_follows_a_prefix_mask(implementation, api):
    dtype = jnp.float16 if implementation == "cutlass" else jnp.float32
    model = api(api.ours, decode=True, implementation=implementation, dtype=dtype)
    step = exactly(lambda cache, x, mask: model.apply(model.params, cache, x, mask=mask, is_causal=False))
    prompt, cache = step(model.cache, X[:, :6], PREFIX[:6])
    rest, _ = step(cache, X[:, 6:], PREFIX[6:])
    assert_close(np.concatenate([prompt, rest], 1), flax_result(api, "prefix"), dtype)


@each_api_compiled
def test_decoding_is_causal_by_default_and_never_sees_the_empty_part(api):
    assert_close(output(api(api.ours, decode=True), mask=PREFIX), flax_result(api, "causal"))
    model = api(api.ours, decode=True, attention_fn=by_partial(is_causal=False))
    assert_close(output(model, X[:, :5]), flax_result(api, "prefix")[:, :5])


def test_input_positions_from_the_stock_module_raise():
    message = r"input_positions is given; expected None.*jax_flashattn\.nnx\.MultiHeadAttention"
    with pytest.raises(ValueError, match=message):
        if "input_positions" in inspect.signature(nnx.MultiHeadAttention.__call__).parameters:
            trace(NNX(NNX.stock, attention_fn=jfa.flax_attention), input_positions=np.arange(12))
        else:  # An older Flax has no such argument.
            jfa.flax_attention(X, X, X, input_positions=np.arange(12))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dropout_rate": 0.5}, "dropout_rate is 0.5 in attention_fn and 0 in the module"),
        ({"query_offset": 3}, "query_offset is given"),
        ({"key_value_seq_lengths": 3}, "key_value_seq_lengths is given"),
        ({"mask": CAUSAL}, r"mask has shape \(5, 5\); expected one that broadcasts .* \(12, 12\)"),
        ({"qk_attn_weights_einsum": jnp.einsum}, "qk_attn_weights_einsum is"),
    ],
)
@each_binding
@each_api
def test_our_module_refuses_a_bound_option_that_it_cannot_honour(api, bind, options, message):
    with pytest.raises(ValueError, match=message):
        trace(api(api.ours, decode=True, attention_fn=bind(**options)), mask=np.ones((5, 5)))


@each_api_compiled
def test_our_arguments_replace_those_of_a_partial_but_not_fixed_ones(api):
    model = api(api.ours, attention_fn=by_partial(is_causal=False, local_window_size=1))
    assert_close(output(model, is_causal=True, local_window_size=12), flax_result(api, "causal"))
    with pytest.raises(ValueError, match=r"local_window_size is given; .* make_flax_attention has fixed it"):
        trace(api(api.ours, attention_fn=by_make(local_window_size=1)), local_window_size=12)


@pytest.mark.slow
def test_the_made_function_takes_positional_arguments_and_its_own_dropout():
    x, key = normal(np.random.default_rng(1), (2, 12, 2, 8)), jax.random.key(0)
    made = by_make(mask=PREFIX, dropout_rate=0.5, broadcast_dropout=False)
    actual = exactly(lambda x: made(x, x, x, None, PADDING, True, key, 0.1))(x)
    options = {"mask": PREFIX & PADDING, "dropout_rate": 0.5, "dropout_rng": key}
    assert_close(actual, exactly(lambda x: jfa.dot_product_attention(x, x, x, **options))(x))


@pytest.mark.parametrize("name", ["causal", "query", "return_residual"])
def test_an_unknown_option_is_refused_at_once(name):
    with pytest.raises(TypeError, match=f"make_flax_attention got {name}; expected .* is_causal"):
        by_make(**{name: True})


@pytest.mark.slow
def test_sinks_and_the_soft_cap_reach_ring_attention():
    x = normal(np.random.default_rng(1), (2, 12, 4, 8))
    options = {"is_causal": True, "sinks": SLOPES, "logits_soft_cap": 1.5}
    made = by_make(axis_name="ring", **options)
    mesh = jax.make_mesh((2,), ("ring",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])
    spec = jax.P(None, "ring")
    ring = jax.shard_map(lambda x: made(x, x, x, is_causal=False), mesh=mesh, in_specs=spec, out_specs=spec)
    assert_close(exactly(ring)(x), exactly(lambda x: jfa.dot_product_attention(x, x, x, **options))(x))


@functools.cache
def prefix_blocks(**options):
    return jfa.block_mask(lambda b, h, i, j: (j <= i) | (j < 5), 12, 12, **options)


@pytest.mark.slow
@pytest.mark.parametrize("module", ["stock", "ours"])
@each_api
def test_a_block_mask_is_passed_or_bound(api, module):
    cls, blocks = getattr(api, module), prefix_blocks()
    assert_close(output(api(cls, attention_fn=by_make()), mask=blocks), flax_result(api, "prefix"))
    bound = api(cls, attention_fn=by_make(mask=blocks))
    assert_close(output(bound, mask=PADDING), flax_result(api, "padded prefix"))


@pytest.mark.slow
def test_a_limited_block_mask_joins_no_second_mask():
    model = NNX(NNX.ours, attention_fn=by_make(mask=prefix_blocks(max_partial_blocks=1)))
    assert_close(output(model), flax_result(NNX, "prefix"))
    with pytest.raises(ValueError, match="Put both conditions in its rule"):
        trace(model, mask=PADDING)
