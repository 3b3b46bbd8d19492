"""Attention on several devices: values on 8 CPU devices. test_attention_compiled.py has the kernels' side."""

import functools

import jax
import jax.numpy as jnp
import meshes
import numpy as np
import pytest
from attention_cases import Case, differentiate, expect, jit, make_inputs, split_static
from attention_reference import only
from element_bounds import Expected, assert_within_bounds
from jax import P
from jax.sharding import AxisType
from meshes import gathers, no_warning, place, warns_of_gather

import jax_flashattn as jfa

QKV = ("query", "key", "value")
SPLIT = P("data", None, "model")
SPECS = {
    **dict.fromkeys((*QKV, "d_out", "d_lse"), SPLIT),
    **dict.fromkeys(("segment_ids", "key_value_seq_lengths", "mask"), P("data")),
    "bias": P(None, "model"),
    "sinks": P("model"),
}
LOADED = Case(
    "causal+key_lengths+documents+mask+bias+sinks+traced_scale+dropout+d_lse",
    *(24, 24, 8),
    batch=(4,),
    heads=4,
    key_heads=2,
    dtype="float32",
)


def cpu_mesh(axis_type=AxisType.Explicit, **sizes):
    return meshes.cpu_mesh(axis_type, **sizes or {"data": 4, "model": 2})


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_sharded_batch_and_heads_with_every_side_operand(axis_type):
    inputs = make_inputs(LOADED)
    arrays, static = split_static(inputs)
    with jax.set_mesh(cpu_mesh(axis_type)):
        actual = jit(lambda arrays: differentiate(arrays | static, "xla"))(place(arrays, SPECS))
    assert_within_bounds(actual, expect(inputs))
    assert actual["out"].sharding.shard_shape(actual["out"].shape) == (1, 24, 2, 8)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_replicated_keys_and_cotangent_with_sharded_queries(axis_type):
    inputs = make_inputs(Case("causal", 24, 24, 8, batch=(4,), heads=4, key_heads=2))

    def loss(arrays, d_out):
        return (jfa.dot_product_attention(**arrays, is_causal=True) * d_out).astype(jnp.float32).sum()

    with jax.set_mesh(cpu_mesh(axis_type)):
        arrays = place({name: inputs[name] for name in QKV}, {"query": SPLIT})
        assert_within_bounds(jit(jax.grad(loss))(arrays, inputs["d_out"]), only(expect(inputs), *QKV))


@pytest.mark.slow
def test_auto_mesh_splits_a_broadcast_mask_and_bias_as_the_arguments_are_split():
    inputs = make_inputs(Case("mask_b1ts+bias_1hts", 24, 24, 8, batch=(4,), heads=4, key_heads=2))
    arrays, static = split_static(inputs)
    with jax.set_mesh(cpu_mesh(AxisType.Auto)), no_warning():
        arrays = place(arrays, SPECS)
        compiled = jit(lambda arrays: differentiate(arrays | static, None)).lower(arrays).compile()
        assert_within_bounds(compiled(arrays), expect(inputs))
    assert not gathers(compiled)


def lower_masked(spec, implementation=None, **sizes):
    """The arguments have their heads and features in one axis, so they show only how the batch is split."""

    def attend(x, mask):
        x = x.reshape(8, 16, 2, 12)
        return jfa.dot_product_attention(x, x, x, mask=mask, implementation=implementation)

    shardings = jax.NamedSharding(cpu_mesh(AxisType.Auto, **sizes), spec), None
    x, mask = np.ones((8, 16, 24), np.float32), np.ones((8, 1, 16, 16), bool)
    return jax.jit(attend, in_shardings=shardings).lower(x, mask)


def test_heads_that_an_auto_mesh_would_gather_warn():
    for spec, sizes in ((SPLIT, {}), (P(None, None, "model"), {"model": 2})):
        with warns_of_gather("dot_product_attention.*heads.*mask or bias.*Explicit"):
            lower_masked(spec, **sizes)
    with no_warning():
        lower_masked(SPLIT, "xla")


