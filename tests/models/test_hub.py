"""The hub's Llama-like checkpoints, against the models and logits that record_hub_models.py wrote."""

import dataclasses
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from lm_support import logits_of, random_model, tiny_config

from jax_flashattn.models import LlamaConfig, MoEConfig, load_model, save_model

pytestmark = pytest.mark.usefixtures("quick_compiles")

MODELS = Path(__file__).with_name("hub_models")
TYPES = ["llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe"]
MISSING = object()


def types(quick):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in TYPES]


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def edited_copy(model_type, folder, **changes):
    shutil.copytree(MODELS / model_type, folder, dirs_exist_ok=True)
    stored = {name: x for name, x in (read_config(folder) | changes).items() if x is not MISSING}
    (folder / "config.json").write_text(json.dumps(stored))
    return folder


def tensors(folder):
    files = map(safetensors.numpy.load_file, folder.glob("*.safetensors"))
    return {name: (x.dtype, x.shape, x.tobytes()) for file in files for name, x in file.items()}


@pytest.mark.parametrize("model_type", types(quick=["llama", "qwen3_moe"]))
def test_logits_equal_transformers(model_type):
    recorded = np.load(MODELS / model_type / "recorded.npz")
    model = load_model(MODELS / model_type, param_dtype=jnp.bfloat16, implementation="xla")
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(logits_of(model, recorded["tokens"]), recorded["logits"], atol=1e-4)


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "qwen3_moe"])
def test_the_kernels_logits_are_near_transformers(model_type, kernels):
    recorded = np.load(MODELS / model_type / "recorded.npz")
    model = load_model(MODELS / model_type, dtype=jnp.float16, implementation={"attention": kernels})
    np.testing.assert_allclose(logits_of(model, recorded["tokens"]), recorded["logits"], atol=3e-2)


@pytest.mark.parametrize("model_type", types(quick=["mistral", "mixtral"]))
def test_a_loaded_model_saves_as_it_came(model_type, tmp_path):
    model = load_model(MODELS / model_type, param_dtype=jnp.bfloat16)
    save_model(model, tmp_path)

    assert tensors(tmp_path) == tensors(MODELS / model_type)
    assert load_model(tmp_path).config == model.config
    saved, original = read_config(tmp_path), read_config(MODELS / model_type)
    assert {"model_type", "architectures", "eos_token_id"} <= saved.keys()
    for name in saved.keys() & original.keys():
        assert saved[name] == original[name], name


def test_a_config_as_transformers_4_writes_it(tmp_path):
    changes = {"layer_types": MISSING, "rope_parameters": MISSING, "rope_scaling": None, "rope_theta": 10000}
    old = load_model(edited_copy("qwen2", tmp_path, **changes)).config
    assert old == load_model(MODELS / "qwen2").config
    assert (old.sliding_window, old.full_attention_layers) == (5, "0")
    unused = load_model(edited_copy("qwen2", tmp_path, **changes, use_sliding_window=False)).config
    assert (unused.sliding_window, unused.full_attention_layers) == (0, "none")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config_class", "changes", "hub_type"),
    [
        (LlamaConfig, {}, "llama"),
        (LlamaConfig, {"sliding_window": 3}, "mistral"),
        (LlamaConfig, {"qkv_bias": True}, "qwen2"),
        (LlamaConfig, {"qk_norm": True, "head_dim": 6}, "qwen3"),
        (LlamaConfig, {"out_bias": True}, "none"),
        (LlamaConfig, {"sliding_window": 3, "full_attention_layers": "0"}, "none"),
        (MoEConfig, {"qk_norm": True}, "none"),
        (MoEConfig, {"hub_type": "mixtral", "normalize_expert_weights": False}, "none"),
    ],
)
def test_a_model_is_saved_as_a_type_that_can_express_it(config_class, changes, hub_type, tmp_path):
    model = random_model(tiny_config(config_class, **changes))
    save_model(model, tmp_path)
    loaded = load_model(tmp_path)
    assert loaded.config == dataclasses.replace(model.config, hub_type=hub_type)
    jax.tree.map(np.testing.assert_array_equal, loaded.weights(), model.weights())


@pytest.mark.parametrize(
    ("model_type", "name", "value", "message"),
    [
        ("llama", "hidden_act", "gelu", "hidden_act is 'gelu'; expected 'silu'"),
        ("llama", "attention_dropout", 0.1, "attention_dropout is 0.1"),
        ("llama", "quantization_config", {"bits": 4}, "quantization_config is"),
        ("llama", "sliding_window", 4, "sliding_window is 4; expected None"),
        ("llama", "rope_scaling", {"type": "yarn", "factor": 4}, "rope_scaling is .*yarn"),
        ("llama", "rope_parameters", {"partial_rotary_factor": 0.5}, "rope_parameters is .*partial"),
        ("llama", "rope_parameters", {"rope_type": "llama3"}, "rope_parameters.factor is missing"),
        ("llama", "rope_parameters", "llama3", "rope_parameters is 'llama3'"),
        ("llama", "num_attention_heads", MISSING, "num_attention_heads is missing"),
        ("llama", "head_dim", 4, r"q_proj.weight has shape \(32, 16\); the config expects \(16, 16\)"),
        ("llama", "num_hidden_layers", 9999, "model.layers.2.input_layernorm.weight is missing"),
        ("llama", "mlp_bias", False, "down_proj.bias has no place"),
        ("qwen3", "layer_types", ["linear_attention"] * 2, "layer_types is .*linear_attention"),
        ("mixtral", "router_jitter_noise", 0.1, "router_jitter_noise is 0.1"),
        ("mixtral", "num_local_experts", 10**9, r"gate.weight has shape \(3, 16\)"),
        ("qwen3_moe", "mlp_only_layers", [0], r"mlp_only_layers is \[0\]"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(model_type, name, value, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_model(edited_copy(model_type, tmp_path, **{name: value}))


def test_a_bad_shard_or_index_is_named(tmp_path):
    index = edited_copy("mistral", tmp_path) / "model.safetensors.index.json"
    first, last = sorted(tmp_path.glob("*.safetensors"))
    shutil.copy(first, last)
    with pytest.raises(ValueError, match=f"{last.name}: .* is in an earlier shard too"):
        load_model(tmp_path)
    last.write_bytes(last.read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"{last.name} is cut off"):
        load_model(tmp_path)
    last.unlink()
    with pytest.raises(FileNotFoundError, match=f"has no {last.name}"):
        load_model(tmp_path)
    for content in ([], {"weight_map": {"x": 1}}, {"weight_map": {"x": f"inner/{first.name}"}}):
        index.write_text(json.dumps(content))
        with pytest.raises(ValueError, match=r"index\.json: expected a weight_map"):
            load_model(tmp_path)
