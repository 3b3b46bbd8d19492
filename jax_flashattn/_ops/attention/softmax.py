"""A softmax as two statistics for each row: its probabilities are exp(logit - row_max) / row_sum.

The backward pass reads these and not lse = row_max + log(row_sum), where a maximum of -1e9 would round the
sum away. Both are finite: a row with no visible key has a sum of 0.
"""

import jax
import jax.numpy as jnp

from ..._core import Arrays
from ..._core.precision import accumulator_dtype


def unfused(product: jax.Array) -> jax.Array:
    """Keeps XLA from fusing a product with the next sum into an FMA. It changes no finite value.

    XLA would fuse only some uses of a logit, and a huge one would then differ from its own row's maximum.
    """
    return jnp.maximum(product, jnp.finfo(product.dtype).min)


def start(arrays: Arrays) -> Arrays:
    """The statistics before any key is seen. A sink is one logit that has no value."""
    row = arrays["query"][..., 0]
    dtype = accumulator_dtype(row.dtype)
    row_max, row_sum = jnp.full_like(row, jnp.finfo(dtype).min, dtype), jnp.zeros_like(row, dtype)
    if "sinks" in arrays:
        sinks = arrays["sinks"][..., None]
        row_max = jnp.maximum(row_max, jax.lax.stop_gradient(sinks))
        row_sum = jnp.exp(sinks - row_max)
    return {"row_max": row_max, "row_sum": row_sum}


def divisor(row_sum: jax.Array) -> jax.Array:
    """1 for a row with no visible key, whose weights are all 0."""
    return jnp.where(row_sum == 0, 1, row_sum)


def probabilities(logits: jax.Array, row_max: jax.Array, row_sum: jax.Array) -> jax.Array:
    """Clamped to 1, since a huge logit may be rounded differently here than in the forward pass."""
    return jnp.exp(jnp.minimum(logits - row_max - jnp.log(divisor(row_sum)), 0))


def finite_lse(rows: Arrays) -> jax.Array:
    """The log-sum-exp. It is finite even for a row with no visible key: jax_debug_infs would report -inf."""
    return rows["row_max"] + jnp.log(divisor(rows["row_sum"]))


def merge(first: Arrays, second: Arrays) -> Arrays:
    """`out`, `row_max` and `row_sum` over two sets of keys, from those over each."""
    row_max = jnp.maximum(first["row_max"], second["row_max"])
    sums = [part["row_sum"] * jnp.exp(part["row_max"] - row_max) for part in (first, second)]
    row_sum = sums[0] + sums[1]
    outs = [
        (part_sum / divisor(row_sum))[..., None] * part["out"].astype(row_sum.dtype)
        for part, part_sum in zip((first, second), sums, strict=True)
    ]
    return {"out": outs[0] + outs[1], "row_max": row_max, "row_sum": row_sum}