def test_a_masked_batch_over_the_whole_mesh_is_split_in_silence():
    with no_warning():
        assert not gathers(lower_masked(P(("model", "data"))).compile())


def test_fewer_rows_and_heads_than_devices_warn():
    with jax.set_mesh(cpu_mesh(AxisType.Auto)), warns_of_gather("do not divide among the devices"):
        x = jax.device_put(np.ones((1, 16, 2, 8), np.float32), P(None, "data", "model"))
        jax.jit(jfa.dot_product_attention).lower(x, x, x)


def test_gradient_inside_shard_map_sums_what_devices_share():
    """Queries are split by head, over one key head. Two tiles each way put loops under shard_map's checks."""
    inputs = make_inputs(Case("causal+bias_11ts", 260, 260, 8, batch=(4,), dtype="float32"))
    arrays, static = split_static(inputs)
    specs = {"query": SPLIT, "key": P("data"), "value": P("data"), "bias": P()}
    function = jax.shard_map(
        lambda arrays: differentiate(arrays | static, "xla"),
        mesh=cpu_mesh(AxisType.Auto),
        in_specs=(specs | {"d_out": SPLIT},),
        out_specs=specs | {"out": SPLIT, "lse": SPLIT},
    )
    assert_within_bounds(jit(function)(arrays), expect(inputs))


def test_vmap_over_an_explicitly_sharded_axis():
    inputs = make_inputs(Case("bias", 24, 24, 8, batch=(4,), heads=4, key_heads=2))

    def loss(arrays):
        out = jax.vmap(jfa.dot_product_attention, (0, 0, 0, None))(*map(arrays.get, (*QKV, "bias")))
        return (out * inputs["d_out"]).astype(jnp.float32).sum()

    with jax.set_mesh(cpu_mesh()):
        arrays = place({name: inputs[name] for name in (*QKV, "bias")}, SPECS)
        assert_within_bounds(jit(jax.grad(loss))(arrays), only(expect(inputs), *QKV, "bias"))


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        ({"key": P(None, "data")}, "key has its sequence axis sharded over 'data'.*ring_attention"),
        ({"query": P(None, None, None, "model")}, "query has its last axis sharded over 'model'"),
        ({"query": P(None, None, "data")}, "key has 2 heads; expected a multiple of 4.*Repeat"),
        (
            {"query": P("data"), "value": P("model")},
            "value has axis 0 sharded over 'model'; expected.*'data'",
        ),
        ({"bias": P(None, None, "data")}, "sequence axis of bias is sharded over 'data'"),
    ],
)
def test_explicit_sharding_that_the_kernels_cannot_take(specs, message):
    inputs = make_inputs(Case("bias", 8, 8, 8, batch=(4,), heads=4, key_heads=2))
    del inputs["d_out"]
    with jax.set_mesh(cpu_mesh()), pytest.raises(ValueError, match=message):
        jfa.dot_product_attention(**place(inputs, specs))


def value_and_gradients(function, moving, fixed, d_out):
    out, vjp = jax.vjp(lambda moving: function(moving | fixed), moving)
    return {"out": out, **vjp(d_out)[0]}


def check_ring(case, zigzag, implementation, spread):
    """`spread` is `value_and_gradients` on 4 shards of the sequence."""
    inputs = make_inputs(case)
    arrays, static = split_static(inputs)
    to_order, from_order = (
        functools.partial(function, num_shards=4) if zigzag else lambda x: x
        for function in (jfa.to_zigzag, jfa.from_zigzag)
    )
    arrays = {name: to_order(x) if x.ndim > 1 else x for name, x in arrays.items()}
    d_out = arrays.pop("d_out")
    moving = {name: arrays.pop(name) for name in (*QKV, "scale", "sinks") if name in arrays}

    def attend(arrays):
        return jfa.ring_attention(
            **arrays, **static, axis_name="ring", zigzag=zigzag, implementation=implementation
        )

    with jax.default_matmul_precision("highest" if case.dtype == "float32" else None):
        actual = jit(functools.partial(spread, attend))(moving, arrays, d_out)
    # Each step rounds its share of a result, and shares may cancel.
    expected = {name: Expected(x.value, 2 * x.bound) for name, x in expect(inputs).items() if name != "lse"}
    assert_within_bounds(
        {name: from_order(np.asarray(x)) if x.ndim > 1 else x for name, x in actual.items()}, expected
    )


