"""`axis_name`: a sequence split over devices gives one device's values and gradients."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import P
from kda_reference import assert_matches, chunked_by, draw, draw_cotangents, each_decay, with_gradients

from jax_flashattn import chunk_kda

TOKENS = P(None, "tokens")


def hard_case(dtype, shard, heads, key_dim, value_dim, **options):
    """The first row remembers across all 8 shards. The second restarts at a border, and inside a shard."""
    inputs, ids = draw("long memory", dtype, (2, 8 * shard, heads, key_dim), value_dim, **options)
    ids[1, 2 * shard : 5 * shard + 1] = 1
    return inputs, ids, draw_cotangents(inputs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "options"), [("float32", {}), ("bfloat16", {"group": 2, "one_decay": True})], ids=["32", "16"]
)
def test_8_devices_give_the_recurrence(dtype, options):
    if jax.device_count() < 8:
        pytest.skip("needs 8 devices")
    arrays = hard_case(dtype, 3, 2, 8, 5, **options)
    with jax.set_mesh(jax.make_mesh((8,), ("tokens",), (jax.sharding.AxisType.Auto,))):
        split = jax.shard_map(
            chunked_by(None, axis_name="tokens"),
            in_specs=(*[TOKENS] * 5, P(), TOKENS),
            out_specs=(TOKENS, P()),
        )
        assert_matches(with_gradients(split, *arrays), *arrays, None)


@each_decay
@pytest.mark.parametrize("shard", [5, 70], ids=["short", "long"])
def test_the_kernels_summarise_each_shard(kernels, shard, one_decay):
    """On one GPU, `vmap` stands in for the devices."""

    def split(*arrays):
        *tokens, state, ids = arrays
        shards = [x.reshape(2, 8, shard, *x.shape[2:]) for x in (*tokens, ids)]
        each = chunked_by(kernels, axis_name="tokens")
        out, state = jax.vmap(each, (*[1] * 5, None, 1), (1, None), axis_name="tokens")(
            *shards[:5], state, shards[5]
        )
        return out.reshape(tokens[2].shape), state

    arrays = hard_case(jnp.bfloat16, shard, 1, 100, 128, one_decay=one_decay)
    assert_matches(with_gradients(split, *arrays), *arrays, kernels)


def test_max_segments_is_refused():
    call = functools.partial(chunk_kda, max_segments=2, axis_name="tokens")
    with pytest.raises(ValueError, match="max_segments came with axis_name"):
        jax.vmap(call, axis_name="tokens")(*(x[None] for x in draw(shape=(1, 2, 1, 4))[0][:5]))
