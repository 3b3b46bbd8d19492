"""`quantize` and `Quantized`: bits, extremes, transforms and errors."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import quantize_cases as cases

import jax_flashattn as jfa
from jax_flashattn._ops.quantize import portable
from jax_flashattn._ops.quantize.quantized import as_quantized

ON_KERNELS = [
    ((37, 300), (1, 128)),
    ((3, 200, 260), (1, 128, 128)),
    ((2, 700, 3, 72), (1, None, 1, None)),
    ((2, 300, 3, 20), (1, 128, 1, None)),
    ((2, 9, 3, 64), (1, 1, 1, 64)),
    ((130, 2, 256), (128, 1, 128)),
    ((50, 1001), (None, None)),
    ((9, 100), (4, 24)),
    ((5, 8), (1, 1000)),
]


@pytest.mark.parametrize(
    "dtype", ["bfloat16", *(pytest.param(name, marks=pytest.mark.slow) for name in ("float16", "float32"))]
)
def test_bits_are_those_of_the_definition(implementation, dtype):
    shapes = ON_KERNELS if implementation == "cutlass" or dtype == "float32" else ON_KERNELS[:3]
    programs = [cases.quantize(dtype, *case, implementation) for case in shapes]
    cases.run_together([*programs, cases.both_ways(dtype, implementation=implementation)])


@pytest.mark.slow
def test_any_block_shape_takes_the_portable_path():
    shapes = [((130, 7), (128, 1)), ((5, 7, 9), (2, 3, 4)), ((7,), (1,))]
    cases.run_together([cases.quantize("float32", *case, "xla") for case in shapes])


def test_only_a_nan_gives_a_nan(implementation):
    largest = np.finfo(np.float32).max
    x = np.repeat(np.float32([0, 1e-45, 1e-38, 1e-30, largest, -largest, 1, 1, 1])[:, None], 16, 1)
    x[6, 0], x[7, 0], x[8, 0] = np.inf, -np.inf, np.nan
    quantized = jfa.quantize(x, (1, 16), implementation=implementation)
    cases.assert_same_bits((quantized.qvalue, quantized.scale), cases.reference(x, (1, 16)))
    back = np.asarray(jax.jit(jfa.Quantized.dequantize)(quantized))
    np.testing.assert_array_equal(~np.isfinite(back), np.isnan(x))
    np.testing.assert_allclose(back[[0, 3, 4, 5, 8]], x[[0, 3, 4, 5, 8]], rtol=1e-6)
    assert (back[6, 0], back[7, 0]) == (largest, -largest)


def test_every_tie_rounds_to_even(implementation):
    values = np.arange(127, dtype=np.uint8).view(cases.E4M3).astype(np.float32)
    ties = (values[1:] + values[:-1]) / 2
    x = np.concatenate([values, ties, np.nextafter(ties, 0), np.nextafter(ties, 448)])
    cases.assert_same_bits(
        jax.tree.leaves(jfa.quantize(-x, (None,), implementation=implementation)),
        cases.reference(-x, (None,)),
    )


def test_the_portable_reciprocal_is_correctly_rounded():
    scale = np.exp2(np.random.default_rng(0).uniform(-116, 119, 50000)).astype(np.float32)
    scale[:3] = 1, portable.SMALLEST_SCALE, portable.LARGEST_SCALE
    np.testing.assert_array_equal(jax.jit(portable.inverse_of)(scale), 1 / scale)


@pytest.mark.parametrize(
    ("size", "count", "blocks", "expected"),
    [
        (2880, 23, None, 128),
        (192, 2, None, 128),
        (192, 2, (96,), 96),
        (384, 4, None, 96),
        (100, 1, None, 100),
    ],
)
def test_shapes_tell_the_block(size, count, blocks, expected):
    quantized = jfa.Quantized(np.zeros((3, size), cases.E4M3), np.ones((3, count), np.float32), blocks)
    assert quantized.block_shape == (1, expected)


def test_another_librarys_array_has_equal_blocks():
    foreign = types.SimpleNamespace(qvalue=np.zeros((3, 192), cases.E4M3), scale=np.ones((3, 2), np.float32))
    assert as_quantized("x", foreign).block_shape == (1, 96)
    with pytest.raises(ValueError, match=r"x is quantised in blocks of \(1, 96\); expected \(1, 128\)"):
        as_quantized("x", foreign, (1, 128))


@pytest.mark.slow
def test_vmap_scan_and_grad(implementation):
    x = cases.draw((3, 5, 200), jnp.bfloat16)
    expected = cases.reference(x, (1, 1, 96))

    def one(x):
        return jfa.quantize(x, (1, 96), implementation=implementation)

    for quantized in (jax.vmap(one, 1)(x.swapaxes(0, 1)), jax.lax.map(one, x)):
        assert quantized.block_shape == (1, 1, 96)
        cases.assert_same_bits((quantized.qvalue, quantized.scale), expected)
    assert not jax.grad(lambda x: one(x).dequantize().sum())(x[0].astype(np.float32)).any()


@pytest.mark.slow
def test_an_explicit_mesh_keeps_its_splits():
    mesh = jax.make_mesh(
        (2, 2), ("a", "b"), (jax.sharding.AxisType.Explicit,) * 2, devices=jax.devices("cpu")[:4]
    )
    x = cases.draw((2, 130, 512), jnp.bfloat16)
    with jax.set_mesh(mesh):
        sharded = jax.device_put(x, jax.P("a", None, "b"))
        quantized = jax.jit(lambda x: jfa.quantize(x, (1, 128, 128)))(sharded)
        with pytest.raises(ValueError, match="axis 2 of x is sharded over 'b' into parts of 256"):
            jfa.quantize(sharded, (1, 128, None))
    assert quantized.scale.sharding.spec == quantized.qvalue.sharding.spec == jax.P("a", None, "b")
    cases.assert_same_bits((quantized.qvalue, quantized.scale), cases.reference(x, (1, 128, 128)))


@pytest.mark.slow
def test_empty_arrays_and_scalars():
    assert jfa.quantize(np.zeros((0, 130), np.float32), (1, 128)).scale.shape == (0, 2)
    assert jfa.quantize(np.zeros((3, 0), np.float32), (1, None)).dequantize().shape == (3, 0)
    assert jfa.quantize(3.0, ()).dequantize() == pytest.approx(3)


def test_a_gpu_runs_a_kernel_or_warns(lower_for_cuda):
    for shape, blocks in ON_KERNELS:
        x = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
        assert "/quantize" in lower_for_cuda(
            lambda x, b=blocks: jfa.quantize(x, b, implementation="cutlass"), x
        )
    with pytest.warns(UserWarning, match=r"no kernel takes blocks of \(128, 1\)"):
        lower_for_cuda(lambda x: jfa.quantize(x, (128, 1)), jax.ShapeDtypeStruct((256, 64), jnp.bfloat16))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: jfa.quantize(x, 128), ValueError, "block_shape is 128; expected a size for each axis"),
        (lambda x: jfa.quantize(x, (128,)), ValueError, r"block_shape is \(128,\)"),
        (
            lambda x: jfa.quantize(x, (1, 0)),
            ValueError,
            r"block_shape\[1\] is 0; expected a positive integer",
        ),
        (lambda x: jfa.quantize(x, (1, 2.0)), ValueError, r"block_shape\[1\] is 2.0"),
        (lambda x: jfa.quantize(x.astype(int), (1, 8)), TypeError, "x has dtype int32"),
        (lambda x: jfa.quantize(x, (1, 8), implementation="cudnn"), ValueError, "implementation is 'cudnn'"),
        (lambda x: jfa.Quantized(x, x[0]).dequantize(), ValueError, r"scale has shape \(10,\)"),
        (lambda x: jfa.Quantized(x, x[:, :7]).dequantize(), ValueError, r"scale has shape \(4, 7\)"),
        (lambda x: as_quantized("w", jfa.Quantized(x, x)), TypeError, "w.qvalue has dtype float32"),
    ],
)
def test_errors_name_the_argument(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((4, 10), np.float32))


@pytest.mark.slow
@pytest.mark.parametrize("blocks", [(1, 96), (None, 128)])
def test_export_with_a_symbolic_number_of_rows(blocks):
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, 200"), jnp.bfloat16)
    function = jax.jit(lambda x: jfa.quantize(x, blocks, implementation="xla"))
    x = cases.draw((7, 200), jnp.bfloat16)
    actual = jax.export.deserialize(jax.export.export(function)(rows).serialize()).call(x)
    assert actual.block_shape == (blocks[0] or 7, blocks[1])
    cases.assert_same_bits((actual.qvalue, actual.scale), cases.reference(x, blocks))
