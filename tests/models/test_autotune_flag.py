"""The training scripts' --autotune."""

import json

import jax
import pytest
from lm_support import as_flags, last_json, tiny_fields, write_corpus

import jax_flashattn as jfa
from jax_flashattn.models import GPT2Config, MoEConfig
from wikitext_lm import train


@pytest.fixture
def quick_compiles():
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    """Trains for one step, and returns what was printed. To save time, it keeps no model and no plot."""
    monkeypatch.setattr(train.Trainer, "_save_model", lambda *_: None)
    monkeypatch.setattr(train.RunFolder, "plot", lambda *_: None)
    data = write_corpus(tmp_path / "data")
    shared = {"data_dir": data, "tokenized_cache": data / "cache", "tokenizer": "bytes", "data_parallel": 1}
    shared |= {"max_steps": 1, "eval_steps": 0, "save_steps": 0, "batch_size": 2}

    def start(config_class, **flags):
        with jax.numpy_dtype_promotion("standard"):  # For optax.
            train.main(config_class, as_flags(**shared | tiny_fields(config_class) | flags))
        return capsys.readouterr().out

    return start


@pytest.mark.usefixtures("quick_compiles")
def test_with_nothing_to_tune_the_run_goes_on_and_does_not_keep_the_flag(run, tmp_path):
    output = run(GPT2Config, implementation="xla", dropout=0, autotune=True, output_dir=tmp_path / "run")
    assert "autotune: 0 tuned" in output
    assert last_json(output)["step"] == 1
    assert "autotune" not in json.loads((tmp_path / "run/run.json").read_text())["flags"]


@pytest.mark.usefixtures("quick_compiles")
def test_the_step_that_runs_is_lowered_inside_the_tuning(run, tmp_path, monkeypatch):
    class Winners(list):
        """Like a Tuning, it sets an option of JAX's that is part of `jit`'s cache key."""

        def __enter__(self):
            self.context = jax.numpy_rank_promotion("warn")
            self.context.__enter__()

        def __exit__(self, *error):
            self.context.__exit__(*error)

    def step(model, recipe, state, batch):
        is_tuned = jax.config.jax_numpy_rank_promotion == "warn"
        return state, {"loss": float(is_tuned), "auxiliary_loss": 0.0, "grad_norm": 1.0}

    monkeypatch.setattr(jfa, "autotune", lambda *_: Winners(["the fastest kernel"]))
    monkeypatch.setattr(train, "train_step", step)
    output = run(GPT2Config, autotune=True, output_dir=tmp_path / "run")
    assert "the fastest kernel" in output
    assert last_json(output)["loss"] == 1


def test_a_tuned_run_gives_the_loss_and_the_gradient_of_an_untuned_one(run, tmp_path, kernels):
    sizes = {"hidden_size": 256, "expert_hidden_size": 128, "max_position_embeddings": 256}
    flags = sizes | {"bf16": True, "implementation": kernels}
    tuned = run(MoEConfig, **flags, autotune=True, output_dir=tmp_path / "tuned")
    untuned = run(MoEConfig, **flags, output_dir=tmp_path / "untuned")
    assert "autotune: " in tuned and "autotune: 0 tuned" not in tuned
    assert "autotune: " not in untuned
    ours, expected = (last_json((tmp_path / x / "metrics.jsonl").read_text()) for x in ("tuned", "untuned"))
    for name in ("loss", "grad_norm"):
        assert ours[name] == pytest.approx(expected[name], rel=1e-2)
