"""What all variants share: the loss, remat, the choice of kernels, sampling and saved models."""

import cProfile
import json
import pstats
from pathlib import Path

import jax
import jax.numpy as jnp
import lm_reference
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from lm_support import random_model, random_tokens, tiny_config

from jax_flashattn.models import GPT2Config, LanguageModel, MoEConfig, generate, load_model, save_model
from jax_flashattn.models._loss import cross_entropy


def loss_gradient(model, tokens):
    def loss(weights):
        losses, auxiliary = model.with_weights(weights).losses(tokens, tokens, dropout_key=jax.random.key(0))
        return losses.mean() + auxiliary

    return jax.grad(loss)


@pytest.mark.parametrize("max_logits", [1 << 20, 4 * 256], ids=["whole", "chunks"])
def test_cross_entropy_and_its_gradients(max_logits):
    rng = np.random.default_rng(0)
    hidden, table, cotangent = (rng.normal(size=s).astype(np.float32) for s in [(2, 7, 8), (131, 8), (2, 7)])
    targets = rng.integers(0, 131, (2, 7))

    @jax.jit
    def run(hidden, table):
        losses, pull_back = jax.vjp(lambda h, t: cross_entropy(h, t, targets, max_logits), hidden, table)
        return losses, *pull_back(cotangent)

    with jax.default_matmul_precision("highest"):
        losses, d_hidden, d_table = run(hidden, table)

    p, one_hot = lm_reference.softmax(hidden.astype(np.float64) @ table.T), np.eye(131)[targets]
    d_logits = (p - one_hot) * cotangent[..., None]
    np.testing.assert_allclose(losses, -np.log((p * one_hot).sum(-1)), atol=1e-5)
    np.testing.assert_allclose(d_hidden, d_logits @ table, atol=1e-5)
    np.testing.assert_allclose(d_table, np.einsum("btv,btf->vf", d_logits, hidden), atol=1e-5)


def test_a_large_common_logit_costs_bfloat16_no_accuracy():
    rng = np.random.default_rng(0)
    hidden, table = np.ones((50, 16), np.float32), rng.normal(-8, 0.25, (50, 16)).astype(np.float32)
    losses = jax.jit(cross_entropy)(hidden.astype(jnp.bfloat16), table, np.arange(50))
    np.testing.assert_allclose(losses, -np.log(lm_reference.softmax(table.sum(1))), atol=0.02)


