"""The convolution of `KimiDeltaAttention`, with its SiLU and its norm."""

import re

import convolution_reference as reference
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_flashattn.nnx import KimiDeltaAttention


def check(dtype, shape, taps, normalises, implementation):
    arrays = reference.draw(dtype, shape, taps)
    actual = reference.with_gradients(*arrays, normalises=normalises, implementation=implementation)
    reference.assert_matches(actual, *arrays, normalises)


def test_16_bits_without_a_gpu():
    """These go through the primitives."""
    check(jnp.bfloat16, (2, 40, 2, 8), 3, True, None)


@pytest.mark.parametrize(
    ("shape", "taps", "normalises"),
    [((2, 203, 5, 128), 4, True), ((3, 65, 3, 16), 2, True), ((1, 128, 1, 64), 4, False)],
    ids=["wide", "narrow", "no norm"],
)
def test_ragged_shapes(kernels, shape, taps, normalises):
    check(jnp.bfloat16, shape, taps, normalises, kernels)


def make_layer(implementation=None, **options):
    return KimiDeltaAttention(
        2, 64, head_dim=128, dtype=jnp.bfloat16, implementation=implementation, **options, rngs=nnx.Rngs(0)
    )


@pytest.mark.parametrize(("length", "conv_size", "calls"), [(64, 4, 3), (64, 5, 0), (1, 4, 0)])
def test_what_the_kernel_does_not_suit_is_left_to_xla(lower_for_cuda, length, conv_size, calls):
    graph, state = nnx.split(nnx.eval_shape(lambda: make_layer(conv_size=conv_size)))
    x = jax.ShapeDtypeStruct((2, length, 64), jnp.bfloat16)
    text = lower_for_cuda(lambda state, x: nnx.merge(graph, state)(x), state, x)
    assert len(re.findall('target = "jfa_kda_forward/convolution"', text)) == calls


def test_a_prompt_in_parts_and_then_steps_follow_the_portable_layer(kernels):
    options = {"num_value_heads": 4, "decay_per_head": True}
    layer, portable = (nnx.jit(lambda name=name: make_layer(name, **options))() for name in (kernels, "xla"))
    x = np.random.default_rng(0).normal(size=(2, 82, 64)).astype(jnp.bfloat16)
    expected = np.float32(nnx.jit(lambda layer, x: layer(x))(portable, x))
    layer.init_cache(x.shape)
    decode = nnx.jit(lambda layer, x: layer(x, decode=True))
    out = np.concatenate([np.float32(decode(layer, part)) for part in np.split(x, [40, 80, 81], 1)], 1)
    assert (np.linalg.norm(out - expected, axis=2) < 2e-2 * np.linalg.norm(expected, axis=2)).all()
