"""What a call, and `python -m jax_flashattn`, make of GPUs and drivers that are not here."""

import os
import shutil
import subprocess
import sys
import types
import warnings

import jax
import jax.numpy as jnp
import pytest
from fake_gpus import H100, Device

import jax_flashattn as jfa
from jax_flashattn import __main__ as report
from jax_flashattn._core import extension

X = jax.ShapeDtypeStruct((1, 128, 2, 64), jnp.bfloat16)


def attention(x, implementation=None):
    return jfa.dot_product_attention(x, x, x, implementation=implementation)


def product(x, implementation=None):
    return jfa.grouped_matmul(x[0, :, 0], x[:, :64, 0], jnp.array([128]), implementation=implementation)


def delta_rule(x, implementation=None):
    return jfa.chunk_kda(x, x, x, x, x[..., 0], implementation=implementation)


def cuda(built, driver, machine_code):
    return types.SimpleNamespace(version=built, driver_version=lambda: driver, machine_code=machine_code)


@pytest.mark.parametrize("operator", [attention, product, delta_rule])
def test_a_driver_for_an_earlier_cuda_is_an_obstacle(lower_for_cuda, operator):
    machine = {"devices": [Device("9.0")], "cuda": cuda(13000, 12080, [90])}
    message = r"built with CUDA 13\.0, and the driver supports only CUDA 12\.8\. Update the driver.*12's nvcc"
    with pytest.warns(UserWarning, match=f"portable path.*{message}"):
        assert "custom_call @jfa" not in lower_for_cuda(operator, X, **machine)
    with pytest.raises(ValueError, match=message):
        lower_for_cuda(lambda x: operator(x, "cutlass"), X, **machine)


@pytest.mark.parametrize(
    ("capability", "machine_code", "built", "driver", "runs"),
    [
        ("9.0", [90], 13020, 13000, True),
        ("8.9", [86], 13020, 13000, True),
        ("8.0", [86], 13020, 13000, False),
        ("9.0", [80], 13020, 13000, False),
        ("12.0", [80, 90], 13020, 13000, False),
        ("12.0", [80, 90], 13020, 13020, True),
        ("12.0", [], 12030, 13000, True),
    ],
)
def test_ptx_needs_a_driver_as_new_as_the_build(
    lower_for_cuda, capability, machine_code, built, driver, runs
):
    def lower():
        machine = {"devices": [Device(capability)], "cuda": cuda(built, driver, machine_code)}
        return lower_for_cuda(lambda x: product(x, "cutlass"), X, **machine)

    if runs:
        assert "custom_call @jfa" in lower()
    else:
        with pytest.raises(ValueError, match=rf"{capability}, for which this build has only PTX.*ARCHS="):
            lower()


def family(name):
    return [kernel for kernel in extension.rows if f"/{name}/" in kernel]


@pytest.mark.parametrize(
    ("built", "expected"),
    [
        (["sm80"], [None, "sm80", "sm80", "sm80", "sm80", "sm80"]),
        (["sm90"], [None, None, None, "sm90", None, None]),
        (["sm80", "sm90"], [None, "sm80", "sm80", "sm90", "sm80", "sm80"]),
    ],
)
@pytest.mark.parametrize("operator", [attention, product])
def test_each_gpu_gets_the_best_family_that_was_built(pretend, operator, built, expected):
    def chosen(capability):
        pretend(Device(capability), kernels=[kernel for name in built for kernel in family(name)])
        (record,) = jfa.explain(operator, X)
        return record.kernel and record.kernel.split("/")[1]

    assert list(map(chosen, ["7.5", "8.0", "8.9", "9.0", "10.0", "12.0"])) == expected


def test_turing_takes_the_portable_path(lower_for_cuda):
    with pytest.warns(UserWarning, match=r"compute capability 7\.5.*need 8\.0"):
        assert "custom_call" not in lower_for_cuda(product, X, devices=[Device("7.5")])


def test_build_for_another_gpu_warns_with_the_rebuild_command(lower_for_cuda):
    gpus = [Device("9.0"), Device("8.6")]
    with pytest.warns(UserWarning, match=r"8\.6.*Hopper only.*JAX_FLASHATTN_CUDA_ARCHS=86,90a pip install"):
        assert "custom_call" not in lower_for_cuda(product, X, kernels=family("sm90"), devices=gpus)
    assert "custom_call" in lower_for_cuda(product, X, kernels=family("sm80"), devices=gpus)


def test_report_names_a_driver_that_is_too_old(monkeypatch, capsys):
    monkeypatch.setattr(jax, "local_devices", lambda **_: [H100])
    monkeypatch.setattr(extension, "cuda", cuda(13000, 12080, [80, 90]), raising=False)
    report.main()
    text = capsys.readouterr().out
    assert "every call: xla (portable), because the kernels were built with CUDA 13.0" in text
    assert "machine code for sm_80, sm_90\n  the driver supports 12.8" in text


@pytest.mark.parametrize(
    ("capability", "operator", "count"),
    [
        ("10.0", attention, 1),
        ("10.3", attention, 1),
        ("10.0", product, 0),
        ("9.0", attention, 0),
        ("12.0", attention, 0),
    ],
)
def test_attention_suggests_cudnn_once_on_compute_capability_10(lower_for_cuda, capability, operator, count):
    gradient = jax.grad(lambda x: operator(x).astype(jnp.float32).sum())
    with warnings.catch_warnings(record=True, action="always") as caught:
        for function in (operator, gradient):
            assert "custom_call @jfa" in lower_for_cuda(function, X, devices=[Device(capability)])
    assert sum("cuDNN is likely faster" in str(warning.message) for warning in caught) == count


def test_the_extension_reads_the_version_of_a_driver_that_it_cannot_use(tmp_path):
    if not extension.kernels or not shutil.which("cc"):
        pytest.skip("needs a build with kernels, and a C compiler")
    driver = "int cuDriverGetVersion(int* version) { *version = 11080; return 0; }"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=driver, text=True, check=True)
    paths = {"LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": os.path.dirname(extension.module.__file__)}
    code = "import _extension; print(_extension.cuda.driver_version())"
    run = subprocess.run([sys.executable, "-c", code], env=os.environ | paths, capture_output=True, text=True)
    assert run.stdout == "11080\n", run.stderr


def test_this_driver_runs_this_build(kernels):
    assert extension.cuda.driver_version() // 1000 >= extension.cuda.version // 1000 >= 12
    assert jnp.all(attention(jnp.ones(X.shape, X.dtype), kernels) == 1)
