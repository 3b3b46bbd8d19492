"""Attention's options, beside the peers that have them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tables
from contenders import BOTH, OURS, Arrays, Contender, Problem, compare, normal, size
from workers import Steps

import jax_flashattn as jfa
from suites.attention import FA3, JAX_CUDNN, Shape, flash_attention_3, jax_cudnn, ours

PLAIN = "Ours without the option"
SHAPE = Shape(2, 8192, 16, 16, 128)
DOCUMENT = size(1000, 10)


def window() -> Steps:
    options = {"is_causal": True, "local_window_size": (size(1024, 8), 0)}
    fa3 = flash_attention_3(is_causal=True, window_size=options["local_window_size"])
    return compare(
        SHAPE.problem(), {OURS: ours(**options), JAX_CUDNN: jax_cudnn(**options), FA3: fa3}, [BOTH]
    )


def documents() -> Steps:
    batch, length, heads, dim = jax.eval_shape(SHAPE.draw)[0].shape
    ids = np.tile(np.arange(length, dtype=np.int32) // DOCUMENT, (batch, 1))
    starts = np.flatnonzero(np.diff(ids.ravel(), prepend=-1, append=-1)).astype(np.int32)

    def draw() -> Arrays:
        own = jnp.broadcast_to(jnp.arange(length) // DOCUMENT, (batch, length))
        return *SHAPE.draw(), own, own[:, None, :, None] == own[:, None, None, :]

    def packed(query: jax.Array, key: jax.Array, value: jax.Array, *_: jax.Array) -> jax.Array:
        import dew_flash_attn

        flat = (x.reshape(-1, heads, dim) for x in (query, key, value))
        return dew_flash_attn.flash_mha_varlen(*flat, starts, DOCUMENT, is_causal=True).reshape(query.shape)

    attend, cudnn = ours(is_causal=True).function, jax_cudnn(is_causal=True).function
    contenders = {
        OURS: Contender(lambda q, k, v, ids, mask: attend(q, k, v, segment_ids=ids)),
        JAX_CUDNN: Contender(lambda q, k, v, ids, mask: cudnn(q, k, v, mask=mask), "jax"),
        FA3: Contender(packed, "dew_flash_attn"),
    }
    return compare(Problem(draw, 3), contenders, [BOTH])


def bias(is_causal: bool) -> Steps:
    def draw() -> Arrays:
        arrays = SHAPE.draw()
        _, length, heads, _ = arrays[0].shape
        return *arrays, normal(4, 1, heads, length, length)

    contenders = {OURS: ours(is_causal=is_causal), JAX_CUDNN: jax_cudnn(is_causal=is_causal)}
    return compare(Problem(draw, 3), contenders, [BOTH])


def beside_plain(contender: Contender) -> Steps:
    return compare(SHAPE.problem(), {OURS: contender, PLAIN: ours(is_causal=True)}, [BOTH])


def sparse(rule: Callable[..., jax.Array], as_array: bool = False) -> Steps:
    """`rule(i, j)` as a block mask, or as an array, beside our causal attention."""
    length = jax.eval_shape(SHAPE.draw)[0].shape[1]

    def draw() -> Arrays:
        mask = jfa.block_mask(lambda b, h, i, j: rule(i, j), length, length)
        return *SHAPE.draw(), mask.to_dense() if as_array else mask

    attend, causal = ours().function, ours(is_causal=True).function
    contenders = {
        OURS: Contender(lambda q, k, v, mask: attend(q, k, v, mask=mask)),
        PLAIN: Contender(lambda q, k, v, _: causal(q, k, v)),
    }
    return compare(Problem(draw, 3), contenders, [BOTH])


def term(name: str, draw: Callable[[int], Any], has_gradient: bool) -> Steps:
    """Causal attention with the option `name`, which `draw` makes from the number of heads."""
    heads, causal = jax.eval_shape(SHAPE.draw)[0].shape[2], ours(is_causal=True).function
    contenders = {
        OURS: Contender(lambda q, k, v, x: causal(q, k, v, **{name: x})),
        PLAIN: Contender(lambda q, k, v, _: causal(q, k, v)),
    }
    return compare(Problem(lambda: (*SHAPE.draw(), draw(heads)), 3 + has_gradient), contenders, [BOTH])


def in_float16(*arrays: jax.Array) -> Arrays:
    return tuple(x.astype(jnp.float16) for x in arrays)


def beside_peers(shape: Shape) -> Steps:
    makers = {OURS: ours, JAX_CUDNN: jax_cudnn, FA3: flash_attention_3}
    contenders = {name: make(is_causal=True) for name, make in makers.items()}
    return compare(shape.problem(), contenders, [BOTH])


WORKERS = 2
CASES = {
    "Causal, window 1024": window,
    "Causal, packed documents of 1000 (cuDNN takes a dense mask)": documents,
    "A [1, H, T, S] bias": functools.partial(bias, False),
    "The same, causal": functools.partial(bias, True),
    "Causal, dropout 0.1": lambda: beside_plain(
        ours(is_causal=True, dropout_rate=0.1, dropout_rng=jax.random.key(0))
    ),
    "Causal, `reproducible=True`": lambda: beside_plain(ours(is_causal=True, reproducible=True)),
    "Causal, soft cap": lambda: beside_plain(ours(is_causal=True, logits_soft_cap=50.0)),
    "Causal, ALiBi": lambda: term("alibi_slopes", lambda heads: 2 ** -jnp.linspace(0.5, 8, heads), False),
    "Causal, `relative_bias` of radius 128, with its gradient": lambda: term(
        "relative_bias", lambda heads: normal(4, heads, 257, dtype=jnp.float32), True
    ),
    "Causal, as an array": lambda: sparse(lambda i, j: j <= i, as_array=True),
    "Causal, as a block mask": lambda: sparse(lambda i, j: j <= i),
    "Causal or a prefix of 1000, as a block mask": lambda: sparse(
        lambda i, j: (j <= i) | (j < size(1000, 10))
    ),
    "Causal, window 1024 or the first 64 keys, as a block mask": lambda: sparse(
        lambda i, j: (j <= i) & ((i - j < size(1024, 8)) | (j < size(64, 2)))
    ),
    "Causal, float16": lambda: beside_plain(dataclasses.replace(ours(is_causal=True), arrange=in_float16)),
    "Causal, batch 1, length 131072, 2 heads": functools.partial(beside_peers, Shape(1, 131072, 2, 2, 128)),
    "Causal, dimension 96": functools.partial(beside_peers, SHAPE._replace(dim=96)),
    "Causal, dimension 192": functools.partial(beside_peers, SHAPE._replace(dim=192)),
}


def report(results: tables.Results) -> str:
    names = OURS, JAX_CUDNN, FA3, PLAIN

    def row(case: str) -> list[str]:
        return [
            case,
            *(tables.cell(".3f", tables.seconds(results, case, BOTH, x), scale=1e3) for x in names),
        ]

    return tables.table(["Case", *names], map(row, CASES))
