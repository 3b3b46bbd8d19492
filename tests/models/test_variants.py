"""Every registered variant is complete, and computes what its definition says."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import lm_reference
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from lm_support import REPOSITORY, logits_of, random_model, random_tokens, tiny_config, variant_cases

from jax_flashattn import models
from jax_flashattn.models import GPT2Config, KDAConfig, MoEConfig, generate, load_model, save_model, variants
from wikitext_lm.options import evaluation_parser, training_parser

CHINESE_SECTIONS = ["动机", "与基线的关系", "公式", "并行性约束", "文件", "配置项", "命令"]


# `snkda` runs nearly all the code of its family.
@pytest.fixture(params=variant_cases(slow=("kda", "nkda", "skda")))
def config_class(request):
    with jax.default_matmul_precision("highest"):
        yield variants()[request.param]


def read(name):
    return (REPOSITORY / name).read_text(encoding="utf-8")


def test_has_its_export_and_scripts(config_class):
    assert getattr(models, config_class.__name__) is config_class
    for script, module in [("train", "train"), ("eval", "evaluate")]:
        source = read(f"examples/{script}_{config_class.model_type}_wikitext103.py")
        assert f"{module}.main({config_class.__name__})" in source


def test_has_its_chinese_page(config_class):
    page = read(f"docs/{config_class.model_type}_zh.md")
    assert re.findall(r"^## (.*)", page, re.MULTILINE) == CHINESE_SECTIONS
    for script in ("train", "eval"):
        assert f"python examples/{script}_{config_class.model_type}_wikitext103.py" in page
    for path in re.findall(r"`((?:jax_flashattn|examples|csrc|tests)/[^`]*)`", page):
        assert (REPOSITORY / path).exists()


def test_every_flag_is_documented(config_class):
    fields = {f"--{field.name}" for field in dataclasses.fields(config_class)}
    for parser in (training_parser(config_class), evaluation_parser(config_class)):
        names = set(re.findall(r"^  (--\w+)", parser.format_help(), re.MULTILINE))
        assert fields < names
        assert names - fields <= set(re.findall(r"--\w+", read("docs/training.md")))


def test_model_type_is_unique():
    with pytest.raises(ValueError, match="'moe' is taken by MoEConfig"):
        type("Other", (GPT2Config,), {"model_type": "moe"})


@pytest.mark.parametrize("tied", [True, False])
def test_stored_weights_give_the_definitions_logits(config_class, tied, tmp_path):
    """The reference reads the file by its tensors' names, so this also pins the stored format."""
    config = tiny_config(config_class, num_hidden_layers=1 + tied, tie_word_embeddings=tied)
    save_model(random_model(config), tmp_path)
    stored = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    stored = {name: x.astype(np.float64) for name, x in stored.items()}
    tokens = random_tokens(2, 13)

    model = load_model(tmp_path, implementation="xla")

    assert model.config == config
    expected = [getattr(lm_reference, config.model_type)(config, stored, row) for row in tokens]
    np.testing.assert_allclose(logits_of(model, tokens), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gpt2", "moe", "snkda"])
def test_16_bit_weights_compute_as_their_values_do(model_type, tmp_path):
    narrow = random_model(tiny_config(variants()[model_type]), param_dtype=jnp.bfloat16, implementation="xla")
    save_model(narrow, tmp_path)
    wide, tokens = load_model(tmp_path, implementation="xla"), random_tokens(2, 6)

    for name, x in narrow.weights().items():
        assert x.dtype == (jnp.float32 if name.endswith(("a_log", "dt_bias")) else jnp.bfloat16)
        assert wide.weights()[name].dtype == jnp.float32
    losses = nnx.jit(lambda *models: [model.losses(tokens, tokens)[0] for model in models])(narrow, wide)
    np.testing.assert_allclose(*losses, atol=1e-5)


def test_cached_decoding_equals_the_full_pass(config_class, implementation):
    kernels = implementation == "cutlass"
    if kernels and issubclass(config_class, KDAConfig) and config_class.model_type != "snkda":
        pytest.skip("snkda makes the same calls")
    config = tiny_config(config_class, hidden_size=256 if kernels else 16)
    dtype, spread, tolerance = (jnp.float16, 0.05, 2e-2) if kernels else (jnp.float32, 0.3, 1e-4)
    model = random_model(config, spread, dtype=dtype, implementation=implementation)
    tokens = random_tokens(2, 10)
    expected = logits_of(model, tokens)

    model.init_cache(2, 12)
    decode = nnx.jit(lambda model, tokens: model(tokens, decode=True))
    pieces = [decode(model, piece) for piece in np.split(tokens, [4, 5, 6], axis=1)]

    np.testing.assert_allclose(np.concatenate(pieces, axis=1), expected, atol=tolerance)


@pytest.mark.slow
def test_greedy_generation_follows_the_full_pass(config_class):
    model = random_model(tiny_config(config_class, tie_word_embeddings=False), implementation="xla")
    prompt = random_tokens(2, 5)

    new = np.asarray(generate(model, prompt, 12))  # Fills the context: the last token is never read.

    logits = logits_of(model, np.concatenate([prompt, new[:, :-1]], axis=1))
    np.testing.assert_array_equal(new, logits[:, 4:].argmax(-1))
    assert len(np.unique(new)) > 2
    assert model.cache_index is None


@pytest.mark.slow
def test_packed_texts_equal_the_texts_alone(config_class):
    model = random_model(tiny_config(config_class), implementation="xla")
    texts = random_tokens(3, 5)
    # The first and the last share an id, yet are two texts.
    packed = logits_of(model, texts.reshape(1, 15), segment_ids=np.repeat([[7, 2, 7]], 5, axis=1))
    np.testing.assert_allclose(packed.reshape(3, 5, -1), logits_of(model, texts), atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 0}, "hidden_size is 0; expected a number above 0"),
        ({"hidden_size": 512.0}, "hidden_size is 512.0; expected a value of type int"),
        ({"dropout": 1}, "dropout is 1; expected a number of at least 0, below 1"),
        ({"rope_theta": float("nan")}, "rope_theta is nan"),
        ({"tie_word_embeddings": "no"}, "tie_word_embeddings is 'no'"),
        ({"num_heads": 7}, "hidden_size is 512; expected a multiple of num_heads, 7"),
        ({"num_kv_heads": 3}, "num_heads is 8; expected a multiple of num_kv_heads, 3"),
        ({"hidden_size": 24}, "is 3; expected an even number"),
        ({"head_dim": 5}, "head_dim is 5; expected an even number"),
        (
            {"full_attention_layers": "6"},
            "full_attention_layers is '6'; expected 'none', or layers from 0 to 5",
        ),
        ({"rope_high_freq_factor": 1}, "rope_high_freq_factor is 1; expected more than"),
        ({"hub_type": "qwen2"}, "hub_type is 'qwen2'; expected one of none, mixtral, qwen3_moe"),
        ({"hub_token_ids": "[2]"}, "hub_token_ids is '.2.'; expected a JSON object"),
        ({"top_k": 9}, "top_k is 9; expected at most num_experts, 8"),
    ],
)
def test_a_bad_field_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        MoEConfig(**changes)
