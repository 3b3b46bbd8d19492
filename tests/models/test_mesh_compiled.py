"""The training step of a Llama 3 8B at length 8192, with sharded weights, compiled for 8 H100s.

The test compiles one block. As a script, this compiles all 32 and prints a device's memory.
"""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from h100 import collectives, h100_mesh
from meshes import no_warning

from jax_flashattn.models import LanguageModel, LlamaConfig
from wikitext_lm import step
from wikitext_lm.batches import Batch
from wikitext_lm.mesh import Placement

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_heads": 32,
    "num_kv_heads": 8,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
    "dropout": 0.0,
}


def compile_step(layers, data, tensor):
    """As the scripts do with --fsdp and --remat, for a packed row on each data-parallel device."""
    sizes = {"data": data, "experts": 1, "sequence": 1} | ({"tensor": tensor} if tensor > 1 else {})
    placement = Placement(h100_mesh(**sizes), fsdp=True)
    config = LlamaConfig(**LLAMA_8B, num_hidden_layers=layers)
    options = {"dtype": jnp.bfloat16, "implementation": "cutlass", "remat": True}
    model = nnx.eval_shape(lambda: LanguageModel(config, **options, rngs=nnx.Rngs(0)))
    train = functools.partial(step.train_step, model, step.Recipe(100, 1e-4, 5, 0.1, 1.0, 0, False))
    state, ids = jax.eval_shape(step.initial_state, model.weights()), np.zeros((1, data, 8192), np.int32)
    with no_warning(), jax.numpy_dtype_promotion("standard"):
        return placement.lower(train, state, Batch(ids, ids, ids > 0, ids), updates_first=True).compile()


def attention_shapes(compiled):
    return set(re.findall(r'= \(bf16\[([\d,]+)\].*custom_call_target="jfa_attention', compiled.as_text()))


@pytest.mark.slow
def test_each_device_keeps_its_rows_its_heads_and_its_share_of_the_mlp():
    compiled = compile_step(layers=1, data=2, tensor=4)
    text = compiled.as_text()
    assert attention_shapes(compiled) == {"1,2,4,8192,128"}
    assert collectives(compiled) == {"all-gather", "all-reduce", "reduce-scatter"}
    assert "bf16[4096,3584]" in text
    assert not re.search(r"\[[\d,]*\b14336\b|\[2,8192,4096\]", text)
    # A weight and two moments. Only "data" splits the two tables.
    tables, block = 2 * 128256 * 4096, 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    expected = 12 * (tables / 2 + block / 8)
    assert compiled.memory_analysis().argument_size_in_bytes == pytest.approx(expected, rel=1e-3)


if __name__ == "__main__":
    compiled = compile_step(layers=32, data=8, tensor=1)
    memory = compiled.memory_analysis()
    state = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    print(f"attention on {attention_shapes(compiled)}")
    print(f"{state / 1e9:.1f} GB of state, {memory.temp_size_in_bytes / 1e9:.1f} GB of temporaries")
