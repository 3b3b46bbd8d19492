"""Trains a variant from scratch, from a saved model or from a checkpoint. The last line printed is JSON."""

import contextlib
import dataclasses
import functools
import json
import math
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from tqdm import tqdm

from jax_flashattn.models import LanguageModel, ModelConfig, save_model

from . import atomic, checkpoint, device, flags, mesh, profiling, saved_model, tuning
from .batches import TrainingBatches
from .checkpoint import Progress
from .errors import UserError, as_user_error, exit_on_user_error, writing
from .options import (
    CACHE,
    FINE_TUNING_LENGTH,
    FINE_TUNING_RATE,
    ProcessOptions,
    TrainingOptions,
    default_output_dir,
    demo_defaults,
    training_parser,
)
from .run_folder import Resumption, RunFolder, find_resumption
from .scoring import Scorer, perplexity
from .step import Recipe, State, Weights, initial_state, train_step
from .token_cache import load_split
from .tokenizer import BYTES, SETTINGS, Tokenizer
from .utilization import Meter, forward_flops

# With any of these changed, a step's number would no longer say what the weights have been trained on.
_FIXED_FLAGS = ("model", "seed", "seq_len", "batch_size", "gradient_accumulation_steps")


def main(config_class: type[ModelConfig], argv: Sequence[str] | None = None) -> None:
    with exit_on_user_error():
        options, resumption = parse(config_class, argv)
        if options.preflight_compile:
            device.use_compilation_cache(CACHE / "xla")
        with device.matmul_precision(options), mesh.leader_prints():
            print(json.dumps(Trainer(config_class, options, resumption).run()))


def parse(
    config_class: type[ModelConfig], argv: Sequence[str] | None
) -> tuple[TrainingOptions, Resumption | None]:
    """A flag that is not given comes from the resumed run, else from what others imply, else its default."""
    parser = training_parser(config_class)
    given = parser.parse_args(argv)
    mesh.join_processes(flags.to_options(ProcessOptions, given))
    output_dir = given.output_dir or default_output_dir(config_class, given.demo)
    resumption = find_resumption(given.resume_from_checkpoint, output_dir)
    if given.demo and not given.model:
        parser.set_defaults(**demo_defaults(config_class, jax.default_backend() != "cpu"))
        if given.max_position_embeddings:
            parser.set_defaults(seq_len=None)
    if given.model:
        parser.set_defaults(tokenizer=given.model, learning_rate=FINE_TUNING_RATE)
    if given.train_file:
        parser.set_defaults(pack_articles=True)
        if not (given.validation_file or given.data_dir or given.demo):
            parser.set_defaults(eval_steps=0)
    if resumption:
        if (model_type := resumption.progress.model_type) != config_class.model_type:
            raise UserError(f"{resumption.run} is a {model_type} run; use train_{model_type}_wikitext103.py.")
        try:
            flags.adopt(parser, resumption.progress.flags)
        except ValueError as error:
            raise checkpoint.damaged(
                resumption.checkpoint or resumption.run / "run.json", str(error)
            ) from error
    parsed = parser.parse_args(argv)
    # 0 stands for the length that suits --model, whose config has not been read yet.
    context = 0 if parsed.model else parsed.max_position_embeddings or config_class.max_position_embeddings
    options = flags.to_options(
        TrainingOptions,
        parsed,
        config_fields=flags.config_fields(config_class, parsed),
        output_dir=given.output_dir or (resumption.run if resumption else output_dir),
        model=parsed.model and _absolute_if_local(parsed.model),
        tokenizer=BYTES if parsed.tokenizer == BYTES else _absolute_if_local(parsed.tokenizer),
        seq_len=parsed.seq_len or context,
        warmup_steps=parsed.max_steps // 20 if parsed.warmup_steps is None else parsed.warmup_steps,
    )
    _check_sources(options)
    device.check_fp8(config_class, options)
    return options, resumption


def _absolute_if_local(source: str) -> str:
    return str(Path(source).absolute()) if Path(source).exists() else source


def _check_sources(options: TrainingOptions) -> None:
    has_validation = options.validation_file or options.data_dir or options.demo
    if options.train_file and options.eval_steps and not has_validation:
        raise UserError(f"--eval_steps is {options.eval_steps}; expected 0, or a --validation_file.")
    if options.model and Path(options.model).exists():
        model, run = Path(options.model).resolve(), options.output_dir.resolve()
        if model == run or (model.name == "best" and run in (model.parent, model.parent.parent)):
            raise UserError(f"--model {options.model} lies where this run writes; pass another --output_dir.")


