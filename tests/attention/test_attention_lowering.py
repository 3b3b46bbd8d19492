"""What reaches XLA: the calls to the handlers, their memory, export and the compilation cache."""

import functools
import os
import re
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import Case, differentiate, expect, jit, make_inputs, split_static
from element_bounds import assert_within_bounds
from fake_gpus import H100

import jax_flashattn as jfa
from jax_flashattn import __main__ as report
from jax_flashattn._core import dispatch, extension

X = jax.ShapeDtypeStruct((2, 100, 4, 64), jnp.bfloat16)


def handler_calls(text):
    """For each call to a handler, its buffers' types by name and its attributes' text by name."""
    calls = []
    for line in re.findall(r"custom_call @jfa_attention.*", text):
        call = dict(re.findall(r'(\w+) = "?([^" }]+?)"?(?: : \w+)?(?:, |})', line))
        names = f"{call['operands']},{call['results']}".split(",")
        types = re.findall(r"tensor<(\w+)>", line[line.rindex(" : (") :])
        calls.append(call | dict(zip(names, types, strict=True)))
    return calls


@pytest.fixture
def lower_case(lower_for_cuda):
    def lower(case):
        arrays, static = split_static(make_inputs(case))
        return handler_calls(lower_for_cuda(lambda arrays: differentiate(arrays | static, None), arrays))

    return lower


def loss(query, key, value, **options):
    return jfa.dot_product_attention(query, key, value, **options).astype(jnp.float32).sum()


def test_causal_call_has_no_side_operand(lower_case):
    forward, backward = lower_case(Case("causal", 10, 20, heads=6, key_heads=2))
    assert set(forward["operands"].split(",")) == {"query", "key", "value"}
    kept = {"query", "key", "value", "out", "row_max", "row_sum"}
    assert set(backward["operands"].split(",")) == {*kept, "d_out"}
    assert backward["results"] == "d_query,d_key,d_value,workspace"
    assert (forward["query"], forward["key"], forward["row_sum"]) == (
        "2x2x3x10x64xbf16",
        "2x2x20x64xbf16",
        "2x2x3x10xf32",
    )
    assert (forward["window_left"], forward["window_right"], float(forward["scale"])) == ("-1", "0", 0.125)


def test_block_masks_windows_and_relative_biases_reach_the_handlers(lower_case):
    features = "traced_b1ts+traced_window+relative_5"
    forward, backward = lower_case(Case(features, 70, 130, batch=(5,), heads=6, key_heads=2))
    shared = {
        "mask_blocks": "5x1x1x2x3xi32",
        "mask_bitmaps": "1x1x40x2x64x2xui32",
        "window": "5x2x2xi32",
        "relative_bias": "5x2x3x11xf32",
    }
    assert forward.items() >= shared.items() and backward.items() >= shared.items()
    assert backward["d_relative_bias"] == "5x2x3x8x11xf32"
    _, backward = lower_case(Case("relative_5+reproducible", 70, 130))
    assert backward["d_relative_bias"] == "2x1x2x10x11xf32"


def test_side_operands_start_with_batch_and_heads(lower_case):
    features = "key_lengths+documents+mask_b11s+bias_1hts+alibi+sinks+traced_scale+dropout+d_lse"
    forward, backward = lower_case(Case(features, 10, 20, 50, 20, batch=(5,), heads=6, key_heads=2))
    shared = {
        "query": "5x2x3x10x56xbf16",
        "value": "5x2x20x24xbf16",
        "bounds": "5x2x3xi32",
        "query_segments": "5x2x10xi32",
        "key_segments": "5x2x20xi32",
        "mask": "5x1x1x1x20xi1",
        "bias": "1x2x3x10x20xf32",
        "alibi_slopes": "5x2x3xf32",
        "scales": "5x2xf32",
        "dropout_rows": "5x2x3x10xui32",
        "dropout_columns": "5x2x20xui32",
    }
    assert forward.items() >= (shared | {"sinks": "5x2x3xf32"}).items()
    assert backward.items() >= (shared | {"d_lse": "5x2x3x10xf32", "d_bias": "1x2x3x10x20xf32"}).items()
    assert "sinks" not in backward


def test_lengths_on_an_auto_mesh_are_not_taken_for_a_broadcast_bias(lower_for_cuda):
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])
    x = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=jax.NamedSharding(mesh, jax.P()))
    with warnings.catch_warnings(action="error"):
        text = lower_for_cuda(lambda x: loss(x, x, x, key_value_seq_lengths=[3, 4]), x)
    assert handler_calls(text)[0]["num_batch_dims"] == "2"


