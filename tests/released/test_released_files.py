"""Saved models, checkpoints and token caches that a release wrote open whole."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from released_support import (
    EVALUATION,
    RELEASES,
    digests,
    logits,
    read_metrics,
    recorded,
    restored_state,
    run_script,
)

from jax_flashattn.models import MoEConfig, load_model
from wikitext_lm import train
from wikitext_lm.tokenizer import Tokenizer

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
MODELS = [(release, name) for release in RELEASES for name in recorded(release)["models"]]
each_model = pytest.mark.parametrize(("release", "name"), MODELS, ids=lambda x: getattr(x, "name", x))


@pytest.fixture
def in_a_copy(release, tmp_path, monkeypatch):
    """Works in a copy of the release's folder, and fails a test that tokenises any text again."""
    monkeypatch.chdir(shutil.copytree(release, tmp_path / "release"))

    def token_files():
        return {path: path.stat().st_mtime_ns for path in Path("token_cache").rglob("*.bin")}

    before = token_files()
    yield
    assert before and token_files() == before


@each_model
def test_saved_model_has_its_config_and_every_weight(release, name):
    expected = recorded(release)["models"][name]
    model = load_model(release / "models" / name)
    assert model.config.model_type == name
    assert dataclasses.asdict(model.config).items() >= expected["config"].items()
    assert digests(model.weights()) == expected["weights"]


@pytest.mark.slow
@each_model
def test_saved_model_gives_its_logits(release, name):
    model = load_model(release / "models" / name)
    np.testing.assert_allclose(logits(model), np.load(release / f"models/{name}.logits.npy"), atol=2e-5)


@each_release
def test_checkpoint_holds_every_array_of_the_state(release):
    state = restored_state(release / "run/checkpoint-3", load_model(release / "model"))
    assert state.step == state.adam_count == 3
    assert digests(state).items() >= recorded(release)["state"].items()


@each_release
def test_resumed_run_keeps_every_flag(release):
    options, _ = train.parse(MoEConfig, [f"--resume_from_checkpoint={release / 'run'}"])
    kept = options.kept_flags(train.make_config(MoEConfig, options, Tokenizer.load(options.tokenizer)))
    stored = json.loads((release / "run/run.json").read_text())["flags"]
    assert json.loads(json.dumps(kept, default=str)).items() >= stored.items()


@pytest.mark.slow
@each_release
def test_resumed_run_goes_on_as_the_release_did(release, in_a_copy):
    paths = ["--data_dir=corpus", "--tokenized_cache=token_cache"]
    run_script("train_moe_wikitext103.py", "--resume_from_checkpoint=run", *paths)

    metrics, expected = read_metrics(Path("run")), recorded(release)["metrics"]
    assert metrics[:4] == expected[:4]  # Three steps and a validation come from the checkpoint.
    for record, old in zip(metrics, expected, strict=True):
        assert {name: record[name] for name in old} == pytest.approx(old, rel=1e-5)
    weights = load_model(Path("run")).weights()
    for name, weight in load_model(Path("model")).weights().items():
        np.testing.assert_allclose(weights[name], weight, atol=1e-5, err_msg=name)


@each_release
def test_evaluation_reads_the_model_its_tokenizer_and_the_token_cache(release, in_a_copy, capsys):
    run_script("eval_moe_wikitext103.py", *EVALUATION)
    scores, expected = json.loads(capsys.readouterr().out.splitlines()[-1]), recorded(release)["evaluation"]
    assert scores["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    assert np.log(scores["word_ppl"]) == pytest.approx(np.log(expected["word_ppl"]), rel=1e-5)
    assert (scores["targets"], scores["windows"]) == (expected["targets"], expected["windows"])
