"""What `implementation` means, and the reasons, common to all operators, why kernels cannot serve a call."""

import functools
import warnings
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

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


def _capability(device: jax.Device) -> int:
    """As 86 for 8.6."""
    return int(device.compute_capability.replace(".", ""))


def families(device: jax.Device | None) -> tuple[str, ...]:
    """The kernel families that run on a GPU, best first, as `best_kernel` in csrc/ffi/call.h has them.

    None stands for the GPU of another machine, which is taken to fit the build.
    """
    if device is None or _capability(device) == 90:
        return ("sm90", "sm80")
    return ("sm80",) if _capability(device) >= 80 else ()


def best_family(operation: str, variant: str, device: jax.Device | None) -> str | None:
    built = (family for family in families(device) if f"{operation}/{family}/{variant}" in extension.kernels)
    return next(built, None)


def _describe(device: jax.Device) -> str:
    return f"the {device.device_kind} has compute capability {device.compute_capability}"


def cuda_release(version: int) -> str:
    """As "13.2" for 13020."""
    return f"{version // 1000}.{version % 1000 // 10}"


def _has_machine_code(device: jax.Device) -> bool:
    """Machine code also runs on later GPUs of the same major version."""
    capability = _capability(device)
    return any(arch // 10 == capability // 10 and arch <= capability for arch in extension.cuda.machine_code)


def _driver_obstacle(device: jax.Device) -> Obstacle | None:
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
    if driver < built and not _has_machine_code(device):
        return Obstacle(
            f"{_describe(device)}, for which this build has only PTX; {mismatch}",
            f"Update the driver, or {rebuild}",
        )
    return None


def device_obstacle() -> Obstacle | None:
    """Why this machine's GPUs or their driver can run none of the kernels."""
    for device in cuda_devices():
        if not families(device):
            return Obstacle(_describe(device), "The kernels need 8.0 (Ampere) or later")
        if obstacle := _driver_obstacle(device):
            return obstacle
    return None


def dtype_obstacle(dtype: DTypeLike) -> Obstacle | None:
    if jnp.dtype(dtype) in (jnp.bfloat16, jnp.float16):
        return None
    return Obstacle(
        f"the inputs are {jnp.dtype(dtype).name}",
        "Pass bfloat16 or float16; in a Flax module, set dtype=jnp.bfloat16",
    )


def _rebuild_command() -> str:
    capabilities = sorted({_capability(device) for device in cuda_devices()}) or [80, 90]
    archs = ",".join("90a" if capability == 90 else str(capability) for capability in capabilities)
    return f"`JAX_FLASHATTN_CUDA_ARCHS={archs} pip install --force-reinstall --no-deps --no-cache-dir .`"


def missing_kernel(operation: str, variant: str) -> Obstacle | None:
    """Why some GPU here has no kernel named `<operation>/<family>/<variant>`, in any family that it runs.

    This is an operator's last check, so it also warns of a kernel that is there but is not the one to use.
    """
    for device in cuda_devices() or [None]:
        if best_family(operation, variant, device):
            if device is not None and _capability(device) // 10 == 10 and operation.startswith("attention"):
                suggest_cudnn_once(_describe(device))
            continue
        if extension.module is None:
            return Obstacle(extension.NOT_BUILT, extension.HOW_TO_BUILD)
        rebuild = f"In the source folder, run {_rebuild_command()}"
        if not extension.kernels:
            return Obstacle("the package was built without kernels", rebuild)
        if device is not None and best_family(operation, variant, None):
            return Obstacle(f"{_describe(device)}, and the kernels were built for Hopper only", rebuild)
        return Obstacle(
            f"the kernel {operation} ({variant}) is not in this build",
            f"{rebuild}, without JAX_FLASHATTN_OPERATORS, JAX_FLASHATTN_DTYPES and JAX_FLASHATTN_HEAD_DIMS",
        )
    return None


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
def suggest_cudnn_once(gpu: str) -> None:
    warnings.warn(
        f"jax_flashattn.dot_product_attention runs kernels written for Ampere: {gpu}, where cuDNN is likely "
        "faster. Pass implementation='cudnn' if it has the options that you use.",
        stacklevel=2,
    )
