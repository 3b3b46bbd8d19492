"""What the tests of the models and of their scripts share."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

import jax_flashattn
from jax_flashattn.models import LanguageModel, variants

REPOSITORY = Path(__file__).parents[2]

TINY = {
    "vocab_size": 256,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_heads": 4,
    "max_position_embeddings": 16,
    "num_kv_heads": 2,
    "intermediate_size": 24,
    "num_experts": 4,
    "expert_hidden_size": 8,
}


def variant_cases(slow, without=None):
    names = [name for name in variants() if name != without]
    return [pytest.param(name, marks=[pytest.mark.slow] * (name in slow)) for name in names]


def tiny_fields(config_class):
    return {field.name: TINY[field.name] for field in dataclasses.fields(config_class) if field.name in TINY}


def tiny_config(config_class, **changes):
    return config_class(**tiny_fields(config_class) | changes)


def random_model(config, spread=0.3, **options):
    """Every weight is random, biases and norms too, so that none can be misplaced unnoticed."""
    model = nnx.eval_shape(lambda: LanguageModel(config, **options, rngs=nnx.Rngs(0)))
    rng = np.random.default_rng(0)
    weights = {
        name: (rng.normal(0, spread, x.shape) + name.endswith("scale")).astype(x.dtype)
        for name, x in sorted(model.weights().items())
    }
    return model.with_weights(weights)


def logits_of(model, tokens, **options):
    return np.asarray(jax.jit(lambda w: model.with_weights(w)(tokens, **options))(model.weights()))


def random_tokens(*shape):
    return np.random.default_rng(1).integers(0, 256, shape, np.int32)


def articles(count, seed=0):
    """Text in WikiText's form, of words drawn from a short list."""
    rng = np.random.default_rng(seed)
    words = ["the", "river", "of", "a", "café", "was", "built", "in", "1887", ",", "."]
    bodies = (" ".join(rng.choice(words, rng.integers(3, 12))) for _ in range(count))
    return "".join(f" \n = Title {n} = \n \n {body} \n" for n, body in enumerate(bodies)) + " \n"


def write_corpus(folder):
    folder.mkdir(exist_ok=True)
    for seed, (split, count) in enumerate([("train", 30), ("valid", 3), ("test", 3)]):
        (folder / f"wiki.{split}.raw").write_text(articles(count, seed), encoding="utf-8")
    return folder


def as_flags(**values):
    """`name=True` gives a bare switch, and `name=None` nothing."""
    given = {name: value for name, value in values.items() if value is not None}
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in given.items()]


def last_json(text):
    return json.loads(text.splitlines()[-1])


def error_line(function, *arguments, **options):
    """What a script says as it exits with a non-zero status, which must be a single line."""
    with pytest.raises(SystemExit) as stopped:
        function(*arguments, **options)
    message = stopped.value.code
    assert message.startswith("error: ")
    assert "\n" not in message
    return message


def start_script(name, arguments, cwd, **variables):
    """In a process of its own on the CPU, with the same copy of the package as this one has."""
    package = str(Path(jax_flashattn.__file__).parents[1])
    env = os.environ | {"PYTHONPATH": package, "JAX_PLATFORMS": "cpu"} | variables
    command = [sys.executable, REPOSITORY / "examples" / name, *arguments]
    return subprocess.Popen(
        command, cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def real_data(name):
    """A folder of WikiText inside JAX_FLASHATTN_TEST_DATA, as CONTRIBUTING.md describes it."""
    root = os.environ.get("JAX_FLASHATTN_TEST_DATA")
    if not root or not Path(root, name).is_dir():
        pytest.skip(f"needs {name} in JAX_FLASHATTN_TEST_DATA")
    return Path(root, name).absolute()
