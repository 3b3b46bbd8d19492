"""What the writer of a release's fixtures shares with their tests."""

import hashlib
import json
import runpy
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import wikitext_lm
from wikitext_lm import checkpoint, step

EXAMPLES = Path(wikitext_lm.__file__).parents[1]
RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/recorded.json"))

EVALUATION = ["--model=model", "--data_dir=corpus", "--tokenized_cache=token_cache", "--fp32"]


def recorded(release):
    return json.loads((release / "recorded.json").read_text())


def run_script(name, *arguments):
    """As from the command line, but in this process."""
    with mock.patch.object(sys, "argv", [name, *arguments]), jax.numpy_dtype_promotion("standard"):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def digests(arrays):
    """The dtype, the shape and a hash of each array in a tree, by its path."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): (
            f"{x.dtype}{list(x.shape)} {hashlib.sha256(np.asarray(x).tobytes()).hexdigest()[:12]}"
        )
        for path, x in jax.tree.leaves_with_path(arrays)
    }


def logits(model):
    tokens = 5 * np.arange(8)[None] % model.config.vocab_size
    with jax.default_matmul_precision("highest"):
        return np.asarray(jax.jit(lambda weights: model.with_weights(weights)(tokens))(model.weights()))


def restored_state(folder, model):
    return checkpoint.restore(folder, jax.eval_shape(step.initial_state, model.weights()))


def read_metrics(run):
    """Without the speed, which no two runs share."""
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [{name: x for name, x in record.items() if name != "tokens_per_second"} for record in records]
