"""What the build decides on machines with various GPUs and compilers, which scripts stand in for."""

import json
import os
import pathlib
import shutil
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

CMAKE_FOLDER = pathlib.Path(__file__).parents[1] / "cmake"
BUILD_SYSTEM = tomllib.loads((CMAKE_FOLDER.parent / "pyproject.toml").read_text())["build-system"]


class Machine:
    """Has only the programs and the Python packages that it is given."""

    def __init__(
        self, folder, gpus=None, driver="580.65.06", nvcc=None, glibc="2.36", gcc=12, system="Linux"
    ):
        self.folder = folder
        self.environment = {"PATH": str(folder), "PYTHONPATH": str(folder)}
        self._glibc = glibc
        self._add("python", f'exec "{sys.executable}" -S -B "$@"')
        self._add("uname", f"echo {system}")
        self._add("getconf", f"echo glibc {glibc}")
        self._add("gcc", f"echo '#define __GNUC__ {gcc}'")
        if gpus:
            self._add("nvidia-smi", f'case $1 in *driver*) echo {driver};; *) printf "%s\\n" {gpus};; esac')
        if nvcc:
            self._add_nvcc("nvcc", nvcc)

    def _add(self, name, script):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.folder / name).chmod(0o755)

    def _add_nvcc(self, name, release):
        clashes = self._glibc >= "2.42" and release < "13.2"
        compiles = "echo 'error: rsqrt clashes' >&2; exit 2" if clashes else "true"
        self._add(
            name,
            f"case $1 in --version) echo release {release};; --list-gpu-code) echo sm_80 sm_86 sm_89;; "
            f"*) {compiles};; esac",
        )

    def install(self, package, version):
        info = self.folder / f"{package.replace('-', '_')}-{version}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")

    def install_nvcc_wheels(self, release):
        self.install("nvidia-cuda-cccl", release)
        self.install("nvidia-cuda-nvcc", release)
        self._add_nvcc("nvidia/cu13/bin/nvcc", release)

    def _run(self, *command):
        run = subprocess.run(command, env=self.environment, cwd=CMAKE_FOLDER, capture_output=True, text=True)
        return run.returncode, " ".join((run.stdout + run.stderr).split())

    def requirements(self, archs):
        """All that an isolated build installs."""
        code = f"import json, toolkit; print(json.dumps(toolkit.requirements({archs!r})))"
        status, output = self._run("python", "-c", code)
        assert status == 0, output
        return BUILD_SYSTEM["requires"] + json.loads(output)

    def pins(self, archs, python="3.12"):
        """Those for one version of Python, as {"jaxlib": "==0.10.2"}."""
        return {
            r.name: str(r.specifier)
            for r in map(Requirement, self.requirements(archs))
            if not r.marker or r.marker.evaluate({"python_version": python})
        }

    def configure(self, archs, *defines):
        cmake = shutil.which("cmake") or pytest.skip("needs CMake")
        script = self.folder / "configure.cmake"
        script.write_text(
            "cmake_minimum_required(VERSION 3.18)\ninclude(${FOLDER}/options.cmake)\n"
            'include(${FOLDER}/architectures.cmake)\nmessage("result=${KERNEL_FAMILIES}/${SM80_ARCHS}")'
        )
        self.environment["JAX_FLASHATTN_CUDA_ARCHS"] = archs
        return self._run(
            cmake, f"-DFOLDER={CMAKE_FOLDER}", "-DPython_EXECUTABLE=python", *defines, "-P", script
        )


@pytest.mark.parametrize(
    ("machine", "archs", "expected"),
    [
        ({}, "auto", False),
        ({}, "86", True),
        ({"gpus": "8.6"}, "auto", True),
        ({"gpus": "8.6"}, "none", False),
        ({"gpus": "7.5"}, "auto", False),
        ({"gpus": "8.6", "nvcc": "12.8"}, "auto", False),
        ({"gpus": "8.6", "nvcc": "11.5"}, "auto", True),
        ({"gpus": "8.6", "driver": "550.54.15"}, "auto", False),
    ],
)
def test_wheels_are_fetched_only_if_they_help(tmp_path, machine, archs, expected):
    assert ("cuda-toolkit" in Machine(tmp_path, **machine).pins(archs)) == expected


@pytest.mark.parametrize(
    ("machine", "release"),
    [
        ({"glibc": "2.41"}, "==13.0.*"),
        ({"glibc": "2.42"}, "==13.2.*"),
        ({"glibc": "2.43", "nvcc": "13.0"}, "==13.2.*"),
        ({"glibc": "2.43", "nvcc": "13.2"}, None),
        ({"glibc": "2.43", "gcc": 16}, "==13.4.*"),
    ],
)
def test_the_oldest_nvcc_that_compiles_is_fetched(tmp_path, machine, release):
    assert Machine(tmp_path, gpus="9.0", **machine).pins("auto").get("cuda-toolkit") == release


