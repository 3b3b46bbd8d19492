"""The forms in which 8-bit inputs reach attention: their meaning, transforms, kernels and errors."""

import functools

import jax
import jax.numpy as jnp
import meshes
import numpy as np
import pytest
from attention_cases import jit, normal
from fake_gpus import A100, H100
from fp8_cases import E4M3, NAMES, TYPICAL_ERROR, relative_error
from jax import P
from jax.sharding import AxisType

import jax_flashattn as jfa
from jax_flashattn._ops.attention import fp8

attend = functools.partial(jfa.dot_product_attention, is_causal=True)
wide_attend = functools.partial(attend, implementation="xla")


def draw(batch=(2,), length=80, dim=80, heads=(4, 2, 2)):
    rng = np.random.default_rng(0)
    return [normal(rng, (*batch, length, n, dim), "bfloat16") for n in heads]


def with_scales(inputs):
    """Every batch row and head has a scale of its own. Some are negative, and one is 0."""
    rng = np.random.default_rng(1)
    scales = [rng.uniform(-1.5, 1.5, (*x.shape[:-3], 1, x.shape[-2], 1)).astype(np.float32) for x in inputs]
    scales[0].flat[0] = 0
    return [jfa.Quantized(x.astype(E4M3), scale) for x, scale in zip(inputs, scales, strict=True)]


def widen(inputs, dtype=jnp.bfloat16):
    return [x.dequantize(dtype) if isinstance(x, jfa.Quantized) else x.astype(dtype) for x in inputs]


def assert_close(actual, expected, error=TYPICAL_ERROR):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.shape == b.shape and relative_error(a, b) < error


@pytest.mark.parametrize("form", ["scaled", pytest.param("mixed", marks=pytest.mark.slow)])
def test_8_bit_inputs_stand_for_their_dequantised_values(implementation, form):
    inputs = with_scales(draw())
    if form == "mixed":  # A plain array, one scale for everything, and one for each head.
        query, key, value = inputs
        inputs = [
            query.qvalue,
            jfa.Quantized(key.qvalue, key.scale[:1, :, :1]),
            jfa.Quantized(value.qvalue, value.scale[:1]),
        ]
    options = {"scale": np.float32(0.1), "return_residual": True}
    out, lse = jit(lambda x: attend(*x, **options, implementation=implementation))(inputs)
    with jax.default_matmul_precision("highest"):
        expected, expected_lse = jit(lambda x: wide_attend(*widen(x, jnp.float32), **options))(inputs)
    assert out.dtype == jnp.bfloat16
    for row, head in np.ndindex(2, 4):
        assert_close(out[row, :, head], expected[row, :, head])
    np.testing.assert_allclose(lse, expected_lse, atol=0.03)


@pytest.mark.slow
def test_the_gradient_passes_through_the_dequantised_inputs(implementation):
    inputs, d_out = draw(), draw()[0][::-1]

    def gradients(function):
        return jit(lambda: jax.vjp(function, *(jnp.asarray(x) for x in inputs))[1](d_out))()

    def narrowed(function):
        return lambda *x: function(*(y.astype(E4M3) for y in x))

    actual = gradients(narrowed(functools.partial(attend, implementation=implementation)))
    # Each side's gradients are rounded to 8 bits, and not always alike.
    assert_close(actual, gradients(narrowed(lambda *x: wide_attend(*widen(x)))), error=0.06)


@pytest.mark.slow
def test_quantization_rounds_each_head_and_ignores_padding(implementation):
    inputs, lengths = draw(), np.int32([50, 80])
    sizes = {"query": 2.0**20, "key": 2.0**-20, "value": np.float32([2.0**-30, 2.0**30])[:, None]}
    scaled = [
        (x.astype(np.float32) * sizes[name]).astype(x.dtype) for name, x in zip(NAMES, inputs, strict=True)
    ]
    for x in scaled:
        x[0, 50:60], x[0, 60:] = np.nan, 1e30
    options = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
    out = jit(lambda x: attend(*x, **options, quantization="fp8", implementation=implementation))(scaled)
    out = np.asarray(out, np.float32) / sizes["value"].repeat(2, 0)
    assert_close(out, wide_attend(*widen(x.astype(E4M3) for x in inputs), **options))
    assert 0.02 < relative_error(out, wide_attend(*inputs, **options)) < 0.06


@pytest.mark.slow
def test_quantization_keeps_the_largest_float16_finite():
    x = jnp.full((3, 1, 8), 65504, jnp.float16)
    np.testing.assert_array_equal(wide_attend(0 * x, x, x, quantization="fp8"), x)


@pytest.mark.slow
def test_vmap_over_some_inputs_and_scan(implementation):
    query, key, value = with_scales(draw((3,)))
    first = functools.partial(jax.tree.map, lambda x: x[0])
    one = functools.partial(attend, key=first(key), implementation=implementation)
    mapped = jit(jax.vmap(lambda q, v: one(q, value=v)))(query, value)
    scanned = jit(lambda *x: jax.lax.map(lambda x: one(x[0], value=x[1]), x))(query, value)
    assert_close(mapped, scanned, error=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["auto", "explicit", "manual"])
