"""Scores a saved model on a split or a file. The last line printed is JSON."""

import json
import math
import time
from collections.abc import Sequence
from pathlib import Path

import jax

from jax_flashattn.models import LanguageModel, ModelConfig, generate

from . import device, flags, saved_model
from .batches import evaluation_windows
from .errors import UserError, as_user_error, exit_on_user_error
from .options import EvaluationOptions, GenerationOptions, default_output_dir, evaluation_parser
from .scoring import Scorer, perplexity
from .token_cache import load_split
from .tokenizer import Tokenizer
from .utilization import Meter, forward_flops


def main(config_class: type[ModelConfig], argv: Sequence[str] | None = None) -> None:
    with exit_on_user_error():
        parsed = evaluation_parser(config_class).parse_args(argv)
        given = flags.config_fields(config_class, parsed)
        options = flags.to_options(EvaluationOptions, parsed, config_fields=given)
        device.check_fp8(config_class, options)
        with device.matmul_precision(options):
            print(json.dumps(evaluate(config_class, options)))


def evaluate(config_class: type[ModelConfig], options: EvaluationOptions) -> dict[str, object]:
    source = options.model or default_output_dir(config_class, options.demo)
    if options.demo and not options.model and not Path(source).exists():
        from . import train

        print(f"There is no demo model in {source} yet, so one is trained first.")
        train.main(config_class, ["--demo"])

    model = saved_model.load(source, config_class, options)
    config = model.config
    tokenizer = Tokenizer.load(options.tokenizer or source, options.eos_token)
    tokenizer.check_fits(config.vocab_size)

    seq_len = options.seq_len or config.max_position_embeddings
    stride = options.stride or seq_len
    if stride > seq_len:
        raise UserError(
            f"--stride is {stride}; expected at most --seq_len, {seq_len}, or text would be skipped."
        )
    split = "validation" if options.split == "valid" or options.validation_file else options.split
    tokens = load_split(split, options, tokenizer)
    # A user's file can be far shorter than a published model's context, and padding costs as much as text.
    width = min(seq_len, len(tokens.ids)) if tokens.of_documents else seq_len
    windows = evaluation_windows(len(tokens.ids), width, stride)[: options.max_windows]
    scorer = Scorer(model, min(options.batch_size, len(windows)), width, packed=tokens.of_documents)
    path = device.describe_path(scorer.lowered)
    print(f"data: {tokens}")
    print(f"path: {path}, {device.describe_computation(options)}", flush=True)

    generation = _continue_prompt(model, tokenizer, options) if options.generate else {}
    scorer.compile()
    started = time.perf_counter()
    score = scorer(model.weights(), tokens, stride=stride, max_windows=options.max_windows)
    speed = score.windows * width / (time.perf_counter() - started)
    if not math.isfinite(score.loss):
        raise UserError(f"the loss of {source} is {score.loss}; try --fp32 or --implementation xla.")
    meter = Meter(forward_flops(model, width), options)
    print(f"scored: {score.windows:,} windows, {meter.describe(speed)}")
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
        "overrides": options.config_fields,
        "dtype": device.choose_dtype(options),
        "path": path,
        **meter.record(round(speed, 1)),
        **generation,
    }


def _continue_prompt(
    model: LanguageModel, tokenizer: Tokenizer, options: GenerationOptions
) -> dict[str, float]:
    """Prints the text, and returns the speed."""
    [prompt] = tokenizer.encode([options.prompt])
    key = jax.random.key(options.seed)
    for _ in ("the call that compiles", "the call that is timed"):
        started = time.perf_counter()
        with as_user_error(ValueError):
            new = generate(
                model, prompt[None], options.max_new_tokens, temperature=options.temperature, key=key
            )
        speed = new.block_until_ready().size / (time.perf_counter() - started)
    if new.min() < 0:
        raise UserError(
            "the logits that continue --prompt are not finite; try --fp32 or --implementation xla."
        )
    print(tokenizer.decode([*prompt.tolist(), *new[0].tolist()]))
    print(f"generated: {new.size} tokens, {speed:,.1f} tokens/s", flush=True)
    return {"generated_tokens_per_second": round(speed, 1)}
