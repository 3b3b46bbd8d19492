"""Loads the extension, says what it holds, and registers its handlers with XLA."""

import importlib
import pathlib
import warnings
from collections.abc import Collection
from typing import Any

import jax

_EXTENSION = "jax_flashattn._extension"

NOT_BUILT = (
    f"jax_flashattn was imported from {pathlib.Path(__file__).parents[1]}, a source folder with no built "
    "extension for this Python, which hides any installed copy"
)
HOW_TO_BUILD = "Run from another folder, or build in place with `pip install -e .`"


def _load_extension() -> Any:
    try:
        return importlib.import_module(_EXTENSION)
    except ModuleNotFoundError as error:
        if error.name != _EXTENSION:
            raise
    warnings.warn(f"{NOT_BUILT}. Only the portable path can serve. {HOW_TO_BUILD}.", stacklevel=2)
    return None


module = _load_extension()
kernels: Collection[str] = module.kernels if module else ()
# What the kernels need of a driver (see csrc/module.cc), or None without kernels.
cuda: Any = getattr(module, "cuda", None)

if module:
    for _target, _capsule in module.handlers.items():
        jax.ffi.register_ffi_target(_target, _capsule, platform="CUDA")
