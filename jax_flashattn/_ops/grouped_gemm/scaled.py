"""The grouped products with 8-bit operands on the kernels: the calls into csrc/ffi/scaled_gemm.cc.

An operand that is quantised already comes with its scales, as lhs_scale or rhs_scale. With `quantization`, a
cast quantises each of the others. Calls with neither go on to `cuda`.
"""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from ..._core import Arrays, Handler, Launch
from ..._core.planner import BlockedError
from ..quantize import weights
from ..quantize.quantized import E4M3
from . import cuda, weight_only
from .activations import FUSED, GATED, Activation
from .cuda import resize
from .operands import BLOCK, dequantized

_BY_BLOCK = "mk->km"  # A tile reads one block's scales for many rows at once.
_PRODUCT = Handler(
    "jfa_grouped_product/scaled", {"lhs_scale": _BY_BLOCK, "out_scale": _BY_BLOCK}, may_need_hopper=True
)
_WGRAD = Handler("jfa_grouped_outer_product/scaled", may_need_hopper=True)
_CAST = Handler(
    "jfa_grouped_product/cast", {"rows_scale": _BY_BLOCK, "d_row_weights": _BY_BLOCK}, may_need_hopper=True
)

_GROUPS = ("group_sizes", "group_offset")
_COLUMN_UNIT = 32  # of every width that the kernels are given


def _aligned(size: int) -> int:
    return max(size + -size % _COLUMN_UNIT, _COLUMN_UNIT)


