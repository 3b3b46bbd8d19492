"""Paged attention and the writing of pages in NumPy's float64, and batches to try them on."""

import jax.numpy as jnp
import numpy as np
from element_bounds import Expected, rounding

FLOAT8 = jnp.float8_e4m3fn
NONSENSE = (-1, -(2**31), 2**31 - 1, 10**6)


def make_batch(
    lengths,
    queries=None,
    *,
    heads=(4, 2),
    dims=(64, 64),
    page_size=16,
    dtype=jnp.bfloat16,
    page_dtype=None,
    latent=False,
    padding=0,
    window=None,
    seed=0,
):
    """The arrays of a call, by keyword. Pages are shuffled, and whatever no query sees is NaN or nonsense.

    `latent` leaves out the values' pages; pass `value_dim=dims[1]`. Pass `window` on as `local_window_size`.
    """
    rng, lengths = np.random.default_rng(seed), np.asarray(lengths)
    counts = np.ones_like(lengths) if queries is None else np.asarray(queries)
    page_counts = -(-lengths // page_size)
    free = list(rng.permutation(page_counts.sum() + 2))
    table = rng.choice(NONSENSE, (len(lengths), page_counts.max() + 1))
    is_used = np.zeros((len(free), page_size), bool)
    for n, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        keys = np.arange(0 if window is None else max(length - count - window, 0), length if count else 0)
        for entry in np.unique(keys // page_size):
            table[n, entry] = free.pop()
        is_used[table[n, keys // page_size], keys % page_size] = True

    def pages(dim):
        x = rng.standard_normal((*is_used.shape, heads[1], dim), np.float32)
        x[~is_used] = np.nan
        return x.astype(page_dtype or dtype)

    query = rng.standard_normal((counts.sum() + padding, heads[0], dims[0]), np.float32)
    query[counts.sum() :] = np.nan
    arrays = {
        "query": query.astype(dtype),
        "key_pages": pages(dims[0]),
        "value_pages": None if latent else pages(dims[1]),
        "page_table": table.astype(np.int32),
        "key_value_seq_lengths": lengths.astype(np.int32),
    }
    return arrays | (
        {} if queries is None else {"query_starts": np.append(0, counts.cumsum()).astype(np.int32)}
    )


def attention(
    query,
    key_pages,
    value_pages,
    page_table,
    key_value_seq_lengths,
    *,
    query_starts=None,
    scale=None,
    local_window_size=None,
    logits_soft_cap=None,
    sinks=None,
    key_scale=None,
    value_scale=None,
    value_dim=None,
):
    """An `Expected` for "out" and for "lse". Bounds allow float32 sums, and weights in the query's dtype."""
    dtype, (tokens, heads, dim) = query.dtype, query.shape
    query, key_pages, page_table = (
        np.asarray(query, np.float64),
        np.asarray(key_pages),
        np.asarray(page_table),
    )
    if value_pages is None:
        value_pages = key_pages[..., :value_dim]
        value_scale = key_scale if value_scale is None else value_scale
    value_pages, (_, page_size, kv_heads, value_dim) = np.asarray(value_pages), value_pages.shape
    starts = np.arange(len(page_table) + 1) if query_starts is None else np.asarray(query_starts)
    window = 2**40 if local_window_size is None else int(local_window_size)
    scale = dim**-0.5 if scale is None else float(scale)
    key_scale, value_scale = (
        np.broadcast_to(np.asarray(1 if x is None else x, np.float64), kv_heads)
        for x in (key_scale, value_scale)
    )
    sinks = np.broadcast_to(np.asarray(-np.inf if sinks is None else sinks, np.float64), heads)
    sum_eps = float(np.finfo(np.float64 if dtype == np.float64 else np.float32).eps)

    out, out_bound = np.zeros((2, tokens, heads, value_dim))
    lse, lse_bound = np.full((tokens, heads), -np.inf), np.zeros((tokens, heads))
    for n, length in enumerate(np.asarray(key_value_seq_lengths).tolist()):
        rows = slice(starts[n], starts[n + 1])
        positions = np.arange(length - len(query[rows]), length)[:, None]
        if not len(positions):
            continue
        keys = np.arange(max(positions[0, 0] - window, 0), length)
        visible = (positions - window <= keys) & (keys <= positions)
        slots = page_table[n, keys // page_size], keys % page_size
        all_keys, all_values = key_pages[slots].astype(np.float64), value_pages[slots].astype(np.float64)
        for head in range(heads):
            kv_head = head // (heads // kv_heads)
            q, k = query[rows, head], all_keys[:, kv_head] * key_scale[kv_head] * scale
            v = all_values[:, kv_head] * value_scale[kv_head]
            logits = q @ k.T
            logit_error = 16 * sum_eps * (1 + (np.abs(q) @ np.abs(k).T).max(1, initial=0))
            if logits_soft_cap:
                logits = logits_soft_cap * np.tanh(logits / logits_soft_cap)
                logit_error += 16 * sum_eps * logits_soft_cap
            logits = np.where(visible, logits, -np.inf)
            total = np.logaddexp(np.logaddexp.reduce(logits, 1, initial=-np.inf), sinks[head])
            weights = np.exp(logits - np.where(total == -np.inf, 0, total)[:, None])
            out[rows, head], lse[rows, head], lse_bound[rows, head] = weights @ v, total, 8 * logit_error
            weight_error = rounding(weights, dtype) * visible + 4 * logit_error[:, None] * weights
            out_bound[rows, head] = weight_error @ np.abs(v)
    return {"out": Expected(out, out_bound + rounding(out, dtype)), "lse": Expected(lse, lse_bound)}


def write(pages, new, page_table, key_value_seq_lengths, *, query_starts=None, scale=None):
    pages, new = np.array(pages), np.asarray(new).astype(np.float32)
    starts = np.arange(len(page_table) + 1) if query_starts is None else np.asarray(query_starts)
    largest = float(jnp.finfo(pages.dtype).max)
    new = (new / np.asarray(1 if scale is None else scale, np.float32).reshape(-1, 1)).clip(-largest, largest)
    for n, length in enumerate(np.asarray(key_value_seq_lengths).tolist()):
        for row in range(starts[n], starts[n + 1]):
            entry, slot = divmod(length - int(starts[n + 1] - row), pages.shape[1])
            if 0 <= entry < page_table.shape[1] and 0 <= page_table[n, entry] < len(pages):
                pages[page_table[n, entry], slot] = new[row].astype(pages.dtype)
    return pages
