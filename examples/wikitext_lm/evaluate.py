"""Scores a saved model on a split. The last line printed is JSON."""

import argparse
import json
import math
from collections.abc import Sequence

import jax

from jax_flashattn.models import LanguageModel, ModelConfig, generate, load_model

from . import device, flags
from .errors import UserError, as_user_error, exit_on_user_error
from .scoring import Scorer, perplexity
from .token_cache import load_split
from .tokenizer import Tokenizer


def main(config_class: type[ModelConfig], argv: Sequence[str] | None = None) -> None:
    with exit_on_user_error():
        args = flags.evaluation_parser(config_class).parse_args(argv)
        with device.matmul_precision(args):
            print(json.dumps(evaluate(config_class, args)))


def evaluate(config_class: type[ModelConfig], args: argparse.Namespace) -> dict[str, object]:
    source = args.model or flags.default_output_dir(config_class, args.demo)
    if args.demo and not args.model and not source.exists():
        from . import train

        print(f"There is no demo model in {source} yet, so one is trained first.")
        train.main(config_class, ["--demo"])

    overrides = flags.config_flags(config_class, args)
    with as_user_error(ValueError):
        model = load_model(source, **device.model_options(args), **overrides)
    config = model.config
    if type(config) is not config_class:
        raise UserError(
            f"{source} is a {config.model_type} model; use eval_{config.model_type}_wikitext103.py."
        )
    tokenizer = Tokenizer.load(args.tokenizer or source)
    tokenizer.check_fits(config.vocab_size)

    seq_len = args.seq_len or config.max_position_embeddings
    stride = args.stride or seq_len
    if stride > seq_len:
        raise UserError(
            f"--stride is {stride}; expected at most --seq_len, {seq_len}, or text would be skipped."
        )
    split = "validation" if args.split == "valid" else args.split
    tokens = load_split(split, args, tokenizer)
    scorer = Scorer(model, min(args.batch_size, args.max_windows or args.batch_size), seq_len)
    path = device.describe_path(scorer.lowered)
    print(f"data: {tokens.name}, {len(tokens.ids):,} tokens")
    print(f"path: {path}, {device.choose_dtype(args)} on {jax.devices()[0].device_kind}", flush=True)

    if args.generate:
        print(_continue_prompt(model, tokenizer, args), flush=True)
    score = scorer(model.weights(), tokens, stride=stride, max_windows=args.max_windows)
    if not math.isfinite(score.loss):
        raise UserError(f"the loss of {source} is {score.loss}; try --fp32 or --implementation xla.")
    return {
        "loss": score.loss,
        "ppl": perplexity(score.loss),
        "word_ppl": perplexity(score.loss * len(tokens.ids) / tokens.words),
        "targets": score.targets,
        "windows": score.windows,
        "seq_len": seq_len,
        "stride": stride,
        "split": split,
        "data": tokens.name,
        "model": str(source),
        "overrides": overrides,
        "dtype": device.choose_dtype(args),
        "path": path,
    }


def _continue_prompt(model: LanguageModel, tokenizer: Tokenizer, args: argparse.Namespace) -> str:
    [prompt] = tokenizer.encode([args.prompt])
    key = jax.random.key(args.seed)
    with as_user_error(ValueError):
        new = generate(model, prompt[None], args.max_new_tokens, temperature=args.temperature, key=key)
    if new.min() < 0:
        raise UserError(
            "the logits that continue --prompt are not finite; try --fp32 or --implementation xla."
        )
    return tokenizer.decode([*prompt.tolist(), *new[0].tolist()])
