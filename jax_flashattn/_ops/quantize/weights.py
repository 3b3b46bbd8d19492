"""Matrices in blocks of 128 x 128, written either way round or both in one pass.

An 8-bit product needs its summed axis contiguous, which is another axis in each pass. For `x` [..., R, C] the
results are "scale" [..., R / 128, C / 128], "qvalue" [..., R, C] if `straight`, and "qvalue_t" [..., C, R] if
`transposed`.
"""

from typing import Any

import jax
import jax.numpy as jnp

from ..._core import Arrays, DType, Implementation, Launch, Operand, Operator, Table, result_like
from ..._core.autodiff import Types
from . import cuda
from .portable import quantize as quantize_in_xla
from .quantized import E4M3, count_blocks

BLOCK = (128, 128)


def quantize_weights(
    x: jax.Array, *, straight: bool, transposed: bool, implementation: Implementation, **params: Any
) -> Arrays:
    operands = {"x": jax.lax.stop_gradient(x)}
    return _OPERATOR(
        operands, straight=straight, transposed=transposed, implementation=implementation, **params
    )


def portable(x: jax.Array, *, straight: bool, transposed: bool) -> Arrays:
    qvalue, scale = quantize_in_xla(x, BLOCK)
    return _wanted({"qvalue": qvalue, "qvalue_t": qvalue.mT, "scale": scale}, straight, transposed)


def on_kernels(x: jax.Array, *, launch: Launch, straight: bool, transposed: bool) -> Arrays:
    if not transposed:
        return dict(zip(("qvalue", "scale"), cuda.quantize(x, BLOCK, launch), strict=True))
    batch, padded = x.shape[:-2], cuda.pad_to_runs(x, -2, -1)
    types = {
        name: jax.ShapeDtypeStruct((*batch, 1, rows, 1, columns), dtype)
        for name, ((rows, columns), dtype) in _matrices(padded.shape, straight, transposed).items()
    }
    operands = {"x": padded[..., None, :, None, :]}
    results = cuda.HANDLER(launch, operands, types, batch_shape=batch, rows=BLOCK[0], columns=BLOCK[1])
    return {
        name: results[name][..., 0, :rows, 0, :columns]
        for name, ((rows, columns), _) in _matrices(x.shape, straight, transposed).items()
    }


def _wanted(results: dict[str, Any], straight: bool, transposed: bool) -> dict[str, Any]:
    is_wanted = {"qvalue": straight, "qvalue_t": transposed, "scale": True}
    return {name: x for name, x in results.items() if is_wanted[name]}


def _matrices(shape: tuple[int, ...], straight: bool, transposed: bool) -> dict[str, Any]:
    """The last two sizes of each result, and its dtype."""
    sizes = shape[-2:]
    results = {
        "qvalue": (sizes, E4M3),
        "qvalue_t": (sizes[::-1], E4M3),
        "scale": (count_blocks(sizes, BLOCK), jnp.float32),
    }
    return _wanted(results, straight, transposed)


def _result_types(operands: Types, *, straight: bool, transposed: bool, **_: Any) -> Types:
    x = operands["x"]
    return {
        name: result_like(x, 2, *found) for name, found in _matrices(x.shape, straight, transposed).items()
    }


def _ways(*, straight: bool, transposed: bool, **_: Any) -> dict[str, bool]:
    return {"straight": straight, "transposed": transposed}


_OPERATOR = Operator(
    "jfa_quantize_weights",
    function="quantize",
    table=Table({"r": "row", "c": "column"}, [Operand("x", "rc", DType.FLOAT)]),
    result_types=_result_types,
    portable=lambda operands, **params: portable(operands["x"], **_ways(**params)),
    kernel=lambda operands, *, launch, **params: on_kernels(operands["x"], launch=launch, **_ways(**params)),
    is_empty=lambda operands, **_: 0 in operands["x"].shape,
    is_optional=True,
)
