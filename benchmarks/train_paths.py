"""The `moe` model on the paths that the training comparisons set side by side."""

import argparse
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
from flax import nnx

from jax_flashattn.models import LanguageModel, MoEConfig
from wikitext_lm import device, train
from wikitext_lm.batches import TrainingBatches
from wikitext_lm.token_cache import load_split
from wikitext_lm.tokenizer import Tokenizer


class Experiment:
    """What the training script would make of the command line."""

    def __init__(self) -> None:
        self.args: argparse.Namespace = train.parse(MoEConfig, None)[0]
        tokenizer = Tokenizer.load(self.args.tokenizer)
        self.config = train.make_config(MoEConfig, self.args, tokenizer)
        self.tokens = load_split("train", self.args, tokenizer)

    def batches(self, seed: int) -> TrainingBatches:
        args = self.args
        shape = (args.gradient_accumulation_steps, args.batch_size, args.seq_len)
        return TrainingBatches(self.tokens, shape, seed=seed, pack_articles=args.pack_articles)

    def weights(self, seed: int) -> dict[str, jax.Array]:
        return LanguageModel(self.config, rngs=nnx.Rngs(seed)).weights()

    def compile(self, function: Callable[..., object], *inputs: object) -> list[jax.stages.Compiled]:
        """`function(model, *inputs)` as the flags ask, on the portable path, and on that path in float32."""
        asked = device.model_options(self.args)
        paths = {
            "asked": asked,
            "portable": asked | {"implementation": "xla"},
            "float32": {"dtype": "float32", "implementation": "xla"},
        }
        programs = []
        with ThreadPoolExecutor() as compiler:
            for name, options in paths.items():
                model = nnx.eval_shape(
                    lambda options=options: LanguageModel(self.config, **options, rngs=nnx.Rngs(0))
                )
                with jax.default_matmul_precision("highest" if options["dtype"] == "float32" else None):
                    lowered = jax.jit(functools.partial(function, model)).lower(*inputs)
                print(f"{name}: {device.describe_path(lowered)}, {options['dtype']}")
                programs.append(compiler.submit(lowered.compile))
        return [program.result() for program in programs]
