"""Saved models, in the hub's layout: `config.json`, `model.safetensors` and `tokenizer.json`."""

import dataclasses
import itertools
import json
import os
import re
from pathlib import Path
from typing import Any

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import nnx
from jax.typing import DTypeLike

from ._config import ModelConfig, variants
from ._language_model import LanguageModel
from ._layers import Implementation

FORMAT_VERSION = 1

Source = str | os.PathLike[str]

_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+:/")  # With one slash, as `Path` leaves it.
_FLOAT_TYPES = ("F16", "BF16", "F32", "F64")  # Narrower types mean nothing without their scales.


def save_model(model: LanguageModel, folder: Source, *, tokenizer_json: str | None = None) -> None:
    """Writes `model` into `folder`. Each file is replaced whole or not at all, the config last."""
    if _URL.match(os.fspath(folder)):
        raise ValueError(f"folder is the URL {folder}; expected a path on a mounted file system.")
    config = model.config
    weights = config._export_weights({name: np.asarray(x) for name, x in model.weights().items()})
    stored = {"model_type": config.model_type, "format_version": FORMAT_VERSION, **config._to_stored()}

    Path(folder).mkdir(parents=True, exist_ok=True)

    def write(name: str, content: bytes) -> None:
        partial = Path(folder, name + ".partial")
        try:
            partial.write_bytes(content)
            partial.replace(Path(folder, name))
        finally:
            partial.unlink(missing_ok=True)

    # safetensors copies memory as it lies. "pt" tells the hub's libraries that the layout is PyTorch's.
    weights = {name: np.ascontiguousarray(x) for name, x in weights.items()}
    write("model.safetensors", safetensors.numpy.save(weights, {"format": "pt"}))
    if tokenizer_json is not None:
        write("tokenizer.json", tokenizer_json.encode())
    write("config.json", (json.dumps(stored, indent=2) + "\n").encode())


def load_model(
    source: Source,
    *,
    dtype: DTypeLike = jnp.float32,
    implementation: Implementation = None,
    remat: bool = False,
    **overrides: Any,
) -> LanguageModel:
    """Loads a folder, or a model on the hub by name, as the variant that its `model_type` names.

    `overrides` replace config fields and must leave the weights' shapes as they are. The other arguments are
    `LanguageModel`'s.

    Raises:
        FileNotFoundError: A file is not there, or cannot be downloaded.
        ValueError: A file is damaged or of an unknown kind, or the weights do not fit the config.
    """
    config = _read_config(find_model_file(source, "config.json"))
    if unknown := set(overrides) - {spec.name for spec in dataclasses.fields(config)}:
        raise ValueError(
            f"{source} is a {config.model_type} model, which has no {', '.join(sorted(unknown))}."
        )
    config = dataclasses.replace(config, **overrides)
    path = find_model_file(source, "model.safetensors")
    weights = _read_weights(path, config)
    model = nnx.eval_shape(
        lambda: LanguageModel(
            config, dtype=dtype, implementation=implementation, remat=remat, rngs=nnx.Rngs(0)
        )
    )
    _check_shapes(path, weights, model.weights())
    return model.with_weights({name: jnp.asarray(x, jnp.float32) for name, x in weights.items()})


def find_model_file(source: Source, name: str) -> Path:
    """The file `name` of a model: in the folder `source`, or else from the hub's model of that name."""
    if Path(source).is_dir():
        if not Path(source, name).is_file():
            raise FileNotFoundError(f"{source} has no {name}.")
        return Path(source, name)
    if _URL.match(os.fspath(source)):
        raise FileNotFoundError(f"{source} is a URL; expected a folder, or a model's name on the hub.")
    if not isinstance(source, str) or Path(source).is_absolute() or Path(source).exists():
        raise FileNotFoundError(f"{source} is not a folder.")
    try:
        return Path(huggingface_hub.hf_hub_download(source, name))
    except Exception as error:  # The hub's client lets the errors of its HTTP library through.
        raise FileNotFoundError(
            f"{source} is not a folder, and its {name} could not be downloaded from the Hugging Face hub "
            f"({type(error).__name__})."
        ) from error


def _read_config(path: Path) -> ModelConfig:
    try:
        stored = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is cut off or damaged: {error}") from error
    model_type = stored.pop("model_type", None) if isinstance(stored, dict) else None
    if model_type not in list(variants()):
        raise ValueError(f"{path}: model_type is {model_type!r}; expected one of {', '.join(variants())}.")
    version = stored.pop("format_version", FORMAT_VERSION)  # The hub's own models have none.
    if type(version) is int and version > FORMAT_VERSION:
        raise ValueError(
            f"{path}: format_version is {version}; expected at most {FORMAT_VERSION}. Upgrade jax-flashattn."
        )
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{path}: format_version is {version!r}; expected a positive integer, such as {FORMAT_VERSION}."
        )
    try:
        return variants()[model_type]._from_stored(stored)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _read_weights(path: Path, config: ModelConfig) -> dict[str, np.ndarray]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            names = list(itertools.filterfalse(config._ignores_stored, file.keys()))
            for name in names:
                if (kind := file.get_slice(name).get_dtype()) not in _FLOAT_TYPES:
                    raise ValueError(
                        f"{name} has the type {kind}; expected one of {', '.join(_FLOAT_TYPES)}."
                    )
            stored = {name: file.get_tensor(name) for name in names}
        weights = config._import_weights(stored)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is cut off or damaged: {error}") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    # Checked before the model is built, which takes time for each block that the config claims.
    blocks = len({name.split(".")[1] for name in weights if name.startswith("blocks.")})
    if blocks < config.num_hidden_layers:
        raise ValueError(
            f"{path}: num_hidden_layers is {config.num_hidden_layers}; expected {blocks}, the blocks stored."
        )
    return weights


def _check_shapes(path: Path, weights: dict[str, np.ndarray], expected: dict[str, Any]) -> None:
    for name in sorted(weights.keys() | expected.keys()):
        if name not in expected:
            raise ValueError(f"{path}: {name} has no place in a model of this config.")
        if name not in weights or weights[name].shape != expected[name].shape:
            found = f"has shape {weights[name].shape}" if name in weights else "is missing"
            raise ValueError(f"{path}: {name} {found}; the config expects {expected[name].shape}.")
