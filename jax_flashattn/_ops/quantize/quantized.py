"""`Quantized`, and how the shapes of its two arrays give that of its blocks."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ..._core import arguments

E4M3 = jnp.float8_e4m3fn


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """An array in 8 bits: each entry of `qvalue` times the scale of its block. It is a pytree of the two.

    `quantize` makes one. To wrap the arrays of an FP8 checkpoint, call `Quantized(qvalue, scale)`.

    Args:
        qvalue: The values, as `float8_e4m3fn`. Kernels that widen them to 16 bits may read a NaN as 480.
        scale: float32, with the rank of `qvalue` and an entry for each block. A last block may be short.
        blocks: The block's size along the last axes. It is needed only where a size is no power of two:
            otherwise the shapes tell it, so that 2 scales for 192 values mean blocks of 128.
    """

    qvalue: jax.Array
    scale: jax.Array
    blocks: tuple[int, ...] | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        """That of `qvalue`."""
        return self.qvalue.shape

    @property
    def ndim(self) -> int:
        """That of `qvalue`."""
        return self.qvalue.ndim

    @property
    def block_shape(self) -> tuple[int, ...]:
        """The size of a block along each axis. Along an axis with one scale, it is the axis's own."""
        return _block_shape("Quantized", self)

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The values that it stands for, multiplied out in float32 and rounded to `dtype`."""
        scale = spread(jnp.asarray(self.scale, jnp.float32), self.block_shape, self.shape)
        return (jnp.asarray(self.qvalue).astype(jnp.float32) * scale).astype(dtype)


jax.export.register_pytree_node_serialization(
    Quantized,
    serialized_name="jax_flashattn.Quantized",
    serialize_auxdata=lambda static: json.dumps(static).encode(),
    deserialize_auxdata=lambda text: tuple(x and tuple(x) for x in json.loads(text)),
)


def in_blocks(qvalue: jax.Array, scale: jax.Array, block_shape: Sequence[int]) -> Quantized:
    """States the blocks only if it must, so that most `Quantized` share one tree structure."""
    are_implied = all(jax.export.is_symbolic_dim(size) or size & (size - 1) == 0 for size in block_shape)
    return Quantized(qvalue, scale, None if are_implied else tuple(block_shape))


def is_quantized(x: Any) -> bool:
    """Whether it is a `Quantized`, or has its two fields, as Qwix's `QArray` does."""
    return hasattr(x, "qvalue") and hasattr(x, "scale")


def as_quantized(name: str, x: Any, block_shape: Sequence[int | None] | None = None) -> Quantized:
    """The user's argument, checked. With `block_shape` it must have those blocks; None is a whole axis."""
    qvalue = arguments.as_array(f"{name}.qvalue", x.qvalue)
    scale = arguments.as_floats(f"{name}.scale", x.scale).astype(jnp.float32)
    if qvalue.dtype != E4M3:
        raise TypeError(f"{name}.qvalue has dtype {qvalue.dtype}; expected float8_e4m3fn")
    if getattr(x, "zero_point", None) is not None:
        raise ValueError(f"{name} has a zero point; expected none")
    if isinstance(x, Quantized):
        blocks = x.blocks
    else:  # Other libraries have no short blocks.
        pairs = list(zip(qvalue.shape, scale.shape, strict=False))
        blocks = tuple(n // count for n, count in pairs) if all(c and n % c == 0 for n, c in pairs) else None
    found = _block_shape(name, Quantized(qvalue, scale, blocks))
    if block_shape is None:
        return in_blocks(qvalue, scale, found) if blocks else Quantized(qvalue, scale)
    if len(block_shape) != qvalue.ndim:
        raise ValueError(f"{name} has shape {qvalue.shape}; expected {len(block_shape)} axes")
    wanted = tuple(size or n for size, n in zip(block_shape, qvalue.shape, strict=True))
    if any(n and min(a, n) != min(b, n) for a, b, n in zip(found, wanted, qvalue.shape, strict=True)):
        raise ValueError(f"{name} is quantised in blocks of {found}; expected {wanted}")
    return in_blocks(qvalue, scale, [size or 1 for size in block_shape])


def count_blocks(shape: Sequence[int], block_shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(
        1 if size == n else (n + size - 1) // size for n, size in zip(shape, block_shape, strict=True)
    )


def spread(scale: jax.Array, block_shape: Sequence[int], shape: Sequence[int]) -> jax.Array:
    """Repeats each scale over its block, so that the result broadcasts to `shape`."""
    for axis, (size, n) in enumerate(zip(block_shape, shape, strict=True)):
        if scale.shape[axis] not in (1, n):
            repeated = jnp.expand_dims(scale, axis + 1)
            wide = (*scale.shape[: axis + 1], size, *scale.shape[axis + 1 :])
            scale = jax.lax.collapse(jnp.broadcast_to(repeated, wide), axis, axis + 2)
            scale = jax.lax.slice_in_dim(scale, 0, n, axis=axis)
    return scale


def _block_shape(name: str, x: Quantized) -> tuple[int, ...]:
    shape, counts = jnp.shape(x.qvalue), jnp.shape(x.scale)
    # `vmap` and `scan` add and drop leading axes.
    stated = ((None,) * len(shape) + tuple(x.blocks or ()))[len(x.blocks or ()) :]
    sizes = [_block_size(*axis) for axis in zip(shape, counts, stated, strict=False)]
    if len(shape) != len(counts) or not all(sizes):
        raise ValueError(
            f"{name}.scale has shape {counts}; expected one entry for each block of qvalue, of shape {shape}"
        )
    return tuple(sizes)


def _block_size(n: int, count: int, stated: int | None) -> int:
    """The size of `count` blocks that cover `n` values, or 0 if there is none."""
    if count == n or n == 0:
        return 1
    if count <= 1:
        return n * count
    least = -(-n // count)
    candidates = [stated] if stated else [1 << (least - 1).bit_length(), *[least] * (n % count == 0)]
    return next((size for size in candidates if -(-n // size) == count), 0)
