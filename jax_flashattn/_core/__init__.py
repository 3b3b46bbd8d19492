"""What the operators share: argument checks, tables of operands, primitives, gradient rules and fallbacks."""

from . import extension
from .custom_call import Handler
from .dispatch import Implementation, Obstacle, check_implementation, dtype_obstacle, missing_kernel
from .fallback import report_fallback
from .operator import Operator, result_like, vary_together
from .partitioning import warn_of_gather
from .program import mesh_axes
from .table import Arrays, DType, Operand, Table
from .watch import watch_weights

__all__ = [
    "Arrays",
    "DType",
    "Handler",
    "Implementation",
    "Obstacle",
    "Operand",
    "Operator",
    "Table",
    "check_implementation",
    "dtype_obstacle",
    "extension",
    "mesh_axes",
    "missing_kernel",
    "report_fallback",
    "result_like",
    "vary_together",
    "warn_of_gather",
    "watch_weights",
]
