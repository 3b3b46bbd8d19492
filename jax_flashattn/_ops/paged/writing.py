"""`write_pages`. It is XLA's scatter, which works in place, on every device."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ..._core import Arrays
from ..._core.arguments import FLOAT_NAMES, FLOATS, as_array
from ..._core.precision import accumulator_dtype
from . import checks, sharding
from .sequences import owners, row_ranges


def write_pages(
    pages: ArrayLike,
    new: ArrayLike,
    page_table: ArrayLike,
    key_value_seq_lengths: ArrayLike,
    *,
    query_starts: ArrayLike | None = None,
    scale: ArrayLike | None = None,
) -> jax.Array:
    """Writes each sequence's last keys or values into its pages, for `paged_attention` to read.

    Under `jax.jit` with `pages` donated, it copies nothing. Padding writes nothing, and neither does a token
    whose position lies outside the table or whose page lies outside `pages`. If two tokens go to one slot,
    what it then holds is unspecified.

    Args:
        pages: [P, page size, Hkv, D], in a floating-point dtype or float8_e4m3fn.
        new: [tokens, Hkv, D], the sequences' new tokens end to end. If they are scaled, or rounded to another
            dtype for `pages`, they saturate at its largest finite value.
        page_table: int[N, most pages], each sequence's pages in order.
        key_value_seq_lengths: int[N], the new tokens included.
        query_starts: int[N + 1], as for `paged_attention`. By default, sequence n has row n.
        scale: A scalar or float[Hkv], by which `new` is divided. Give `paged_attention` the same as
            `key_scale` or `value_scale`.

    Returns:
        The pages with those tokens in them.
    """
    pages, new = checks.pages("pages", pages), as_array("new", new)
    for name, x in (("pages", pages), ("new", new)):
        if x.dtype not in (*FLOATS, checks.FLOAT8):
            raise TypeError(f"{name} has dtype {x.dtype}; expected {checks.FLOAT8}, {FLOAT_NAMES}")
    if new.ndim != 3 or new.shape[1:] != pages.shape[2:]:
        raise ValueError(f"new has shape {new.shape}; expected [tokens, {pages.shape[2]}, {pages.shape[3]}]")
    given = {"pages": pages, "new": new}
    given |= checks.sequences(page_table, key_value_seq_lengths, query_starts, "new", new.shape[0])
    if scale is not None:
        given["scale"] = checks.for_each_head("scale", scale, pages.shape[2], new.dtype)
    return _write(given)


@jax.jit
def _write(given: Arrays) -> jax.Array:
    given = sharding.align(given)
    pages, new, table = given["pages"], given["new"], given["page_table"]
    if 0 in (*new.shape, *table.shape):
        return pages
    page_count, page_size = pages.shape[:2]
    tokens = new.shape[0]
    first_rows, queries = row_ranges(given, tokens)
    rows = jnp.arange(tokens, dtype=jnp.int32)
    sequence = (
        owners(first_rows + queries, tokens)[0] if "query_starts" in given else rows.clip(max=len(table) - 1)
    )
    query = rows - first_rows[sequence]
    position = given["lengths"].clip(0)[sequence] - (queries[sequence] - query)
    entry = position // page_size
    page = table[sequence, entry.clip(0, table.shape[1] - 1)]
    is_written = (query >= 0) & (query < queries[sequence]) & (entry >= 0) & (entry < table.shape[1])
    page = jnp.where(is_written & (page >= 0), page, page_count + rows)
    # Or XLA would work these out again for every element.
    page, slot = jax.lax.optimization_barrier((page, position % page_size))

    if "scale" in given or new.dtype != pages.dtype:
        wide, largest = accumulator_dtype(new.dtype), float(jnp.finfo(pages.dtype).max)
        new = new.astype(wide) / (given["scale"][None, :, None] if "scale" in given else 1)
        largest = min(largest, float(jnp.finfo(wide).max))
        new = new.clip(-largest, largest).astype(pages.dtype)
    where = jax.typeof(pages).sharding
    typed = {"out_sharding": where} if where.mesh.explicit_axes else {}
    # XLA stores whole vectors only if no two tokens have one slot. Those that it drops have their own, too.
    return pages.at[page, slot].set(new, mode="drop", unique_indices=True, **typed)
