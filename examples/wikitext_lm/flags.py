"""The command lines of training and evaluation."""

import argparse
import dataclasses
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from jax_flashattn.models import ModelConfig

from .corpus import SPLITS
from .errors import UserError
from .tokenizer import GPT2

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jax_flashattn")


class _Help(argparse.HelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        has_default = action.nargs != 0 and action.default is not None
        return f"{action.help} (default: %(default)s)" if has_default else action.help or ""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help).")


def _at_least(kind: type, low: float) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if not low <= kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"got {text}, expected at least {low}")
        if kind is int and int(text) >= 2**63:
            raise argparse.ArgumentTypeError(f"got {text}, expected less than 2**63")
        return kind(text)

    parse.__name__ = kind.__name__  # For argparse's "invalid int value".
    return parse


def _location(text: str) -> str:
    """A path, or a name on the hub. `Path` would take gs://bucket for a local folder named "gs:"."""
    if re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+:/", text):
        raise argparse.ArgumentTypeError(f"got the URL {text}, expected a path on a mounted file system")
    return os.path.expanduser(text)


def _path(text: str) -> Path:
    return Path(_location(text)).absolute()


_POSITIVE, _COUNT, _LENGTH, _REAL = (
    _at_least(int, 1),
    _at_least(int, 0),
    _at_least(int, 2),
    _at_least(float, 0),
)
_SWITCH = argparse.BooleanOptionalAction


def _shared_parser(config_class: type[ModelConfig], description: str, model_title: str) -> _Parser:
    parser = _Parser(description=description, formatter_class=_Help, allow_abbrev=False)

    add = parser.add_argument_group("data").add_argument
    add("--data_dir", type=_path, help="wiki.*.raw, wiki.*.tokens or parquet files, instead of the hub's")
    add("--demo", action="store_true", help="a small model on prose that comes with Python; no network")
    add("--tokenized_cache", type=_path, default=CACHE / "tokens", help="folder that keeps tokenised text")

    group = parser.add_argument_group("computation (chosen from the device unless given)")
    add = group.add_mutually_exclusive_group().add_argument
    add("--bf16", dest="dtype", action="store_const", const="bfloat16", help="compute in bfloat16")
    add("--fp16", dest="dtype", action="store_const", const="float16", help="float16, with loss scaling")
    add("--fp32", dest="dtype", action="store_const", const="float32", help="float32, at full precision")
    add = group.add_argument
    add("--implementation", choices=["cutlass", "xla", "cudnn"], help="of every operator that has it")
    add("--attention_implementation", choices=["cutlass", "xla", "cudnn"], help="of attention alone")
    add("--expert_implementation", choices=["cutlass", "xla"], help="of the experts' products alone")
    add("--kda_implementation", choices=["cutlass", "xla"], help="of KDA alone")

    add = parser.add_argument_group(model_title).add_argument
    for field in dataclasses.fields(config_class):
        how: dict[str, Any] = (
            {"action": _SWITCH} if isinstance(field.default, bool) else {"type": type(field.default)}
        )
        add(f"--{field.name}", **how, help=f"{field.metadata['doc']} (config's default: {field.default})")
    return parser