def test_reproducible_bias_gradient_is_not_summed_by_atomics(lower_case):
    _, backward = lower_case(Case("bias_1h1s+reproducible", 10, 20))
    assert (backward["d_bias"], backward["reproducible"]) == ("2x1x2x10x20xf32", "true")


def test_bias_gradient_only_when_asked_for(lower_for_cuda):
    bias = jax.ShapeDtypeStruct((100, 100), jnp.float32)
    text = lower_for_cuda(jax.grad(lambda x, bias: loss(x, x, x, bias=bias)), X, bias)
    assert "d_bias" not in handler_calls(text)[1]


def test_vmap_does_not_expand_a_shared_bias(lower_for_cuda):
    attend = jax.vmap(lambda x, bias: jfa.dot_product_attention(x, x, x, bias), (0, None))
    (forward,) = handler_calls(lower_for_cuda(attend, X, jax.ShapeDtypeStruct((100, 100), jnp.float32)))
    assert forward["bias"] == "1x1x1x100x100xf32"


@pytest.mark.parametrize("in_scan", [False, True])
@pytest.mark.parametrize(("names", "forward_calls"), [(["flash_attention"], 1), ([], 2)])
def test_remat_policy_saves_the_second_forward_call(lower_for_cuda, in_scan, names, forward_calls):
    layer = jax.checkpoint(
        lambda x: jnp.sin(jfa.dot_product_attention(x, x, x)),
        policy=jax.checkpoint_policies.save_only_these_names(*names),
    )

    def model(x):
        x = jax.lax.scan(lambda x, _: (layer(x), None), x, length=3)[0] if in_scan else layer(x)
        return x.astype(jnp.float32).sum()

    text = lower_for_cuda(jax.value_and_grad(model), X)
    assert text.count("custom_call @jfa_attention_forward") == forward_calls
    assert text.count("custom_call @jfa_attention_backward") == 1


@pytest.mark.parametrize(
    ("shape", "dtype", "reason"),
    [
        ((2, 8, 1, 64), jnp.float32, "inputs are float32.*dtype=jnp.bfloat16"),
        ((2, 8, 1, 264), jnp.bfloat16, "head dimension is 264.*at most 256"),
        ((1,) * 7 + (8, 1, 64), jnp.bfloat16, "7 batch axes.*at most 6"),
    ],
)
def test_what_the_kernels_cannot_serve_warns_or_raises(lower_for_cuda, shape, dtype, reason):
    x = jax.ShapeDtypeStruct(shape, dtype)
    attend = functools.partial(jfa.dot_product_attention, mask=np.ones(8, bool))
    with pytest.warns(UserWarning, match=reason):
        assert not handler_calls(lower_for_cuda(attend, x, x, x))
    with pytest.raises(ValueError, match=reason):
        lower_for_cuda(functools.partial(attend, implementation="cutlass"), x, x, x)


def test_head_dimension_picks_the_kernel(lower_for_cuda):
    x = jax.ShapeDtypeStruct((2, 8, 1, 72), jnp.float16)
    attend = functools.partial(jfa.dot_product_attention, implementation="cutlass")
    with pytest.raises(ValueError, match=r"attention_\w+/sm90/float16/d128/\S+ is not in this build"):
        lower_for_cuda(attend, x, x, x, kernels=[name for name in extension.rows if "/d64/" in name])


def test_forward_mode_on_the_kernels_names_the_way_out(lower_for_cuda):
    with pytest.raises(ValueError, match=r"forward-mode.*jax\.grad.*implementation=None or 'xla'"):
        lower_for_cuda(lambda x: jax.jvp(lambda x: loss(x, x, x, implementation="cutlass"), (x,), (x,)), X)


def test_portable_path_follows_the_matmul_precision_of_the_call(lower_for_cuda):
    def attend(x):
        with jax.default_matmul_precision("highest"):
            return loss(x, x, x, implementation="xla")

    with warnings.catch_warnings(action="error"):
        text = lower_for_cuda(jax.grad(attend), jax.ShapeDtypeStruct(X.shape, jnp.float32))
    assert text.count("precision = [HIGHEST, HIGHEST]") == text.count("dot_general") == 7
    assert "bf16" not in text


