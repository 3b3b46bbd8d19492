"""Paged attention in plain JAX.

Each sequence's queries are cut into tiles. All tiles walk over their own keys side by side, a block at a
time, so memory grows with the tokens and the sequences, and not with the keys.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..._core import Arrays
from ..._core.precision import accumulator_dtype
from ..attention.problem import MAX_DISTANCE
from ..attention.softmax import divisor, unfused
from .operands import INDICES, PAGES
from .sequences import owners, row_ranges

_MOST_TILE_QUERIES = 128
_BLOCK_KEYS = 256


@dataclasses.dataclass(frozen=True)
class Options:
    value_dim: int
    scale: float
    window: int | None  # the operand `window` replaces it
    soft_cap: float | None
    returns_lse: bool
    precision: lax.PrecisionLike


class Tiles(NamedTuple):
    """Each field starts with an axis of tiles."""

    sequence: jax.Array
    rows: jax.Array  # [tiles, queries]; past the last token where the tile has no query
    positions: jax.Array  # [tiles, queries]; negative there
    first_key: jax.Array
    end_key: jax.Array


def is_empty(arrays: Mapping[str, Any], **_: Any) -> bool:
    return 0 in (*arrays["query"].shape, *arrays["page_table"].shape)


def attend(arrays: Arrays, *, options: Options, **_: Any) -> Arrays:
    query = arrays["query"]
    if is_empty(arrays):
        lse = jnp.full(query.shape[:-1], -jnp.inf, accumulator_dtype(query.dtype))
        return {"out": jnp.zeros((*lse.shape, options.value_dim), query.dtype), "lse": lse}
    if query.ndim == 4:
        return _attend(arrays, options)
    shared = {name: x[0] for name, x in arrays.items() if x.shape[0] != query.shape[0]}
    mapped = {name: x for name, x in arrays.items() if name not in shared}
    return jax.vmap(lambda each: attend(each | shared, options=options))(mapped)


def _cut_into_tiles(arrays: Arrays, window: jax.Array | int) -> Tiles:
    tokens, (count, width) = arrays["query"].shape[0], arrays["page_table"].shape
    if "query_starts" in arrays:
        size = min(1 << (max(tokens // count, 1).bit_length() - 1), _MOST_TILE_QUERIES)
        most_tiles = min(tokens // size + count, tokens)
    else:
        size, most_tiles = 1, count
    first_rows, queries = row_ranges(arrays, tokens)
    ends = jnp.cumsum(-(-queries // size))
    sequence, index = owners(ends, most_tiles)

    query = (index * size)[:, None] + jnp.arange(size, dtype=jnp.int32)
    exists = query < queries[sequence, None]
    lengths = arrays["lengths"].clip(0, min(width * arrays["key_pages"].shape[1], MAX_DISTANCE))
    positions = jnp.where(exists, (lengths - queries)[sequence, None] + query, -1)
    rows = jnp.where(exists, first_rows[sequence, None] + query, tokens)
    return Tiles(sequence, rows, positions, jnp.maximum(positions[:, 0] - window, 0), positions.max(1) + 1)


def _attend(operands: Arrays, options: Options) -> Arrays:
    """One problem. The einsums' letters are those of operands.py, with i for a tile and k for a key."""
    arrays = {name: x[0] if name in INDICES else x for name, x in operands.items()}
    arrays |= {name: jnp.moveaxis(arrays[name], 0, 2) for name in PAGES if name in arrays}
    query = arrays["query"] = arrays["query"].swapaxes(0, 1)
    dtype, wide = query.dtype, accumulator_dtype(query.dtype)
    einsum = functools.partial(jnp.einsum, precision=options.precision, preferred_element_type=wide)
    window = arrays.get("window", MAX_DISTANCE if options.window is None else options.window)
    window = jnp.clip(window, -1, MAX_DISTANCE)
    tiles = _cut_into_tiles(arrays, window)
    queries = query.at[tiles.rows].get(mode="clip")
    page_count, page_size = arrays["key_pages"].shape[:2]
    block_keys = min(_BLOCK_KEYS, arrays["page_table"].shape[1] * page_size)
    positions = tiles.positions[:, None, :, None, None]

    def of_heads(name: str) -> jax.Array | float:
        return arrays[name][:, None, None, None] if name in arrays else 1.0

    def step(block: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        out, row_max, row_sum = state
        keys = tiles.first_key[:, None] + block * block_keys + jnp.arange(block_keys, dtype=jnp.int32)
        # Past its last key a tile reads that one again, and so never an unused slot.
        read = jnp.minimum(keys, tiles.end_key[:, None] - 1).clip(0)
        page = arrays["page_table"][tiles.sequence[:, None], read // page_size].clip(0, page_count - 1)
        key = arrays["key_pages"][page, read % page_size].astype(dtype)
        has_values = "value_pages" in arrays
        value = arrays["value_pages"][page, read % page_size].astype(dtype) if has_values else key

        logits = einsum("ithgd,ikhd->ihtgk", queries, key) * (options.scale * of_heads("key_scale"))
        if options.soft_cap is not None:
            logits = options.soft_cap * jnp.tanh(logits / options.soft_cap)
        keys = keys[:, None, None, None, :]
        logits = jnp.where((positions - window <= keys) & (keys <= positions), unfused(logits), -jnp.inf)
        new_max = jnp.maximum(row_max, logits.max(-1, keepdims=True))
        weights, correction = jnp.exp(logits - new_max), jnp.exp(row_max - new_max)
        values = einsum("ihtgk,ikhv->ihtgv", weights.astype(dtype), value[..., : options.value_dim])
        return out * correction + values, new_max, row_sum * correction + weights.sum(-1, keepdims=True)

    count, size, kv_heads, heads_per_kv, _ = queries.shape
    zeros, limits = jnp.zeros((count, kv_heads, size, heads_per_kv, 1), wide), jnp.finfo(wide)
    sinks = arrays["sinks"][:, None, :, None] if "sinks" in arrays else jnp.asarray(-jnp.inf, wide)
    row_max = zeros + sinks.clip(limits.min, limits.max)
    row_sum = jnp.where(sinks == -jnp.inf, zeros, 1)
    blocks = -(-(tiles.end_key - tiles.first_key).max() // block_keys)
    start = (jnp.zeros((*zeros.shape[:-1], options.value_dim), wide), row_max, row_sum)
    out, row_max, row_sum = lax.fori_loop(jnp.int32(0), blocks, step, start)

    out = jnp.where((positions >= 0) & (window >= 0), out * (of_heads("value_scale") / divisor(row_sum)), 0)
    lse = jnp.where(sinks == jnp.inf, jnp.inf, row_max + jnp.log(row_sum))

    def by_token(x: jax.Array, padding: float) -> jax.Array:
        rows = jnp.full((*query.shape[:3], x.shape[-1]), padding, x.dtype)
        return rows.at[tiles.rows].set(x.swapaxes(1, 2), mode="drop").swapaxes(0, 1)

    return {"out": by_token(out.astype(dtype), 0), "lse": by_token(lse, -jnp.inf)[..., 0]}
