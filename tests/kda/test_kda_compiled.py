"""What XLA makes of KDA for H100s: the traffic of a split sequence, and the copies of a decoding step."""

import math
import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from h100 import COLLECTIVES, FREE, compile_for, h100_mesh, operations
from jax import P

from jax_flashattn import chunk_kda
from jax_flashattn.nnx import KimiDeltaAttention

TOKENS = P(None, "tokens")


def traffic(text):
    """The elements in the results of all collectives."""
    results = re.findall(rf"= (.*?) (?:{'|'.join(COLLECTIVES)})(?:-start)?\(", text)
    shapes = re.findall(r"\w+\[([\d,]+)\]", " ".join(results))
    return sum(math.prod(map(int, shape.split(","))) for shape in shapes)


@pytest.mark.slow
def test_a_split_layers_traffic_does_not_grow_with_the_length():
    mesh = h100_mesh(tokens=8)
    layer = nnx.eval_shape(lambda: KimiDeltaAttention(2, 256, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))
    graph, state = nnx.split(layer)

    def on_shard(x, ids):
        layer = nnx.merge(graph, jax.tree.map(lambda w: jnp.ones(w.shape, w.dtype), state))
        return layer(x, segment_ids=ids, axis_name="tokens")

    def both_passes(arrays):
        split = jax.shard_map(on_shard, in_specs=TOKENS, out_specs=TOKENS)
        out, pull_back = jax.vjp(lambda x: split(x, arrays["ids"]), arrays["x"])
        return out, pull_back(out)

    def compiled(length):
        arrays = {
            "x": jax.ShapeDtypeStruct((1, length, 256), jnp.bfloat16),
            "ids": jax.ShapeDtypeStruct((1, length), jnp.int32),
        }
        return compile_for(mesh, both_passes, arrays, dict.fromkeys(arrays, TOKENS)).as_text()

    short, long = compiled(2**13), compiled(2**19)
    assert 'custom_call_target="jfa_kda_backward"' in long
    # M and Z from 8 devices, with room for the gradient of one state, and for the halos.
    assert 2 < traffic(long) / (8 * 2 * 128 * 128) <= traffic(short) / (8 * 2 * 128 * 128) < 2.5


def test_a_decoding_step_copies_no_donated_state():
    placed = jax.NamedSharding(h100_mesh(devices=1), P())

    def step(state, q, v, g):
        return chunk_kda(q, q, v, g, g, initial_state=state, output_final_state=True)

    types = [((64, 32, 128, 128), "float32"), ((64, 1, 16, 128), "bfloat16"), ((64, 1, 32, 128), "bfloat16")]
    arrays = [jax.ShapeDtypeStruct(*x, sharding=placed) for x in (*types, ((64, 1, 32), "float32"))]
    compiled = jax.jit(step, donate_argnums=0).trace(*arrays).lower(lowering_platforms=("cuda",)).compile()
    assert operations(compiled.as_text()).keys() - FREE == {"custom-call"}
