"""The grouped products with more of an MLP fused into them, for gradient rules that are written by hand.

    GATHERED_PRODUCT:     `PRODUCT`, where row i of lhs is lhs[lhs_rows[i]]
    GATHERED_WGRAD:       `WGRAD`, where lhs or rhs is gathered likewise
    ACTIVATION_GRADIENT:  dgrad, and then the step back through out = row_weights · activation(preactivation)

An index outside the array stands for its last row. Only Hopper's kernels fuse these steps. Elsewhere they
run in XLA, around the plain products. None of the three has a derivative, and only their portable paths
take 8 bits.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from ..._core import Arrays, DType, Operand, Operator, Table, result_like
from ..._core.autodiff import Types
from ..._core.planner import BlockedError
from ..._core.precision import accumulator_dtype
from . import cuda, portable, samples
from .activations import ACTIVATIONS, Activation
from .operands import AXES, OPERANDS, WGRAD_OPERANDS, factor
from .primitives import PRODUCT, WGRAD

Function = Callable[..., Arrays]

_INDICES = (Operand("lhs_rows", "m", DType.COUNT), Operand("rhs_rows", "m", DType.COUNT))
_GRADIENT = (Operand("preactivation", "mn", DType.INPUT), Operand("row_weights", "m", DType.ACCUMULATOR))


def _gathering_first(function: Function) -> Function:
    """Gives `function` operands that XLA has gathered."""

    def run(operands: Arrays, **params: Any) -> Arrays:
        operands = dict(operands)
        for name in ("lhs", "rhs"):
            if (rows := operands.pop(f"{name}_rows", None)) is not None:
                x = operands[name]
                index = jnp.where((rows >= 0) & (rows < x.shape[-2]), rows, x.shape[-2] - 1)[..., None]
                operands[name] = jnp.take_along_axis(x, index, -2, mode="promise_in_bounds")
        return function(operands, **params)

    return run


def _differentiating_after(product: Function) -> Function:
    """The activation's gradient from a plain `product`, with the rest in XLA."""

    def run(operands: Arrays, *, activation: Activation, keep_out: bool, **params: Any) -> Arrays:
        z, wide = operands["preactivation"], accumulator_dtype(operands["lhs"].dtype)
        factors = {name: operands[name] for name in ("lhs", "group_sizes")} | factor(operands, "rhs")
        plain = {"activation": None, "keep_preactivation": False, "transpose_rhs": True, "out_dtype": z.dtype}
        u = product(factors, **plain, **params)["out"].astype(wide)
        weights = operands["row_weights"][..., None] if "row_weights" in operands else 1
        activated, pull_back = jax.vjp(ACTIVATIONS[activation], z.astype(wide))
        return {
            "d_preactivation": pull_back(weights * u)[0].astype(z.dtype),
            "out": (weights * activated).astype(z.dtype),
            "d_row_weights": (u * activated).sum(-1),
        }

    return run


def _first_that_has_a_plan(fused: Function, apart: Function) -> Function:
    def run(operands: Arrays, **params: Any) -> Arrays:
        try:
            return fused(operands, **params)
        except BlockedError:
            return apart(operands, **params)

    return run


def _as_gathered(operands: Types) -> dict[str, ShapedArray]:
    """The types of the operands that the plain product would take."""
    types = dict(operands)
    for name in ("lhs", "rhs"):
        if (rows := types.pop(f"{name}_rows", None)) is not None:
            types[name] = result_like(types[name], 2, [rows.shape[-1], types[name].shape[-1]])
    return types


def _gradient_types(operands: Types, *, keep_out: bool, **_: Any) -> dict[str, ShapedArray]:
    z = operands["preactivation"]
    types = {"d_preactivation": result_like(z, 0)}
    if keep_out:
        types["out"] = result_like(z, 1, [operands["rhs"].shape[-2]])
    if "row_weights" in operands:
        types["d_row_weights"] = result_like(operands["row_weights"], 0)
    return types


_operator = functools.partial(
    Operator,
    function="grouped_matmul",
    obstacle=cuda.obstacle,
    is_empty=lambda operands, **_: any(0 in x.shape for x in operands.values()),
    has_weights=True,
    samples=samples.even_and_skewed,
)

GATHERED_PRODUCT = _operator(
    "grouped_gathered_product",
    table=Table(AXES, OPERANDS.rows, _INDICES),
    result_types=lambda operands, **params: PRODUCT.result_types(_as_gathered(operands), **params),
    portable=_gathering_first(portable.product),
    kernel=_first_that_has_a_plan(cuda.product, _gathering_first(cuda.product)),
)

GATHERED_WGRAD = _operator(
    "grouped_gathered_wgrad",
    table=Table(AXES, WGRAD_OPERANDS.rows, _INDICES),
    result_types=lambda operands, **params: WGRAD.result_types(_as_gathered(operands), **params),
    portable=_gathering_first(portable.wgrad),
    kernel=_first_that_has_a_plan(cuda.wgrad, _gathering_first(cuda.wgrad)),
)

# With u = lhs @ rhs[g].T as the cotangent of `out`, the results are d_preactivation, d_row_weights if there
# are weights, and with `keep_out` that `out` itself, which the gradient of rhs needs. lhs may be gathered.
# The results for rows of no group are not specified.
ACTIVATION_GRADIENT = _operator(
    "grouped_activation_gradient",
    table=Table(AXES, OPERANDS.rows, (*_INDICES, *_GRADIENT)),
    result_types=_gradient_types,
    portable=_gathering_first(_differentiating_after(portable.product)),
    kernel=_first_that_has_a_plan(
        cuda.activation_gradient, _gathering_first(_differentiating_after(cuda.product))
    ),
)