def make_config(
    config_class: type[ModelConfig], options: TrainingOptions, tokenizer: Tokenizer
) -> ModelConfig:
    implied: dict[str, Any] = {"vocab_size": tokenizer.vocab_size, "max_position_embeddings": options.seq_len}
    with as_user_error(ValueError):
        return config_class(**{**implied, **options.config_fields})


def _check_config(config: ModelConfig, options: TrainingOptions, tokenizer: Tokenizer) -> None:
    tokenizer.check_fits(config.vocab_size)
    if options.seq_len > (limit := config.max_position_embeddings):
        raise UserError(
            f"--seq_len is {options.seq_len}; expected at most --max_position_embeddings, {limit}."
        )


def make_recipe(options: TrainingOptions) -> Recipe:
    return Recipe(
        options.max_steps,
        options.learning_rate,
        options.warmup_steps,
        options.weight_decay,
        options.max_grad_norm,
        options.seed,
        scale_loss=device.choose_dtype(options) == "float16",
    )


class Trainer:
    """Making one checks all of the input and writes nothing but caches. `run` trains."""

    def __init__(
        self, config_class: type[ModelConfig], options: TrainingOptions, resumption: Resumption | None
    ) -> None:
        self.folder = RunFolder(options, resumption)
        self.tokenizer = Tokenizer.load(options.tokenizer, options.eos_token)
        self.tokenizer_settings = self.tokenizer.settings  # Read now, so that no save can fail over them.
        self.initial_weights: Weights = {}
        if options.model and not (resumption and resumption.checkpoint):
            with device.on_the_host():  # The whole model may not fit one device.
                initial = saved_model.load(options.model, config_class, options)
            config, self.initial_weights = initial.config, initial.weights()
            length = options.seq_len or min(config.max_position_embeddings, FINE_TUNING_LENGTH)
            options = dataclasses.replace(options, seq_len=length)
        else:
            config = make_config(config_class, options, self.tokenizer)
        _check_config(config, options, self.tokenizer)
        self.options, self.resumption = options, resumption
        self.placement = mesh.Placement(mesh.choose_mesh(options, config), fsdp=options.fsdp)

        self.validation_tokens = (
            load_split("validation", options, self.tokenizer) if options.eval_steps else None
        )
        self.tokens = load_split("train", options, self.tokenizer)
        shape = (options.gradient_accumulation_steps, options.batch_size, options.seq_len)
        self.batches = TrainingBatches(
            self.tokens, shape, seed=options.seed, pack_articles=options.pack_articles
        )
        self.tokens_per_step = math.prod(shape)

        kept_flags = options.kept_flags(config)
        self.progress = Progress(config.model_type, kept_flags, self.tokens.digest)
        if resumption and resumption.checkpoint:
            self._check_continues(resumption.progress, config)
            self.progress = dataclasses.replace(resumption.progress, flags=kept_flags)

        how = device.model_options(options)
        self.new_model = lambda seed: LanguageModel(config, **how, remat=options.remat, rngs=nnx.Rngs(seed))
        self.model = nnx.eval_shape(lambda: self.new_model(0))  # The architecture, with shapes for weights.
        self.state_shapes = self.placement.shapes(jax.eval_shape(initial_state, self.model.weights()))
        self.step = functools.partial(train_step, self.model, make_recipe(options))
        self.lowered_step = self._lower_step()
        self.path = device.describe_path(self.lowered_step)
        devices = self.placement.mesh.size if self.placement.mesh else 1
        self.meter = Meter(3 * forward_flops(self.model, options.seq_len), options, devices)

    def _lower_step(self) -> jax.stages.Lowered:
        return self.placement.lower(self.step, self.state_shapes, self.batches[0], updates_first=True)

    @functools.cached_property
    def scorer(self) -> Scorer:
        packed = self.validation_tokens is not None and self.validation_tokens.of_documents
        return Scorer(
            self.model, self.options.batch_size, self.options.seq_len, self.placement, packed=packed
        )

    def run(self) -> dict[str, object]:
        options, progress = self.options, self.progress
        parameters = sum(weight.size for weight in self.model.weights().values())
        epochs = options.max_steps * self.tokens_per_step / len(self.tokens.ids)
        origin = f", from {options.model}" if options.model else ""
        print(f"model: {progress.model_type}, {parameters:,} parameters{origin}")
        print(f"data: {self.tokens}, {epochs:.2f} epochs")
        if jax.device_count() > 1:
            print(f"mesh: {self.placement}")
        if jax.process_count() > 1:
            print(f"processes: {jax.process_count()}, this one with {jax.local_device_count()} devices")
        print(f"path: {self.path}, {device.describe_computation(options)}", flush=True)
        with self.folder.lock():
            if options.autotune:
                self.lowered_step = self._lower_tuned_step()
            if options.profile:
                self._profile()
            state = self._starting_state()
            step = self._preflight() if options.preflight_compile else self.lowered_step.compile()
            with writing(self.folder.path):
                self._rewind(state)
                try:
                    self._save_model(self._train(step, state), self.folder.path)
                except BaseException:
                    # On a full disk, the first failure is the one to report.
                    with contextlib.suppress(OSError):
                        self.folder.plot(progress)
                    raise
                self.folder.plot(progress)
        return self._summary() | {"parameters": parameters}

    def _rewind(self, state: State) -> None:
        """Makes the folder what it was when the run had reached `state`."""
        progress = self.progress
        self.folder.rewind_to(progress)
        if progress.best_since:
            print(f"note: best/ counts from step {progress.best_since}; the best weights before it are gone")
        if (best := progress.best()) and best["step"] == progress.step:
            self._save_model(state, self.folder.path / "best")

    def _train(self, step: jax.stages.Compiled, state: State) -> State:
        options, progress = self.options, self.progress

        def due(every: int) -> bool:
            return every > 0 and (progress.step % every == 0 or progress.step == options.max_steps)

        # The loss to beat. If no step does, best/ keeps the weights that the run began with.
        if options.model and options.eval_steps and not progress.history:
            self._validate(state)

        # Metrics stay on the device until they are due, so the host prepares a batch while the device trains.
        pending, started = [], time.perf_counter()
        with tqdm(total=options.max_steps, initial=progress.step, unit="step", disable=None) as bar:
            while progress.step < options.max_steps:
                state, metrics = step(state, self.placement.put(self.batches[progress.step]))
                progress.step += 1
                pending.append(metrics)
                bar.update()
                if not (due(options.logging_steps) or due(options.eval_steps) or due(options.save_steps)):
                    continue
                self._log(pending, started)
                if due(options.eval_steps):
                    self._validate(state)
                if due(options.save_steps):
                    self._check_weights(state)
                    checkpoint.save(self.folder.path, state, progress, options.save_total_limit)
                pending, started = [], time.perf_counter()
        return state

    def _log(self, pending: list[dict[str, jax.Array]], started: float) -> None:
        steps = jax.device_get(pending)
        seconds = time.perf_counter() - started
        for number, metrics in enumerate(steps, self.progress.step - len(steps) + 1):
            if not np.isfinite(metrics["loss"]):
                raise self._divergence(f"the loss turned {metrics['loss']} at step {number}")
            # Under loss scaling an overflow is routine, until there is no scale left to give up.
            if not np.isfinite(metrics["grad_norm"]) and metrics.get("loss_scale", 1) <= 1:
                raise self._divergence(f"the gradient turned {metrics['grad_norm']} at step {number}")

        record = {name: float(value) for name, value in steps[-1].items() if np.isfinite(value)}
        record |= {
            name: float(np.mean([step[name] for step in steps])) for name in ("loss", "auxiliary_loss")
        }
        speed = len(steps) * self.tokens_per_step / seconds
        self.folder.log(self.progress, record | self.meter.record(speed))
        self._say(f"loss {record['loss']:.4f}, {self.meter.describe(speed)}")

    def _validate(self, state: State) -> None:
        assert self.validation_tokens is not None
        loss = self.scorer(state.weights, self.validation_tokens, max_windows=self.options.max_windows).loss
        if not math.isfinite(loss):
            raise self._divergence(f"the validation loss turned {loss} at step {self.progress.step}")
        if (best := self.progress.best()) is None or loss < best["validation_loss"]:
            self._save_model(state, self.folder.path / "best")
        self.folder.log(self.progress, {"validation_loss": loss, "validation_ppl": perplexity(loss)})
        self._say(f"validation loss {loss:.4f}, perplexity {perplexity(loss):.2f}")

    def _check_weights(self, state: State) -> None:
        """A step's loss vouches for the weights before its update; those after it are about to be kept."""
        loss = self.scorer(state.weights, self.tokens, max_windows=self.options.batch_size).loss
        if not math.isfinite(loss):
            raise self._divergence(f"the loss turned {loss} after step {self.progress.step}")

    def _divergence(self, what: str) -> UserError:
        checkpoints = checkpoint.find_all(self.folder.path)
        kept = (
            f"The last good checkpoint is {checkpoints[max(checkpoints)]}."
            if checkpoints
            else "No checkpoint was due yet."
        )
        return UserError(f"{what}. {kept} Try a lower --learning_rate, --fp32 or --implementation xla.")

    def _check_continues(self, before: Progress, config: ModelConfig) -> None:
        now = json.loads(json.dumps(self.progress.flags, default=str))
        stored = {"model": None} | before.flags  # Release 0.1.0 had no such flag.
        changed = {name: (old, now[name]) for name, old in stored.items() if now.get(name, old) != old}
        for name, (old, new) in changed.items():
            if name in _FIXED_FLAGS or hasattr(config, name):
                raise UserError(f"--{name} is {new}; expected {old}, as in the run being resumed.")
        if before.data_digest != self.progress.data_digest:
            raise UserError("the training text or the tokenizer differs from that of the run being resumed.")
        if before.step > self.options.max_steps:
            raise UserError(
                f"--max_steps is {self.options.max_steps}; the checkpoint is at step {before.step}."
            )
        for name, (old, new) in changed.items():
            print(f"note: {name} changes from {old} to {new}")

    def _lower_tuned_step(self) -> jax.stages.Lowered:
        started = time.perf_counter()
        winners = tuning.tune(self.placement, self.step, self.state_shapes, self.batches[0])
        print(f"autotune: {len(winners)} tuned in {time.perf_counter() - started:.1f} s", flush=True)
        if len(winners):
            print(winners, flush=True)
        with winners:
            return self._lower_step()

    def _preflight(self) -> jax.stages.Compiled:
        started = time.perf_counter()
        step = self.lowered_step.compile()
        self.scorer.compile()
        seconds = time.perf_counter() - started
        cache = jax.config.values["jax_compilation_cache_dir"]
        print(f"preflight: compiled in {seconds:.1f} s, cached in {cache}")
        return step

    def _profile(self) -> None:
        """On new random weights, which are then dropped, so that the run is the same as without it."""
        compiled, state = self.lowered_step.compile(), self._random_state()

        def step(number: int) -> dict[str, jax.Array]:
            nonlocal state
            state, metrics = compiled(state, self.placement.put(self.batches[number]))
            return metrics

        profiling.profile(step, self.folder.path / "profile")

    def _starting_state(self) -> State:
        if self.resumption and self.resumption.checkpoint:
            print(f"resuming from {self.resumption.checkpoint}")
            return checkpoint.restore(self.resumption.checkpoint, self.state_shapes)
        if self.options.resume_from_checkpoint:
            print(f"{self.folder.path} has no checkpoint yet; starting from step 0")
        if self.initial_weights:
            return self.placement.create(initial_state, self.placement.move(self.initial_weights))
        return self._random_state()

    def _random_state(self) -> State:
        return self.placement.create(lambda: initial_state(self.new_model(self.options.seed).weights()))

    def _save_model(self, state: State, folder: Path) -> None:
        self._check_weights(state)
        model = self.model.with_weights(self.placement.fetch(state.weights))
        if mesh.is_leader():
            if self.tokenizer_settings:
                folder.mkdir(exist_ok=True)
                atomic.write_text(folder / SETTINGS, json.dumps(self.tokenizer_settings, indent=2) + "\n")
            save_model(model, folder, tokenizer_json=self.tokenizer.definition)

    def _say(self, text: str) -> None:
        tqdm.write(f"step {self.progress.step}/{self.options.max_steps}: {text}")
        sys.stdout.flush()

    def _summary(self) -> dict[str, object]:
        steps = [record for record in self.progress.history if "loss" in record]
        validations = [record for record in self.progress.history if "validation_loss" in record]
        summary: dict[str, object] = {"step": self.progress.step, "loss": steps[-1]["loss"]}
        if validations:
            summary["validation_ppl"] = validations[-1]["validation_ppl"]
        if best := self.progress.best():
            summary |= {"best_validation_ppl": best["validation_ppl"], "best_step": best["step"]}
        speed = float(np.median([record["tokens_per_second"] for record in steps]))
        summary |= self.meter.record(speed)
        return summary | {
            "tokens_per_second": round(speed),
            "path": self.path,
            "model": str(self.folder.path),
        }
