"""16-bit rows on 8-bit weights on the kernel: padding, and the call into csrc/ffi/weight_only.cc."""

from typing import Any

import jax
import jax.numpy as jnp

from ..._core import Arrays, DType, Handler, Launch
from .activations import ACTIVATIONS, FUSED, GATED, Activation
from .operands import EPILOGUE

_HANDLER = Handler("jfa_grouped_product/weight_only", may_need_hopper=True)

ALIGNMENT = 16  # The kernels copy the weights in runs of 16 bytes.


def product(
    operands: Arrays,
    *,
    launch: Launch,
    activation: Activation,
    transpose_rhs: bool,
    out_dtype: jnp.dtype,
    keep_preactivation: bool,
    **_: Any,
) -> Arrays:
    """As `cuda.product`, for `rhs` in 8 bits with `rhs_scale` beside it."""
    lhs, columns = operands["lhs"], operands["rhs"].shape[-2 if transpose_rhs else -1]
    # Padding between the halves of a gate would move the second out of its blocks.
    is_fused = activation in FUSED and not (activation in GATED and columns % (2 * ALIGNMENT))
    kernel_dtype = lhs.dtype if is_fused and out_dtype == lhs.dtype else jnp.dtype(jnp.float32)

    padded = {**operands, "lhs": _pad(lhs, 1), "rhs": _pad(operands["rhs"], 2)}
    if 0 in operands["rhs_scale"].shape[-2:]:  # The padding is all there is of K.
        padded["rhs_scale"] = _pad(operands["rhs_scale"], 2, multiple=1)
    for row in EPILOGUE:
        if (x := operands.get(row.name)) is not None:
            x = x.astype(jnp.float32) if row.dtype is DType.FLOAT and x.dtype != lhs.dtype else x
            padded[row.name] = _pad(x, 1) if row.axes.endswith("n") else x

    widths = {"out": columns // 2 if is_fused and activation in GATED else columns}
    if is_fused and keep_preactivation:
        widths["preactivation"] = columns
    results = _HANDLER(
        launch,
        padded,
        {
            name: jax.ShapeDtypeStruct((*lhs.shape[:-1], _aligned(n)), kernel_dtype)
            for name, n in widths.items()
        },
        batch_shape=lhs.shape[:-2],
        activation=activation if activation and is_fused else "none",
        transpose_rhs=transpose_rhs,
    )
    results = {name: results[name][..., :width] for name, width in widths.items()}
    if not is_fused:
        z = results["out"]
        results = {"out": ACTIVATIONS[activation](z)} | ({"preactivation": z} if keep_preactivation else {})
    return {name: x.astype(out_dtype) for name, x in results.items()}


def _aligned(size: int, multiple: int = ALIGNMENT) -> int:
    return max(size + -size % multiple, multiple)


def _pad(x: jax.Array, axes: int, multiple: int = ALIGNMENT) -> jax.Array:
    """Aligns the last `axes` with zeros."""
    padding = [(0, _aligned(n, multiple) - n if i >= -axes else 0, 0) for i, n in enumerate(x.shape, -x.ndim)]
    return jax.lax.pad(x, jnp.zeros((), x.dtype), padding) if any(high for _, high, _ in padding) else x
