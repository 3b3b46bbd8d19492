"""Training from a saved model on a file, and evaluation on a file, as a user runs them."""

import contextlib
import io
import json
import re
import shutil

import jax
import numpy as np
import pytest
from lm_support import articles, as_flags, error_line, last_json, random_model, tiny_config

from jax_flashattn.models import GPT2Config, MoEConfig, load_model, save_model
from wikitext_lm import evaluate, train
from wikitext_lm.tokenizer import Tokenizer

pytestmark = pytest.mark.usefixtures("quick_compiles")

HELD_OUT = ["the river", "of a", "was built in", "café"]


@pytest.fixture(scope="module", autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]), jax.numpy_dtype_promotion("standard"):
        yield


def run(script, config_class=GPT2Config, **flags):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        script.main(config_class, as_flags(**flags))
    return output.getvalue()


@pytest.fixture(scope="module")
def scoring(tmp_path_factory):
    """Flags for a model whose tokenizer ends documents with "$"."""
    folder = tmp_path_factory.mktemp("start")
    model = random_model(tiny_config(GPT2Config))
    save_model(model, folder / "model", tokenizer_json=Tokenizer.load("bytes").definition)
    (folder / "model/tokenizer_config.json").write_text('{"eos_token": "$", "chat_template": "mine"}')
    (folder / "valid.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in HELD_OUT))
    files = {"model": folder / "model", "validation_file": folder / "valid.jsonl"}
    return files | {"tokenized_cache": folder / "cache", "fp32": True}


@pytest.fixture(scope="module")
def training(scoring):
    path = scoring["model"].parent / "train.jsonl"
    path.write_text("".join(json.dumps({"text": line}) + "\n" for line in articles(30).splitlines()))
    return scoring | {"train_file": path, "max_steps": 8, "save_steps": 4, "data_parallel": 1}


@pytest.fixture(scope="module")
def finished(training, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    run(train, **training, learning_rate=0.02, output_dir=folder)
    return folder


def validation_losses(folder):
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return {record["step"]: record["validation_loss"] for record in records if "validation_loss" in record}


def test_a_files_loss_is_that_of_its_documents_alone(scoring):
    # Two documents fill each window, so none is cut.
    result = last_json(run(evaluate, **scoring, seq_len=15, max_windows=1))
    ids = np.array([list(b"the river$"), list(b"of a$     ")])
    model = load_model(scoring["model"])
    log_p = np.asarray(jax.jit(lambda: jax.nn.log_softmax(model(ids)))())
    losses = -np.take_along_axis(log_p[:, :-1], ids[:, 1:, None], -1)[..., 0]
    assert result["targets"] == 9 + 4
    assert result["loss"] == pytest.approx(np.concatenate([losses[0], losses[1, :4]]).mean(), rel=1e-5)


def test_a_short_file_is_not_padded_to_the_models_context(scoring, tmp_path, monkeypatch):
    shapes, scorer = [], evaluate.Scorer
    monkeypatch.setattr(evaluate, "Scorer", lambda *x, **y: shapes.append(x[1:]) or scorer(*x, **y))
    (tmp_path / "short.txt").write_text("of a")
    result = last_json(run(evaluate, **scoring | {"validation_file": tmp_path / "short.txt"}))
    assert (shapes, result["targets"], result["seq_len"]) == ([(1, 5)], 4, 16)


@pytest.mark.slow
def test_training_starts_at_the_models_loss_and_lowers_it(scoring, finished):
    losses = validation_losses(finished)
    assert losses[0] == pytest.approx(last_json(run(evaluate, **scoring))["loss"], rel=1e-5)
    assert losses[8] < losses[0] - 0.5

    output = run(evaluate, **scoring | {"model": finished}, generate=True, prompt="the", max_new_tokens=4)
    assert last_json(output)["loss"] == pytest.approx(losses[8], rel=1e-5)
    assert last_json(output)["generated_tokens_per_second"] > 0
    assert re.search(r"generated: 4 tokens, [\d,.]+ tokens/s", output)
    assert json.loads((finished / "best/tokenizer_config.json").read_text())["chat_template"] == "mine"


@pytest.mark.slow
def test_a_resumed_run_does_not_load_the_model_again(finished, tmp_path, monkeypatch):
    copy = shutil.copytree(finished, tmp_path / "run")
    shutil.rmtree(copy / "checkpoint-8")
    assert "as in the run being resumed" in error_line(
        run, train, resume_from_checkpoint=copy, model=finished
    )
    monkeypatch.delattr(train.saved_model, "load")
    assert "checkpoint-4" in run(train, resume_from_checkpoint=copy)
    assert (copy / "model.safetensors").read_bytes() == (finished / "model.safetensors").read_bytes()
    assert validation_losses(copy) == validation_losses(finished)


def test_the_model_and_the_file_imply_defaults(training, tmp_path):
    flags = as_flags(**training | {"validation_file": None}, output_dir=tmp_path)
    options, _ = train.parse(GPT2Config, flags)
    assert (options.tokenizer, options.learning_rate) == (str(training["model"]), 5e-5)
    assert options.pack_articles
    assert not options.eval_steps


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config_class": MoEConfig}, "is a gpt2 model; use train_gpt2_wikitext103.py"),
        ({"hidden_size": 32}, "the config expects (256, 32)"),
        ({"seq_len": 17}, "--seq_len is 17; expected at most --max_position_embeddings, 16"),
        ({"model": "/no/such/model"}, "/no/such/model is not a folder"),
        ({"train_file": "/no/such.txt"}, "/no/such.txt is not a file"),
        ({"validation_file": None, "eval_steps": 5}, "expected 0, or a --validation_file"),
    ],
    ids=lambda x: next(iter(x)) if isinstance(x, dict) else "",
)
def test_bad_flags_get_one_line_and_start_no_run(training, tmp_path, changes, message):
    assert message in error_line(run, train, **training | changes, output_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("inside", [".", "best", "checkpoint-4/best"])
def test_a_run_never_replaces_the_model_that_it_starts_from(training, tmp_path, inside):
    model = shutil.copytree(training["model"], tmp_path / "run" / inside)
    flags = training | {"model": model, "output_dir": tmp_path / "run", "overwrite_output_dir": True}
    assert "pass another --output_dir" in error_line(run, train, **flags)
    assert (model / "model.safetensors").exists()
