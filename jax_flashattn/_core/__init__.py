"""From a C++ handler to a JAX primitive. The only code that touches the extension or MLIR."""

from . import extension
from .custom_call import Handler
from .dispatch import Implementation, Obstacle, check_implementation, dtype_obstacle, missing_kernel
from .operator import Operator, result_like, vary_together
from .partitioning import warn_of_gather
from .program import mesh_axes
from .watch import watch_weights

__all__ = [
    "Handler",
    "Implementation",
    "Obstacle",
    "Operator",
    "check_implementation",
    "dtype_obstacle",
    "extension",
    "mesh_axes",
    "missing_kernel",
    "result_like",
    "vary_together",
    "warn_of_gather",
    "watch_weights",
]
