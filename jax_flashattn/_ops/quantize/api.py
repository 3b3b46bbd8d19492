"""`quantize`: its contract, its checks and its primitive."""

import functools
import math
import string
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ..._core import (
    Arrays,
    DType,
    Implementation,
    Launch,
    Operand,
    Operator,
    Table,
    arguments,
    check_implementation,
    mesh_axes,
    result_like,
)
from ..._core.autodiff import Types
from . import cuda, portable
from .quantized import E4M3, Quantized, count_blocks, in_blocks


def quantize(
    x: ArrayLike, block_shape: Sequence[int | None], *, implementation: Implementation = None
) -> Quantized:
    """Rounds an array to `float8_e4m3fn`, with a float32 scale for each block.

    A block's scale is its largest magnitude over 448, and at least 2^-116. A finite number always stays
    finite, an infinity saturates, and a NaN stays one and changes no other entry. Both paths give the same
    bits. The result is a constant to differentiation: for training, use `quantization="fp8"`.

    Args:
        x: Floats of any shape.
        block_shape: A size for each axis of `x`, or None for the whole axis. A last block may be short.
            `grouped_matmul` and `expert_mlp` take weights in (1, 128, 128) and rows in (1, 128), and
            `dot_product_attention` takes (1, None, 1, None).
        implementation: "cutlass" for the kernels or an error, "xla" for the portable path, None for the
            kernels where they can serve.
    """
    check_implementation(implementation)
    x = jax.lax.stop_gradient(arguments.as_floats("x", x))
    blocks = _checked_blocks(block_shape, x.shape)
    batch_rank = next((axis for axis, size in enumerate(blocks) if size != 1), max(x.ndim - 1, 0))

    def run(x: jax.Array) -> Arrays:
        return _operator(x.ndim - batch_rank)(
            {"x": x}, implementation=implementation, blocks=blocks[batch_rank:]
        )

    sharding = jax.typeof(x).sharding
    if any(sharding.spec[batch_rank:]):
        _check_shards_hold_whole_blocks(x, blocks)
        axes = frozenset(mesh_axes(*sharding.spec))
        results = jax.shard_map(run, mesh=sharding.mesh, out_specs=sharding.spec, axis_names=axes)(x)
    else:
        results = run(x)
    return in_blocks(results["qvalue"], results["scale"], blocks)


def _checked_blocks(block_shape: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    if not isinstance(block_shape, Sequence) or len(block_shape) != len(shape):
        raise ValueError(
            f"block_shape is {block_shape!r}; expected a size for each axis of x, of shape {shape}"
        )
    arguments.check_counts(**{f"block_shape[{i}]": x for i, x in enumerate(block_shape) if x is not None})
    return tuple(max(n, 1) if size is None else int(size) for size, n in zip(block_shape, shape, strict=True))


def _check_shards_hold_whole_blocks(x: jax.Array, blocks: Sequence[int]) -> None:
    sharding = jax.typeof(x).sharding
    for axis, (n, size, names) in enumerate(zip(x.shape, blocks, sharding.spec, strict=True)):
        shards = math.prod(sharding.mesh.shape[name] for name in mesh_axes(names))
        if shards > 1 and n // shards % size:
            raise ValueError(
                f"axis {axis} of x is sharded over {names!r} into parts of {n // shards}; expected whole "
                f"blocks of {size} on each device. Reshard it first."
            )


def _result_types(operands: Types, *, blocks: tuple[int, ...], **_: Any) -> Types:
    x = operands["x"]
    counts = count_blocks(x.shape[x.ndim - len(blocks) :], blocks)
    return {
        "qvalue": result_like(x, 0, dtype=E4M3),
        "scale": result_like(x, len(blocks), counts, jnp.float32),
    }


def _portable(operands: Arrays, *, blocks: tuple[int, ...], **_: Any) -> Arrays:
    qvalue, scale = portable.quantize(operands["x"], blocks)
    return {"qvalue": qvalue, "scale": scale}


def _on_kernels(operands: Arrays, *, blocks: tuple[int, ...], launch: Launch, **_: Any) -> Arrays:
    qvalue, scale = cuda.quantize(operands["x"], blocks, launch)
    return {"qvalue": qvalue, "scale": scale}


@functools.cache
def _operator(rank: int) -> Operator:
    """The primitive for blocks that span the last `rank` axes."""
    axes = string.ascii_letters[:rank]
    return Operator(
        f"jfa_quantize_{rank}d",
        function="quantize",
        table=Table(dict.fromkeys(axes, "blocked"), [Operand("x", axes, DType.FLOAT)]),
        result_types=_result_types,
        portable=_portable,
        kernel=_on_kernels,
        is_empty=lambda operands, **_: 0 in operands["x"].shape,
        has_weights=True,
    )
