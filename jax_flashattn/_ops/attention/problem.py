"""An attention problem as the primitives see it: static `Options`, and the arrays of operands.py by name.

Only query, key and value are always there. A gradient is named d_<array>.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jax import lax

from .operands import OPERANDS

# Windows and offsets are clamped to this, so that the sum of two fits in an int32.
MAX_DISTANCE = 2**30 - 1
# A side of the operand `window` that hides nothing.
OPEN_SIDE = 2**31 - 1

# The rows with a `term` whose gradient a backward call gives, each with the axes that it is summed over.
# The axes count from the end, so that vmap leaves them valid.
TermGradients = tuple[tuple[str, tuple[int, ...]], ...]


@dataclasses.dataclass(frozen=True)
class Options:
    scale: float = 1.0  # the operand `scales` replaces it
    window_left: int | None = None  # None is an open side
    window_right: int | None = None  # 0 is causal
    soft_cap: float | None = None
    dropout_rate: float = 0.0
    reproducible: bool = False
    precision: lax.PrecisionLike = None


def is_empty(arrays: Mapping[str, Any], **_: Any) -> bool:
    return 0 in (*arrays["query"].shape, *arrays["key"].shape)


def full_shape(arrays: Mapping[str, Any], name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """`shape`, that of the operand `name`, with every axis that it could be broadcast along at full size."""
    *leading, heads_per_kv, queries, _ = arrays["query"].shape
    sizes = {"g": heads_per_kv, "t": queries, "s": arrays["key"].shape[-2]}
    own = zip(OPERANDS[name].axes, shape[len(leading) :], strict=True)
    return (*leading, *(sizes.get(axis, size) for axis, size in own))


def gradient_shape(arrays: Mapping[str, Any], name: str, summed_axes: tuple[int, ...]) -> tuple[int, ...]:
    shape = full_shape(arrays, name, arrays[name].shape)
    return tuple(1 if axis - len(shape) in summed_axes else size for axis, size in enumerate(shape))
