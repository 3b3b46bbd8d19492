"""The fallback of a call that leaves its primitives out, because its path is known when it is traced."""

import functools
from typing import Any

import jax

from . import dispatch
from .dispatch import Implementation, Obstacle
from .operator import Operator
from .table import DType, Operand, Table


def report_fallback(
    function: str, obstacle: Obstacle | None, implementation: Implementation, flags: jax.Array
) -> jax.Array:
    """Raises or warns as an `Operator` with this obstacle would, and returns `flags`, any boolean array.

    The platform is known only at lowering, so the warning comes from an identity primitive, which
    `explain` finds too. Use the result, or JAX removes that primitive as dead code.
    """
    if obstacle and implementation == "cutlass":
        raise dispatch.refusal(function, obstacle)
    return _identity(function)({"flags": flags}, implementation=implementation, obstacle=obstacle)["flags"]


@functools.cache
def _identity(function: str) -> Operator:
    def same(operands: Any, **_: Any) -> Any:
        return operands

    return Operator(
        f"jfa_portable_{function}",
        function=function,
        table=Table({}, [Operand("flags", "", DType.BOOL)]),
        result_types=same,
        portable=same,
        obstacle=lambda operands, *, obstacle, **_: obstacle,
    )
