"""Many short sequences, which share tiles on the kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pinning
import pytest
from attention_cases import Case, check, over_implementations
from fake_gpus import H100

import jax_flashattn as jfa


@over_implementations(
    kernels_only=[
        Case("", 16, 16, 64, batch=(520,), heads=4, key_heads=2),
        Case("causal+d_lse+dropout", 35, 35, 24, batch=(2, 516), dtype="float16"),
    ]
)
def test_joined_sequences_give_the_reference(implementation, case):
    check(case, implementation)


def step(query, key, **options):
    attend = lambda *x: jfa.dot_product_attention(*x, x[1], **options).astype(jnp.float32).sum()  # noqa: E731
    return jax.grad(attend, (0, 1))(query, key)


def spec(batch, length, heads=8, sharding=None):
    return jax.ShapeDtypeStruct((batch, length, heads, 64), jnp.bfloat16, sharding=sharding)


@pytest.mark.parametrize(
    ("batch", "length", "options", "joined"),
    [
        (8192, 16, {}, (1024, 128)),
        (1026, 35, {"is_causal": True}, (342, 105)),
        (1031, 16, {}, (1031, 16)),
        (8, 16, {}, (8, 16)),
        (1024, 65, {}, (1024, 65)),
        (1024, 16, {"key_value_seq_lengths": np.full(1024, 9)}, (1024, 16)),
        (1024, 16, {"segment_ids": np.ones((1024, 16), np.int32)}, (1024, 16)),
        (1024, 16, {"mask": np.ones((1024, 1, 1, 16), bool)}, (1024, 16)),
    ],
)
def test_which_sequences_are_joined(pretend, batch, length, options, joined):
    pretend(H100)
    calls = pinning.calls(lambda *x: step(*x, **options), spec(batch, length), spec(batch, length))
    shapes = [next(x.shape for x in call.operands if x.name == "key") for call in calls]
    assert shapes == [(joined[0], 8, joined[1], 64)] * 2


def test_no_tile_spans_two_devices(pretend):
    mesh = jax.make_mesh((4,), ("data",), devices=jax.devices("cpu")[:4])
    x = spec(4 * 1028, 16, sharding=jax.NamedSharding(mesh, jax.P("data")))
    pretend(H100)
    with jax.set_mesh(mesh):
        assert [call.batch_shape for call in pinning.calls(step, x, x)] == [(1028 // 4, 8)] * 2


def test_the_workspace_is_smaller_than_an_input(pretend):
    pretend(H100)
    x = spec(8192, 16)
    assert max(record.workspace_bytes for record in jfa.explain(step, x, x)) < 2 * x.size / 4
