"""What the flags and the device at hand mean for computation, and which code was in fact compiled."""

import contextlib
import re
from pathlib import Path
from typing import Any

import jax

from jax_flashattn.models import ModelConfig

from .errors import UserError, as_user_error
from .options import ComputeOptions

# Several of our handlers share a custom call's name, and are told apart by its attribute `target`.
_OUR_HANDLER = re.compile(r'\btarget = "jfa_(?:\w+/)?(\w+)"')


def choose_dtype(options: ComputeOptions) -> str:
    device = jax.devices()[0]
    if options.dtype:
        return options.dtype
    if device.platform == "cpu":
        return "float32"
    # NVIDIA GPUs before Ampere have no bfloat16.
    return (
        "float16"
        if re.fullmatch(r"[1-7]\.\d", str(getattr(device, "compute_capability", "")))
        else "bfloat16"
    )


def model_options(options: ComputeOptions) -> dict[str, Any]:
    """`LanguageModel`'s arguments for how to compute."""
    shared = None if options.implementation == "cudnn" else options.implementation
    implementation = {
        "attention": options.attention_implementation or options.implementation,
        "grouped_matmul": options.expert_implementation or shared,
        "kda": options.kda_implementation or shared,
    }
    quantization = "fp8" if options.fp8 else None
    return {"dtype": choose_dtype(options), "quantization": quantization, "implementation": implementation}


def check_fp8(config_class: type[ModelConfig], options: ComputeOptions) -> None:
    if options.fp8 and not hasattr(config_class, "num_experts"):
        raise UserError(
            f"--fp8 quantises experts, and a {config_class.model_type} model has none; use a moe model."
        )


def describe_computation(options: ComputeOptions) -> str:
    experts = " with fp8 experts" if options.fp8 else ""
    return f"{choose_dtype(options)}{experts} on {jax.devices()[0].device_kind}"


def matmul_precision(options: ComputeOptions) -> contextlib.AbstractContextManager:
    """Makes float32 mean float32: by default, accelerators round its products' inputs to fewer bits."""
    return jax.default_matmul_precision("highest" if choose_dtype(options) == "float32" else None)


def on_the_host() -> contextlib.AbstractContextManager:
    """Makes new arrays in the host's memory, unless JAX_PLATFORMS leaves the CPU out."""
    try:
        return jax.default_device(jax.local_devices(backend="cpu")[0])
    except RuntimeError:
        return contextlib.nullcontext()


def use_compilation_cache(default_folder: Path) -> None:
    """Call it before anything is compiled: JAX reads these options once."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(default_folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def lower(function: jax.stages.Wrapped, *arguments: Any) -> jax.stages.Lowered:
    """This is where an implementation that cannot serve the model says why."""
    with as_user_error(ValueError, NotImplementedError):
        return function.lower(*arguments)


def describe_path(lowered: jax.stages.Lowered) -> str:
    """Read off the program itself, so that a fallback can never pass for a kernel."""
    text = lowered.as_text()
    ours = sorted(set(_OUR_HANDLER.findall(text)))
    paths = [f"CUTLASS kernels ({', '.join(ours)})"] if ours else []
    if "custom_call @__cudnn" in text:
        paths.append("cuDNN attention")
    return " and ".join(paths) or "portable (XLA)"