def test_the_logits_do_not_limit_the_length():
    def temporary_bytes(length):
        gradient = jax.grad(lambda *args: cross_entropy(*args).sum(), (0, 1))
        shapes = [((1, length, 8), np.float32), ((50257, 8), np.float32), ((1, length), np.int32)]
        compiled = jax.jit(gradient).lower(*(jax.ShapeDtypeStruct(*s) for s in shapes)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(1 << 20) < 1.1 * temporary_bytes(1 << 14)


def test_an_id_outside_the_vocabulary_gives_nan():
    model = random_model(tiny_config(GPT2Config), implementation="xla")
    ids = np.array([[0, 255, -1, -100, -256, 256, 2**32, 2**32 + 5]], np.int64).T
    fine = np.zeros_like(ids)
    logits, as_token, as_target, as_bytes = jax.jit(
        lambda: (
            model(ids),
            model.losses(ids, fine)[0],
            model.losses(fine, ids)[0],
            model.losses(fine, ids.astype(np.uint8))[0],
        )
    )()
    for result in (logits[..., 7], as_token, as_target):
        assert np.isnan(result[:, 0]).tolist() == [False] * 2 + [True] * 6
    np.testing.assert_array_equal(as_bytes[:3, 0], np.asarray(as_target)[[0, 1, 1], 0])


def test_segment_ids_differ_in_all_64_bits():
    model, tokens = random_model(tiny_config(GPT2Config), implementation="xla"), random_tokens(2, 4)[[0, 0]]
    logits = jax.jit(lambda: model(tokens, segment_ids=np.array([[0, 0, 1, 1], [0, 0, 2**32, 2**32]])))()
    np.testing.assert_allclose(logits[1], logits[0], atol=1e-5)


@pytest.mark.slow
def test_tracing_a_new_model_takes_work_in_proportion_to_its_depth():
    def calls(layers):
        config = tiny_config(GPT2Config, num_hidden_layers=layers)
        with cProfile.Profile() as profile:
            nnx.eval_shape(lambda: LanguageModel(config, rngs=nnx.Rngs(0)))
        return pstats.Stats(profile).total_calls

    calls(1)  # Fills JAX's caches.
    assert calls(12) < 6.5 * calls(2)


@pytest.mark.slow
def test_a_traced_model_draws_the_same_keys(monkeypatch):
    def some_bits(key, shape, dtype):
        return jnp.full(shape, jax.random.key_data(key)[0] % 9973, dtype)

    def make():
        rngs = nnx.Rngs(3)
        return LanguageModel(tiny_config(MoEConfig, num_hidden_layers=2), rngs=rngs).weights(), rngs.params()

    monkeypatch.setattr(MoEConfig, "_initializer", lambda self, residual=False: some_bits)
    (traced, next_traced), (eager, next_eager) = jax.jit(make)(), make()
    jax.tree.map(np.testing.assert_array_equal, traced, eager)
    assert next_traced == next_eager


@pytest.mark.slow
def test_remat_computes_blocks_again_and_changes_no_gradient():
    tokens = random_tokens(2, 8)
    gradients, products = [], []
    for remat in (False, True):
        model = random_model(tiny_config(GPT2Config), remat=remat, implementation="xla")
        with jax.default_matmul_precision("highest"):
            lowered = jax.jit(loss_gradient(model, tokens)).lower(model.weights())
        gradients.append(lowered.compile()(model.weights()))
        products.append(lowered.as_text().count("dot_general"))
    assert products[1] > products[0]
    for name, gradient in gradients[0].items():
        np.testing.assert_allclose(gradients[1][name], gradient, atol=1e-5)


@pytest.mark.parametrize(
    ("choice", "attention", "experts"),
    [(None, True, True), ({"attention": "xla"}, False, True), ({"grouped_matmul": "xla"}, True, False)],
)
def test_each_kernel_can_be_ruled_out(lower_for_cuda, choice, attention, experts):
    config = tiny_config(MoEConfig, hidden_size=256, expert_hidden_size=64)
    model = random_model(config, dtype=jnp.bfloat16, implementation=choice)
    text = lower_for_cuda(loss_gradient(model, random_tokens(2, 16)), model.weights())
    assert ("jfa_attention_backward" in text, "jfa_grouped" in text) == (attention, experts)


@pytest.mark.slow
def test_sampling_follows_the_tempered_distribution():
    model = random_model(tiny_config(GPT2Config, vocab_size=4), implementation="xla")
    prompt = np.ones((4000, 1), np.int32)
    samples = generate(model, prompt, 1, temperature=2.0, key=jax.random.key(0))
    expected = lm_reference.softmax(np.asarray(nnx.jit(lambda model: model(prompt[:1]))(model))[0, 0] / 2)
    np.testing.assert_allclose(np.bincount(samples[:, 0], minlength=4) / 4000, expected, atol=0.03)


@pytest.mark.slow
def test_a_tiny_temperature_gives_the_greedy_token():
    model, prompt = random_model(tiny_config(GPT2Config), 1.0, implementation="xla"), random_tokens(8, 2)
    greedy = jax.jit(lambda: model(prompt))()[:, -1:].argmax(-1)
    assert greedy.all()
    for temperature in (1e-6, 2e-38, 1e-39, 1e-300):
        sampled = generate(model, prompt, 1, temperature=temperature, key=jax.random.key(0))
        np.testing.assert_array_equal(sampled, greedy)


def test_a_traced_prompt_outside_the_vocabulary_gives_no_token():
    model = random_model(tiny_config(GPT2Config), implementation="xla")
    tokens = np.asarray(jax.jit(lambda prompt: generate(model, prompt, 2))(np.array([[1], [256], [-1]])))
    assert tokens[0].min() >= 0
    assert tokens[1:].tolist() == [[-1, -1], [-1, -1]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m(np.zeros(4, int)), r"tokens is int32\[4\]; expected int\[batch, length\]"),
        (lambda m: m(np.zeros((1, 4))), "tokens is float32"),
        (lambda m: m(np.zeros((1, 17), int)), "length is 17; expected at most max_position_embeddings, 16"),
        (lambda m: m(np.zeros((1, 4), int), decode=True), "call init_cache first"),
        (lambda m: m(np.zeros((1, 4), int), segment_ids=np.zeros(4, int)), "segment_ids has shape"),
        (lambda m: m.losses(np.zeros((1, 4), int), np.zeros((1, 3), int)), "targets has shape"),
        (lambda m: generate(m, np.zeros((1, 0), int), 1), "at least one token"),
        (lambda m: generate(m, [[1, 256]], 1), "prompt holds the id 256; expected ids from 0 to 255"),
        (lambda m: generate(m, jnp.array([[-1]]), 1), "prompt holds the id -1"),
        (lambda m: generate(m, np.array([[2**32]]), 1), "prompt holds the id 4294967296"),
        (lambda m: generate(m, np.zeros((1, 9), int), 9), "length is 17"),
        (lambda m: generate(m, np.zeros((1, 1), int), 1, temperature=1), "key is None"),
        (lambda m: LanguageModel(m.config, param_dtype=jnp.int8, rngs=None), "param_dtype is int8"),
        (lambda m: LanguageModel(m.config, implementation="fast", rngs=None), "implementation is 'fast'"),
        (lambda m: LanguageModel(m.config, implementation={"mlp": "xla"}, rngs=None), "maps 'mlp'"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(random_model(tiny_config(GPT2Config)))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_format_1_of_the_config(tmp_path):
    save_model(random_model(tiny_config(MoEConfig)), tmp_path, tokenizer_json="{}")
    assert {path.name for path in tmp_path.iterdir()} == {
        "config.json",
        "model.safetensors",
        "tokenizer.json",
    }
    written_by_format_1 = """{
        "model_type": "moe", "format_version": 1, "vocab_size": 256, "hidden_size": 16,
        "num_hidden_layers": 1, "num_heads": 4, "max_position_embeddings": 16, "norm_eps": 1e-05,
        "dropout": 0.1, "tie_word_embeddings": true, "initializer_range": 0.02, "num_kv_heads": 2,
        "rope_theta": 10000.0, "num_experts": 4, "top_k": 2, "expert_hidden_size": 8,
        "balance_loss_weight": 0.01}"""
    (tmp_path / "config.json").write_text(written_by_format_1)
    assert load_model(tmp_path, top_k=1).config == tiny_config(MoEConfig, top_k=1)


def test_gpt2_as_transformers_saves_it(tmp_path):
    model = random_model(tiny_config(GPT2Config, mlp_ratio=2))
    save_model(model, tmp_path)
    stored = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    stored = {f"transformer.{name}": x for name, x in stored.items()} | {
        "lm_head.weight": stored["wte.weight"],
        "transformer.h.0.attn.bias": np.tri(16, dtype=bool),
    }
    safetensors.numpy.save_file(stored, tmp_path / "model.safetensors")
    jax.tree.map(np.testing.assert_array_equal, load_model(tmp_path).weights(), model.weights())


@pytest.mark.parametrize(
    ("config_class", "changes", "message"),
    [
        (MoEConfig, {"model_type": "bert"}, "model_type is 'bert'; expected one of"),
        (MoEConfig, {"format_version": 2}, "format_version is 2; expected at most 1"),
        (
            MoEConfig,
            {"format_version": "1"},
            r"format_version is '1'; expected a positive integer, such as 1\.$",
        ),
        (MoEConfig, {"format_version": 0}, "format_version is 0; expected a positive integer"),
        (MoEConfig, {"num_expert": 2}, "MoEConfig has no field num_expert"),
        (
            MoEConfig,
            {"num_experts": 2},
            r"down.kernel has shape \(4, 8, 16\); the config expects \(2, 8, 16\)",
        ),
        (MoEConfig, {"tie_word_embeddings": False}, "output_embedding is missing"),
        (GPT2Config, {"activation_function": "relu"}, "activation_function is 'relu'; expected 'gelu_new'"),
        (GPT2Config, {"n_layer": 1}, "h.1.attn.c_attn.bias has no place"),
        (GPT2Config, {"n_positions": 8}, r"wpe.weight has shape \(16, 16\)"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, config_class, changes, message):
    save_model(random_model(tiny_config(config_class, num_hidden_layers=2)), tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("layers", "message"), [(9999, "expected 1, the blocks stored"), (10**6, "below 10000")]
)
def test_too_many_layers_are_refused_before_any_is_built(tmp_path, monkeypatch, layers, message):
    save_model(random_model(tiny_config(MoEConfig)), tmp_path)
    edit_config(tmp_path, num_hidden_layers=layers)
    monkeypatch.setattr(MoEConfig, "_make_mixer", None)
    with pytest.raises(ValueError, match=f"num_hidden_layers is {layers}; .*{message}"):
        load_model(tmp_path)


@pytest.mark.parametrize("config_class", [MoEConfig, GPT2Config])
def test_weights_must_be_stored_as_floats(tmp_path, config_class):
    model = random_model(tiny_config(config_class))
    save_model(model, tmp_path)
    stored = safetensors.numpy.load_file(tmp_path / "model.safetensors")

    def load_as(dtype):
        safetensors.numpy.save_file(
            {k: x.astype(dtype) for k, x in stored.items()}, tmp_path / "model.safetensors"
        )
        return load_model(tmp_path).weights()["token_embedding"]

    for dtype in (np.float16, jnp.bfloat16, np.float64):
        expected = model.weights()["token_embedding"].astype(dtype).astype(np.float32)
        np.testing.assert_array_equal(load_as(dtype), expected)
    for dtype, name in [(np.int8, "I8"), (np.uint32, "U32"), (bool, "BOOL"), (jnp.float8_e4m3fn, "F8_E4M3")]:
        with pytest.raises(ValueError, match=f"has the type {name}; expected one of F16"):
            load_as(dtype)


def test_a_url_is_no_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    model = random_model(tiny_config(GPT2Config))
    for url in ("gs://bucket/run", Path("s3://bucket/run")):
        with pytest.raises(ValueError, match="folder is the URL"):
            save_model(model, url)
        with pytest.raises(FileNotFoundError, match="is a URL"):
            load_model(url)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_cut_off_or_missing_file_is_named(tmp_path, name):
    save_model(random_model(tiny_config(MoEConfig)), tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"{name} is cut off"):
        load_model(tmp_path)
    (tmp_path / name).unlink()
    with pytest.raises(FileNotFoundError, match=f"has no {name}"):
        load_model(tmp_path)
