"""`python -m jax_flashattn`: what was built, which device is here, and which path a call takes."""

import collections
import importlib.metadata
import pathlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from . import _core
from ._core import dispatch, extension
from ._ops.attention import cuda as attention
from ._ops.grouped_gemm import cuda as grouped
from ._ops.kda import cuda as kda


def _version() -> str:
    try:
        return importlib.metadata.version("jax-flashattn")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _kernels() -> Iterator[str]:
    variants = collections.defaultdict(list)
    for name in sorted(extension.kernels):
        prefix, _, variant = name.rpartition("/")
        variants[prefix].append(variant)
    for prefix, names in variants.items():
        yield f"{prefix}: {', '.join(names)}"
    if not variants:
        yield "none"


def _cuda() -> Iterator[str]:
    if extension.cuda is None:
        yield "not in this build"
        return
    machine_code = ", ".join(f"sm_{arch}" for arch in extension.cuda.machine_code) or "no GPU"
    yield f"built with {dispatch.cuda_release(extension.cuda.version)}, with machine code for {machine_code}"
    driver = extension.cuda.driver_version()
    yield f"the driver supports {dispatch.cuda_release(driver)}" if driver else "no driver"


def _devices() -> Iterator[str]:
    def describe(device: jax.Device) -> str:
        capability = (
            f", compute capability {device.compute_capability}" if device in dispatch.cuda_devices() else ""
        )
        return device.device_kind + capability

    for description, count in collections.Counter(map(describe, jax.local_devices())).items():
        yield f"{count} x {description}"


def _path(obstacle: _core.Obstacle | None, operation: str, variant: str) -> str:
    if obstacle:
        return f"xla (portable), because {obstacle}"
    families = {str(dispatch.best_family(operation, variant, device)) for device in dispatch.cuda_devices()}
    return f"cutlass ({', '.join(sorted(families))})"


def _calls() -> Iterator[tuple[str, str]]:
    for dtype in map(jnp.dtype, ("bfloat16", "float16", "float32")):
        for dim in attention.HEAD_DIMS:
            arrays = dict.fromkeys(("query", "value"), ShapedArray((1, 1, 1, dim), dtype))
            obstacle = attention.obstacle("forward", arrays) or attention.obstacle("backward", arrays)
            path = _path(obstacle, "attention_forward", f"{dtype}/d{dim}")
            yield f"dot_product_attention, {dtype}, head dimension up to {dim}", path
        obstacle = grouped.obstacle({"lhs": ShapedArray((1, 1), dtype)}, out_dtype=dtype)
        yield f"grouped_matmul, {dtype}", _path(obstacle, "grouped_gemm", f"{dtype}/product")
        for dim in kda.HEAD_DIMS:
            arrays = dict.fromkeys(("q", "v"), ShapedArray((1, 1, dim), dtype))
            obstacle = kda.obstacle("forward", arrays) or kda.obstacle("backward", arrays)
            path = _path(obstacle, "kda_forward", f"{dtype}/d{dim}")
            yield f"chunk_kda, {dtype}, head dimension up to {dim}", path


def _paths() -> Iterator[str]:
    on_cuda = jax.local_devices()[0] in dispatch.cuda_devices()
    if obstacle := dispatch.device_obstacle() if on_cuda else dispatch.NOT_CUDA:
        yield f"every call: xla (portable), because {obstacle}"
        return
    for call, path in _calls():
        yield f"{call}: {path}"


def main() -> None:
    print(f"jax_flashattn {_version()} in {pathlib.Path(__file__).parent}, on JAX {jax.__version__}")
    sections = {"Kernels": _kernels(), "CUDA": _cuda(), "Devices": _devices(), "Default path": _paths()}
    for title, lines in sections.items():
        print(f"{title}:", *lines, sep="\n  ")


if __name__ == "__main__":
    main()
