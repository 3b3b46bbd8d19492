"""`python -m jax_flashattn`: what was built, which device is here, and which path a call takes."""

import collections
import pathlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from . import __version__, chunk_kda, dot_product_attention, explain, grouped_matmul
from ._core import dispatch, extension


def _kernels() -> Iterator[str]:
    tables = collections.Counter("/".join(name.split("/")[:3]) for name in sorted(extension.kernels))
    for table, count in tables.items():
        yield f"{table}: {count} of {sum(name.startswith(f'{table}/') for name in extension.rows)} rows"
    if not tables:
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


def _path(function: Callable[[jax.Array], Any], x: jax.ShapeDtypeStruct) -> str:
    """That of a call and its gradient."""
    records = explain(jax.value_and_grad(lambda x: function(x).sum()), x)
    if obstacle := next((record.obstacle for record in records if record.obstacle), None):
        return f"xla (portable), because {obstacle}"
    families = {str(record.kernel).split("/")[1] for record in records}
    return f"cutlass ({', '.join(sorted(families))})"


def _calls() -> Iterator[tuple[str, str]]:
    for dtype in ("bfloat16", "float16", "float32"):
        for dim in extension.head_dims("attention_forward"):
            path = _path(
                lambda x: dot_product_attention(x, x, x), jax.ShapeDtypeStruct((1, 128, 1, dim), dtype)
            )
            yield f"dot_product_attention, {dtype}, head dimension up to {dim}", path
        path = _path(lambda x: grouped_matmul(x, x[None], np.array([8])), jax.ShapeDtypeStruct((8, 8), dtype))
        yield f"grouped_matmul, {dtype}", path
        for dim in extension.head_dims("kda_forward"):
            path = _path(
                lambda x: chunk_kda(x, x, x, x, x[..., 0])[0], jax.ShapeDtypeStruct((1, 1, 1, dim), dtype)
            )
            yield f"chunk_kda, {dtype}, head dimension up to {dim}", path


def _paths() -> Iterator[str]:
    on_cuda = jax.local_devices()[0] in dispatch.cuda_devices()
    if obstacle := dispatch.device_obstacle() if on_cuda else dispatch.NOT_CUDA:
        yield f"every call: xla (portable), because {obstacle}"
        return
    for call, path in _calls():
        yield f"{call}: {path}"


def main() -> None:
    print(f"jax_flashattn {__version__} in {pathlib.Path(__file__).parent}, on JAX {jax.__version__}")
    sections = {"Kernels": _kernels(), "CUDA": _cuda(), "Devices": _devices(), "Default path": _paths()}
    for title, lines in sections.items():
        print(f"{title}:", *lines, sep="\n  ")


if __name__ == "__main__":
    main()