def test_batch_and_heads_may_be_sharded(kind):
    def program(wide, narrow, lengths):
        function = functools.partial(wide_attend, key_value_seq_lengths=lengths)
        out, pull_back = jax.vjp(functools.partial(function, quantization="fp8"), *wide)
        return out, pull_back(out), function(*narrow)

    wide, lengths, split = draw(length=8, dim=8), np.int32([5, 8]), P("data", None, "model")
    expected = jit(program)(wide, narrow := with_scales(wide), lengths)
    if kind == "manual":
        program = jax.shard_map(program, in_specs=(split, split, P("data")), out_specs=split)
    with jax.set_mesh(
        meshes.cpu_mesh(AxisType.Auto if kind == "auto" else AxisType.Explicit, data=2, model=2)
    ):
        arguments = *jax.device_put((wide, narrow), split), jax.device_put(lengths, P("data"))
        compiled = jit(program).lower(*arguments).compile()
        assert_close(compiled(*arguments), expected, error=1e-2)
    assert not meshes.gathers(compiled)


@pytest.mark.parametrize(
    ("device", "dim", "options", "kernel"),
    [
        (H100, 128, {"sinks": np.ones(4), "local_window_size": 9}, "attention_fp8/sm90/bfloat16/d128"),
        (H100, 144, {"segment_ids": np.zeros(300, np.int32)}, "attention_fp8/sm90/bfloat16/d256"),
        (H100, 128, {"logits_soft_cap": 30.0}, "attention_forward/sm90/bfloat16/d128/cap"),
        (H100, 64, {}, "attention_forward/sm90/bfloat16/d64"),
        (H100, 72, {}, "attention_forward/sm90/bfloat16/d96"),
        (A100, 128, {}, "attention_forward/sm80/bfloat16/d128"),
    ],
)
def test_16_bit_kernels_serve_what_the_8_bit_ones_lack(pretend, device, dim, options, kernel):
    pretend(device)
    x = jax.ShapeDtypeStruct((32, 300, 4, dim), E4M3)
    (record,) = jfa.explain(functools.partial(attend, **options), x, x, x)
    assert record.kernel.startswith(kernel)


@pytest.mark.parametrize(
    ("dtype", "cap", "warnings"), [(jnp.bfloat16, 30.0, 1), (jnp.bfloat16, None, 0), (E4M3, 30.0, 0)]
)
def test_casts_that_no_8_bit_kernel_reads_give_a_warning(lower_for_cuda, recwarn, dtype, cap, warnings):
    fp8._warn_of_idle_casts_once.cache_clear()
    x = jax.ShapeDtypeStruct((32, 300, 4, 128), dtype)
    lower_for_cuda(
        functools.partial(attend, quantization="fp8", logits_soft_cap=cap), x, x, x, devices=[H100]
    )
    assert sum("quantization='fp8' only makes it slower" in str(w.message) for w in recwarn) == warnings


@pytest.mark.parametrize(("batch", "queries", "keys"), [(64, 1, 512), (1, 256, 65536)])
def test_few_queries_decode_from_the_8_bit_keys(pretend, batch, queries, keys):
    pretend(H100)
    query, key = (jax.ShapeDtypeStruct((batch, n, 4, 128), E4M3) for n in (queries, keys))
    (record,) = jfa.explain(jfa.dot_product_attention, query, key, key)
    assert record.kernel.startswith("attention_decode/sm90/bfloat16/d128/cache8")


def test_bad_inputs_are_named():
    query, key, value = wide = draw(length=4, dim=8)
    narrow = [x.astype(E4M3) for x in wide]
    with pytest.raises(TypeError, match="key has dtype float8_e4m3fn; expected bfloat16"):
        attend(query, *narrow[1:])
    with pytest.raises(TypeError, match="value has dtype bfloat16; expected float8_e4m3fn"):
        attend(*narrow[:2], value)
    with pytest.raises(TypeError, match="query has dtype float8_e5m2"):
        attend(*(x.astype(jnp.float8_e5m2) for x in wide))
    with pytest.raises(ValueError, match=r"key.scale has shape \(2, 4, 2, 1\); expected one scale for each"):
        attend(narrow[0], jfa.Quantized(narrow[1], np.ones((2, 4, 2, 1), np.float32)), narrow[2])
    with pytest.raises(ValueError, match="quantization is 'int8'; expected None or 'fp8'"):
        attend(query, key, value, quantization="int8")
    with pytest.raises(ValueError, match="lacks inputs in float8_e4m3fn"):
        attend(*narrow, implementation="cudnn")
    with pytest.raises(TypeError, match="query has dtype float8_e4m3fn"):
        jfa.ring_attention(*narrow, axis_name="ring")
