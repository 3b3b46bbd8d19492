"""Query, key and value in 8 bits: as the user passes them, or as `quantization="fp8"` rounds them.

Each may come with a scale for every batch row and head, the operand <name>_scale.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from ..._core import Arrays
from ..quantize import portable as e4m3
from ..quantize.quantized import E4M3, as_quantized, is_quantized

NAMES = ("query", "key", "value")


def unwrap(*inputs: Any) -> tuple[list[Any], dict[str, jax.Array]]:
    """The three arrays, and the scales of those that are `Quantized`, each [..., 1, heads, 1]."""
    arrays, scales = list(inputs), {}
    for index, (name, x) in enumerate(zip(NAMES, inputs, strict=True)):
        if not is_quantized(x):
            continue
        x = as_quantized(name, x)
        per_head = (*x.shape[:-3], 1, *x.shape[-2:-1], 1)
        if x.ndim >= 3 and any(n not in (1, m) for n, m in zip(x.scale.shape, per_head, strict=True)):
            raise ValueError(
                f"{name}.scale has shape {x.scale.shape}; expected one scale for each batch row and head, "
                f"{per_head}, as from quantize({name}, {(*(1,) * (x.ndim - 3), None, 1, None)})"
            )
        arrays[index], scales[f"{name}_scale"] = x.qvalue, x.scale
    return arrays, scales


def lay_out_scales(scales: Arrays, arrays: Arrays) -> Arrays:
    """From `unwrap`'s axes to the operands': [..., h, g] for the query's, and [..., h] for the others."""
    laid_out = {}
    for name, x in scales.items():
        shape, rank = arrays[name.removesuffix("_scale")].shape[:-2], x.ndim - 3
        heads = shape[rank:] if x.shape[-2] > 1 else (1,) * len(shape[rank:])
        laid_out[name] = jnp.broadcast_to(x.reshape(*x.shape[:rank], *heads), shape)
    return laid_out


def dequantize(arrays: Arrays, dtype: DTypeLike, names: Sequence[str] = NAMES) -> Arrays:
    """The operands of the same problem with the arrays of `names` in `dtype`."""
    wide, largest = dict(arrays), jnp.finfo(dtype).max.astype("float32")
    for name in names:
        x = arrays[name].astype(jnp.float32)
        if f"{name}_scale" in wide:
            x *= wide.pop(f"{name}_scale")[..., None, None]
        # The largest numbers of float16 round up to more than it holds.
        wide[name] = (jnp.clip(x, -largest, largest) if dtype == jnp.float16 else x).astype(dtype)
    return wide


def quantize(arrays: Arrays) -> Arrays:
    """The operands with query, key and value in 8 bits.

    A scale is a power of two. That costs a floating-point format no accuracy, and makes `dequantize` exact.
    """
    narrow = dict(arrays)
    for name in NAMES:
        x = arrays[name].astype(jnp.float32)
        counts = jnp.isfinite(x)
        if "bounds" in arrays:  # Padding may hold anything.
            lengths = arrays["bounds"][..., 0 if name == "query" else 1]
            lengths = jnp.expand_dims(lengths, range(lengths.ndim, x.ndim))
            counts &= (
                lax.broadcasted_iota(jnp.int32, (1,) * (x.ndim - 2) + (x.shape[-2], 1), x.ndim - 2) < lengths
            )
        largest = jnp.where(counts, jnp.abs(x), 0).max((-2, -1), initial=0)
        exponent = (lax.bitcast_convert_type(e4m3.scale_for(largest), jnp.int32) + 0x7FFFFF) >> 23
        scale, inverse = (lax.bitcast_convert_type(n << 23, jnp.float32) for n in (exponent, 254 - exponent))
        # Without the barrier, XLA may drop a rounding that is widened again.
        narrow[name] = lax.optimization_barrier(e4m3.pack(x * inverse[..., None, None]))
        narrow[f"{name}_scale"] = scale
    return narrow


@jax.custom_jvp
def straight_through(x: jax.Array, rounded: jax.Array) -> jax.Array:
    """`rounded`, with the derivative of `x`."""
    return rounded


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[0]))


def is_fp8(x: jax.Array) -> bool:
    return bool(x.dtype == E4M3)