def test_temporaries_are_linear_in_length_with_a_dense_mask_and_bias(implementation):
    def temporaries(length):
        x = jax.ShapeDtypeStruct((1, length, 2, 64), jnp.float16)
        mask, bias = (jax.ShapeDtypeStruct((length, length), dtype) for dtype in (bool, jnp.float32))
        step = jax.grad(functools.partial(loss, is_causal=True, implementation=implementation), (0, 1, 2))
        memory = jit(step).lower(x, x, x, mask=mask, bias=bias).compile().memory_analysis()
        # The kernels pack the mask into blocks, at a bit for each pair.
        return memory.temp_size_in_bytes - (length**2 // 8 if implementation == "cutlass" else 0)

    short, long = temporaries(8191), temporaries(32764)
    assert long < 4.5 * short
    assert long < 32764**2 / 8


def test_export_round_trip_with_a_symbolic_batch(implementation):
    inputs = make_inputs(Case("causal+key_lengths", 20, 30, 16))
    arrays, static = split_static(inputs)
    (batch,) = jax.export.symbolic_shape("batch")
    shapes = {name: jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype) for name, x in arrays.items()}
    checks = [
        jax.export.DisabledSafetyCheck.custom_call(f"jfa_attention_{x}") for x in ("forward", "backward")
    ]
    function = jax.jit(lambda arrays: differentiate(arrays | static, implementation))
    exported = jax.export.export(function, disabled_checks=checks)(shapes)
    assert_within_bounds(jax.export.deserialize(exported.serialize()).call(arrays), expect(inputs))


def test_export_round_trip_of_the_grouped_product(implementation):
    lhs, rhs, sizes = np.ones((8, 16), np.float16), np.ones((2, 16, 24), np.float16), np.int32([3, 4])
    checks = [jax.export.DisabledSafetyCheck.custom_call(f"jfa_grouped_{x}product") for x in ("", "outer_")]
    step = jax.grad(lambda *args: jfa.grouped_matmul(*args, implementation=implementation).sum(), (0, 1))
    exported = jax.export.export(jax.jit(step), disabled_checks=checks)(lhs, rhs, sizes)
    d_lhs, d_rhs = jax.export.deserialize(exported.serialize()).call(lhs, rhs, sizes)
    np.testing.assert_array_equal(d_lhs, lhs * np.float16([24] * 7 + [0])[:, None])
    np.testing.assert_array_equal(d_rhs, rhs * sizes[:, None, None])


@pytest.mark.slow
def test_second_process_hits_the_compilation_cache(implementation, tmp_path):
    program = f"""
import sys
sys.path[:] = {sys.path!r}
import jax, numpy as np, jax_flashattn as jfa
jax.monitoring.register_event_listener(lambda event, **_: print(event))
x = np.ones((1, 32, 1, 64), np.float16)
def loss(x, weights):
    x = jfa.dot_product_attention(x, x, x, implementation={implementation!r})[0, :, 0]
    return jfa.grouped_matmul(x, weights, np.int32([20, 12]), implementation={implementation!r}).sum()
jax.jit(jax.grad(loss, (0, 1)))(x, np.ones((2, 64, 64), np.float16))
"""
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    first, second = (
        subprocess.check_output([sys.executable, "-c", program], env=os.environ | settings, text=True)
        for _ in "12"
    )
    assert "cache_misses" in first
    assert "cache_hits" in second and "cache_misses" not in second


def test_report_names_the_build_the_device_and_each_path(monkeypatch, capsys):
    monkeypatch.setattr(jax, "local_devices", lambda **_: [H100, H100])
    monkeypatch.setattr(extension, "cuda", None)
    monkeypatch.setattr(
        extension, "kernels", [name for name in extension.rows if "/sm90/float16/d64/" in name]
    )
    report.main()
    text = capsys.readouterr().out
    assert re.search(r"attention_forward/sm90/float16: \d+ of \d+ rows", text)
    assert "2 x NVIDIA H100, compute capability 9.0" in text
    assert "float16, head dimension up to 64: cutlass (sm90)" in text
    assert "chunk_kda, float16, head dimension up to 64: xla (portable), because the kernel kda" in text
    assert "grouped_matmul, float32: xla (portable), because the inputs are float32" in text

    monkeypatch.setattr(dispatch, "cuda_devices", list)
    report.main()
    assert "every call: xla (portable), because" in capsys.readouterr().out
