"""The layer's backward pass in 8 bits, as one primitive, so that each cast can serve two products.

With s a row's routing weight, z its pre-activation, a = activation(z) and dy its token's cotangent:

    cast                       writes                  for
    gathers dy                 dy and its transpose    u = dy W2ᵀ, and dW2
    steps back from u to dz    (s · a)ᵀ                dW2 = (s · a)ᵀ dy
                               dz and its transpose    dx = dz W1ᵀ, and dW1
    gathers x                  its transpose           dW1 = xᵀ dz

It has no derivative. The results for rows of no group are not specified.
"""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from ..._core import Arrays, DType, Launch, Operand, Operator, Table, result_like
from ..._core.autodiff import Types
from ..grouped_gemm import cuda, samples, scaled
from ..grouped_gemm.activations import GATED, Activation
from ..grouped_gemm.fused import ACTIVATION_GRADIENT, GATHERED_WGRAD
from ..grouped_gemm.operands import BLOCK, factor
from ..grouped_gemm.primitives import PRODUCT

_OPERANDS = Table(
    {"t": "token", "r": "row", "e": "expert", "d": "feature", "n": "column", "f": "hidden"},
    [
        Operand("x", "td", DType.INPUT),
        Operand("out", "td", DType.INPUT),
        Operand("tokens", "r", DType.COUNT),
        Operand("group_sizes", "e", DType.COUNT),
        Operand("preactivation", "rn", DType.INPUT),
        Operand("row_weights", "r", DType.ACCUMULATOR),
        *(Operand(name, "edn", DType.FLOAT, broadcasts=True) for name in ("up", "up_scale")),
        *(Operand(name, "efd", DType.FLOAT, broadcasts=True) for name in ("down", "down_scale")),
    ],
)

_LINEAR: dict[str, Any] = {"activation": None, "keep_preactivation": False, "transpose_rhs": True}


def serves(activation: Activation, hidden: int) -> bool:
    """A block of dz must not hold both gates and values."""
    return activation not in GATED or hidden % BLOCK == 0


def _result_types(operands: Types, *, wanted: Collection[str], **_: Any) -> Types:
    x, z = operands["x"], operands["preactivation"]
    types = {
        "rows": result_like(z, 1, x.shape[-1:]),
        "preactivation": result_like(z, 0),
        **{name: result_like(x, 2, operands[name].shape[-3:], operands[name].dtype) for name in ("up", "down")},
    }
    return {"d_row_weights": result_like(operands["row_weights"], 0)} | {f"d_{name}": types[name] for name in wanted}


def _portable(operands: Arrays, *, activation: Activation, precision: Any, **_: Any) -> Arrays:
    def call(operator: Operator, arrays: Arrays, **params: Any) -> Arrays:
        arrays = {**arrays, "group_sizes": operands["group_sizes"]}
        return operator(arrays, implementation="xla", precision=precision, quantization="fp8", **params)

    def wgrad(name: str, **arrays: jax.Array) -> jax.Array:
        weights = operands[name]
        dtype = weights.dtype if f"{name}_scale" not in operands else jnp.dtype(jnp.float32)
        return call(GATHERED_WGRAD, arrays, num_groups=weights.shape[-3], out_dtype=dtype)["out"]

    x, d_out, tokens = operands["x"], operands["d_out"], operands["tokens"]
    rows = {"lhs": d_out, "lhs_rows": tokens, **{name: operands[name] for name in ("preactivation", "row_weights")}}
    back = call(ACTIVATION_GRADIENT, rows | factor(operands, "down"), activation=activation, keep_out=True)
    d_z = back["d_preactivation"]
    return {
        **back,
        "d_down": wgrad("down", lhs=back["out"], rhs=d_out, rhs_rows=tokens),
        "d_up": wgrad("up", lhs=x, lhs_rows=tokens, rhs=d_z),
        "d_rows": call(PRODUCT, {"lhs": d_z, **factor(operands, "up")}, out_dtype=x.dtype, **_LINEAR)["out"],
    }


def _on_kernels(
    operands: Arrays, *, launch: Launch, activation: Activation, wanted: Collection[str], **_: Any
) -> Arrays:
    x, tokens, sizes = operands["x"], operands["tokens"], {"group_sizes": operands["group_sizes"]}

    def cast(arrays: Arrays, uses: dict[str, str | None], **attributes: str) -> dict[str, jax.Array]:
        """`uses` names the gradient that needs each result, or None if it is always needed."""
        results = [name for name, use in uses.items() if use is None or use in wanted]
        return scaled.cast({**arrays, **sizes}, launch, operands["up"].shape[-3], results, **attributes)

    def dgrad(cotangent: Arrays, weights: str) -> jax.Array:
        lhs = {"lhs": cotangent["rows"], "lhs_scale": cotangent["rows_scale"]}
        factors = lhs | factor(operands, weights) | sizes
        return scaled.product(factors, launch=launch, out_dtype=x.dtype, **_LINEAR)["out"]

    def wgrad(rows: Arrays, cotangent: Arrays, weights: str) -> jax.Array:
        lhs = {name: rows[name] for name in ("wgrad_lhs", "wgrad_lhs_scale")}
        like = operands[weights]
        return scaled.multiply_blocks({**cotangent, **lhs}, launch, (like.shape[-2], like.shape[-1]), like.dtype)

    d_y = cast({"in": operands["d_out"], "in_rows": tokens}, {"rows": None, "wgrad_rhs": "down"})
    back = cast(
        {"in": dgrad(d_y, "down"), **{name: operands[name] for name in ("preactivation", "row_weights")}},
        {"rows": "rows", "wgrad_rhs": "up", "wgrad_lhs": "down", "d_preactivation": "preactivation"},
        activation=activation or "none",
    )
    found = {"d_row_weights": back["d_row_weights"].sum(-1)}
    if "preactivation" in wanted:
        found["d_preactivation"] = back["d_preactivation"][..., : operands["up"].shape[-1]]
    if "down" in wanted:
        found["d_down"] = wgrad(back, d_y, "down")
    if "up" in wanted:
        found["d_up"] = wgrad(cast({"in": x, "in_rows": tokens}, {"wgrad_lhs": None}), back, "up")
    if "rows" in wanted:
        found["d_rows"] = dgrad(back, "up")
    return found


def _samples(operands: Arrays, **_: Any) -> list[Arrays]:
    gather = {"lhs": operands["x"], "lhs_rows": operands["tokens"], "group_sizes": operands["group_sizes"]}
    return [{"group_sizes": x["group_sizes"], "tokens": x["lhs_rows"]} for x in samples.even_and_skewed(gather)]


# Its results are d_row_weights, and d_<name> for each of "rows" (the sorted x), "up", "down" and
# "preactivation" that is in `wanted`.
GRADIENTS = Operator(
    "expert_float8_gradients",
    function="expert_mlp",
    table=_OPERANDS,
    result_types=_result_types,
    portable=_portable,
    kernel=_on_kernels,
    obstacle=cuda.obstacle,
    is_empty=lambda operands, **_: any(0 in x.shape for x in operands.values()),
    has_weights=True,
    samples=_samples,
)
