"""The arrays of the grouped product, one row each. Checks, sharding, padding and gradients follow the rows.

An optional array whose axes start with g may come without that axis, and then serves every group.
"""

from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ..._core import Arrays, DType, Operand, Table
from ..quantize.quantized import spread

Quantization = Literal["fp8"] | None

BLOCK = 128  # How many terms of a sum share a scale, and how many columns of the weights.
BLOCK_SHAPES = {"lhs": (1, BLOCK), "rhs": (1, BLOCK, BLOCK)}

AXES = {
    "m": "row",
    "k": "contracted",
    "n": "column",
    "g": "group",
    "l": "listed group",  # more than g if there is an offset
}

_LHS = Operand("lhs", "mk", DType.INPUT, differentiable=True)
_ALPHA = Operand("alpha", "g", DType.ACCUMULATOR, differentiable=True)
_GROUPS = (Operand("group_sizes", "l", DType.COUNT), Operand("group_offset", "", DType.COUNT))

EPILOGUE = (
    _ALPHA,
    Operand("beta", "g", DType.ACCUMULATOR, differentiable=True),
    Operand("c", "mn", DType.FLOAT, differentiable=True),
    Operand("bias", "gn", DType.FLOAT, differentiable=True),
)

# The forward product and dgrad. With `transpose_rhs`, which dgrad sets, the axes of rhs are "gnk".
OPERANDS = Table(
    AXES,
    [_LHS, Operand("rhs", "gkn", DType.INPUT, broadcasts=True, differentiable=True), *_GROUPS, *EPILOGUE],
    # Those of a quantised operand, which is a constant.
    [
        Operand("lhs_scale", "mk", DType.ACCUMULATOR),
        Operand("rhs_scale", "gkn", DType.ACCUMULATOR, broadcasts=True),
    ],
)

WGRAD_OPERANDS = Table(AXES, [_LHS, Operand("rhs", "mn", DType.INPUT, differentiable=True), *_GROUPS, _ALPHA])


def factor(operands: Arrays, name: str, role: str = "rhs") -> dict[str, jax.Array]:
    """The operand `name`, with its scales if it is quantised, under the names that it has in a product."""
    return {role + suffix: operands[name + suffix] for suffix in ("", "_scale") if name + suffix in operands}


def dtype_of(operands: Arrays, name: str) -> jnp.dtype:
    """What an operand counts as where a result takes its dtype."""
    return jnp.dtype(jnp.bfloat16) if f"{name}_scale" in operands else operands[name].dtype


def dequantized(operands: Arrays, name: str, dtype: DTypeLike) -> Arrays:
    """`operands`, with "lhs" or "rhs" multiplied out if it is quantised."""
    operands = dict(operands)
    if (scale := operands.pop(f"{name}_scale", None)) is not None:
        x = operands[name]
        blocks = ((1,) * x.ndim + BLOCK_SHAPES[name])[-x.ndim :]
        operands[name] = (x.astype(jnp.float32) * spread(scale, blocks, x.shape)).astype(dtype)
    return operands
