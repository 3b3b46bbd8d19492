"""Which GPUs to build for, and with which nvcc and headers: one answer for both the build backend and CMake.

python cmake/toolkit.py nvcc|gpus|check-stable-abi
"""

import importlib.metadata
import os
import pathlib
import re
import shlex
import shutil
import subprocess
import sys
import tempfile

OLDEST_NVCC = (12, 3)
OLDEST_JAXLIB = "0.10.2"

# A library runs on the JAX whose FFI headers built it, and on every later one. So each Python takes the
# oldest supported jaxlib that has a wheel for it.
HEADERS = [
    "nvidia-cutlass==4.2.0.0",
    f"jaxlib=={OLDEST_JAXLIB}; python_version < '3.15'",
    "jaxlib==0.11.1; python_version == '3.15'",
    "jaxlib; python_version > '3.15'",
]

# CUDA 12's wheels have no nvcc, and CUDA 13 needs this driver.
WHEELS_DRIVER = 580


class NoCompiler(Exception):
    """Says why there is no nvcc to use, and what to do."""


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


def _version(pattern: str, *command: str) -> tuple[int, ...]:
    """The pattern's groups in the command's output, or () if there is no such program."""
    match = re.search(pattern, _output(*command))
    return tuple(map(int, match.groups())) if match else ()


def _query_gpus(field: str) -> list[tuple[int, int]]:
    """A version number of each visible GPU."""
    text = _output("nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader")
    return [(int(major), int(minor)) for major, minor in re.findall(r"^(\d+)\.(\d+)", text, re.MULTILINE)]


def visible_gpus() -> list[int]:
    """Their compute capabilities, as 86 for 8.6."""
    return sorted({10 * major + minor for major, minor in _query_gpus("compute_cap")})


def _host_compiler() -> str:
    """The one that nvcc runs under CMake."""
    return os.environ.get("CUDAHOSTCXX") or os.environ.get("NVCC_CCBIN") or "gcc"


def wheels() -> str:
    """The oldest nvcc that compiles here, since a later one's PTX needs a later driver."""
    if _version(r"#define __GNUC__ (\d+)", _host_compiler(), "-dM", "-E", "-xc", os.devnull) >= (16,):
        release = "13.4"  # Earlier ones refuse this GCC.
    elif _version(r"glibc (\d+)\.(\d+)", "getconf", "GNU_LIBC_VERSION") >= (2, 42):
        release = "13.2"  # Earlier ones declare an rsqrt that clashes with this glibc's.
    else:
        release = "13.0"
    return f"cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]=={release}.*"


def _fault(nvcc: str) -> str | None:
    """Why this program, a name or a path, cannot build the kernels, as a sentence."""
    path = shutil.which(nvcc)
    if not path or _version(r"release (\d+)\.(\d+)", path, "--version") < OLDEST_NVCC:
        return f"`{nvcc}` is missing or older than 12.3."
    flags = [f"-ccbin={_host_compiler()}", *shlex.split(os.environ.get("CUDAFLAGS", ""))]
    with tempfile.TemporaryDirectory() as folder:
        source = pathlib.Path(folder, "empty.cu")
        source.write_text("__global__ void empty() {}\n")
        command = [path, *flags, "-std=c++20", "-c", str(source), "-o", f"{source}.o"]
        run = subprocess.run(command, capture_output=True, text=True)
    if run.returncode == 0:
        return None
    return f"{path} cannot compile an empty kernel with this system's compiler and headers:\n{run.stderr}"


def _system_nvcc() -> str:
    return os.environ.get("CUDACXX") or "nvcc"


def _why_no_wheels() -> str | None:
    """Why NVIDIA's wheels cannot stand in for the system's nvcc."""
    if named := os.environ.get("CUDACXX"):
        return f"CUDACXX is {named!r}; expected the path of nvcc 12.3 or later that works here."
    if (system := _output("uname").strip()) != "Linux":
        return f"The kernels need Linux, and this is {system or sys.platform}."
    for driver, _ in _query_gpus("driver_version"):
        if driver < WHEELS_DRIVER:
            return (
                f"NVIDIA's wheels have an nvcc only for CUDA 13, which needs driver {WHEELS_DRIVER}, and "
                f"this driver is {driver}. Update the driver, or put a working nvcc of CUDA 12 on the PATH."
            )
    return None


def _wheel_nvcc() -> str | None:
    try:
        importlib.metadata.distribution("nvidia-cuda-cccl")  # JAX's CUDA build can bring nvcc without these.
        wheel = importlib.metadata.distribution("nvidia-cuda-nvcc")
    except importlib.metadata.PackageNotFoundError:
        return None
    nvcc = pathlib.Path(str(wheel.locate_file("nvidia/cu13/bin/nvcc")))
    return str(nvcc) if nvcc.exists() else None


def requirements(archs: str) -> list[str]:
    """What a build with this JAX_FLASHATTN_CUDA_ARCHS must fetch: nothing if it will compile no kernel."""
    gpus = visible_gpus()
    if archs == "none" or (archs == "auto" and gpus and max(gpus) < 80):
        return []
    if not _fault(_system_nvcc()):
        return HEADERS
    if (archs == "auto" and not gpus) or _why_no_wheels():
        return []  # CMake will say why.
    return [*HEADERS, wheels()]


def find_nvcc() -> str:
    fault = _fault(_system_nvcc())
    if not fault:
        return str(shutil.which(_system_nvcc()))
    if reason := _why_no_wheels():
        raise NoCompiler(f"{fault} {reason}")
    if not (nvcc := _wheel_nvcc()):
        raise NoCompiler(
            f"{fault} NVIDIA's wheels are not installed. "
            f"A build without isolation needs `pip install '{wheels()}'` first."
        )
    if fault := _fault(nvcc):
        raise NoCompiler(
            f"{fault} Name a later nvcc in CUDACXX or an earlier GCC in CUDAHOSTCXX. "
            f"A build without isolation needs `pip install '{wheels()}'`."
        )
    return nvcc


def check_stable_abi() -> None:
    """A stable-ABI wheel meets every supported JAX, so it needs the oldest one's headers."""
    if (jaxlib := importlib.metadata.version("jaxlib")) != OLDEST_JAXLIB:
        sys.exit(
            f"A stable-ABI wheel would be built on the headers of jaxlib {jaxlib}, which an older JAX cannot "
            f"load; expected {OLDEST_JAXLIB}. Build it with Python 3.12, 3.13 or 3.14."
        )


if __name__ == "__main__":
    try:
        match sys.argv[1]:
            case "nvcc":
                print(find_nvcc())
            case "gpus":
                print(*visible_gpus(), sep=";")
            case "check-stable-abi":
                check_stable_abi()
    except NoCompiler as error:
        sys.exit(str(error))
