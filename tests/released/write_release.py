"""Writes the fixtures of a release into a new folder, with the code on the path. On Linux, with no GPU:

    PYTHONPATH=.:examples:tests/models python tests/released/write_release.py tests/released/VERSION

A folder is written once and never again: every later commit is tested against all of them.
"""

import contextlib
import dataclasses
import io
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import released_interface
from lm_support import as_flags, last_json, random_model, tiny_config, tiny_fields, write_corpus
from released_support import EVALUATION, EXAMPLES, digests, logits, read_metrics, restored_state, run_script

from jax_flashattn.models import MoEConfig, load_model, save_model, variants

# Between them, the models hold every kind of layer.
CHANGES = {"kda": {"num_hidden_layers": 2, "attention_layers": "1"}, "moe": {"tie_word_embeddings": False}}

# A checkpoint records absolute paths. This name for the working directory says nothing of the machine.
HERE = Path("/proc/self/cwd")

# With dropout and packing, the losses also depend on the step's key and on where the articles start.
TRAINING = as_flags(
    **tiny_fields(MoEConfig) | {"hidden_size": 8, "num_heads": 2, "num_kv_heads": 1},
    data_dir=HERE / "corpus",
    tokenized_cache=HERE / "token_cache",
    output_dir=HERE / "run",
    tokenizer="bytes",
    fp32=True,
    data_parallel=1,
    batch_size=2,
    pack_articles=True,
    seed=7,
    learning_rate=0.01,
    max_steps=6,
    logging_steps=1,
    eval_steps=3,
    save_steps=3,
)


def write_models():
    recorded = {}
    for name, config_class in variants().items():
        config = tiny_config(config_class, vocab_size=16, hidden_size=8, num_heads=2, **CHANGES.get(name, {}))
        model = random_model(config)
        save_model(model, f"models/{name}")
        np.save(f"models/{name}.logits.npy", logits(model))
        recorded[name] = {"config": dataclasses.asdict(config), "weights": digests(model.weights())}
    return recorded


def write_run():
    """Leaves `run` as if it had been stopped after step 3, and the `model` that it reached at step 6."""
    write_corpus(Path("corpus"))
    run_script("train_moe_wikitext103.py", *TRAINING)
    metrics = read_metrics(Path("run"))
    Path("run").rename("model")
    Path("run").mkdir()
    for name in ("run.json", "checkpoint-3"):
        Path("model", name).rename(Path("run", name))
    for name in ("best", "checkpoint-6"):
        shutil.rmtree(Path("model", name))

    with contextlib.redirect_stdout(io.StringIO()) as output:
        run_script("eval_moe_wikitext103.py", *EVALUATION)
    for path in [*Path().rglob("*.lock"), Path("model/loss.png"), Path("model/metrics.jsonl")]:
        path.unlink()
    scores = last_json(output.getvalue())
    return {
        "state": digests(restored_state(Path("run/checkpoint-3"), load_model(Path("model")))),
        "metrics": metrics,
        "evaluation": {name: scores[name] for name in ("loss", "word_ppl", "targets", "windows")},
    }


def main(folder):
    folder.mkdir()
    with contextlib.chdir(folder):
        entries = released_interface.describe()
        lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
        Path("interface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")

        # The names that the manual tells users to pass to `jax.export`.
        custom_calls = re.findall(r'"(jfa_\w+)"', (EXAMPLES.parent / "docs/sharding.md").read_text())
        recorded = {"custom_calls": custom_calls, "models": write_models(), **write_run()}
        Path("recorded.json").write_text(json.dumps(recorded, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