def training_parser(config_class: type[ModelConfig]) -> argparse.ArgumentParser:
    parser = _shared_parser(
        config_class,
        f"Train a {config_class.model_type} language model on WikiText.",
        "model (vocab_size follows the tokenizer, and max_position_embeddings --seq_len, unless given)",
    )
    add = parser.add_argument_group("batches").add_argument
    add(
        "--tokenizer",
        type=_location,
        default=GPT2,
        help="a name on the hub, a tokenizer.json, its folder, or 'bytes'",
    )
    add("--seq_len", type=_LENGTH, help="tokens in a row (default: max_position_embeddings)")
    add("--batch_size", type=_POSITIVE, default=8, help="rows in one pass through the model")
    add("--gradient_accumulation_steps", type=_POSITIVE, default=1, help="passes in one step")
    add("--pack_articles", action=_SWITCH, default=False, help="keep attention inside each article")
    add("--seed", type=_COUNT, default=0, help="of the initial weights, the batches and dropout")

    add = parser.add_argument_group("optimiser (AdamW)").add_argument
    add("--max_steps", type=_POSITIVE, default=2000, help="steps to train for")
    add("--learning_rate", type=_REAL, default=1e-3, help="at its peak; a cosine takes it down to a tenth")
    add("--warmup_steps", type=_COUNT, help="steps of linear warm-up (default: a twentieth of --max_steps)")
    add("--weight_decay", type=_REAL, default=0.1, help="of kernels and embeddings")
    add("--max_grad_norm", type=_REAL, default=1.0, help="clip the gradient to this norm; 0 does not clip")
    add("--remat", action=_SWITCH, default=False, help="compute each block twice, to save memory")

    add = parser.add_argument_group("devices (a mesh of data x experts x sequence)").add_argument
    add("--data_parallel", type=_POSITIVE, help="splits rows (default: all devices that --batch_size fits)")
    add("--expert_parallel", type=_POSITIVE, default=1, help="splits the experts, and the rows further")
    add("--sequence_parallel", type=_POSITIVE, default=1, help="splits each row, with ring attention")
    add("--distributed", action="store_true", help="be one of the processes that Slurm or MPI started")
    add("--coordinator_address", metavar="HOST:PORT", help="of process 0, to start processes by hand")
    add("--num_processes", type=_POSITIVE, help="with --coordinator_address")
    add("--process_id", type=_COUNT, help="with --coordinator_address")

    add = parser.add_argument_group("run").add_argument
    add(
        "--output_dir", type=_path, help="where the run is kept (default: runs/VARIANT, or runs/VARIANT-demo)"
    )
    add("--overwrite_output_dir", action="store_true", help="replace the run that --output_dir holds")
    add("--logging_steps", type=_POSITIVE, default=10, help="steps between lines of metrics")
    add("--eval_steps", type=_COUNT, default=250, help="steps between validations; 0 for none")
    add("--max_windows", type=_POSITIVE, help="validate on the first so many windows only")
    add("--save_steps", type=_COUNT, default=500, help="steps between checkpoints; 0 for none")
    add("--save_total_limit", type=_POSITIVE, default=2, help="checkpoints to keep")
    add(
        "--resume_from_checkpoint",
        type=_location,
        nargs="?",
        const="latest",
        metavar="FOLDER",
        help="go on from this checkpoint or run, or from the latest in --output_dir, with that run's flags",
    )
    add(
        "--preflight_compile",
        action=_SWITCH,
        default=False,
        help="compile everything before the first step, through JAX's persistent cache",
    )
    return parser


def evaluation_parser(config_class: type[ModelConfig]) -> argparse.ArgumentParser:
    parser = _shared_parser(
        config_class,
        f"Measure the perplexity of a {config_class.model_type} language model on WikiText.",
        "ablations (each replaces a field of the saved config)",
    )
    add = parser.add_argument_group("evaluation").add_argument
    add(
        "--model",
        type=_location,
        help="a saved model's folder, or a name on the hub (default: training's --output_dir)",
    )
    add("--tokenizer", type=_location, help="as in training (default: the model's own)")
    add("--split", choices=[*SPLITS, "valid"], default="test", help="the text to score")
    add("--seq_len", type=_LENGTH, help="tokens in a window (default: max_position_embeddings)")
    add("--stride", type=_POSITIVE, help="tokens between the starts of windows (default: --seq_len)")
    add("--max_windows", type=_POSITIVE, help="score the first so many windows only")
    add("--batch_size", type=_POSITIVE, default=4, help="windows in one pass through the model")

    add = parser.add_argument_group("generation").add_argument
    add("--generate", action="store_true", help="continue --prompt before scoring")
    add("--prompt", default=" The history of", help="the text to continue")
    add("--max_new_tokens", type=_POSITIVE, default=64, help="tokens to add")
    add("--temperature", type=_REAL, default=0.0, help="of sampling; 0 takes the likeliest token")
    add("--seed", type=_COUNT, default=0, help="of sampling")
    return parser


def adopt(parser: argparse.ArgumentParser, stored: dict[str, Any]) -> None:
    """Makes a run's stored flags the defaults. Raises ValueError if no command line could have given one."""
    for name, value in stored.items():
        actions = [action for action in parser._actions if action.dest == name]
        if actions and not any(_can_give(action, value) for action in actions):
            raise ValueError(f"the flag {name} cannot be {value!r}")
    parser.set_defaults(**stored)


def _can_give(action: argparse.Action, value: Any) -> bool:
    if value is None:
        return action.default is None
    if action.nargs == 0:
        return value == action.const if isinstance(action.const, str) else isinstance(value, bool)
    try:
        parsed = action.type(str(value)) if callable(action.type) else str(value)
    except (ValueError, argparse.ArgumentTypeError):
        return False
    if isinstance(parsed, str | Path) and not isinstance(value, str):
        return False
    return action.choices is None or parsed in action.choices


def config_flags(config_class: type[ModelConfig], args: argparse.Namespace) -> dict[str, Any]:
    """The config fields that were given."""
    values = {field.name: getattr(args, field.name) for field in dataclasses.fields(config_class)}
    return {name: value for name, value in values.items() if value is not None}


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
