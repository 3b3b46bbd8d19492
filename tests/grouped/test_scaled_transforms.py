"""The 8-bit products under JAX's transforms and on meshes, their errors, and what they lower to."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scaled_reference as reference
from fake_gpus import A100, H100
from jax import P
from meshes import cpu_mesh, no_warning, place, warns_of_gather
from scaled_reference import assert_rows_close, layer_case, product_case

import jax_flashattn as jfa

pytestmark = pytest.mark.usefixtures("quick_compiles")

FP8 = {"quantization": "fp8"}


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"quantized": "lhs rhs"}, FP8], ids=["quantised", "casts"])
def test_vmap_with_shared_weights(implementation, settings):
    operands, cotangent, options = product_case([100, 50], 160, 160, **settings)
    rows = {name: operands[name] for name in ("lhs", "group_sizes")}
    examples = rows, jax.tree.map(lambda x: x[::-1], rows)

    def run(rows):
        return reference.differentiate(operands | rows, cotangent, implementation=implementation, **options)

    actual = jax.device_get(jax.jit(jax.vmap(run))(jax.tree.map(lambda *x: np.stack(x), *examples)))
    for i, example in enumerate(examples):
        found = {name: x[i] for name, x in actual.items()}
        reference.assert_product_matches(found, operands | example, cotangent, options)


@pytest.mark.slow
def test_forward_mode_casts_the_tangent(implementation):
    operands, tangent, options = product_case([100, 50], 160, 160, **FP8)

    def product(lhs):
        return jfa.grouped_matmul(
            **operands | {"lhs": lhs}, **options, precision="highest", implementation=implementation
        )

    actual = jax.jit(lambda: jax.jvp(product, (operands["lhs"],), (tangent,))[1])()
    assert_rows_close(actual, reference.product(operands | {"lhs": tangent}, tangent, **options)["out"])


@pytest.mark.slow
def test_a_quantised_operand_is_a_constant():
    operands, _, _ = product_case([5, 3], 32, 32, quantized="rhs")
    gradient = jax.grad(lambda rhs: jfa.grouped_matmul(**operands | {"rhs": rhs}).astype(jnp.float32).sum())
    assert not any(np.asarray(x, float).any() for x in jax.tree.leaves(jax.jit(gradient)(operands["rhs"])))


@pytest.mark.slow
def test_layer_with_float32_weights_under_vmap_and_remat(implementation):
    operands, cotangent, options = layer_case(100, 32, 128, **FP8)
    operands |= {name: operands[name].astype(np.float32) for name in ("up", "down")}
    run = functools.partial(reference.differentiate_layer, operands, implementation=implementation, **options)
    actual = jax.device_get(jax.jit(jax.vmap(jax.checkpoint(run)))(np.stack([-cotangent, cotangent])))
    assert actual["up"].dtype == jnp.float32
    reference.assert_layer_matches({name: x[1] for name, x in actual.items()}, operands, cotangent, options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"quantized": "x up down"}, {"quantized": "x", **FP8}], ids=["alone", "casts"]
)
@pytest.mark.parametrize("activation", ["swiglu", "geglu"])
def test_layer_on_quantised_tokens(implementation, activation, settings):
    operands, cotangent, options = layer_case(100, 160, 64, activation=activation, **settings)
    if activation == "geglu":  # It weights the activations before it casts them.
        operands["weights"] = 2 ** np.round(np.log2(operands["weights"]))
    actual = jax.jit(functools.partial(jfa.expert_mlp, implementation=implementation, **options))(**operands)
    assert actual.dtype == jnp.bfloat16
    reference.assert_close_after_a_cast(actual, reference.layer(operands, cotangent, **options)["out"], "out")


@pytest.mark.slow
def test_only_x_and_the_preactivation_are_kept():
    operands, _, options = layer_case(1000, 128, 128, **FP8)
    floats = {name: x for name, x in operands.items() if name != "experts"}
    kept = jax.eval_shape(lambda: jax.vjp(lambda x: jfa.expert_mlp(**operands | x, **options), floats)[1])
    assert {x.shape for x in jax.tree.leaves(kept) if x.ndim == 2 and x.shape[1] > 2} == {
        (1000, 128),
        (2000, 256),
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    "specs",
    [{"lhs": P("a"), "rhs": P("b")}, {"lhs": P(None, "a"), "rhs": P(None, "a", "b")}],
    ids=["rows and groups", "terms and columns"],
)
def test_quantised_operands_on_an_explicit_mesh(specs):
    operands, cotangent, _ = product_case([70, 30], 256, 256, quantized="lhs rhs", extras="bias")
    with jax.set_mesh(cpu_mesh(a=2, b=2)), no_warning():
        actual = jax.jit(lambda x: jfa.grouped_matmul(**x))(place(operands, specs))
    assert_rows_close(actual, reference.product(operands, cotangent)["out"])


@pytest.mark.slow
def test_a_split_that_cuts_a_block_is_gathered():
    operands, cotangent, _ = product_case([70, 30], 32, 192, quantized="rhs")
    with jax.set_mesh(cpu_mesh(a=2)), warns_of_gather("split of rhs ", "split of rhs_scale"):
        actual = jax.jit(lambda x: jfa.grouped_matmul(**x))(place(operands, {"rhs": P(None, None, "a")}))
    assert_rows_close(actual, reference.product(operands, cotangent)["out"])


@pytest.mark.slow
def test_casts_on_an_explicit_mesh():
    case = operands, cotangent, options = product_case([128, 128], 128, 256, **FP8)
    with jax.set_mesh(cpu_mesh(a=2, b=2)), no_warning():
        placed = place(
            operands | {"out": cotangent}, {"lhs": P("a"), "rhs": P(None, None, "b"), "out": P("a", "b")}
        )
        cotangent = placed.pop("out")
        actual = jax.jit(functools.partial(reference.differentiate, **options))(placed, cotangent)
    actual = jax.device_get(actual)
    for name, expected in reference.product(*case[:2], **options).items():
        assert_rows_close(
            actual[name], expected, name, tolerance=8e-3
        )  # Each device rounds its part of a sum.


def test_bad_operands_are_named():
    operands, _, _ = product_case([5, 3], 256, 256)
    lhs, rhs, sizes = operands.values()
    with pytest.raises(ValueError, match="quantization is 'int8'; expected None or 'fp8'"):
        jfa.grouped_matmul(lhs, rhs, sizes, quantization="int8")
    with pytest.raises(
        ValueError, match=r"rhs is quantised in blocks of \(1, 256, 1\); expected \(1, 128, 128\)"
    ):
        jfa.grouped_matmul(lhs, reference.quantize(rhs, (1, 256, 1)), sizes)
    with pytest.raises(
        TypeError, match="lhs is Quantized and rhs is bfloat16; expected Quantized weights too"
    ):
        jfa.grouped_matmul(reference.quantize(lhs, (1, 128)), rhs, sizes)
    with pytest.raises(ValueError, match="quantization is True"):
        jfa.expert_mlp(**layer_case(4, 32, 32)[0], quantization=True)


@pytest.mark.slow
def test_the_layer_casts_each_array_once_a_pass(lower_for_cuda):
    operands, cotangent, options = layer_case(100, 128, 128, **FP8)
    step = functools.partial(reference.differentiate_layer, implementation="cutlass", **options)
    targets = re.findall(
        r'target = "jfa_grouped_([\w/]+)"', lower_for_cuda(step, operands, cotangent, devices=[H100])
    )
    expected = {"product/scaled": 4, "outer_product/scaled": 2, "product/cast": 4, "product/quantize": 2}
    assert {name: targets.count(name) for name in expected} == expected
    assert "product" not in targets and "outer_product" not in targets


def test_ampere_takes_the_portable_path_with_a_warning(lower_for_cuda):
    operands, _, _ = product_case([5, 3], 32, 32, quantized="lhs rhs")
    with pytest.warns(UserWarning, match="only Hopper has kernels that multiply two 8-bit operands"):
        assert "@jfa" not in lower_for_cuda(lambda x: jfa.grouped_matmul(**x), operands, devices=[A100])


@pytest.mark.slow
def test_export_with_any_number_of_rows():
    case = operands, cotangent, options = product_case([150, 30], 32, 32, **FP8)
    rows = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("rows"), 32), jnp.bfloat16)

    def step(lhs, cotangent):
        return reference.differentiate(operands | {"lhs": lhs}, cotangent, implementation="xla", **options)

    exported = jax.export.export(jax.jit(step))(rows, rows)
    reference.assert_product_matches(jax.device_get(exported.call(operands["lhs"], cotangent)), *case)


@pytest.mark.slow
def test_second_derivative_of_the_layer_follows_the_exact_one():
    operands, cotangent, _ = layer_case(40, 32, 128, dtype="float32")

    def second(quantization):
        def slope(up):
            found = reference.differentiate_layer(
                operands | {"up": up}, cotangent, quantization=quantization, implementation="xla"
            )
            return jnp.vdot(found["x"], cotangent) + jnp.vdot(found["out"], operands["x"])

        return np.asarray(jax.jit(jax.grad(slope))(operands["up"]), float).ravel()

    assert_rows_close(second("fp8"), second(None), tolerance=0.15)  # Several casts of 2.6% each.


@pytest.mark.slow
def test_casts_of_shared_weights_lower_under_vmap(lower_for_cuda):
    operands, cotangent, options = layer_case(100, 128, 128, **FP8)
    step = functools.partial(reference.differentiate_layer, implementation="cutlass", **options)
    steps = jax.vmap(lambda x: step(operands | {"x": x}, cotangent))
    assert "product/quantize" in lower_for_cuda(steps, np.stack([operands["x"]] * 2), devices=[H100])
