"""Quantisation in plain JAX, with the bits of csrc/arch/float8.cuh on every device."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from .quantized import E4M3, spread

MAX = 448.0
SMALLEST_SCALE = 2.0**-116
LARGEST_SCALE = float.fromhex("0x1.249248p119")


def quantize(x: jax.Array, block_shape: Sequence[int]) -> tuple[jax.Array, jax.Array]:
    """The values and the scales. `block_shape` is that of the last axes."""
    block_shape = (1,) * (x.ndim - len(block_shape)) + tuple(block_shape)
    x = x.astype(jnp.float32)
    scale = scale_for(_block_maxima(jnp.where(jnp.isnan(x), 0, jnp.abs(x)), block_shape))
    return pack(x * spread(inverse_of(scale), block_shape, x.shape)), scale


def scale_for(largest: jax.Array) -> jax.Array:
    return jnp.clip(largest * np.float32(1 / MAX), SMALLEST_SCALE, LARGEST_SCALE)


def inverse_of(scale: jax.Array) -> jax.Array:
    """1 / scale, correctly rounded. XLA's division is not, on a GPU, so this divides the bits longhand."""
    bits = jax.lax.bitcast_convert_type(scale, jnp.uint32)
    exponent, mantissa = bits >> 23, bits & 0x7FFFFF | 0x800000
    quotient, rest = jnp.zeros_like(bits), jnp.full_like(bits, 1 << 23)
    for _ in range(3):  # 2^47 / mantissa, 8 bits at a time
        quotient, rest = (quotient << 8) + jax.lax.div(rest << 8, mantissa), jax.lax.rem(rest << 8, mantissa)
    quotient += (2 * rest > mantissa).astype(jnp.uint32)
    return jax.lax.bitcast_convert_type(((252 - exponent) << 23) + quotient, jnp.float32)


def pack(x: jax.Array) -> jax.Array:
    """Rounds to 8 bits and saturates. A plain conversion makes NaN of what is too large."""
    return jnp.clip(x, -MAX, MAX).astype(E4M3)


def _block_maxima(x: jax.Array, block_shape: Sequence[int]) -> jax.Array:
    sizes = [
        size if size == 1 else max(min(size, n), 1) for size, n in zip(block_shape, x.shape, strict=True)
    ]
    x = jax.lax.pad(x, np.float32(0), [(0, -n % size, 0) for size, n in zip(sizes, x.shape, strict=True)])
    split = [part for size, n in zip(sizes, x.shape, strict=True) for part in (n // size, size)]
    return x.reshape(split).max(range(1, len(split), 2), initial=0)