def _count_blocks(size: int) -> int:
    return -(-size // BLOCK)


def _only(operands: Arrays, *names: str) -> dict[str, jax.Array]:
    return {name: operands[name] for name in names if name in operands}


def product(operands: Arrays, *, quantization: str | None = None, **params: Any) -> Arrays:
    if quantization or "lhs_scale" in operands:
        return _on_8_bits(operands, **params)
    if "rhs_scale" not in operands:
        return cuda.product(operands, **params)
    try:
        return weight_only.product(operands, **params)
    except BlockedError:
        return cuda.product(dequantized(operands, "rhs", operands["lhs"].dtype), **params)


def _on_8_bits(operands: Arrays, *, launch: Launch, **params: Any) -> Arrays:
    activation: Activation = params["activation"]
    columns = operands["rhs"].shape[-2 if params["transpose_rhs"] else -1]
    # The values of a gated activation must start on half a block.
    if activation not in FUSED or (activation in GATED and columns % BLOCK):
        return cuda.activate_in_xla(_on_8_bits, operands, launch=launch, **params)

    operands = dict(operands)
    rhs = _summed_axis_last(operands.pop("rhs"), operands.pop("rhs_scale", None), launch, **params)
    lhs = {name: operands.pop(name) for name in ("lhs", "lhs_scale", "lhs_rows") if name in operands}
    if "lhs_scale" not in lhs:
        source = {name.replace("lhs", "in"): x for name, x in lhs.items()}
        found = cast(source | _only(operands, *_GROUPS), launch, rhs["rhs"].shape[-3], ["rows"])
        lhs = {"lhs": found["rows"], "lhs_scale": found["rows_scale"]}
    return _multiply(operands | lhs | rhs, launch=launch, **params)


def _summed_axis_last(
    rhs: jax.Array, scale: jax.Array | None, launch: Launch, *, transpose_rhs: bool, **_: Any
) -> dict[str, jax.Array]:
    """The weights in 8 bits, as [G, N, K]."""
    if scale is None:
        found = weights.on_kernels(rhs, launch=launch, straight=transpose_rhs, transposed=not transpose_rhs)
        rhs, scale = found["qvalue" if transpose_rhs else "qvalue_t"], found["scale"]
    elif not transpose_rhs:
        rhs = rhs.mT
    return {"rhs": rhs, "rhs_scale": scale if transpose_rhs else scale.mT}


def _multiply(operands: Arrays, *, launch: Launch, out_dtype: jnp.dtype, **params: Any) -> Arrays:
    """The product of 8-bit operands, with rhs as [G, N, K].

    With `may_cast_out`, the result comes quantised, beside "out_scale", wherever the epilogue can do that.
    """
    activation: Activation = params["activation"]
    lhs, rhs = operands["lhs"], operands["rhs"]
    depth, columns = _aligned(lhs.shape[-1]), rhs.shape[-2]
    padded = dict(operands)
    for name in ("lhs", "rhs"):
        padded[name] = resize(operands[name], -1, depth)
        padded[f"{name}_scale"] = resize(operands[f"{name}_scale"], -1, _count_blocks(depth))
    padded["rhs"] = resize(padded["rhs"], -2, _aligned(columns))
    for name, x in _only(operands, "c", "bias").items():
        is_read_as_it_is = name == "c" and x.dtype == out_dtype
        padded[name] = resize(x if is_read_as_it_is else x.astype(jnp.float32), -1, _aligned(columns))

    rows, width = lhs.shape[:-1], _aligned(columns)
    out_width = width // 2 if activation in GATED else width
    types = {"out": jax.ShapeDtypeStruct((*rows, out_width), out_dtype)}
    if params["keep_preactivation"]:
        types["preactivation"] = jax.ShapeDtypeStruct((*rows, width), out_dtype)
    attributes: dict[str, Any] = {"activation": activation or "none"}
    if (
        params.get("may_cast_out")
        and activation in GATED
        and out_width % BLOCK == 0
        and "bias" not in operands
    ):
        types["out"] = jax.ShapeDtypeStruct((*rows, out_width), E4M3)
        types["out_scale"] = jax.ShapeDtypeStruct((*rows, out_width // BLOCK), jnp.float32)
        attributes["is_float16"] = out_dtype == jnp.float16
    results = _PRODUCT(launch, padded, types, batch_shape=rows[:-1], **attributes)
    return {name: x[..., :columns] for name, x in results.items()}


def wgrad(operands: Arrays, *, launch: Launch, quantization: str | None = None, **params: Any) -> Arrays:
    if not quantization:
        return cuda.wgrad(operands, launch=launch, **params)
    factors: dict[str, jax.Array] = {}
    for name in ("lhs", "rhs"):
        source = {key.replace(name, "in"): x for key, x in _only(operands, name, f"{name}_rows").items()}
        factors |= cast(source | _only(operands, *_GROUPS), launch, params["num_groups"], [f"wgrad_{name}"])
    shape = operands["lhs"].shape[-1], operands["rhs"].shape[-1]
    return {"out": multiply_blocks(factors | _only(operands, "alpha"), launch, shape, params["out_dtype"])}


def multiply_blocks(factors: Arrays, launch: Launch, shape: tuple[int, ...], dtype: jnp.dtype) -> jax.Array:
    """wgrad, from the results of `cast`. `shape` is that of one group's result."""
    names = ("lhs", "lhs_scale", "rhs", "rhs_scale")
    operands = {name: factors[f"wgrad_{name}"] for name in names} | _only(factors, "alpha")
    operands["group_sizes"] = counts = factors["block_counts"]
    out = jax.ShapeDtypeStruct((*counts.shape, *map(_aligned, shape)), dtype)
    result = _WGRAD(launch, operands, {"out": out}, batch_shape=counts.shape[:-1])["out"]
    return result[..., : shape[0], : shape[1]]


def cast(
    operands: Arrays, launch: Launch, num_groups: int, wanted: Collection[str], **attributes: str
) -> dict[str, jax.Array]:
    """Quantises grouped rows. `CastParams` in csrc/scaled_gemm/params.h names the operands and the results.

    `wanted` lists some of "rows", "wgrad_lhs", "wgrad_rhs" and "d_preactivation". Their widths are padded.
    """
    x, z = operands["in"], operands.get("preactivation")
    *batch, rows = operands["in_rows"].shape if "in_rows" in operands else x.shape[:-1]
    parts = 2 if attributes.get("activation") in GATED else 1
    blocks, width = rows // BLOCK + num_groups, _aligned(x.shape[-1])
    padded = {**operands, "in": resize(x, -1, width)}

    shapes: dict[str, tuple[tuple[int, ...], Any]] = {
        "rows": ((rows, parts * width), E4M3),
        "rows_scale": ((rows, _count_blocks(parts * width)), jnp.float32),
        "wgrad_lhs": ((blocks, width, BLOCK), E4M3),
        "wgrad_lhs_scale": ((blocks, width), jnp.float32),
        "wgrad_rhs": ((blocks, parts * width, BLOCK), E4M3),
        "wgrad_rhs_scale": ((blocks, _count_blocks(parts * width)), jnp.float32),
        "d_preactivation": ((rows, parts * width), x.dtype),
    }
    shapes = {name: found for name, found in shapes.items() if name.removesuffix("_scale") in wanted}
    shapes["block_counts"] = (num_groups,), jnp.int32
    if z is not None:
        padded["preactivation"] = resize(z, -1, width, parts)
        shapes["d_row_weights"] = (rows, _count_blocks(width)), jnp.float32
    types = {name: jax.ShapeDtypeStruct((*batch, *shape), dtype) for name, (shape, dtype) in shapes.items()}
    return _CAST(launch, padded, types, batch_shape=tuple(batch), in_place=None, **attributes)
