"""`grouped_matmul` in the place of `jax.lax.ragged_dot`."""

import functools
import inspect
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from grouped_reference import random_case
from jax import P, lax

import jax_flashattn as jfa

OPERANDS, COTANGENT, _ = random_case([9, 0, 20], 16, 8, rows=32, dtype="float32")
LHS, RHS, SIZES = OPERANDS.values()
PRECISIONS = [
    None,
    "highest",
    "fastest",
    "tensorfloat32",
    lax.Precision.HIGH,
    ("default", "highest"),
    ["highest", "high"],
    "BF16_BF16_F32",
    lax.DotAlgorithmPreset.BF16_BF16_F32_X3,
    lax.DotAlgorithm(jnp.bfloat16, jnp.bfloat16, jnp.float32),
]


def value_and_gradients(function, lhs, rhs, *options):
    out, vjp = jax.vjp(lambda lhs, rhs: function(lhs, rhs, SIZES, *options), lhs, rhs)
    return out, *vjp(COTANGENT.astype(out.dtype))


def compare(implementation, lhs, rhs, *options):
    ours = functools.partial(jfa.grouped_matmul, implementation=implementation)

    @jax.jit
    def both(lhs, rhs):
        return [value_and_gradients(function, lhs, rhs, *options) for function in (ours, lax.ragged_dot)]

    actual, expected = jax.device_get(both(lhs, rhs))
    for x, y in zip(actual, expected, strict=True):
        assert x.dtype == y.dtype
        eps = max(float(jnp.finfo(dtype).eps) for dtype in (y.dtype, expected[0].dtype))
        np.testing.assert_allclose(np.float32(x), np.float32(y), atol=max(eps, 1e-6) * np.float32(y).max())


def test_positional_arguments_are_those_of_ragged_dot():
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [(x.name, x.default) for x in parameters if x.kind == x.POSITIONAL_OR_KEYWORD]

    assert positional(jfa.grouped_matmul) == positional(lax.ragged_dot)


@pytest.mark.parametrize("promotion", ["strict", pytest.param("standard", marks=pytest.mark.slow)])
def test_every_mix_of_dtypes_gives_the_same_dtypes(promotion):
    dtypes = ["bfloat16", "float16", "float32", "float64"]
    with jax.enable_x64(), jax.numpy_dtype_promotion(promotion):
        for (left, right), result in itertools.product(itertools.permutations(dtypes, 2), [None, "float32"]):
            actual, expected = (
                jax.eval_shape(
                    lambda *x, f=function, result=result: value_and_gradients(f, *x, None, result),
                    LHS.astype(jnp.dtype(left)),
                    RHS.astype(jnp.dtype(right)),
                )
                for function in (jfa.grouped_matmul, lax.ragged_dot)
            )
            assert [x.dtype for x in actual] == [x.dtype for x in expected]


@pytest.mark.parametrize(("right", "result"), [("float16", None), ("float32", "bfloat16")])
def test_mixed_dtypes_with_a_16_bit_result(implementation, right, result):
    compare(implementation, LHS.astype(jnp.bfloat16), RHS.astype(right), "highest", result)


@pytest.mark.slow
def test_mixed_dtypes_with_a_float32_result():
    compare("xla", LHS.astype(jnp.bfloat16), RHS, "highest")


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS, ids=str)
def test_precision_reaches_every_product(lower_for_cuda, precision):
    def settings(function):
        with jax.default_matmul_precision("float32"):
            text = lower_for_cuda(function, LHS, RHS)
        return re.findall(r"dot_general.*?(precision = .*?) : \(", text)

    ours = functools.partial(jfa.grouped_matmul, implementation="xla")
    expected = settings(lambda lhs, rhs: lax.dot(lhs, rhs[0], precision=precision))
    assert len(expected) == 1
    assert settings(lambda *x: value_and_gradients(ours, *x, precision)) == 3 * expected


def test_the_kernels_serve_any_precision_but_float64(lower_for_cuda):
    def lower(precision):
        function = functools.partial(jfa.grouped_matmul, precision=precision, implementation="cutlass")
        return lower_for_cuda(function, LHS.astype(jnp.bfloat16), RHS.astype(jnp.bfloat16), SIZES)

    assert all("jfa_grouped_product" in lower(precision) for precision in PRECISIONS)
    with pytest.raises(ValueError, match="precision is F64_F64_F64, which sums in float64"):
        lower("F64_F64_F64")


@pytest.mark.parametrize("precision", ["best", 2, ("high",), ("high", None), {}], ids=str)
def test_a_precision_that_ragged_dot_refuses(precision):
    with pytest.raises(ValueError, match="Precision argument must be"):
        lax.ragged_dot(LHS, RHS, SIZES, precision)
    with pytest.raises(ValueError, match=r"precision is .*; expected a lax\.Precision"):
        jfa.grouped_matmul(LHS, RHS, SIZES, precision)


@pytest.mark.parametrize("named", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_out_sharding(named):
    mesh = jax.make_mesh((2, 4), ("data", "tp"), devices=jax.devices("cpu"))
    wanted = jax.NamedSharding(mesh, P("tp", "data")) if named else P("data")
    with jax.set_mesh(mesh):
        lhs, rhs = jax.device_put((LHS, RHS), (P(), P(None, None, "tp")))
        out = jfa.grouped_matmul(lhs, rhs, SIZES, out_sharding=wanted)
        expected = jax.eval_shape(functools.partial(lax.ragged_dot, out_sharding=wanted), lhs, rhs, SIZES)
        assert jax.typeof(out).sharding.spec == expected.sharding.spec
        with pytest.raises(ValueError, match=r"out_sharding is .*'model'.*; expected Explicit mesh axes"):
            jfa.grouped_matmul(lhs, rhs, SIZES, out_sharding=P("model"))
    np.testing.assert_allclose(out, lax.ragged_dot(LHS, RHS, SIZES, "highest"), atol=1e-5)


def test_a_huge_size_in_a_list_is_cut_off_at_the_last_row(implementation):
    lhs, rhs = jnp.ones((5, 8), jnp.bfloat16), jnp.ones((2, 8, 8), jnp.bfloat16).at[1].set(2)
    out = jfa.grouped_matmul(lhs, rhs, [3, 2**40], implementation=implementation)
    np.testing.assert_array_equal(np.float32(out[:, 0]), [8, 8, 8, 16, 16])
