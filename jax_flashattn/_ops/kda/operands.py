"""The arrays of Kimi Delta Attention, one row each. Checks, layouts, padding and gradients follow the rows.

Every operand starts with the axes [..., B, H], batch and key heads, so that XLA can split both. A row lists
the axes after those, where g counts a key head's value heads, and n a row's states. The user passes t or n
before the heads, and H and g as one axis: [B, T, H * G, V] for a row "gtv".
"""

from collections.abc import Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp

from ..._core import Arrays, DType, Operand, Table

Entry = TypeVar("Entry")

OPERANDS = Table(
    {"t": "sequence", "k": "key", "v": "value", "g": "group", "n": "segment", "j": "key"},
    arguments=[
        Operand("q", "tk", DType.INPUT, differentiable=True),
        Operand("k", "tk", DType.INPUT, differentiable=True),
        Operand("v", "gtv", DType.INPUT, differentiable=True),
        # The primitives take these three in float32. With one decay a head, the last axis of g has size 1.
        Operand("g", "gtk", DType.FLOAT, differentiable=True),
        Operand("beta", "gt", DType.FLOAT, differentiable=True),
        Operand("initial_state", "gnkv", DType.FLOAT, differentiable=True),
        # These have no axis of heads, and api.py applies them around the primitives.
        Operand("scale", "", DType.ACCUMULATOR, differentiable=True, becomes=("out",)),
        Operand("segment_ids", "t", DType.ID, becomes=("g",)),
    ],
    internal=[
        Operand("segment_ends", "n", DType.COUNT),
        Operand("out", "gtv", DType.INPUT),
        Operand("final_state", "gnkv", DType.ACCUMULATOR),
        Operand("transition", "gnkj", DType.ACCUMULATOR),
    ],
)

INPUTS = tuple(row for row in OPERANDS.arguments if not row.becomes)


def inputs_of(arrays: Mapping[str, Entry]) -> dict[str, Entry]:
    """The forward primitive's differentiable operands among `arrays`, in the table's order."""
    return {row.name: arrays[row.name] for row in INPUTS if row.name in arrays}


def heads_first(arrays: Arrays) -> dict[str, jax.Array]:
    """From the user's axes, [B, T or N, heads, ...], to the primitives'."""
    key_heads = arrays["q"].shape[2]
    group = arrays["v"].shape[2] // key_heads if key_heads else 1

    def move(name: str, x: jax.Array) -> jax.Array:
        if not OPERANDS[name].axes.startswith("g"):
            return x.swapaxes(1, 2)
        x = x[:, :, :, None] if group == 1 else x.reshape(*x.shape[:2], key_heads, group, *x.shape[3:])
        return jnp.moveaxis(x, 1, 3)

    return {name: move(name, x) for name, x in arrays.items()}


def heads_last(x: jax.Array) -> jax.Array:
    """A result with the user's axes."""
    x = jnp.moveaxis(x, 3, 1)
    if x.shape[3] == 1:
        return x.squeeze(3)
    return x.reshape(*x.shape[:2], x.shape[2] * x.shape[3], *x.shape[4:])
