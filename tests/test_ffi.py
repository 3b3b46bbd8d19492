"""The primitive factory, on a toy operator."""

import pathlib
import shutil
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_flashattn import _core
from jax_flashattn._core import extension

HANDLER = _core.Handler("toy_row_sum", {"x": "rc->cr"})


@pytest.fixture(autouse=True)
def toy_planner(monkeypatch):
    """Stands in for a handler in C++."""

    def plan(target, buffers, attributes, capability, multiprocessors):
        if buffers["x"][0] != "float16":
            raise extension.module.Unsupported(f"x is {buffers['x'][0]}", "Pass float16")
        return [extension.Plan("toy/sm80/any", "toy/sm80/any", 20)]

    monkeypatch.setattr(extension, "plan", plan)
    monkeypatch.setattr(extension, "rows", {"toy/sm80/any": {}})


def _kernel(operands, *, launch, factor, **_):
    x = operands["x"]
    results = {"sum": jax.ShapeDtypeStruct(x.shape[:-1], x.dtype)}
    return HANDLER(launch, operands, results, batch_shape=x.shape[:-2], factor=factor)


def _portable(operands, *, factor):
    x = operands["x"] * operands.get("weights", 1) + operands.get("shift", 0)
    total, _ = jax.lax.scan(
        lambda a, b: (a + b, None), jnp.zeros(x.shape[:-1], x.dtype), jnp.moveaxis(x, -1, 0)
    )
    return {"sum": factor * total}


ROW_SUM = _core.Operator(
    "toy_row_sum",
    function="row_sum",
    table=_core.Table(
        {"r": "row", "c": "column"},
        [
            _core.Operand("x", "rc", _core.DType.INPUT),
            _core.Operand("shift", "rc", _core.DType.INPUT, broadcasts=True),
            _core.Operand("weights", "rc", _core.DType.INPUT, kernels=False),
        ],
    ),
    result_types=lambda operands, **_: {"sum": _core.result_like(operands["x"], 1)},
    portable=_portable,
    kernel=_kernel,
)


def row_sum(x, shift=None, implementation=None):
    return ROW_SUM(_core.vary_together({"x": x, "shift": shift}), implementation=implementation, factor=2.0)[
        "sum"
    ]


X = np.arange(48, dtype=np.float16).reshape(4, 3, 4)


def test_runs_eagerly_jitted_and_mapped():
    def portable(*args):
        return row_sum(*args, implementation="xla")

    np.testing.assert_array_equal(portable(X), 2 * X.sum(-1))
    np.testing.assert_array_equal(jax.jit(portable)(X), 2 * X.sum(-1))
    np.testing.assert_array_equal(jax.vmap(portable, (1, None))(X, X[:, 0]), 2 * (X + X[:, :1]).sum(-1).T)
    with jax.disable_jit():
        np.testing.assert_array_equal(portable(X), 2 * X.sum(-1))


def test_custom_call_carries_names_layouts_and_partitioning(lower_for_cuda):
    text = lower_for_cuda(row_sum, X)
    for expected in (
        "custom_call @toy_row_sum",
        'operands = "x"',
        'results = "sum,workspace"',
        "factor = 2.000000e+00 : f32",
        "operand_layouts = [dense<[1, 2, 0]>",
        'num_batch_dims = "1"',
        "([i, j, k])->([i, l], [i, m])",
    ):
        assert expected in text


def test_broadcast_axis_is_neither_expanded_nor_partitioned(lower_for_cuda):
    text = lower_for_cuda(jax.vmap(row_sum, (0, None)), X, X[0])
    assert "(tensor<1x3x4xf16>, tensor<4x3x4xf16>) ->" in text
    assert 'num_batch_dims = "0"' in text


def test_default_warns_once_with_reason_and_remedy(lower_for_cuda):
    with pytest.warns(UserWarning, match=r"row_sum takes the slower.*float32.*Pass float16"):
        assert "custom_call" not in lower_for_cuda(row_sum, X.astype(np.float32))
    with warnings.catch_warnings(action="error"):
        lower_for_cuda(row_sum, X[0].astype(np.float32))
        assert "custom_call" not in lower_for_cuda(lambda x: row_sum(x, None, "xla"), X)


@pytest.mark.parametrize(
    ("built", "reason"), [((), "built without kernels"), (("other",), "toy/sm80/any is not in")]
)
def test_asking_for_kernels_never_falls_back(lower_for_cuda, built, reason):
    with pytest.raises(ValueError, match=reason):
        lower_for_cuda(lambda x: row_sum(x, None, "cutlass"), X, kernels=built)


def test_a_row_that_the_kernels_lack_takes_the_portable_path(lower_for_cuda):
    def weighted(x):
        return ROW_SUM({"x": x, "weights": x}, implementation=None, factor=2.0)

    with pytest.warns(UserWarning, match="the kernels do not take weights"):
        assert "custom_call" not in lower_for_cuda(weighted, X)


def test_asking_for_kernels_on_a_cpu_raises():
    with pytest.raises(ValueError, match="not an NVIDIA GPU"):
        row_sum(jax.device_put(X, jax.devices("cpu")[0]), None, "cutlass")


def test_sharding_types_pass_through():
    with jax.set_mesh(jax.make_mesh((4,), ("data",), devices=jax.devices("cpu")[:4])):
        x = jax.device_put(X, jax.P("data"))
        for function in (row_sum, jax.shard_map(row_sum, out_specs=jax.P("data"))):
            assert "all-gather" not in jax.jit(function).lower(x).compile().as_text()
            total = jax.jit(function)(x)
            assert total.sharding.spec[0] == "data"
            np.testing.assert_array_equal(total, 2 * X.sum(-1))
        with pytest.raises(ValueError, match="column axis of x is sharded over 'data'"):
            jax.jit(row_sum)(jax.device_put(X, jax.P(None, None, "data")))


def test_source_folder_without_extension_says_so(tmp_path):
    package = pathlib.Path(_core.__file__).parents[1]
    shutil.copytree(package, tmp_path / package.name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    # -S keeps an editable install's import hook, which would find the real package, from loading.
    code = f"import sys; sys.path += {sys.path!r}; import jax_flashattn._core"
    run = subprocess.run([sys.executable, "-S", "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "hides any installed copy" in run.stderr
