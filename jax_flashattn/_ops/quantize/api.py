"""`quantize`: its contract."""

from collections.abc import Sequence

import jax
from jax.typing import ArrayLike

from ..._core import Implementation, arguments, check_implementation
from . import portable
from .quantized import Quantized, in_blocks


def quantize(
    x: ArrayLike, block_shape: Sequence[int | None], *, implementation: Implementation = None
) -> Quantized:
    """Rounds an array to `float8_e4m3fn`, with a float32 scale for each block."""
    check_implementation(implementation)
    x = jax.lax.stop_gradient(arguments.as_floats("x", x))
    blocks = tuple(size or max(n, 1) for size, n in zip(block_shape, x.shape, strict=True))
    return in_blocks(*portable.quantize(x, blocks), blocks)