def test_an_nvcc_that_cannot_compile_is_passed_over_or_explained(tmp_path):
    machine = Machine(tmp_path, nvcc="13.0", glibc="2.43")
    status, output = machine.configure("auto")
    assert status == 0 and "rsqrt clashes" in output and output.endswith("result=/")
    status, output = machine.configure("80")
    assert status != 0 and "rsqrt clashes" in output and "==13.2.*" in output

    machine.install_nvcc_wheels("13.2")
    status, output = machine.configure("80")
    assert status == 0 and "nvidia/cu13/bin/nvcc" in output

    machine.environment["CUDACXX"] = "nvcc"
    status, output = machine.configure("80")
    assert status != 0 and "rsqrt clashes" in output and "CUDACXX is 'nvcc'" in output


@pytest.mark.parametrize(
    ("machine", "archs", "has_kernels"),
    [
        ({}, "auto", False),
        ({"system": "Darwin"}, "auto", False),
        ({"nvcc": "13.0", "gpus": "9.0"}, "none", False),
        ({"nvcc": "13.0", "gpus": "7.5"}, "auto", False),
        ({"nvcc": "13.0"}, "auto", True),
        ({"gpus": "9.0"}, "auto", True),
        ({}, "80", True),
    ],
)
def test_only_kernels_need_headers(tmp_path, machine, archs, has_kernels):
    pins = Machine(tmp_path, **machine).pins(archs)
    assert ("jaxlib" in pins, "nvidia-cutlass" in pins) == (has_kernels, has_kernels)


@pytest.mark.parametrize(("python", "jaxlib"), [("3.11", "0.10.2"), ("3.14", "0.10.2"), ("3.15", "0.11.1")])
def test_headers_are_those_of_the_oldest_jax_for_each_python(tmp_path, python, jaxlib):
    assert Machine(tmp_path).pins("80", python)["jaxlib"] == f"=={jaxlib}"


@pytest.mark.parametrize(("jaxlib", "accepted"), [("0.10.2", True), ("0.11.1", False)])
def test_a_stable_abi_wheel_takes_only_the_oldest_headers(tmp_path, jaxlib, accepted):
    machine = Machine(tmp_path, nvcc="13.0")
    machine.install("jaxlib", jaxlib)
    status, output = machine.configure("80", "-DSKBUILD_SABI_COMPONENT=Development.SABIModule")
    assert (status == 0) == accepted, output
    assert accepted or "Build it with Python 3.12, 3.13 or 3.14" in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("platform", "python", "archs"),
    [
        ("macos", "3.12", "auto"),
        ("macos", "3.15", "auto"),
        ("linux", "3.11", "80"),
        ("linux", "3.15", "none"),
        ("linux", "3.15", "80"),
    ],
)
def test_build_requirements_resolve(tmp_path, platform, python, archs):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    uv = shutil.which("uv", path=path) or pytest.skip("needs uv")
    target = [f"--python-platform={platform}", f"--python-version={python}", "--only-binary=:all:"]
    requirements = "\n".join(Machine(tmp_path).requirements(archs))
    run = subprocess.run(
        [uv, "pip", "compile", "-", *target], input=requirements, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr[-1000:]


@pytest.mark.parametrize(
    ("machine", "archs", "families_and_sm80_archs"),
    [
        ({}, "auto", "/"),
        ({"nvcc": "13.0"}, "auto", "sm90/"),
        ({"nvcc": "13.0"}, "90", "sm90/"),
        ({"nvcc": "13.0"}, "80,89,90a", "sm80;sm90/80;89"),
        ({"nvcc": "13.0", "gpus": "9.0"}, "none", "/"),
        ({"nvcc": "13.0", "gpus": "9.0 8.6 7.5 8.6"}, "auto", "sm80;sm90/86"),
        ({"nvcc": "12.3", "gpus": "12.0"}, "auto", "sm80/"),  # newer than nvcc, so PTX alone
        ({"gpus": "7.5"}, "auto", "/"),
    ],
)
def test_families_follow_the_gpus(tmp_path, machine, archs, families_and_sm80_archs):
    status, output = Machine(tmp_path, **machine).configure(archs)
    assert status == 0, output
    assert output.endswith(f"result={families_and_sm80_archs}")


@pytest.mark.parametrize(
    ("machine", "archs", "reason"),
    [
        ({}, "80", "NVIDIA's wheels are not installed"),
        ({"system": "Darwin"}, "80", "The kernels need Linux, and this is Darwin"),
        ({"gpus": "8.0"}, "auto", "NVIDIA's wheels are not installed"),
        ({"gpus": "8.0", "driver": "550.54.15"}, "auto", "needs driver 580, and this driver is 550"),
        ({"nvcc": "13.0"}, "75", "holds '75'; expected any of"),
        ({"nvcc": "13.0"}, "auto,80", "'auto' or 'none' alone"),
    ],
)
def test_kernels_that_cannot_be_built_fail_the_build(tmp_path, machine, archs, reason):
    status, output = Machine(tmp_path, **machine).configure(archs)
    assert status != 0
    assert reason in output


def test_a_named_compiler_is_never_replaced(tmp_path):
    machine = Machine(tmp_path, nvcc="13.0")
    machine.environment["CUDACXX"] = str(tmp_path / "missing")
    status, output = machine.configure("auto")
    assert status != 0
    assert "expected the path of nvcc 12.3 or later" in output
