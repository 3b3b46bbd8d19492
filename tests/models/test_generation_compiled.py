"""The loop of `generate`, compiled for an H100."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from h100 import FREE, compile_for, h100_mesh

from jax_flashattn.models import GPT2Config, LanguageModel, generate


@pytest.mark.slow
def test_a_step_copies_neither_weights_nor_the_cache():
    config = GPT2Config(vocab_size=8192, hidden_size=2048, num_hidden_layers=1, num_heads=16)
    model = nnx.eval_shape(
        lambda: LanguageModel(config, dtype=jnp.bfloat16, implementation="cutlass", rngs=nnx.Rngs(0))
    )

    def run(weights):
        return generate(model.with_weights(weights), np.ones((1, 64), np.int32), 128)

    with jax.numpy_dtype_promotion("standard"):
        text = compile_for(h100_mesh(x=1), run, model.weights(), {}).as_text()
    [name] = re.findall(r"body=(%[\w.-]+)", text)
    body = text.split(f"\n{name} ")[1].split("\n}")[0]
    kernels = [x for x in re.findall(r"(%\S+) = (.*?[})\]]) ([a-z-]+)\(", body) if x[2] not in FREE]

    def size(result):
        return max(math.prod(map(int, re.findall(r"\d+", x))) for x in re.findall(r"\[([\d,]*)\]", result))

    # All that a step writes is smaller than the cache, which it updates in place.
    large = [name for name, result, _ in kernels if size(result) >= (64 + 128) * 2048]
    assert ["dynamic_update_slice" in name for name in large] == [True, True], large
    assert body.count('custom_call_target="jfa_attention_forward"') == 1
