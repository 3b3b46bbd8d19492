"""The grouped products on the kernels: padding, and the calls into csrc/ffi/grouped_gemm.cc."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from ..._core import Arrays, DType, Handler, Launch, Obstacle
from .activations import ACTIVATIONS, FUSED, GATED, Activation
from .operands import EPILOGUE

_PRODUCT = Handler("jfa_grouped_product")
_WGRAD = Handler("jfa_grouped_outer_product")
_ACTIVATION_GRADIENT = Handler("jfa_grouped_product/activation_gradient")

_ALIGNMENT = 8  # The kernels copy rows in runs of 16 bytes.


def obstacle(operands: Mapping[str, ShapedArray], *, precision: Any = None, **_: Any) -> Obstacle | None:
    if getattr(precision, "accumulation_type", None) == jnp.float64:
        return Obstacle(f"precision is {precision}, which sums in float64", "The kernels sum in float32")
    return None


def rows_shape(operands: Mapping[str, Any]) -> tuple[int, ...]:
    """The batch axes, and M."""
    return operands["lhs_rows"].shape if "lhs_rows" in operands else operands["lhs"].shape[:-1]


def _aligned(size: int) -> int:
    return max(size + -size % _ALIGNMENT, _ALIGNMENT)


def resize(x: jax.Array, axis: int, size: int, parts: int = 1) -> jax.Array:
    """Pads with zeros, or cuts, each of the equal `parts` of `axis` to `size`."""
    axis %= x.ndim
    before, old_size, after = x.shape[:axis], x.shape[axis] // parts, x.shape[axis + 1 :]
    if size == old_size:
        return x
    padding = [(0, size - old_size if i == axis + 1 else 0, 0) for i in range(x.ndim + 1)]
    x = jax.lax.pad(x.reshape(*before, parts, old_size, *after), jnp.zeros((), x.dtype), padding)
    return x.reshape(*before, parts * size, *after)


def product(operands: Arrays, *, launch: Launch, **params: Any) -> Arrays:
    activation: Activation = params["activation"]
    if activation not in FUSED:
        return activate_in_xla(product, operands, launch=launch, **params)
    lhs, rhs = operands["lhs"], operands["rhs"]
    depth_axis, column_axis = (-1, -2) if params["transpose_rhs"] else (-2, -1)

    parts = 2 if activation in GATED else 1
    columns = rhs.shape[column_axis] // parts
    depth, width = _aligned(lhs.shape[-1]), _aligned(columns)
    padded = dict(operands)
    padded["lhs"] = resize(lhs, -1, depth)
    padded["rhs"] = resize(resize(rhs.astype(lhs.dtype), depth_axis, depth), column_axis, width, parts)
    for row in EPILOGUE:
        if (x := operands.get(row.name)) is not None:
            x = x.astype(jnp.float32) if row.dtype is DType.FLOAT and x.dtype != lhs.dtype else x
            padded[row.name] = resize(x, -1, width, parts) if row.axes.endswith("n") else x

    result_parts = {"out": 1, "preactivation": parts} if params["keep_preactivation"] else {"out": 1}
    types = {
        name: jax.ShapeDtypeStruct((*rows_shape(operands), count * width), params["out_dtype"])
        for name, count in result_parts.items()
    }
    results = _PRODUCT(
        launch,
        padded,
        types,
        batch_shape=lhs.shape[:-2],
        activation=activation or "none",
        transpose_rhs=params["transpose_rhs"],
    )
    return {name: resize(results[name], -1, columns, count) for name, count in result_parts.items()}


def activate_in_xla(product: Callable[..., Arrays], operands: Arrays, **params: Any) -> Arrays:
    """The kernel writes float32, so that the result is still rounded once."""
    plain: dict[str, Any] = params | {"activation": None, "keep_preactivation": False}
    plain["out_dtype"] = jnp.dtype(jnp.float32)
    z = product(operands, **plain)["out"]
    results = {"out": ACTIVATIONS[params["activation"]](z)}
    if params["keep_preactivation"]:
        results["preactivation"] = z
    return {name: x.astype(params["out_dtype"]) for name, x in results.items()}


def wgrad(operands: Arrays, *, launch: Launch, num_groups: int, out_dtype: jnp.dtype, **_: Any) -> Arrays:
    lhs, rhs = operands["lhs"], operands["rhs"]
    batch, rows, columns = lhs.shape[:-2], lhs.shape[-1], rhs.shape[-1]

    padded = {**operands, "lhs": resize(lhs, -1, _aligned(rows)), "rhs": resize(rhs, -1, _aligned(columns))}
    out = jax.ShapeDtypeStruct((*batch, num_groups, _aligned(rows), _aligned(columns)), out_dtype)
    results = _WGRAD(launch, padded, {"out": out}, batch_shape=batch)
    return {"out": results["out"][..., :rows, :columns]}


def activation_gradient(
    operands: Arrays, *, launch: Launch, activation: Activation, keep_out: bool, **_: Any
) -> Arrays:
    lhs, rhs, z = operands["lhs"], operands["rhs"], operands["preactivation"]
    parts, columns = 2 if activation in GATED else 1, rhs.shape[-2]
    depth, width = _aligned(lhs.shape[-1]), _aligned(columns)
    padded = dict(operands)
    padded["lhs"] = resize(lhs, -1, depth)
    padded["rhs"] = resize(resize(rhs.astype(lhs.dtype), -1, depth), -2, width)
    padded["preactivation"] = resize(z, -1, width, parts)

    result_parts = {"d_preactivation": parts} | ({"out": 1} if keep_out else {})
    types = {
        name: jax.ShapeDtypeStruct((*z.shape[:-1], count * width), z.dtype)
        for name, count in result_parts.items()
    }
    if "row_weights" in operands:
        types["d_row_weights"] = jax.ShapeDtypeStruct(z.shape[:-1], jnp.float32)
    results = _ACTIVATION_GRADIENT(
        launch, padded, types, batch_shape=lhs.shape[:-2], activation=activation or "none"
    )
    return results | {name: resize(results[name], -1, columns, count) for name, count in result_parts.items()}
