"""What a call compiles to, and the errors for calls that cannot compile. No GPU is needed."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from grouped_reference import differentiate

import jax_flashattn as jfa


def spec(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def operands(m=96, g=4, k=32, n=48, dtype=jnp.bfloat16):
    return {
        "lhs": spec(m, k, dtype=dtype),
        "rhs": spec(g, k, n, dtype=dtype),
        "group_sizes": spec(g, dtype="int32"),
    }


def call(x, **options):
    return jfa.grouped_matmul(**x, **options)


def kernel_calls(text):
    return sorted(re.findall(r"custom_call @jfa_grouped_(\w+)", text))


def test_whole_epilogue_is_one_call_and_nothing_else(lower_for_cuda):
    scales = spec(4, dtype="float32")
    x = operands() | {"bias": spec(4, 48), "c": spec(96, 48), "alpha": scales, "beta": scales}
    text = lower_for_cuda(functools.partial(call, activation="swiglu"), x)
    assert set(re.findall(r"stablehlo\.(\w+)", text)) - {"optimization_barrier"} == {"custom_call"}
    assert kernel_calls(text) == ["product"]
    assert 'activation = "swiglu"' in text
    assert 'results = "out,workspace"' in text


def test_geglu_is_applied_to_a_float32_product(lower_for_cuda):
    text = lower_for_cuda(functools.partial(call, activation="geglu"), operands())
    assert kernel_calls(text) == ["product"]
    assert re.search(r'activation = "none".*-> \(tensor<96x48xf32>', text)


@pytest.mark.parametrize(
    ("trained", "expected"),
    [
        ("lhs", ["product", "product"]),
        ("rhs", ["outer_product", "product"]),
        ("bias", ["outer_product", "product"]),
        ("c", ["product"]),
    ],
)
def test_frozen_operands_cost_no_call(lower_for_cuda, trained, expected):
    def gradient(x):
        return jax.grad(lambda w: call(x | {trained: w}, activation="gelu").sum())(x[trained])

    text = lower_for_cuda(gradient, operands() | {"bias": spec(4, 48), "c": spec(96, 48)})
    assert kernel_calls(text) == expected
    assert text.count('results = "out,preactivation,workspace"') == 1


def test_vmap_does_not_copy_shared_weights_or_their_gradient(lower_for_cuda):
    def step(lhs, rhs, sizes):
        return jax.value_and_grad(
            lambda rhs: jax.vmap(jfa.grouped_matmul, (0, None, 0))(lhs, rhs, sizes).sum()
        )(rhs)

    text = lower_for_cuda(step, spec(7, 96, 32), spec(4, 32, 48), spec(7, 4, dtype="int32"))
    assert kernel_calls(text) == ["outer_product", "product"]
    assert "7x4x32x48" not in text


def test_unaligned_sizes_are_padded_for_the_kernels(lower_for_cuda):
    text = lower_for_cuda(functools.partial(call, activation="swiglu"), operands(k=50, n=66))
    assert re.search(r"custom_call.*tensor<96x56xbf16>, tensor<4x56x80xbf16>.*-> \(tensor<96x40xbf16>", text)


@pytest.mark.parametrize(
    ("dtype", "result", "reason"),
    [("float32", None, "dtype=jnp.bfloat16"), ("bfloat16", "float16", "or float32")],
)
def test_calls_that_the_kernels_cannot_serve(lower_for_cuda, dtype, result, reason):
    function = functools.partial(call, preferred_element_type=result)
    with pytest.warns(UserWarning, match=reason):
        assert not kernel_calls(lower_for_cuda(function, operands(dtype=dtype)))
    with pytest.raises(ValueError, match=reason):
        lower_for_cuda(functools.partial(function, implementation="cutlass"), operands(dtype=dtype))


def test_precision_set_inside_jit_reaches_every_product(lower_for_cuda):
    @jax.default_matmul_precision("highest")
    def step(x):
        return differentiate(x, jnp.ones((96, 48)), implementation="xla")

    products = re.findall(r"dot_general.*", lower_for_cuda(step, operands(dtype="float32")))
    assert len(products) == 3
    assert all("HIGHEST" in line for line in products)


@pytest.mark.parametrize("groups", [4, 64])
def test_portable_work_and_memory_do_not_grow_with_groups(groups):
    m, k, n = 32768, 1024, 1024
    step = jax.jit(functools.partial(differentiate, implementation="xla"))
    lowered = step.lower(operands(m, groups, k, n, "float32"), spec(m, n, dtype="float32"))
    lhs_bytes = 4 * m * k
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 1.5 * lhs_bytes

    text = lowered.as_text()
    tile_rows = int(re.search(r"dot_general.*\(tensor<(\d+)x1024xf32>", text)[1])
    tiles = max(map(int, re.findall(r"tensor<(\d+)xi32>", re.search(r"while.*x1024xf32>.*", text)[0])))
    assert m <= tile_rows * tiles < 1.4 * m


def test_kernel_memory_does_not_grow_with_groups(kernels):
    step = jax.jit(functools.partial(differentiate, implementation=kernels))
    compiled = step.lower(operands(32768, 64, 1024, 1024), spec(32768, 1024)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**16


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"lhs": zeros(2, 6, 3)}, ValueError, r"lhs has shape \(2, 6, 3\); expected \[M, K\]"),
        ({"lhs": zeros(6, 3, dtype="int32")}, TypeError, "lhs has dtype int32; expected bfloat16"),
        ({"lhs": None}, TypeError, "lhs is None; expected an array"),
        ({"rhs": zeros(3, 5)}, ValueError, r"rhs has shape \(3, 5\); expected \[G, K, N\] with K = 3"),
        ({"rhs": zeros(2, 3, 5, dtype="int8")}, TypeError, "rhs has dtype int8; expected bfloat16"),
        ({"out_sharding": "tp"}, TypeError, "out_sharding is 'tp'; expected a PartitionSpec"),
        ({"transpose_rhs": True}, ValueError, r"rhs has shape \(2, 3, 5\); expected \[G, N, K\]"),
        ({"transpose_rhs": "no"}, TypeError, "transpose_rhs is 'no'"),
        ({"group_sizes": zeros(2)}, TypeError, r"group_sizes is float32\[2\]; expected integers"),
        ({"group_sizes": [1, 2, 3]}, ValueError, r"group_sizes has shape \(3,\); expected \[G\] = \(2,\)"),
        ({"group_sizes": [1], "group_offset": 0}, ValueError, "at least G = 2"),
        ({"group_sizes": [1, 2, 3], "group_offset": 2}, ValueError, "group_offset is 2; expected 0 to 1"),
        ({"group_offset": -1}, ValueError, "group_offset is -1"),
        ({"group_offset": 0.0}, TypeError, "group_offset is 0.0; expected integers"),
        ({"group_offset": [0, 0]}, ValueError, r"group_offset has shape \(2,\)"),
        (
            {"bias": zeros(6, 5)},
            ValueError,
            r"bias has shape \(6, 5\); expected \[G, N\] = \(2, 5\) or \[N\]",
        ),
        ({"c": zeros(5)}, ValueError, r"c has shape \(5,\); expected \[M, N\] = \(6, 5\)"),
        ({"alpha": zeros(3)}, ValueError, r"alpha has shape \(3,\)"),
        ({"beta": 1j}, TypeError, "beta has dtype complex64"),
        ({"activation": "tanh"}, ValueError, "activation is 'tanh'; expected one of None, 'relu'"),
        ({"activation": jax.nn.relu}, ValueError, "activation is"),
        ({"activation": "swiglu"}, ValueError, "5 output columns; expected an even number"),
        ({"preferred_element_type": "int8"}, TypeError, "preferred_element_type is 'int8'"),
        (
            {"preferred_element_type": "bf16"},
            TypeError,
            "preferred_element_type is 'bf16'; expected bfloat16",
        ),
        ({"implementation": "cudnn"}, ValueError, "implementation is 'cudnn'"),
    ],
    ids=lambda x: "+".join(x) if isinstance(x, dict) else "",
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        jfa.grouped_matmul(**{"lhs": zeros(6, 3), "rhs": zeros(2, 3, 5), "group_sizes": [2, 4]} | change)
