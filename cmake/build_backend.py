"""scikit-build-core's backend, which also asks for what only the kernels need: headers, and perhaps nvcc."""

import os
from typing import Any

import toolkit
from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

Settings = dict[str, Any] | None


def _cuda_requirements(settings: Settings) -> list[str]:
    name = "JAX_FLASHATTN_CUDA_ARCHS"
    return toolkit.requirements(
        (settings or {}).get(f"cmake.define.{name}") or os.environ.get(name) or "auto"
    )


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + _cuda_requirements(config_settings)


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + _cuda_requirements(config_settings)
