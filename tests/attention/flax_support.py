"""Flax's attention modules and ours behind one interface, for NNX and for Linen."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import jit, normal
from flax import linen as nn
from flax import nnx

import jax_flashattn as jfa
import jax_flashattn.linen
import jax_flashattn.nnx

X = normal(np.random.default_rng(0), (2, 12, 32))


def assert_close(actual, expected, dtype=jnp.float32):
    """Within a few roundings of `dtype` of the largest element, as a layer has several products."""
    largest = max(np.abs(x).max() for x in jax.tree.leaves(expected))
    atol = (1e-5 if dtype == jnp.float32 else 5e-3) * largest
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.asarray(ours, np.float32), theirs, atol=atol, rtol=0)


def exactly(function):
    """Jitted, with float32 products even on a GPU."""
    return jax.default_matmul_precision("highest")(jit(function))


def random_like(shapes):
    rng = np.random.default_rng(2)
    return jax.tree.map(lambda x: 0.2 * normal(rng, x.shape), shapes)


class NNX:
    """Builds and applies a module as a function of its parameters and cache."""

    stock, ours = nnx.MultiHeadAttention, jfa.nnx.MultiHeadAttention

    def __init__(self, cls, decode=False, **kwargs):
        def make():
            layer = cls(4, 32, num_kv_heads=2, normalize_qk=True, decode=decode, rngs=nnx.Rngs(0), **kwargs)
            if decode:
                layer.init_cache(X.shape, kwargs.get("dtype", jnp.float32))
            return layer

        self.graph, params, cache = nnx.split(nnx.eval_shape(make), nnx.Param, nnx.Cache)
        self.params, self.cache = (
            random_like(params),
            jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), cache),
        )

    def apply(self, params, cache, *args, **kwargs):
        layer = nnx.merge(self.graph, params, cache, copy=True)
        return layer(*args, **kwargs), nnx.state(layer, nnx.Cache)


class Linen:
    stock, ours = nn.MultiHeadDotProductAttention, jfa.linen.MultiHeadDotProductAttention

    def __init__(self, cls, **kwargs):
        self.layer = cls(4, normalize_qk=True, **kwargs)
        shapes = jax.eval_shape(self.layer.init, jax.random.key(0), X)
        self.params = random_like(shapes["params"])
        self.cache = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes.get("cache", {}))

    def apply(self, params, cache, *args, **kwargs):
        out, state = self.layer.apply({"params": params, "cache": cache}, *args, mutable=["cache"], **kwargs)
        return out, state["cache"]


each_api = pytest.mark.parametrize("api", [NNX, Linen])


def decoded(model, sizes, **kwargs):
    step = exactly(functools.partial(model.apply, **kwargs))
    cache, outs = model.cache, []
    for tokens in np.split(X, np.cumsum(sizes), 1)[:-1]:
        out, cache = step(model.params, cache, tokens)
        outs.append(out)
    return np.concatenate(outs, 1)
