"""`grouped_matmul` on 8 CPU devices. test_grouped_compiled.py has the kernels' side."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from grouped_reference import (
    assert_close,
    assert_matches,
    assert_rounded_once,
    differentiate,
    random_case,
    reference,
)
from jax import P
from jax.sharding import AxisType
from meshes import cpu_mesh, gathers, no_warning, place, warns_of_gather

import jax_flashattn as jfa
import jax_flashattn.linen
import jax_flashattn.nnx

N, K = {"rhs": P(None, None, "tp")}, {"lhs": P(None, "tp"), "rhs": P(None, "tp")}
QUICK_COMPILE = {"xla_backend_optimization_level": 0}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def case(extras="bias alpha beta c", **options):
    return random_case([3, 0, 13, 5], 16, 16, rows=24, extras=extras, **options)


def run(operands, cotangent, options, specs):
    """The result and the gradients. Each gradient must be sharded as its operand is."""

    def step(operands, cotangent):
        out = jax.eval_shape(functools.partial(jfa.grouped_matmul, **options), **operands)
        return differentiate(operands, jax.sharding.reshard(cotangent, out.sharding.spec), **options)

    placed = place(operands, specs)
    results = jax.jit(step, compiler_options=QUICK_COMPILE)(placed, cotangent)
    assert all(jax.typeof(results[name]) == jax.typeof(placed[name]) for name in results.keys() - {"out"})
    return results


@pytest.mark.parametrize(
    ("specs", "options", "out_spec"),
    [
        (N | {"c": P(None, "tp")}, {"activation": "gelu"}, P(None, "tp")),
        slow(N, {"activation": "swiglu"}, P(None, "tp")),
        (K, {"activation": "swiglu"}, P(None, None)),
        slow({"rhs": P(None, "data", "tp")}, {"activation": "relu", "transpose_rhs": True}, P(None, "data")),
        slow({"lhs": P("tp"), "rhs": P("data")}, {"activation": "silu"}, P("tp", None)),
    ],
    ids=["n", "n_swiglu", "k", "k_and_n_transposed", "m_and_g"],
)
def test_values_and_gradients(specs, options, out_spec):
    operands, cotangent, options = case(**options)
    operands["lhs"][21:] = operands["c"][21:] = np.nan  # in no group
    with jax.set_mesh(cpu_mesh(data=2, tp=4)), no_warning():
        results = run(operands, cotangent, options, specs)
    assert results["out"].sharding.spec == out_spec
    assert_matches(jax.device_get(results), operands, cotangent, options)


@pytest.mark.slow
def test_split_groups_that_start_at_an_offset():
    operands, cotangent, _ = random_case([2, 3, 0, 9, 4, 6], 8, 8, groups=4, extras="shared_bias")
    operands["group_offset"] = np.int32(1)
    with jax.set_mesh(cpu_mesh(data=2, tp=4)):
        out = jfa.grouped_matmul(**place(operands, {"lhs": P("tp"), "rhs": P("data")}))
    assert_rounded_once(out, reference(operands, cotangent)[0]["out"])


@pytest.mark.slow
def test_no_mesh_in_context():
    operands, cotangent, _ = case("bias")
    operands["rhs"] = jax.device_put(operands["rhs"], jax.NamedSharding(cpu_mesh(tp=8), N["rhs"]))
    out = jfa.grouped_matmul(**operands)
    assert out.sharding.spec == P(None, "tp")
    assert_rounded_once(out, reference(operands, cotangent)[0]["out"])


@pytest.mark.parametrize("specs", [N, K], ids=["n", "k"])
@pytest.mark.slow
def test_vmap_over_a_sharded_axis_with_shared_weights(specs):
    operands, cotangent, _ = case("")
    lhs = np.stack([operands["lhs"], -2 * operands["lhs"]])

    def loss(rhs, lhs):
        out = jax.vmap(jfa.grouped_matmul, (0, None, None))(lhs, rhs, operands["group_sizes"])
        return (out * cotangent).astype(jnp.float32).sum(), out

    with jax.set_mesh(cpu_mesh(data=2, tp=4)), no_warning():
        arrays = jax.device_put((operands["rhs"], lhs), (specs["rhs"], P("data", *specs.get("lhs", ()))))
        compiled = (
            jax.jit(jax.grad(loss, (0, 1), has_aux=True), compiler_options=QUICK_COMPILE)
            .lower(*arrays)
            .compile()
        )
        (gradient, d_lhs), out = jax.device_get(compiled(*arrays))
    if jax.__version_info__ >= (0, 11):  # Earlier, any shard_map gathers a sharded axis of vmap.
        assert not gathers(compiled)
    expected, _ = reference(operands, cotangent)
    assert_rounded_once(out, np.stack([expected["out"], -2 * expected["out"]]))
    assert_close(d_lhs, np.stack([expected["lhs"]] * 2), jnp.bfloat16)
    np.testing.assert_allclose(np.float32(gradient), -expected["rhs"], atol=0.01 * expected["rhs"].max())


@pytest.mark.slow
def test_inside_a_shard_map_over_another_axis():
    operands, cotangent, options = case("bias", activation="gelu")
    sizes = operands["group_sizes"]

    def layer(lhs, rhs, bias):
        return jfa.grouped_matmul(lhs, rhs, sizes, bias=bias, **options)

    def loss(rhs, lhs):
        function = jax.shard_map(
            layer, in_specs=(P("data"), P(), P()), out_specs=P("data"), axis_names={"data"}
        )
        out = function(lhs, rhs, operands["bias"])
        return (out * np.tile(cotangent, (2, 1))).astype(jnp.float32).sum() / 2

    with jax.set_mesh(cpu_mesh(data=2, tp=4)), no_warning():
        arrays = jax.device_put((operands["rhs"], np.tile(operands["lhs"], (2, 1))), (N["rhs"], P("data")))
        gradient = jax.jit(jax.grad(loss), compiler_options=QUICK_COMPILE)(*arrays)
    assert_close(gradient, reference(operands, cotangent, **options)[0]["rhs"], jnp.bfloat16)


@pytest.mark.slow
def test_splits_that_do_not_fit_warn_and_stay_right():
    operands, cotangent, _ = case("")
    with jax.set_mesh(cpu_mesh(data=8)), warns_of_gather(r"split of rhs over \('data',\).*reshard"):
        out = jfa.grouped_matmul(**place(operands, {"lhs": P("data"), "rhs": P(None, "data")}))
    assert out.sharding.spec == P("data", None)
    assert_rounded_once(out, reference(operands, cotangent)[0]["out"])


@pytest.mark.parametrize("library", ["nnx", slow("linen")])
def test_swiglu_layer_keeps_each_pair_on_one_device(library):
    operands, cotangent, options = case("bias", activation="swiglu")
    params = {"kernel": operands["rhs"].reshape(4, 16, 2, 8), "bias": operands["bias"].reshape(4, 2, 8)}

    def apply(params, *inputs):
        if library == "linen":
            return jfa.linen.GroupedDense(4, 8, **options).apply({"params": params}, *inputs)
        layer = nnx.eval_shape(lambda: jfa.nnx.GroupedDense(4, 16, 8, **options, rngs=nnx.Rngs(0)))
        layer.kernel, layer.bias = nnx.Param(params["kernel"]), nnx.Param(params["bias"])
        return layer(*inputs)

    with jax.set_mesh(cpu_mesh(tp=8)):
        arguments = (
            place(params, {"kernel": P(None, None, None, "tp")}),
            operands["lhs"],
            np.int32([3, 0, 13, 5]),
        )
        compiled = jax.jit(apply).lower(*arguments).compile()
        out = compiled(*arguments)
    assert out.sharding.spec == P(None, "tp")
    assert not any(word in compiled.as_text() for word in ("all-", "collective-"))
    assert_rounded_once(out, reference(operands, cotangent, **options)[0]["out"])


def test_auto_mesh_warns_once_and_stays_right():
    operands, cotangent, options = case("")
    with jax.set_mesh(cpu_mesh(AxisType.Auto, tp=8)), warns_of_gather("grouped_matmul.*Explicit.*shard_map"):
        results = jax.jit(differentiate)(place(operands, N), cotangent)
    assert_matches(jax.device_get(results), operands, cotangent, options)


def test_mesh_known_only_to_jit_or_partly_manual_warns():
    operands, *_ = case("")
    mesh = cpu_mesh(AxisType.Auto, data=2, tp=4)
    shardings = tuple(jax.NamedSharding(mesh, N.get(name, P())) for name in operands)
    partly = jax.shard_map(jfa.grouped_matmul, mesh=mesh, in_specs=P(), out_specs=P(), axis_names={"data"})
    for function in (jfa.grouped_matmul, partly):
        with warns_of_gather("grouped_matmul"):
            jax.jit(function, in_shardings=shardings).lower(*operands.values())


@pytest.mark.slow
def test_auto_mesh_does_not_warn_of_a_call_that_gathers_nothing():
    operands, *_ = case("")
    manual = jax.shard_map(jfa.grouped_matmul, in_specs=(P(), N["rhs"], P()), out_specs=P(None, "tp"))
    portable = functools.partial(jfa.grouped_matmul, implementation="xla")
    for devices, function in ((1, jfa.grouped_matmul), (8, manual), (8, portable)):
        with jax.set_mesh(cpu_mesh(AxisType.Auto, tp=devices)), no_warning():
            assert not gathers(jax.jit(function).lower(*place(operands, N).values()).compile())
