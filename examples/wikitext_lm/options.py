"""The options of training and evaluation. Each field is a flag, and each small class a section of --help."""

# Ruff cannot tell that `flag` returns a `dataclasses.field`.
# ruff: noqa: RUF009

import argparse
import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from jax_flashattn.models import ModelConfig

from . import flags
from .corpus import SPLITS
from .flags import derived_flag, flag, one_of
from .tokenizer import GPT2

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jax_flashattn")
FINE_TUNING_RATE = 5e-5
FINE_TUNING_LENGTH = 1024  # A published model's whole context can be a hundred times as long.

_COUNT = flags.at_least(int, 0)
_POSITIVE = flags.at_least(int, 1)
_LENGTH = flags.at_least(int, 2)
_REAL = flags.at_least(float, 0)
_PATHS = ("cutlass", "xla")
_ATTENTION_PATHS = (*_PATHS, "cudnn")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataOptions:
    title: ClassVar[str] = "data"

    data_dir: Path | None = flag(
        None, "wiki.*.raw, wiki.*.tokens or parquet files, instead of the hub's", type=flags.path
    )
    validation_file: Path | None = flag(
        None, "plain text, JSON Lines or parquet to score, instead of a split of WikiText", type=flags.path
    )
    eos_token: str | None = flag(None, "ends each document of a file (default: the tokenizer's)")
    demo: bool = flag(False, "a small model on prose that comes with Python; no network", action="store_true")
    tokenized_cache: Path = flag(CACHE / "tokens", "folder that keeps tokenised text", type=flags.path)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FineTuningOptions:
    title: ClassVar[str] = "fine-tuning"

    model: str | None = flag(
        None,
        "start from this saved model's folder, or name on the hub. Its config and tokenizer become the "
        f"defaults, with --learning_rate {FINE_TUNING_RATE} and a --seq_len of at most {FINE_TUNING_LENGTH}",
        type=flags.location,
    )
    train_file: Path | None = flag(
        None, "plain text, or JSON Lines or parquet with a field 'text', instead of WikiText", type=flags.path
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ComputeOptions:
    title: ClassVar[str] = "computation (chosen from the device unless given)"

    dtype: str | None = one_of(
        bf16=("bfloat16", "compute in bfloat16"),
        fp16=("float16", "float16, with loss scaling"),
        fp32=("float32", "float32, at full precision"),
    )
    fp8: bool = flag(False, "run the experts' products in 8 bits; the saved weights do not change type")
    implementation: str | None = flag(None, "of every operator that has it", choices=_ATTENTION_PATHS)
    attention_implementation: str | None = flag(None, "of attention alone", choices=_ATTENTION_PATHS)
    expert_implementation: str | None = flag(None, "of the experts' products alone", choices=_PATHS)
    kda_implementation: str | None = flag(None, "of KDA alone", choices=_PATHS)
    peak_tflops: float | None = flag(
        None, "of one device in 16 bits, for the MFU (default: known for A100, H100 and H200)", type=_REAL
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchOptions:
    title: ClassVar[str] = "batches"

    tokenizer: str = flag(
        GPT2, "a name on the hub, a tokenizer.json, its folder, or 'bytes'", type=flags.location
    )
    seq_len: int = derived_flag("tokens in a row (default: max_position_embeddings)", type=_LENGTH)
    batch_size: int = flag(8, "rows in one pass through the model", type=_POSITIVE)
    gradient_accumulation_steps: int = flag(1, "passes in one step", type=_POSITIVE)
    pack_articles: bool = flag(
        False, "keep attention inside each article or document (default with --train_file)"
    )
    seed: int = flag(0, "of the initial weights, the batches and dropout", type=_COUNT)


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimiserOptions:
    title: ClassVar[str] = "optimiser (AdamW)"

    max_steps: int = flag(2000, "steps to train for", type=_POSITIVE)
    learning_rate: float = flag(1e-3, "at its peak; a cosine takes it down to a tenth", type=_REAL)
    warmup_steps: int = derived_flag(
        "steps of linear warm-up (default: a twentieth of --max_steps)", type=_COUNT
    )
    weight_decay: float = flag(0.1, "of kernels and embeddings", type=_REAL)
    max_grad_norm: float = flag(1.0, "clip the gradient to this norm; 0 does not clip", type=_REAL)
    remat: bool = flag(False, "compute each block twice, to save memory")


@dataclasses.dataclass(frozen=True, kw_only=True)
class MeshOptions:
    title: ClassVar[str] = "devices (a mesh of data x experts x sequence x tensor)"

    data_parallel: int | None = flag(
        None, "splits rows (default: all devices that --batch_size fits)", type=_POSITIVE
    )
    expert_parallel: int = flag(1, "splits the experts, and the rows further", type=_POSITIVE)
    sequence_parallel: int = flag(1, "splits each row, for ring attention and KDA", type=_POSITIVE)
    tensor_parallel: int = flag(1, "splits heads and the widths of MLPs", type=_POSITIVE)
    fsdp: bool = flag(False, "shard weights and optimiser state over the devices of --data_parallel")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunOptions:
    title: ClassVar[str] = "run"

    logging_steps: int = flag(10, "steps between lines of metrics", type=_POSITIVE)
    eval_steps: int = flag(250, "steps between validations; 0 for none", type=_COUNT)
    max_windows: int | None = flag(None, "validate on the first so many windows only", type=_POSITIVE)
    save_steps: int = flag(500, "steps between checkpoints; 0 for none", type=_COUNT)
    save_total_limit: int = flag(2, "checkpoints to keep", type=_POSITIVE)
    preflight_compile: bool = flag(
        False, "compile everything before the first step, through JAX's persistent cache"
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class StartOptions:
    title: ClassVar[str] = "this start (not kept with the run)"

    output_dir: Path = derived_flag(
        "where the run is kept (default: runs/VARIANT, or runs/VARIANT-demo)", type=flags.path
    )
    overwrite_output_dir: bool = flag(False, "replace the run that --output_dir holds", action="store_true")
    resume_from_checkpoint: str | None = flag(
        None,
        "go on from this checkpoint or run, or from the latest in --output_dir, with that run's flags",
        type=flags.location,
        nargs="?",
        const="latest",
        metavar="FOLDER",
    )
    autotune: bool = flag(False, "first time the step's candidate kernels on this GPU, and use the fastest")
    profile: bool = flag(False, "first trace a few steps, and print their time by kind of kernel")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProcessOptions:
    title: ClassVar[str] = "processes (not kept with the run)"

    distributed: bool = flag(False, "be one of the processes that Slurm or MPI started", action="store_true")
    coordinator_address: str | None = flag(
        None, "of process 0, to start processes by hand", metavar="HOST:PORT"
    )
    num_processes: int | None = flag(None, "with --coordinator_address", type=_POSITIVE)
    process_id: int | None = flag(None, "with --coordinator_address", type=_COUNT)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingOptions(
    DataOptions,
    FineTuningOptions,
    ComputeOptions,
    BatchOptions,
    OptimiserOptions,
    MeshOptions,
    RunOptions,
    StartOptions,
    ProcessOptions,
):
    config_fields: Mapping[str, Any]  # Those that were given.

    def kept_flags(self, config: ModelConfig) -> dict[str, Any]:
        """What `run.json` and checkpoints record, and a resumed run takes as its defaults."""
        kept = dataclasses.asdict(config)
        for section in TrainingOptions.__bases__:
            if section not in (StartOptions, ProcessOptions):
                kept |= flags.values_of(section, self)
        return kept


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScoringOptions:
    title: ClassVar[str] = "evaluation"

    model: str | None = flag(
        None,
        "a saved model's folder, or a name on the hub (default: training's --output_dir)",
        type=flags.location,
    )
    tokenizer: str | None = flag(None, "as in training (default: the model's own)", type=flags.location)
    split: str = flag("test", "the text to score", choices=[*SPLITS, "valid"])
    seq_len: int | None = flag(None, "tokens in a window (default: max_position_embeddings)", type=_LENGTH)
    stride: int | None = flag(
        None, "tokens between the starts of windows (default: --seq_len)", type=_POSITIVE
    )
    max_windows: int | None = flag(None, "score the first so many windows only", type=_POSITIVE)
    batch_size: int = flag(4, "windows in one pass through the model", type=_POSITIVE)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    title: ClassVar[str] = "generation"

    generate: bool = flag(False, "continue --prompt before scoring", action="store_true")
    prompt: str = flag(" The history of", "the text to continue")
    max_new_tokens: int = flag(64, "tokens to add", type=_POSITIVE)
    temperature: float = flag(0.0, "of sampling; 0 takes the likeliest token", type=_REAL)
    seed: int = flag(0, "of sampling", type=_COUNT)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluationOptions(DataOptions, ComputeOptions, ScoringOptions, GenerationOptions):
    config_fields: Mapping[str, Any]  # Those that were given.


def training_parser(config_class: type[ModelConfig]) -> argparse.ArgumentParser:
    return flags.make_parser(
        TrainingOptions,
        f"Train a {config_class.model_type} language model on WikiText, or on your own text.",
        config_class,
        "model (vocab_size follows the tokenizer, and max_position_embeddings --seq_len, unless given)",
    )


def evaluation_parser(config_class: type[ModelConfig]) -> argparse.ArgumentParser:
    return flags.make_parser(
        EvaluationOptions,
        f"Measure the perplexity of a {config_class.model_type} language model on WikiText, or on a file.",
        config_class,
        "ablations (each replaces a field of the saved config)",
    )


def default_output_dir(config_class: type[ModelConfig], demo: bool) -> Path:
    return Path("runs", config_class.model_type + ("-demo" if demo else ""))


def demo_defaults(config_class: type[ModelConfig], accelerator: bool) -> dict[str, Any]:
    """Under a minute of training on either kind of device. Heads stay 64 wide, which the kernels serve."""
    width = 256 if accelerator else 128
    model = {
        "hidden_size": width,
        "num_hidden_layers": 4 if accelerator else 2,
        "num_heads": width // 64,
        "num_kv_heads": width // 128,
        "num_experts": 4,
        "expert_hidden_size": width,
        "dropout": 0.1 if accelerator else 0.0,
    }
    fields = {field.name for field in dataclasses.fields(config_class)}
    return {name: value for name, value in model.items() if name in fields} | {
        "tokenizer": "bytes",
        "seq_len": width,
        "batch_size": 16 if accelerator else 8,
        "max_steps": 600 if accelerator else 300,
        "learning_rate": 2e-3,
        "eval_steps": 100,
        "save_steps": 0,
    }
