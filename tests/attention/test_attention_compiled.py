"""What is left around attention's custom calls in programs compiled for H100s."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from attention_cases import Case, differentiate, make_inputs, split_static, to_blocks
from flax import nnx
from h100 import FREE, collectives, compile_for, h100_mesh, operations
from jax import P
from jax.sharding import AxisType
from meshes import no_warning, warns_of_gather

import jax_flashattn as jfa
from jax_flashattn import models

SPLIT = P("data", None, "model")
each_axis_type = pytest.mark.parametrize(
    "axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"]
)


def first_results(compiled):
    """The shape of `out` or `d_query` in each of our custom calls."""
    return re.findall(r'= \(bf16\[([\d,]+)\].*custom_call_target="jfa_attention', compiled.as_text())


def out_and_gradients(function):
    def step(arrays):
        out, vjp = jax.vjp(function, arrays["query"], arrays["key"], arrays["value"])
        return out, vjp(arrays["d_out"])

    return step


def bfloat16_inputs(batch, length, heads, key_heads):
    counts = {"query": heads, "key": key_heads, "value": key_heads, "d_out": heads}
    return {name: jax.ShapeDtypeStruct((batch, length, n, 128), jnp.bfloat16) for name, n in counts.items()}


@pytest.mark.parametrize(
    ("axis_type", "data", "model"), [(AxisType.Auto, 1, 1), (AxisType.Auto, 4, 2), (AxisType.Explicit, 4, 2)]
)
def test_causal_attention_is_two_calls_on_shards_and_nothing_else(axis_type, data, model):
    arrays = bfloat16_inputs(8, 1024, 16, 4)
    step = out_and_gradients(
        functools.partial(jfa.dot_product_attention, is_causal=True, implementation="cutlass")
    )
    compiled = compile_for(
        h100_mesh(axis_type, data=data, model=model), step, arrays, dict.fromkeys(arrays, SPLIT)
    )
    assert first_results(compiled) == [f"{8 // data},{4 // model},4,1024,128"] * 2
    assert operations(compiled.as_text()).keys() - FREE == {"custom-call"}


@pytest.mark.parametrize(("batch", "length", "key_heads"), [(2, 1000, 8), (1, 1000, 1), (4, 1, 2)])
def test_axes_of_size_one_cost_no_copy(batch, length, key_heads):
    step = out_and_gradients(functools.partial(jfa.dot_product_attention, implementation="cutlass"))
    compiled = compile_for(h100_mesh(data=1), step, bfloat16_inputs(batch, length, 8, key_heads), {})
    assert operations(compiled.as_text()).keys() - FREE == {"custom-call"}


def compile_features(mesh, features, specs, wrap=lambda function, specs: function):
    arrays, static = split_static(make_inputs(Case(features, 128, 128, batch=(8,), heads=8, key_heads=4)))
    specs = dict.fromkeys(arrays, P()) | dict.fromkeys(("query", "key", "value", "d_out"), SPLIT) | specs
    return compile_for(
        mesh, wrap(lambda arrays: differentiate(arrays | static, "cutlass"), specs), arrays, specs
    )


@each_axis_type
def test_side_operands_need_no_collective(axis_type):
    specs = {"segment_ids": P("data"), "key_value_seq_lengths": P("data"), "bias": P("data", "model")}
    features = "key_lengths+documents+bias_bhts+alibi+dropout"
    compiled = compile_features(h100_mesh(axis_type, data=4, model=2), features, specs)
    assert first_results(compiled) == ["2,2,2,128,64"] * 2
    assert not collectives(compiled)


def in_shard_map(function, specs):
    results = {name: specs[name] for name in ("query", "key", "value", "bias")} | {"out": SPLIT, "lse": SPLIT}
    return jax.shard_map(function, in_specs=(specs,), out_specs=results)


@pytest.mark.parametrize("how", ["explicit", "auto", "shard_map"])
def test_broadcast_bias_and_mask_cost_one_sum_of_the_bias_gradient(how):
    mesh = h100_mesh(AxisType.Explicit if how == "explicit" else AxisType.Auto, data=4, model=2)
    specs = {"bias": P(None, "model"), "mask": P("data")}
    with no_warning():
        compiled = compile_features(
            mesh, "bias_1hts+mask_b1ts", specs, *[in_shard_map] * (how == "shard_map")
        )
    assert first_results(compiled) == ["2,2,2,128,64"] * 2
    assert collectives(compiled) == {"all-reduce"}
    assert "f32[2,2,2,128,128]" not in compiled.as_text()


@each_axis_type
def test_each_device_pools_the_bitmaps_of_its_own_rows(axis_type):
    """With one KV head, no operand of the primitive is broadcast."""
    inputs = make_inputs(Case("sparse_b1ts", 128, 128, batch=(8,)))
    leaves, structure = jax.tree.flatten(jax.eval_shape(to_blocks, inputs.pop("mask")))
    arrays = inputs | dict(zip(("blocks", "bitmaps"), leaves, strict=True))

    def step(arrays):
        mask = structure.unflatten([arrays.pop("blocks"), arrays.pop("bitmaps")])
        return differentiate(arrays | {"mask": mask}, "cutlass")

    with no_warning():
        compiled = compile_for(h100_mesh(axis_type, data=4), step, arrays, dict.fromkeys(arrays, P("data")))
    assert first_results(compiled) == ["2,1,2,128,64"] * 2
    assert "u32[1,1,12,2,64,2]" in compiled.as_text()
    assert not collectives(compiled)


def test_a_mask_of_131072_tokens_is_built_in_little_memory():
    def build(arrays):
        ids = arrays["ids"]
        return jfa.block_mask(lambda b, h, i, j: (ids[i] == ids[j]) & (j <= i), len(ids), len(ids))

    compiled = compile_for(h100_mesh(data=1), build, {"ids": jax.ShapeDtypeStruct((2**17,), jnp.int32)}, {})
    assert compiled.memory_analysis().temp_size_in_bytes < 2**27


def test_auto_mesh_warns_of_the_heads_that_it_gathers():
    def attend(arrays):
        x = arrays["x"].reshape(8, 128, 4, 64)  # so that no argument shows how the heads are split
        return jfa.dot_product_attention(x, x, x, mask=arrays["mask"], implementation="cutlass")

    arrays = {"x": jnp.ones((8, 128, 256), jnp.bfloat16), "mask": jnp.ones((8, 1, 128, 128), bool)}
    with warns_of_gather("heads that a mask or bias is broadcast along"):
        compiled = compile_for(h100_mesh(data=4, model=2), attend, arrays, {"x": SPLIT, "mask": P("data")})
    assert first_results(compiled) == ["2,4,1,128,64"]


@pytest.mark.parametrize("zigzag", [False, True])
def test_ring_at_a_million_tokens_only_permutes_and_its_memory_halves(zigzag):
    arrays, spec = bfloat16_inputs(1, 2**20, 32, 8), P(None, "ring")
    ring = functools.partial(
        jfa.ring_attention, axis_name="ring", is_causal=True, zigzag=zigzag, implementation="cutlass"
    )
    memory = {}
    for devices in (4, 8):
        step = out_and_gradients(jax.shard_map(ring, in_specs=spec, out_specs=spec))
        compiled = compile_for(h100_mesh(ring=devices), step, arrays, dict.fromkeys(arrays, spec))
        assert collectives(compiled) == {"collective-permute"}
        memory[devices] = compiled.memory_analysis()
    eight = memory[8]
    print(
        {devices: f"{x.temp_size_in_bytes / 2**30:.2f} GiB of temporaries" for devices, x in memory.items()}
    )
    assert eight.argument_size_in_bytes + eight.output_size_in_bytes + eight.temp_size_in_bytes < 80e9
    assert eight.temp_size_in_bytes < 0.55 * memory[4].temp_size_in_bytes


def test_language_model_on_every_axis_calls_both_operators_on_shards():
    config = models.MoEConfig(vocab_size=256, hidden_size=256, num_heads=4, num_hidden_layers=1, dropout=0)
    options = {"dtype": jnp.bfloat16, "implementation": "cutlass"}
    model = nnx.eval_shape(lambda: models.LanguageModel(config, **options, rngs=nnx.Rngs(0)))

    def step(arrays):
        tokens = arrays.pop("tokens")
        return jax.grad(
            lambda weights: sum(map(jnp.mean, model.with_weights(weights).losses(tokens, tokens)))
        )(arrays)

    arrays = model.weights() | {"tokens": jax.ShapeDtypeStruct((12, 640), jnp.int32)}
    specs = {name: models.weight_spec(name) for name in arrays} | {"tokens": models.TOKEN_SPEC}
    with no_warning():
        compiled = compile_for(h100_mesh(data=2, experts=2, sequence=2), step, arrays, specs)
    text = compiled.as_text()
    assert set(first_results(compiled)) == {"3,1,2,2,320,64"}
    # A pool is two devices' 3 x 320 tokens. Each visits two experts, and a device holds four of the eight.
    # Its buffer takes 1.5 times its even share of those 3840 rows.
    products = re.findall(r'custom_call_target="jfa_grouped_product".*', text)
    assert any("bf16[2880,256]" in call and "bf16[4,256,1024]" in call for call in products)
    gathered = re.findall(r"\w+\[([\d,]+)\]", "".join(re.findall(r" = (.*) all-gather(?:-start)?\(", text)))
    assert gathered and {shape.split(",")[0] for shape in gathered} <= {"960", "1920"}
