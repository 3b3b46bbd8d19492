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

from . import _hub_config
from ._config import ModelConfig, variants
from ._language_model import LanguageModel
from ._layers import Implementation
from ._rotary import RotaryConfig

FORMAT_VERSION = 1

Source = str | os.PathLike[str]

_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+:/")  # With one slash, as `Path` leaves it.
_FLOAT_TYPES = ("F16", "BF16", "F32", "F64")  # Narrower types mean nothing without their scales.


def save_model(model: LanguageModel, folder: Source, *, tokenizer_json: str | None = None) -> None:
    """Writes `model` into `folder`. Each file is replaced whole or not at all, the config last."""
    if _URL.match(os.fspath(folder)):
        raise ValueError(f"folder is the URL {folder}; expected a path on a mounted file system.")
    config = model.config._for_saving()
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
    param_dtype: DTypeLike = jnp.float32,
    quantization: str | None = None,
    implementation: Implementation = None,
    remat: bool = False,
    **overrides: Any,
) -> LanguageModel:
    """Loads a folder, or a model on the hub by name, as the variant that its `model_type` names.

    The hub's llama, mistral, qwen2 and qwen3 load as `llama`, and its mixtral and qwen3_moe as `moe`.
    `overrides` replace config fields and must leave the weights' shapes as they are. The other arguments are
    `LanguageModel`'s.

    Raises:
        FileNotFoundError: A file is not there, or cannot be downloaded.
        ValueError: A file is damaged or of an unknown kind, the config has a field that cannot be honoured,
            or the weights do not fit the config.
    """
    config = _read_config(find_model_file(source, "config.json"))
    if unknown := set(overrides) - {spec.name for spec in dataclasses.fields(config)}:
        raise ValueError(
            f"{source} is a {config.model_type} model, which has no {', '.join(sorted(unknown))}."
        )
    stored_as: Any = {"hub_type": config.hub_type} if isinstance(config, RotaryConfig) else {}
    config = dataclasses.replace(config, **overrides)
    path, shards = _find_weights(source)
    weights = _read_weights(path, shards, dataclasses.replace(config, **stored_as))
    options: dict[str, Any] = {"dtype": dtype, "param_dtype": param_dtype, "implementation": implementation}
    options |= {"quantization": quantization, "remat": remat}
    model = nnx.eval_shape(lambda: LanguageModel(config, **options, rngs=nnx.Rngs(0)))
    expected = model.weights()
    _check_shapes(path, weights, expected)
    # Each host copy is freed once its weight is on the device.
    return model.with_weights({name: jnp.asarray(weights.pop(name), x.dtype) for name, x in expected.items()})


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


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is cut off or damaged: {error}") from error


def _read_config(path: Path) -> ModelConfig:
    stored = _read_json(path)
    classes = variants() | {name: variants()[kind.variant] for name, kind in _hub_config.TYPES.items()}
    model_type: Any = stored.pop("model_type", None) if isinstance(stored, dict) else None
    if model_type not in list(classes):
        raise ValueError(f"{path}: model_type is {model_type!r}; expected one of {', '.join(classes)}.")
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
        return classes[model_type]._from_stored(model_type, stored)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _find_weights(source: Source) -> tuple[Path, list[Path]]:
    """The file that stands for the weights in messages, and the files that hold them."""
    try:
        path = find_model_file(source, "model.safetensors")
        return path, [path]
    except FileNotFoundError as no_single_file:
        try:
            path = find_model_file(source, "model.safetensors.index.json")
        except FileNotFoundError:
            raise no_single_file from no_single_file.__cause__
    index = _read_json(path)
    places = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(places, dict) or not all(type(x) is str and Path(x).name == x for x in places.values()):
        raise ValueError(f"{path}: expected a weight_map from tensors to the names of files beside it.")
    return path, [find_model_file(source, name) for name in sorted(set(places.values()))]


def _read_tensors(path: Path, config: ModelConfig) -> dict[str, np.ndarray]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            names = list(itertools.filterfalse(config._ignores_stored, file.keys()))
            for name in names:
                if (kind := file.get_slice(name).get_dtype()) not in _FLOAT_TYPES:
                    raise ValueError(
                        f"{path}: {name} has the type {kind}; expected one of {', '.join(_FLOAT_TYPES)}."
                    )
            return {name: file.get_tensor(name) for name in names}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is cut off or damaged: {error}") from error


def _read_weights(path: Path, shards: list[Path], config: ModelConfig) -> dict[str, np.ndarray]:
    stored: dict[str, np.ndarray] = {}
    for shard in shards:
        for name, tensor in _read_tensors(shard, config).items():
            if stored.setdefault(name, tensor) is not tensor:
                raise ValueError(f"{shard}: {name} is in an earlier shard too; expected each tensor once.")
    try:
        weights = config._import_weights(stored)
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
