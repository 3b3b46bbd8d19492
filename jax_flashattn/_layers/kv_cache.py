"""The key-value cache of decoding, laid out as Flax's attention modules have it.

Its index counts the tokens so far: int32[] for all rows, or int32[...] with one for each. A rolling cache is
as long as its window, and keeps position p in slot p % length.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._core.arguments import as_counts, broadcastable
from .._ops.attention import checks
from .._ops.attention.operands import OPERANDS


class Cache(NamedTuple):
    key: jax.Array  # [..., length, heads, dim]
    value: jax.Array
    next_index: jax.Array


class Step(NamedTuple):
    """A call that decodes: what it attends to and with which options, and the cache after it."""

    key: jax.Array
    value: jax.Array
    options: dict[str, Any]
    cache: Cache


def rolling_length(options: dict[str, Any]) -> int:
    """The keys that a query's window holds, its own included."""
    window = options.get("local_window_size")
    left, _, _ = checks.window(window, is_causal=False)
    if left is None:
        raise ValueError(
            f"local_window_size is {window}; expected a left side that is neither open nor traced, since "
            "rolling_cache is True"
        )
    return left + 1


def decode(cache: Cache, key: jax.Array, value: jax.Array, options: dict[str, Any], rolling: bool) -> Step:
    """Adds key and value [..., T, heads, dim] to the cache. `options` are those of the attention call."""
    index, tokens = cache.next_index, key.shape[-3]
    counts: int | jax.Array = tokens
    if index.ndim and (given := options.get("query_seq_lengths")) is not None:
        counts = as_counts("query_seq_lengths", given)
        counts = broadcastable("query_seq_lengths", counts, index.shape, "the batch axes").clip(0, tokens)
    if rolling:
        return _roll(cache, key, value, counts, options)
    options = decode_options(index, counts, options)
    key = append_to_cache("key", cache.key, key, index, counts)
    value = append_to_cache("value", cache.value, value, index, counts)
    return Step(key, value, options, Cache(key, value, index + counts))


def append_to_cache(
    name: str, cache: jax.Array, new: jax.Array, index: jax.Array, counts: int | jax.Array | None = None
) -> jax.Array:
    """Writes new [..., T, heads, dim] at `index`. A full row takes NaN, so that the loss shows.

    With an index for each row, a row writes only its first `counts` tokens.
    """
    _check_new(name, cache, new, may_be_longer=False)
    length, tokens = cache.shape[-3], new.shape[-3]
    counts = tokens if counts is None else counts
    is_full = (index + counts > length)[..., None, None, None]
    new = jnp.where(jnp.broadcast_to(is_full, new.shape), jnp.nan, new.astype(cache.dtype))
    if index.ndim == 0:
        return lax.dynamic_update_slice_in_dim(cache, new, index, cache.ndim - 3)
    token = _along_tokens(tokens, cache)
    slots = jnp.minimum(index, length - counts)[..., None] + token
    return _write(cache, new, slots, token < _for_each_row(counts, cache))


def decode_options(index: jax.Array, counts: int | jax.Array, options: dict[str, Any]) -> dict[str, Any]:
    """`options`, for `counts` new tokens at `index` that see the cache's filled part, by default causally."""
    for name in ("query_offset", "key_value_seq_lengths"):
        if options.get(name) is not None:
            raise ValueError(f"{name} is given; expected None, since decoding takes it from the cache index")
    return {"is_causal": True, **options, "query_offset": index, "key_value_seq_lengths": index + counts}


def _roll(
    cache: Cache, key: jax.Array, value: jax.Array, counts: int | jax.Array, options: dict[str, Any]
) -> Step:
    index, length, tokens = cache.next_index, cache.key.shape[-3], key.shape[-3]
    _check_new("key", cache.key, key, may_be_longer=True)
    _check_new("value", cache.value, value, may_be_longer=True)
    _check_rolling_options(options, length)
    pairs = [(old, new.astype(old.dtype)) for old, new in [(cache.key, key), (cache.value, value)]]
    row_index, row_counts = _for_each_row(index, cache.key), _for_each_row(counts, cache.key)
    token = _along_tokens(tokens, cache.key)
    is_kept = (row_counts - length <= token) & (token < row_counts)
    key, value = (_write(old, new, (row_index + token) % length, is_kept) for old, new in pairs)
    after = Cache(key, value, index + counts)

    if tokens == 1 and _sees_whole_window(options, length):  # Then the keys' order makes no difference.
        options = decode_options(index, counts, options) | {"is_causal": False, "local_window_size": None}
        options |= {"query_offset": None, "key_value_seq_lengths": jnp.minimum(after.next_index, length)}
        return Step(key, value, options, after)

    # A copy in order: the keys that the cache held, and then the new ones.
    held, place = jnp.minimum(row_index, length), _along_tokens(length + tokens, cache.key)
    sources = jnp.where(place < held, (row_index - held + place) % length, length + place - held)
    key, value = (
        jnp.take_along_axis(jnp.concatenate(pair, -3), sources[..., None, None], -3, mode="clip")
        for pair in pairs
    )
    return Step(key, value, decode_options(jnp.minimum(index, length), counts, options), after)


def _check_new(name: str, cache: jax.Array, new: jax.Array, *, may_be_longer: bool) -> None:
    if new.shape[:-3] + new.shape[-2:] != cache.shape[:-3] + cache.shape[-2:] or (
        new.shape[-3] > cache.shape[-3] and not may_be_longer
    ):
        other = "another" if may_be_longer else "a shorter"
        raise ValueError(
            f"the new {name} has shape {new.shape}; expected the cache's, {cache.shape}, or {other} length"
        )


def _check_rolling_options(options: dict[str, Any], length: int) -> None:
    if rolling_length(options) > length:
        raise ValueError(
            f"local_window_size is {options['local_window_size']}; expected at most {length - 1} to the "
            f"left, since the rolling cache holds {length} keys"
        )
    for name in ("segment_ids", *(row.argument for row in OPERANDS.arguments if "s" in row.axes)):
        if options.get(name) is not None:
            raise ValueError(f"{name} is given; expected None, since a rolling cache's keys change places")


def _sees_whole_window(options: dict[str, Any], length: int) -> bool:
    """Whether a lone query sees every key of a rolling cache, and weighs none by its position."""
    left, _, traced = checks.window(options["local_window_size"], is_causal=False)
    terms = (row.argument for row in OPERANDS.arguments if row.reads_position and row.term)
    return left == length - 1 and not traced and all(options.get(name) is None for name in terms)


def _for_each_row(x: int | jax.Array, cache: jax.Array) -> jax.Array:
    """As int32[..., 1], sharded as the cache's batch axes are."""
    rows = jnp.zeros_like(cache[..., 0, 0, 0], jnp.int32)
    return (rows + jnp.broadcast_to(x, rows.shape))[..., None]


def _along_tokens(tokens: int, cache: jax.Array) -> jax.Array:
    return jnp.expand_dims(jnp.arange(tokens, dtype=jnp.int32), range(cache.ndim - 3))


def _write(cache: jax.Array, new: jax.Array, slots: jax.Array, is_kept: jax.Array) -> jax.Array:
    """Puts the tokens of `new` that are kept into their `slots`, int32[..., T], in place."""

    def write_row(row: jax.Array, new: jax.Array, slots: jax.Array) -> jax.Array:
        return row.at[slots].set(new, mode="drop", unique_indices=True)

    write = write_row
    for _ in range(cache.ndim - 3):
        write = jax.vmap(write)
    return write(cache, new, jnp.where(is_kept, slots, cache.shape[-3] + _along_tokens(new.shape[-3], cache)))
