"""`grouped_matmul` under JAX's transforms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from grouped_reference import (
    DIFFERENTIABLE,
    assert_close,
    assert_matches,
    assert_rounded_once,
    differentiate,
    random_case,
    reference,
)
from jax.test_util import check_grads

import jax_flashattn as jfa

EVERYTHING = "bias alpha beta c"


def split_floats(operands):
    floats = {name: x for name, x in operands.items() if name in DIFFERENTIABLE}
    return floats, {name: x for name, x in operands.items() if name not in floats}


def test_eager_with_and_without_jit_disabled(implementation):
    operands, cotangent, options = random_case([9, 20], 16, 16)
    assert_matches(
        differentiate(operands, cotangent, implementation=implementation), operands, cotangent, options
    )
    with jax.disable_jit():
        out = jfa.grouped_matmul(**operands, implementation=implementation)
    assert_rounded_once(out, reference(operands, cotangent)[0]["out"])


def test_agrees_with_ragged_dot():
    operands, *_ = random_case([9, 0, 20], 16, 12, rows=32, dtype="float32")
    with jax.default_matmul_precision("highest"):
        ours = jfa.grouped_matmul(**operands, implementation="xla")
        np.testing.assert_allclose(ours, jax.lax.ragged_dot(**operands), atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "swiglu"},
        pytest.param({"activation": "relu", "transpose_rhs": True}, marks=pytest.mark.slow),
    ],
    ids=["swiglu", "relu"],
)
@pytest.mark.slow
def test_second_order_in_both_modes(options):
    with jax.enable_x64():
        operands, _, options = random_case(
            [3, 0, 4], 3, 4, rows=8, dtype="float64", extras=EVERYTHING, **options
        )
        floats, rest = split_floats(operands)
        floats = {name: x.astype(np.float64) for name, x in floats.items()}
        function = jax.jit(lambda x: jfa.grouped_matmul(**x, **rest, **options, implementation="xla"))
        check_grads(function, (floats,), order=2, eps=1e-6)


def test_forward_mode_and_hessian_vector_product(implementation):
    operands, cotangent, options = random_case(
        [40, 0, 33], 24, 32, rows=80, extras=EVERYTHING, activation="gelu"
    )
    direction, _ = split_floats(random_case([40, 0, 33], 24, 32, rows=80, extras=EVERYTHING, seed=1)[0])
    floats, rest = split_floats(operands)

    def first_order(floats):
        return differentiate(floats | rest, cotangent, implementation=implementation, **options)

    def moved(step):
        point = {
            name: x.astype(np.float64) + step * direction[name].astype(np.float64)
            for name, x in floats.items()
        }
        return reference(point | rest, cotangent, **options)

    actual = jax.jit(lambda x, v: jax.jvp(first_order, (x,), (v,))[1])(floats, direction)
    (after, term_sizes), (before, _) = moved(1e-6), moved(-1e-6)
    for name in actual:
        expected = (after[name] - before[name]) / 2e-6
        assert_close(actual[name], expected, jnp.bfloat16, name, 2 * term_sizes.get(name, 0))


def stacked_cases(mapped, count, **options):
    """`count` cases that differ only in the `mapped` operands."""
    sizes = [[20, 0, 17], [0, 45, 0], [3, 4, 5], [1, 1, 60], [9, 9, 9], [0, 0, 0]]
    drawn = [random_case(sizes[i], 24, 16, rows=50, seed=i, **options) for i in range(count)]
    drawn = [operands | {"cotangent": cotangent} for operands, cotangent, _ in drawn]
    cases = [drawn[0] | {name: case[name] for name in mapped} for case in drawn]
    return cases, drawn[0] | {name: np.stack([case[name] for case in cases], -1) for name in mapped}


@pytest.mark.parametrize(
    "mapped", ["lhs", "rhs", "group_sizes", "cotangent", "lhs rhs group_sizes bias alpha c"]
)
@pytest.mark.slow
def test_vmap_of_grad(implementation, mapped):
    cases, stacked = stacked_cases(mapped.split(), 3, extras="bias alpha c")

    def one(x):
        return differentiate(x, x.pop("cotangent"), activation="silu", implementation=implementation)

    axes = {name: -1 if name in mapped.split() else None for name in stacked}
    results = jax.device_get(jax.jit(jax.vmap(one, (axes,)))(stacked))
    for i, case in enumerate(cases):
        actual = {name: x[i] for name, x in results.items()}
        assert_matches(actual, case, case["cotangent"], {"activation": "silu"})


@pytest.mark.parametrize("weights_axis", [None, "outer", "inner"])
@pytest.mark.slow
def test_grad_of_nested_vmap_with_shared_weights(implementation, weights_axis):
    cases, stacked = stacked_cases(["lhs", "rhs", "group_sizes", "cotangent", "alpha"], 6, extras="alpha")
    grid = {name: np.moveaxis(x, -1, 0).reshape(2, 3, *x.shape[:-1]) for name, x in stacked.items()}
    rhs = grid["rhs"][{None: (0, 0), "outer": np.s_[:, 0], "inner": 0}[weights_axis]]

    def function(lhs, rhs, sizes, alpha):
        return jfa.grouped_matmul(lhs, rhs, sizes, alpha=alpha, implementation=implementation)

    for axis in ("inner", "outer"):
        function = jax.vmap(function, (0, 0 if axis == weights_axis else None, 0, 0))

    @jax.jit
    def run(rhs):
        out, vjp = jax.vjp(lambda rhs: function(grid["lhs"], rhs, grid["group_sizes"], grid["alpha"]), rhs)
        return out, *vjp(grid["cotangent"])

    out, gradient = jax.device_get(run(rhs))
    expected_gradient = np.zeros(rhs.shape)
    for (i, j), case in zip(np.ndindex(2, 3), cases, strict=True):
        own = {None: (), "outer": i, "inner": j}[weights_axis]
        expected, _ = reference(case | {"rhs": rhs[own]}, case["cotangent"])
        assert_rounded_once(out[i, j], expected["out"])
        expected_gradient[own] += expected["rhs"]
    assert_close(gradient, expected_gradient, jnp.bfloat16)


def test_jacobians_agree(implementation):
    operands, *_ = random_case([2, 1], 3, 2, rows=4)
    lhs = operands.pop("lhs")
    function = functools.partial(jfa.grouped_matmul, **operands, implementation=implementation)
    expected = np.zeros((4, 2, 4, 3), lhs.dtype)
    for row, group in enumerate([0, 0, 1]):
        expected[row, :, row] = operands["rhs"][group].T
    for jacobian in (jax.jacfwd, jax.jacrev):
        np.testing.assert_array_equal(jax.jit(jacobian(function))(lhs), expected)


def test_remat_inside_scan(implementation):
    operands, cotangent, options = random_case([30, 11], 16, 32, extras="bias", activation="swiglu")
    floats, rest = split_floats(operands)

    @jax.checkpoint
    def layer(_, floats):
        return None, jfa.grouped_matmul(**floats, **rest, **options, implementation=implementation)

    @jax.jit
    def run(floats):
        out, vjp = jax.vjp(lambda x: jax.lax.scan(layer, None, x)[1], floats)
        return {"out": out, **vjp(jnp.stack([cotangent] * 2))[0]}

    results = jax.device_get(run({name: np.stack([x, x]) for name, x in floats.items()}))
    assert_matches({name: x[1] for name, x in results.items()}, operands, cotangent, options)


@pytest.mark.parametrize(("activation", "width"), [(None, None), ("relu", 32), ("gelu", 32), ("swiglu", 32)])
def test_the_only_extra_residual_is_one_narrow_array(activation, width):
    operands, *_ = random_case([30, 11], 16, 32, extras="bias")
    floats, rest = split_floats(operands)
    function = functools.partial(jfa.grouped_matmul, activation=activation, **rest)
    vjp = jax.eval_shape(lambda floats: jax.vjp(lambda x: function(**x), floats)[1], floats)
    wide = [(x.shape[1], x.dtype) for x in jax.tree.leaves(vjp) if x.shape[:1] == (41,) and x.shape[1] > 16]
    assert wide == ([(width, jnp.bfloat16)] if width else [])


def cpu_mesh(axis_type):
    return jax.set_mesh(jax.make_mesh((2,), ("x",), (axis_type,), devices=jax.devices("cpu")[:2]))


def test_experts_split_under_shard_map():
    operands, cotangent, options = random_case([3, 5, 0, 8], 8, 16, extras="bias alpha c", activation="silu")
    floats, rest = split_floats(operands)
    specs = {name: jax.P() if name in ("lhs", "c") else jax.P("x") for name in floats}

    @jax.shard_map(in_specs=(specs,), out_specs=jax.P())
    def layer(floats):
        out = jfa.grouped_matmul(**floats, **rest, **options, group_offset=2 * jax.lax.axis_index("x"))
        return jax.lax.psum(out, "x")

    @jax.jit
    def run(floats):
        out, vjp = jax.vjp(layer, floats)
        return {"out": out, **vjp(jnp.asarray(cotangent))[0]}

    with cpu_mesh(jax.sharding.AxisType.Explicit):
        results = jax.device_get(run(jax.device_put(floats, specs)))
    assert_matches(results, operands, cotangent, options)


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_mapped_axis_may_be_sharded(axis_type):
    cases, stacked = stacked_cases(["lhs", "group_sizes", "cotangent"], 2, extras="bias alpha")
    weights = {name: stacked[name] for name in ("rhs", "bias", "alpha")}

    @jax.jit
    def run(weights, lhs, sizes, cotangent):
        def layer(weights):
            return jax.vmap(lambda lhs, sizes: jfa.grouped_matmul(lhs, group_sizes=sizes, **weights))(
                lhs, sizes
            )

        return jax.vjp(layer, weights)[1](cotangent)[0]

    with cpu_mesh(getattr(jax.sharding.AxisType, axis_type)):
        batch = [np.moveaxis(stacked[name], -1, 0) for name in ("lhs", "group_sizes", "cotangent")]
        gradients = jax.device_get(run(weights, *jax.device_put(batch, jax.P("x"))))
    (first, term_sizes), (second, _) = (reference(case, case["cotangent"]) for case in cases)
    for name, gradient in gradients.items():
        assert_close(gradient, first[name] + second[name], jnp.bfloat16, name, term_sizes.get(name, 0))


def test_export_with_a_symbolic_number_of_rows():
    operands, cotangent, _ = random_case([130, 0, 21], 8, 8)
    lhs = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, 8"), jnp.bfloat16)
    function = jax.jit(functools.partial(jfa.grouped_matmul, implementation="xla"))
    exported = jax.export.export(function)(lhs, operands["rhs"], operands["group_sizes"])
    assert_rounded_once(exported.call(*operands.values()), reference(operands, cotangent)[0]["out"])
