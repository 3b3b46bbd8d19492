"""The arrays of Kimi Delta Attention, one row each. Checks, layouts, padding and gradients follow the rows.

Every operand starts with the axes [..., B, H], batch and heads, so that XLA can split both. A row lists the
axes after those. The user passes the tokens before the heads: [B, T, H, K] for a row "tk".
"""

from collections.abc import Mapping
from typing import TypeVar

from ..._core import Arrays, DType, Operand, Table

Entry = TypeVar("Entry")

OPERANDS = Table(
    {"t": "sequence", "k": "key", "v": "value"},
    arguments=[
        Operand("q", "tk", DType.INPUT, differentiable=True),
        Operand("k", "tk", DType.INPUT, differentiable=True),
        Operand("v", "tv", DType.INPUT, differentiable=True),
        # The primitives take these three in float32.
        Operand("g", "tk", DType.FLOAT, differentiable=True),
        Operand("beta", "t", DType.FLOAT, differentiable=True),
        Operand("initial_state", "kv", DType.FLOAT, differentiable=True),
        # These have no axis of heads, and api.py applies them around the primitives.
        Operand("scale", "", DType.ACCUMULATOR, differentiable=True, becomes=("out",)),
        Operand("segment_ids", "t", DType.ID, becomes=("g",)),
    ],
    internal=[Operand("out", "tv", DType.INPUT), Operand("final_state", "kv", DType.ACCUMULATOR)],
)

INPUTS = tuple(row for row in OPERANDS.arguments if not row.becomes)


def inputs_of(arrays: Mapping[str, Entry]) -> dict[str, Entry]:
    """The forward primitive's operands among `arrays`, in the table's order."""
    return {row.name: arrays[row.name] for row in INPUTS if row.name in arrays}


def swap_tokens_and_heads(arrays: Arrays) -> Arrays:
    """From the user's axes to the primitives', or back."""
    return {name: x.swapaxes(1, 2) if "t" in OPERANDS[name].axes else x for name, x in arrays.items()}
