"""The grouped product. `api` checks a call, `primitives` transforms it, `cuda` or `portable` run it."""

from .activations import Activation, check_activation
from .api import grouped_matmul

__all__ = ["Activation", "check_activation", "grouped_matmul"]