def over_devices(function, moving, fixed, d_out):
    spec = P("data", "ring")
    specs = {name: spec if x.ndim > 1 else P() for name, x in (moving | fixed).items()}
    mesh = cpu_mesh(AxisType.Auto, data=2, ring=4)
    sharded = jax.shard_map(function, mesh=mesh, in_specs=(specs,), out_specs=spec)
    return value_and_gradients(sharded, moving, fixed, d_out)


def on_one_device(function, *arguments):
    def split(x):  # Every shard gets all the sinks.
        return x.reshape(x.shape[0], 4, -1, *x.shape[2:]) if x.ndim > 1 else jnp.stack(4 * [x], 1)

    def join(x):
        return x.reshape(x.shape[0], -1, *x.shape[3:]) if x.ndim > 2 else x.sum(1)

    step = jax.vmap(functools.partial(value_and_gradients, function), 1, 1, axis_name="ring")
    return jax.tree.map(join, step(*jax.tree.map(split, arguments)))


@pytest.mark.parametrize(
    ("features", "zigzag"),
    [
        ("causal+documents+traced_scale", True),
        ("window+sinks+soft_cap", False),
        ("", False),
        *(
            pytest.param(*pair, marks=pytest.mark.slow)
            for pair in (
                ("causal+documents", False),
                ("left_window", False),
                ("diagonal", False),
                ("traced_window", True),
                ("window", True),
                ("window", False),
                ("causal+sinks+soft_cap", True),
            )
        ),
    ],
)
def test_ring_equals_attention_over_the_whole_sequence(features, zigzag):
    check_ring(
        Case(features, 640, 640, 8, heads=4, key_heads=2, dtype="float32"), zigzag, "xla", over_devices
    )


@pytest.mark.slow
def test_ring_merges_rows_of_huge_logits():
    check_ring(Case("causal+huge_logits", 64, 64, 8), False, "xla", over_devices)


@pytest.mark.slow
def test_ring_with_more_keys_than_queries():
    check_ring(Case("causal", 32, 80, 8, 4, dtype="float32"), True, "xla", over_devices)


@pytest.mark.parametrize(
    ("features", "zigzag"),
    [
        ("causal", True),
        ("causal+documents", False),
        ("window", False),
        ("", False),
        ("causal+sinks+soft_cap", True),
        ("sinks+huge_logits", False),
    ],
)
def test_ring_steps_in_turn_on_one_device(kernels, features, zigzag):
    check_ring(Case(features, 1040, 1040, 128, batch=(1,)), zigzag, kernels, on_one_device)


def test_zigzag_order():
    order = jfa.to_zigzag(np.arange(12), 3, axis=0)
    np.testing.assert_array_equal(order, [0, 1, 10, 11, 2, 3, 8, 9, 4, 5, 6, 7])
    np.testing.assert_array_equal(jfa.from_zigzag(jnp.asarray(order), 3, axis=0), np.arange(12))
    with pytest.raises(ValueError, match=r"x has length 12; expected a multiple of 2 \* num_shards = 8"):
        jfa.to_zigzag(order, 4, axis=0)


def test_ring_outside_shard_map_says_so():
    x = np.ones((4, 1, 8), np.float32)
    with pytest.raises(
        ValueError, match=r"axis_name is 'ring'; expected an axis of an enclosing jax\.shard_map"
    ):
        jfa.ring_attention(x, x, x, axis_name="ring")
