"""The group sizes on which `autotune` times the grouped products, since it cannot know the real ones."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from ..._core import Arrays


def even_and_skewed(arrays: Arrays, **_: Any) -> list[Arrays]:
    """As a balanced router sends them, and as Zipf's law has them."""
    rows, shape = arrays["lhs"].shape[-2], arrays["group_sizes"].shape
    generator = np.random.default_rng(0)
    shares = np.ones(shape[-1]), generator.permutation(1 / np.arange(1, shape[-1] + 1))
    sizes = (generator.multinomial(rows, x / x.sum()).astype(np.int32) for x in shares)
    return [{"group_sizes": jnp.broadcast_to(x, shape)} for x in sizes]
