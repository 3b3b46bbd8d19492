"""Writes hub_models/: a tiny random model of each hub type as transformers saves it, and its logits.

Run by hand, where PyTorch and transformers are installed. The tests need neither.
"""

import shutil
from pathlib import Path

import numpy as np
import torch
import transformers

FOLDER = Path(__file__).with_name("hub_models")

SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "eos_token_id": [3, 5],
}
# Of a head's four frequencies, the first is kept, the second is blended, and the others are scaled.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "original_max_position_embeddings": 32,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
MODELS = {
    "llama": {"head_dim": 8, "rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True},
    "mistral": {"head_dim": 6, "sliding_window": 4},
    "qwen2": {"tie_word_embeddings": True, "max_window_layers": 1, **WINDOW},
    "qwen3": {"head_dim": 8, "layer_types": ["sliding_attention", "full_attention"], **WINDOW},
    "mixtral": {"num_local_experts": 3},
    "qwen3_moe": {
        "head_dim": 8,
        "num_experts": 4,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 8,
        **WINDOW,
    },
}


def record(model_type, fields):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **fields)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, mean=float("norm" in name), std=0.3)
    folder = FOLDER / model_type
    shutil.rmtree(folder, ignore_errors=True)
    model.bfloat16().save_pretrained(folder, max_shard_size="5KB" if model_type == "mistral" else "1GB")
    (folder / "generation_config.json").unlink()

    # Loaded anew, since the cast above also rounded the rotary frequencies.
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = torch.randint(32, (2, 12))
    with torch.no_grad():
        np.savez(folder / "recorded.npz", tokens=tokens.int().numpy(), logits=model(tokens).logits.numpy())


if __name__ == "__main__":
    for model_type, fields in MODELS.items():
        record(model_type, fields)
