"""The scripts' --fp8, and the models' `quantization`."""

import json

import jax
import pytest
from flax import nnx
from lm_support import as_flags, error_line, last_json, tiny_config, tiny_fields, write_corpus

from jax_flashattn.models import GPT2Config, LanguageModel, MoEConfig
from wikitext_lm import evaluate, train


@pytest.mark.parametrize("script", [train, evaluate])
def test_a_model_without_experts_is_refused(script):
    assert "--fp8 quantises experts, and a gpt2 model has none" in error_line(
        script.main, GPT2Config, ["--fp8"]
    )
    with pytest.raises(ValueError, match="expected None for a gpt2 model"):
        LanguageModel(tiny_config(GPT2Config), quantization="fp8", rngs=nnx.Rngs(0))


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compiles")
def test_a_run_keeps_the_flag_and_saves_an_ordinary_model(tmp_path, capsys):
    data = {"data_dir": write_corpus(tmp_path / "data"), "tokenized_cache": tmp_path / "cache", "fp32": True}
    run = tmp_path / "run"
    flags = {
        "tokenizer": "bytes",
        "batch_size": 4,
        "data_parallel": 1,
        "max_steps": 12,
        "learning_rate": 0.03,
    }
    with jax.default_device(jax.devices("cpu")[0]), jax.numpy_dtype_promotion("standard"):
        train.main(MoEConfig, as_flags(**data, **flags, **tiny_fields(MoEConfig), fp8=True, output_dir=run))
        assert "float32 with fp8 experts" in capsys.readouterr().out
        assert train.parse(MoEConfig, as_flags(resume_from_checkpoint=run))[0].fp8
        losses = []
        for fp8 in (None, True):
            evaluate.main(MoEConfig, as_flags(**data, model=run, fp8=fp8))
            losses.append(last_json(capsys.readouterr().out)["loss"])
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.01)
    assert losses[0] < 4  # It starts at ln 256.
    assert not {"fp8", "quantization"} & json.loads((run / "config.json").read_text()).keys()
