"""What `implementation` means, and the reasons, common to all operators, why kernels cannot serve a call."""

import functools
import warnings
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax

from . import extension

Implementation = Literal["cutlass", "xla"] | None


class Obstacle(NamedTuple):
    """Why the kernels cannot serve a call, and what would let them. Neither ends in a full stop."""

    reason: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.reason}. {self.remedy}."


NOT_CUDA = Obstacle(
    "the call is compiled for a device that is not an NVIDIA GPU",
    "Run it on an Ampere or later GPU, with JAX's CUDA build",
)


def check_implementation(implementation: object, allowed: Sequence[str] = ("cutlass", "xla")) -> None:
    if implementation is not None and not (isinstance(implementation, str) and implementation in allowed):
        choices = ", ".join(map(repr, allowed))
        raise ValueError(f"implementation is {implementation!r}; expected None or one of {choices}")


def cuda_devices() -> list[jax.Device]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


class Gpu(NamedTuple):
    """What a planner knows of a GPU, and the name that a `Tuning` knows it by."""

    kind: str
    capability: int  # as 86 for 8.6
    multiprocessors: int

    @property
    def name(self) -> str:
        return f"{self.kind} with {self.multiprocessors} SMs"

    def __str__(self) -> str:
        return f"the {self.kind} has compute capability {self.capability / 10}"


def gpus() -> list[Gpu]:
    """Each kind of GPU in this machine."""
    found = (
        Gpu(x.device_kind, int(x.compute_capability.replace(".", "")), x.core_count) for x in cuda_devices()
    )
    return list(dict.fromkeys(found))


def cuda_release(version: int) -> str:
    """As "13.2" for 13020."""
    return f"{version // 1000}.{version % 1000 // 10}"


def _has_machine_code(gpu: Gpu) -> bool:
    """Machine code also runs on later GPUs of the same major version."""
    return any(
        arch // 10 == gpu.capability // 10 and arch <= gpu.capability for arch in extension.cuda.machine_code
    )


def _driver_obstacle(gpu: Gpu) -> Obstacle | None:
    """A driver runs machine code from any CUDA of its major version, but no PTX from a later CUDA."""
    if extension.cuda is None or not (driver := extension.cuda.driver_version()):
        return None
    built = extension.cuda.version
    mismatch = (
        f"the kernels were built with CUDA {cuda_release(built)}, "
        f"and the driver supports only CUDA {cuda_release(driver)}"
    )
    rebuild = f"in the source folder run {_rebuild_command()}"
    if driver // 1000 < built // 1000:
        return Obstacle(
            mismatch,
            f"Update the driver to one for CUDA {built // 1000}, "
            f"or put CUDA {driver // 1000}'s nvcc on the PATH and {rebuild}",
        )
    if driver < built and not _has_machine_code(gpu):
        return Obstacle(
            f"{gpu}, for which this build has only PTX; {mismatch}",
            f"Update the driver, or {rebuild}",
        )
    return None


def device_obstacle() -> Obstacle | None:
    """Why this machine's GPUs or their driver can run none of the kernels."""
    for gpu in gpus():
        if extension.module and not extension.module.has_kernels_for(gpu.capability):
            return Obstacle(str(gpu), "The kernels need 8.0 (Ampere) or later")
        if obstacle := _driver_obstacle(gpu):
            return obstacle
    return None


def _rebuild_command() -> str:
    capabilities = sorted({gpu.capability for gpu in gpus()}) or [80, 90]
    archs = ",".join("90a" if capability == 90 else str(capability) for capability in capabilities)
    return f"`JAX_FLASHATTN_CUDA_ARCHS={archs} pip install --force-reinstall --no-deps --no-cache-dir .`"


def missing_kernel(kernel: str, gpu: Gpu, is_built_for_hopper: bool) -> Obstacle:
    """Why this build has no plan for a call on `gpu`, where the rule would choose `kernel`."""
    rebuild = f"In the source folder, run {_rebuild_command()}"
    if not extension.kernels:
        return Obstacle("the package was built without kernels", rebuild)
    if is_built_for_hopper:
        return Obstacle(f"{gpu}, and the kernels were built for Hopper only", rebuild)
    return Obstacle(
        f"the kernel {kernel} is not in this build",
        f"{rebuild}, without JAX_FLASHATTN_OPERATORS, JAX_FLASHATTN_DTYPES and JAX_FLASHATTN_HEAD_DIMS",
    )


def refusal(function: str, obstacle: Obstacle) -> ValueError:
    return ValueError(
        f"{function}: implementation='cutlass' cannot serve this call: {obstacle} "
        "With implementation=None or 'xla', the portable path serves it."
    )


@functools.cache
def warn_once(function: str, obstacle: Obstacle) -> None:
    warnings.warn(
        f"jax_flashattn.{function} takes the slower portable path: {obstacle} "
        "Pass implementation='xla' to choose that path without this warning.",
        stacklevel=2,
    )


@functools.cache
def suggest_cudnn_once(gpu: Gpu) -> None:
    warnings.warn(
        f"jax_flashattn.dot_product_attention runs kernels written for Ampere: {gpu}, where cuDNN is likely "
        "faster. Pass implementation='cudnn' if it has the options that you use.",
        stacklevel=2,
    )
