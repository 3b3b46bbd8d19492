"""`paged_attention`: from the user's arguments to the primitive's arrays and back."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ..._core import Arrays, Implementation, check_implementation, vary_together
from ..._core.arguments import as_flag, as_floats, check_same_dtype
from ..._core.precision import as_precision
from ..attention import checks as attention_checks
from ..attention.api import Window
from . import checks, primitives, sharding
from .operands import INDICES, OPERANDS, PAGES


def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike | None,
    page_table: ArrayLike,
    key_value_seq_lengths: ArrayLike,
    *,
    query_starts: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    local_window_size: Window = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
    value_dim: int | None = None,
    return_residual: bool = False,
    implementation: Implementation = None,
) -> Any:
    """Causal attention of N sequences' last tokens to a cache of pages: decoding, prefill, or both at once.

    Key j of sequence n is `key_pages[page_table[n, j // page size], j % page size]`. Sequences may share
    pages. Table entries and slots that no query sees may hold anything, NaN included, and pages wholly behind
    a window are never read. A sequence whose length or pages are out of range gets an unspecified result,
    and changes no other's. There are no gradients.

    Args:
        query: [tokens, H, D], the sequences' queries end to end.
        key_pages: [P, page size, Hkv, D], in the dtype of `query` or in float8_e4m3fn. Query head n reads key
            head n // (H / Hkv). The kernels take page sizes that are multiples of 16.
        value_pages: [P, page size, Hkv, Dv], in the dtype of `key_pages`. With None, the values are the first
            `value_dim` channels of the keys, as in multi-head latent attention (MLA).
        page_table: int[N, most pages], each sequence's pages in order.
        key_value_seq_lengths: int[N], the new tokens included. Call `write_pages` first.
        query_starts: int[N + 1], not decreasing. Sequence n owns the rows from `query_starts[n]` up to
            `query_starts[n + 1]`; by default, row n. Any other row is padding, and gives 0.
        scale: A scalar, which may be traced. The default is 1 / sqrt(D).
        local_window_size: A query at position p sees only the keys from p - local_window_size on. It may be
            traced. Of a pair (left, right), the left side counts.
        logits_soft_cap: c, which turns each logit x into c * tanh(x / c).
        sinks: float[H]. One more logit for each head in the softmax's denominator, with no value.
        key_scale: A scalar or float[Hkv]. A key is the stored one times this.
        value_scale: Likewise for values. Where `value_pages` is None, the default is `key_scale`.
        value_dim: Dv, where `value_pages` is None.
        return_residual: Also return the log-sum-exp of the logits, float32[tokens, H]. It is -inf for
            padding.
        implementation: "cutlass" for the kernels or an error, or "xla" for the portable path. None takes the
            kernels where they can serve, and on a GPU warns once if not.

    Returns:
        The output, [tokens, H, Dv] in the dtype of `query`; with `return_residual`, (output, log-sum-exp).
    """
    check_implementation(implementation)
    query, key_pages = as_floats("query", query), checks.pages("key_pages", key_pages)
    checks.query_and_keys(query, key_pages)
    given = {"query": query, "key_pages": key_pages}
    if value_pages is not None:
        given["value_pages"] = checks.pages("value_pages", value_pages)
        check_same_dtype("value_pages", given["value_pages"], "key_pages", key_pages)
    elif value_scale is None:
        value_scale = key_scale
    given |= checks.sequences(page_table, key_value_seq_lengths, query_starts, "query", query.shape[0])

    for name, x in (("key_scale", key_scale), ("value_scale", value_scale)):
        if x is not None:
            given[name] = checks.for_each_head(name, x, key_pages.shape[2], query.dtype)
    if sinks is not None:
        given["sinks"] = checks.for_each_head("sinks", sinks, query.shape[1], query.dtype)
    static_scale, traced = attention_checks.scale(scale, query)
    if traced:
        static_scale = 1.0
        given["key_scale"] = given.get("key_scale", 1) * jnp.full(key_pages.shape[2], traced["scales"])
    window, traced = checks.window(local_window_size)
    options = primitives.Options(
        value_dim=checks.value_dim(value_dim, key_pages, given.get("value_pages")),
        scale=static_scale,
        window=window,
        soft_cap=attention_checks.soft_cap(logits_soft_cap),
        returns_lse=as_flag("return_residual", return_residual),
        precision=as_precision(),
    )
    return _attention(given | traced, options, implementation)


# Jitted so that in an eager call, too, XLA turns the transposes into layouts and copies nothing.
@functools.partial(jax.jit, static_argnums=(1, 2))
def _attention(given: Arrays, options: primitives.Options, implementation: Implementation) -> Any:
    given = sharding.align(given)
    tokens, heads, _ = given["query"].shape
    kv_heads = given["key_pages"].shape[2]

    def heads_first(name: str, x: jax.Array) -> jax.Array:
        if name in INDICES:
            return jnp.broadcast_to(x, (kv_heads, *x.shape))
        if name in PAGES:
            return jnp.moveaxis(x, 2, 0)
        if name == "query":
            return x.reshape(tokens, kv_heads, heads // kv_heads, x.shape[2]).swapaxes(0, 1)
        return x.reshape(kv_heads, heads // kv_heads) if name == "sinks" else x

    arrays = {row.name: heads_first(row.name, given[row.name]) for row in OPERANDS.rows if row.name in given}
    operands = vary_together(sharding.split_like_query(arrays))
    results = primitives.attend(operands, options=options, implementation=implementation)
    out = results["out"].swapaxes(0, 1).reshape(tokens, heads, options.value_dim)
    return (out, results["lse"].swapaxes(0, 1).reshape(tokens, heads)) if options.returns_lse else out
