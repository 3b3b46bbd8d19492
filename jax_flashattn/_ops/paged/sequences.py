"""Which rows belong to which sequence. csrc/paged/params.h says the same for the kernels."""

import jax
import jax.numpy as jnp

from ..._core import Arrays


def row_ranges(arrays: Arrays, tokens: int) -> tuple[jax.Array, jax.Array]:
    """Each sequence's first row, and how many it has."""
    one_each = jnp.arange(arrays["lengths"].shape[0] + 1, dtype=jnp.int32)
    starts = arrays.get("query_starts", one_each).clip(0, tokens)
    return starts[:-1], jnp.maximum(starts[1:] - starts[:-1], 0)


def owners(ends: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """For `count` items in runs that stop at `ends`: each item's run, and its index there.

    Items past the last run count on in it.
    """
    items = jnp.arange(count, dtype=jnp.int32)
    # One fused comparison and sum, where a binary search would be a loop of kernels.
    run = (ends[None, :-1] <= items[:, None]).sum(1, dtype=jnp.int32)
    return run, items - jnp.where(run > 0, ends[run - 1], 0).astype(jnp.int32)
