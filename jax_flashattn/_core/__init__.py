"""What the operators share: checks, tables of operands, primitives, gradient rules, planning and tuning."""

from . import extension
from .custom_call import Handler, Launch
from .dispatch import Implementation, Obstacle, check_implementation
from .fallback import report_fallback
from .operator import Operator, result_like, vary_together
from .partitioning import warn_of_gather
from .planner import Site
from .program import mesh_axes
from .table import Arrays, DType, Operand, Table
from .watch import watch_weights

__all__ = [
    "Arrays",
    "DType",
    "Handler",
    "Implementation",
    "Launch",
    "Obstacle",
    "Operand",
    "Operator",
    "Site",
    "Table",
    "check_implementation",
    "extension",
    "mesh_axes",
    "report_fallback",
    "result_like",
    "vary_together",
    "warn_of_gather",
    "watch_weights",
]
