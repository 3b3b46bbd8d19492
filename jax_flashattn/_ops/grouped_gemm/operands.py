"""The arrays of the grouped product, one row each. Checks, sharding, padding and gradients follow the rows.

An optional array whose axes start with g may come without that axis, and then serves every group.
"""

from ..._core import DType, Operand, Table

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
)

WGRAD_OPERANDS = Table(AXES, [_LHS, Operand("rhs", "mn", DType.INPUT, differentiable=True), *_GROUPS, _ALPHA])
