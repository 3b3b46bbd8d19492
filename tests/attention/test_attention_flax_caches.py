"""The drop-in modules' caches with an index for each row, and rolling ones, against the full pass."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax_support import NNX, X, assert_close, decoded, each_api, exactly

WINDOW = {"local_window_size": (3, None)}
SLOPES = np.float32([0.5, 0.25, 0.1, 0])


@pytest.fixture(autouse=True)
def as_flax_expects():
    with jax.numpy_dtype_promotion("standard"):
        yield


def modulate(x, positions):
    return x * jnp.cos(positions[..., None, None] * jnp.arange(x.shape[-1]) / 7).astype(x.dtype)


def full_pass(api, window, **options):
    return decoded(api(api.ours, is_causal=True, **window), [12], qk_transform=modulate, **options)


def named(cache, name):
    [x] = (x for path, x in jax.tree.leaves_with_path(cache) if name in jax.tree_util.keystr(path))
    return x


def decoded_by_row(model, steps, cache=None, **options):
    """Each step is a width and the rows' lengths. The padding is NaN."""
    apply = exactly(functools.partial(model.apply, qk_transform=modulate, **options))
    cache, outs = cache or model.cache, [[], []]
    for width, lengths in steps:
        x = np.full((2, width, 32), np.nan, np.float32)
        for row, length in enumerate(lengths):
            x[row, :length] = X[row, len(outs[row]) :][:length]
        out, cache = apply(model.params, cache, x, query_seq_lengths=np.int32(lengths))
        for row, length in enumerate(lengths):
            outs[row].extend(np.asarray(out)[row, :length])
    return np.array(outs), cache


# The last step's padding lies past the end of the cache.
UNEVEN = [(6, [6, 2]), (1, [1, 1]), (1, [0, 1]), (1, [1, 1]), (6, [3, 6]), (6, [1, 1])]


@each_api
@pytest.mark.parametrize("rolling", [pytest.param(False, marks=pytest.mark.slow), True])
def test_rows_of_different_lengths_decode_together(api, rolling, implementation):
    dtype = jnp.float16 if implementation == "cutlass" else jnp.float32
    window = WINDOW if rolling else {}
    options = {"dtype": dtype, "implementation": implementation, **window}
    model = api(api.ours, decode=True, index_per_row=True, rolling_cache=rolling, **options)
    out, cache = decoded_by_row(model, UNEVEN)
    assert_close(out, full_pass(api, window), dtype)
    np.testing.assert_array_equal(named(cache, "cache_index"), [12, 12])
    assert named(cache, "cached_key").shape[1] == (4 if rolling else 12)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"alibi_slopes": SLOPES}, {"local_window_size": (2, 0)}])
def test_a_rolling_cache_equals_the_full_pass(options):
    model = NNX(NNX.ours, decode=True, rolling_cache=True, **WINDOW)
    out = decoded(model, [1, 1, 5, 1, 1, 1, 1, 1], qk_transform=modulate, **options)
    assert_close(out, full_pass(NNX, WINDOW, **options))


@pytest.mark.slow
def test_only_a_full_row_gives_nan_and_a_row_can_start_again():
    model = NNX(NNX.ours, decode=True, index_per_row=True)
    _, cache = decoded_by_row(model, [(12, [12, 12])])
    cache["cache_index"][...] = np.int32([12, 0])
    out, _ = decoded_by_row(model, [(12, [2, 2])], cache)
    assert np.isnan(out[0]).all()
    assert_close(out[1], full_pass(NNX, {})[1, :2])


@each_api
def test_a_rolling_step_reads_the_cache_in_place(lower_for_cuda, api):
    model = api(api.ours, decode=True, dtype=jnp.bfloat16, index_per_row=True, rolling_cache=True, **WINDOW)
    text = lower_for_cuda(model.apply, model.params, model.cache, X[:, :1])
    assert 'operands = "bounds,key,query,value"' in text and "stablehlo.gather" not in text


@pytest.mark.slow
@pytest.mark.parametrize("rolling", [False, True])
def test_rows_may_be_sharded(rolling):
    model = NNX(NNX.ours, decode=True, index_per_row=True, rolling_cache=rolling, **WINDOW)
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        cache, x = jax.device_put((model.cache, X[:, :6]), jax.P("rows"))
        out, cache = exactly(functools.partial(model.apply, qk_transform=modulate))(model.params, cache, x)
    assert named(cache, "cached_key").sharding.spec[0] == "rows"
    assert_close(out, full_pass(NNX, WINDOW)[:, :6])


@each_api
def test_what_a_rolling_cache_cannot_serve_raises(api):
    with pytest.raises(ValueError, match="local_window_size is None; expected a left side"):
        api(api.ours, decode=True, rolling_cache=True)
    model = api(api.ours, decode=True, rolling_cache=True, index_per_row=True, **WINDOW)
    for name, x, message in [
        ("local_window_size", 4, "is 4; expected at most 3"),
        ("mask", np.ones((1, 4), bool), "is given"),
        ("bias", np.ones((1, 4), np.float32), "is given"),
        ("segment_ids", np.ones(1, np.int32), "is given"),
        ("query_offset", 0, "is given"),
        ("query_seq_lengths", np.ones(3, np.int32), "has shape"),
    ]:
        with pytest.raises(ValueError, match=f"{name} {message}"):
            jax.eval_shape(functools.partial(model.apply, **{name: x}), model.params, model.cache, X[:, :1])
