"""Outputs and gradients against the reference, on every implementation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from element_bounds import mismatch
from grouped_reference import (
    assert_matches,
    assert_rounded_once,
    check,
    differentiate,
    expect,
    random_case,
    reference,
)

import jax_flashattn as jfa

SHAPES = {
    "unpadded groups": ([1, 7, 63, 65, 127, 129], 64, 128),
    "empty groups": ([0, 130, 0, 0, 61, 0], 128, 64),
    "off the tile": ([257, 255], 96, 160),
    "off the alignment": ([70, 3, 30], 50, 33),
    "one row each": ([1] * 32, 64, 72),
    "one of everything": ([1], 1, 1),
    "odd tile counts": ([3 * 192, 3 * 160, 64, 192], 3 * 192, 3 * 128),
    "many groups": ([0, 3, 1, 0, 2] * 220, 16, 24),
    "several bands": ([5300, 11], 8, 520),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_shapes(implementation, shape):
    check(implementation, *random_case(*SHAPES[shape]))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("result", [None, "float32"])
@pytest.mark.parametrize("transpose_rhs", [False, True])
def test_every_tile_height(kernels, dtype, result, transpose_rhs):
    # Enough groups to fill the GPU, or the tiles would be made shorter.
    options = {"dtype": dtype, "preferred_element_type": result or dtype, "transpose_rhs": transpose_rhs}
    check(kernels, *random_case(list(range(9, 193, 16)) * 6, 328, 184, extras="bias", **options))


@pytest.mark.slow
def test_sizes_of_a_real_model(implementation):
    check(implementation, *random_case([300, 41], 2880, 2880))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("activation", [None, "relu", "gelu", "silu", "swiglu", "geglu"])
def test_bias_and_activation(implementation, activation, dtype):
    case = random_case(
        [215, 0, 37],
        72,
        336,
        rows=260,
        dtype=dtype,
        extras="bias",
        activation=activation,
        transpose_rhs=dtype == "float16",
    )
    check(implementation, *case)


EPILOGUES = {
    "alpha": {"extras": "alpha"},
    "c": {"extras": "c"},
    "scalars": {"extras": "shared_alpha shared_beta c shared_bias", "activation": "gelu"},
    "everything": {"extras": "alpha beta c bias", "activation": "swiglu", "transpose_rhs": True},
    "float32 side operands": {"extras": "beta float32_c float32_bias", "activation": "silu"},
    "float32 output": {"extras": "bias", "activation": "swiglu", "preferred_element_type": jnp.float32},
    "float16": {"extras": "alpha beta c", "dtype": "float16", "preferred_element_type": jnp.float32},
}


@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.slow
def test_epilogue(implementation, epilogue):
    # SwiGLU's halves are 75 wide, so each is padded on its own.
    check(implementation, *random_case([170, 0, 1, 100, 40], 44, 150, rows=320, **EPILOGUES[epilogue]))


def test_float32_is_not_narrowed():
    check(
        "xla",
        *random_case([40, 0, 21], 24, 20, dtype="float32", extras="alpha beta c bias", activation="gelu"),
    )


@pytest.mark.parametrize(
    ("sizes", "rows", "k", "n"),
    [([0, 0, 0], 40, 16, 16), ([0, 0], 0, 16, 16), ([], 5, 16, 16), ([3, 4], 9, 0, 16), ([3, 4], 9, 16, 0)],
    ids=["all sizes 0", "M = 0", "G = 0", "K = 0", "N = 0"],
)
def test_nothing_to_do(implementation, sizes, rows, k, n):
    check(implementation, *random_case(sizes, k, n, rows=rows, extras="bias alpha", activation="silu"))


def test_sizes_cannot_reach_outside(implementation):
    check(implementation, *random_case([-5, 30, -(2**31), 2**31 - 1, 2**31 - 1, 7], 16, 16, rows=100))


@pytest.mark.parametrize("sizes", [np.array([3, 2**32 + 1]), np.uint32([3, 2**32 - 1]), np.uint8([3, 255])])
def test_sizes_of_other_integer_types_saturate(sizes):
    out = jfa.grouped_matmul(np.ones((8, 1)), np.array([[[1.0]], [[2.0]]]), sizes, implementation="xla")
    np.testing.assert_array_equal(out[:, 0], [1, 1, 1, 2, 2, 2, 2, 2])


def test_nan_stays_in_its_rows(implementation):
    operands, cotangent, options = random_case(
        [50, 0, 70], 64, 64, rows=256, extras="bias alpha beta c", activation="gelu"
    )
    for x in (operands["lhs"], operands["c"], cotangent):
        x[120:] = np.nan
    for name in ("rhs", "bias", "alpha", "beta"):
        operands[name][1] = np.nan
    results = check(implementation, operands, cotangent, options)
    assert all(np.isfinite(x).all() for x in results.values())


def test_nan_stays_in_its_group(implementation):
    operands, cotangent, options = random_case([50, 30, 70], 64, 64)
    operands["lhs"][50:80] = cotangent[50:80] = np.nan
    results = check(implementation, operands, cotangent, options)
    assert np.isfinite(results["rhs"][[0, 2]]).all()


@pytest.mark.slow
def test_beta_of_zero_hides_c(implementation):
    operands, cotangent, options = random_case([9000, 8000, 7000, 9001], 8, 264, extras="c")
    operands["beta"] = np.float32([0, 1, 0, 0.5])
    operands["c"][:9000] = np.nan
    results = check(implementation, operands, cotangent, options)
    assert np.isfinite(results["out"]).all()
    assert abs(results["beta"][2]) > 0  # so that a beta that starts at 0 can learn


def test_bias_is_per_group(implementation):
    sizes = np.array([1, 127, 129])
    lhs, rhs = np.zeros((257, 32), jnp.bfloat16), np.ones((3, 32, 40), jnp.bfloat16)
    bias = np.tile(np.float32([[1], [2], [3]]), 40)
    out = jfa.grouped_matmul(
        lhs, rhs, sizes, bias=bias, preferred_element_type=jnp.float32, implementation=implementation
    )
    np.testing.assert_array_equal(out, np.repeat(bias, sizes, axis=0), strict=True)


@pytest.mark.parametrize("result", ["float32", "bfloat16"])  # On Hopper, 16 bits take the hardware's tanh.
@pytest.mark.parametrize("activation", ["relu", "gelu", "silu", "swiglu"])
def test_activations_at_extremes(implementation, activation, result):
    extremes = np.float32([-(2.0**100), -200, -20, 0, 20, 200, 2.0**100, np.nan])
    z = np.concatenate([extremes, np.linspace(-12, 12, 504, dtype=np.float32)])
    bias = np.concatenate([z, np.ones_like(z)]) if activation == "swiglu" else z
    operands, cotangent, options = random_case(
        [1], 8, len(bias), activation=activation, preferred_element_type=result
    )
    operands |= {"lhs": np.zeros_like(operands["lhs"]), "bias": bias}
    out = np.asarray(jfa.grouped_matmul(**operands, **options, implementation=implementation), np.float32)
    atol = 1e-6 if result == "float32" else 5e-6 * 20  # That tanh's error at 20.
    np.testing.assert_allclose(out[0, :8], np.maximum(extremes, 0), 1e-6, atol)
    with np.errstate(all="ignore"):
        assert not mismatch(out, expect(operands, cotangent, options)["out"])


@pytest.mark.parametrize("name", ["out", "lhs", "rhs", "bias", "c", "alpha", "beta"])
def test_bounds_catch_a_row_in_the_wrong_group(name):
    operands, cotangent, options = random_case(
        [60, 40], 64, 64, extras="bias alpha beta c", activation="gelu"
    )
    wrong = expect(operands | {"group_sizes": [61, 39]}, cotangent, options)[name].value
    assert mismatch(wrong, expect(operands, cotangent, options)[name])


def test_bounds_catch_a_fault_in_a_group_of_small_weights():
    operands, cotangent, options = random_case([60, 40], 64, 64)
    operands["rhs"][1] /= 1024
    actual = {name: x.astype(jnp.bfloat16) for name, x in reference(operands, cotangent)[0].items()}
    assert_matches(actual, operands, cotangent, options)
    actual["lhs"][60:] *= 2
    with pytest.raises(AssertionError, match="lhs: 2560 of 6400 wrong"):
        assert_matches(actual, operands, cotangent, options)


def test_group_offset(implementation):
    whole, cotangent, options = random_case([3, 5, 0, 8], 24, 16, extras="bias alpha", activation="silu")
    run = jax.jit(functools.partial(differentiate, implementation=implementation, **options))
    outs = {}
    for offset in (0, 2, -1, 3, 2**31 - 1, -(2**31)):  # Groups outside the list are empty.
        held = np.clip([offset, offset + 1], 0, 3)
        shard = whole | {name: whole[name][held] for name in ("rhs", "bias", "alpha")}
        shard["group_offset"] = np.int32(offset)
        results = jax.device_get(run(shard, cotangent))
        assert_matches(results, shard, cotangent, options)
        outs[offset] = results["out"]
    np.testing.assert_array_equal(np.flatnonzero(outs[2].any(axis=1)), range(8, 16))
    assert_rounded_once(outs[0] + outs[2], reference(whole, cotangent, **options)[0]["out"])


def test_random_sizes_share_one_compilation(implementation):
    operands, cotangent, options = random_case([0] * 70, 72, 136, rows=900, groups=35)
    run = jax.jit(functools.partial(differentiate, implementation=implementation))
    rng = np.random.default_rng(0)
    for _ in range(12):
        operands["group_sizes"] = np.int32(
            rng.multinomial(rng.integers(1200), rng.dirichlet(np.full(70, 0.1)))
        )
        operands["group_offset"] = np.int32(rng.integers(36))
        assert_matches(jax.device_get(run(operands, cotangent)), operands, cotangent, options)
    assert run._cache_size() == 1


@pytest.mark.parametrize("command_buffers", [False, True])
def test_sizes_computed_in_a_scan(implementation, command_buffers):
    operands, cotangent, options = random_case([100, 0, 0, 150], 64, 64, rows=300, extras="bias")

    def steps(operands):
        def step(sizes, _):
            results = differentiate(
                operands | {"group_sizes": sizes}, cotangent, implementation=implementation
            )
            return jnp.roll(sizes, 1) + 9, (sizes, results)

        return jax.lax.scan(step, operands["group_sizes"], length=3)[1]

    graphs = {"xla_gpu_graph_min_graph_size": 1, "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL"}
    run = jax.jit(steps, compiler_options=graphs if command_buffers else None)
    for first_sizes in ([100, 0, 0, 150], [1, 2, 250, 3], [0, 77, 0, 0]):
        all_sizes, results = jax.device_get(run(operands | {"group_sizes": np.int32(first_sizes)}))
        for i, sizes in enumerate(all_sizes):
            step_results = {name: x[i] for name, x in results.items()}
            assert_matches(step_results, operands | {"group_sizes": sizes}, cotangent, options)


@pytest.mark.parametrize("size", [128, 256])
@pytest.mark.slow
def test_runs_are_bit_identical(implementation, size):
    # A race needs a GPU, and a CPU would take minutes over the full case.
    k, n, runs = (768, 2048, 200) if implementation != "xla" else (48, 128, 3)
    operands, cotangent, options = random_case([size] * 8, k, n, extras="bias alpha beta c")
    run = jax.jit(functools.partial(differentiate, implementation=implementation))
    inputs = jax.device_put((operands, cotangent))
    first = run(*inputs)
    assert_matches(jax.device_get(first), operands, cotangent, options)
    same = jax.jit(lambda a, b: jnp.stack([(a[name] == b[name]).all() for name in a]).all())
    assert all(same(first, run(*inputs)) for _ in range(runs))
