"""The layer's two passes in 8 bits. Each is one primitive, so that one cast can serve two products.

With s a row's routing weight, z its pre-activation, a = activation(z) and dy its token's cotangent:

    pass      the cast                  writes                     for
    forward   of W1, and of W2          it both ways round         both passes
              gathers x                 x                          z = x W1
              in z's epilogue           a                          y = a W2
    backward  gathers dy                dy and its transpose       u = dy W2ᵀ, and dW2
              steps back from u to dz   (s · a)ᵀ                   dW2 = (s · a)ᵀ dy
                                        dz and its transpose       dx = dz W1ᵀ, and dW1
              gathers x                 its transpose              dW1 = xᵀ dz

The gradients for rows of no group are not specified.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from ..._core import Arrays, DType, Launch, Operand, Operator, Table, autodiff, result_like
from ..._core.autodiff import Types
from ..grouped_gemm import cuda, samples, scaled
from ..grouped_gemm.activations import GATED, Activation
from ..grouped_gemm.fused import ACTIVATION_GRADIENT, GATHERED_WGRAD
from ..grouped_gemm.operands import BLOCK, factor
from ..grouped_gemm.primitives import PRODUCT
from ..quantize import weights
from ..quantize.quantized import E4M3, count_blocks

Wanted = tuple[tuple[str, jnp.dtype], ...]  # each gradient's name and dtype

_OPERANDS = Table(
    {"t": "token", "r": "row", "e": "expert", "d": "feature", "n": "column", "f": "hidden"},
    [
        Operand("x", "td", DType.INPUT, differentiable=True),
        Operand("tokens", "r", DType.COUNT),
        Operand("group_sizes", "e", DType.COUNT),
        Operand("up", "edn", DType.FLOAT, broadcasts=True, differentiable=True),
        Operand("down", "efd", DType.FLOAT, broadcasts=True, differentiable=True),
        Operand("up_scale", "edn", DType.ACCUMULATOR, broadcasts=True),
        Operand("down_scale", "efd", DType.ACCUMULATOR, broadcasts=True),
        Operand("up_bias", "en", DType.FLOAT, differentiable=True),
        Operand("down_bias", "ed", DType.FLOAT, differentiable=True),
        Operand("out", "td", DType.INPUT),
        Operand("preactivation", "rn", DType.INPUT),
        Operand("row_weights", "r", DType.ACCUMULATOR),
    ],
)

_LINEAR: dict[str, Any] = {"activation": None, "keep_preactivation": False}


def _call(operator: Operator, operands: Arrays, arrays: Arrays, params: dict[str, Any], **own: Any) -> Arrays:
    """One of the products that a pass stands for. A lowering is given no `implementation`."""
    inherited = {name: x for name, x in params.items() if name in ("implementation", "tuning", "precision")}
    arrays = {**arrays, "group_sizes": operands["group_sizes"]}
    own = {"implementation": "xla", **inherited, **own}
    return operator(arrays, quantization="fp8", **own)


def _bias(operands: Arrays, name: str) -> Arrays:
    return {"bias": operands[f"{name}_bias"]} if f"{name}_bias" in operands else {}


def _to_cast(operands: Arrays | Types) -> list[str]:
    return [name for name in ("up", "down") if f"{name}_scale" not in operands]


def _kept_weights(operands: Arrays, name: str, found: Arrays) -> Arrays:
    """Every result has the whole batch axes."""
    batch = operands["x"].shape[:-2]
    kept = {name: found["qvalue"], f"{name}_scale": found["scale"]}
    return {name: jnp.broadcast_to(x, (*batch, *x.shape[-3:])) for name, x in kept.items()}


# The forward pass.


def _forward_types(operands: Types, *, keep: bool, **_: Any) -> Types:
    x, rows = operands["x"], operands["tokens"].shape[-1]
    types = {"rows": result_like(x, 2, [rows, x.shape[-1]])}
    if keep:
        types["preactivation"] = result_like(x, 2, [rows, operands["up"].shape[-1]])
        for name in _to_cast(operands):
            shape = operands[name].shape[-3:]
            types[name] = result_like(x, 2, shape, E4M3)
            types[f"{name}_scale"] = result_like(x, 2, count_blocks(shape, (1, BLOCK, BLOCK)), jnp.float32)
    return types


def _forward_in_parts(operands: Arrays, *, activation: Activation, keep: bool, **params: Any) -> Arrays:
    def product(lhs: jax.Array, name: str, **epilogue: Any) -> Arrays:
        arrays = {"lhs": lhs, **factor(operands, name), **_bias(operands, name)}
        return _call(PRODUCT, operands, arrays, params, transpose_rhs=False, out_dtype=lhs.dtype, **epilogue)

    rows = jnp.take_along_axis(operands["x"], operands["tokens"][..., None], -2, mode="clip")
    hidden = product(rows, "up", activation=activation, keep_preactivation=keep)
    found = {"rows": product(hidden["out"], "down", **_LINEAR)["out"]}
    if keep:
        found["preactivation"] = hidden["preactivation"]
        for name in _to_cast(operands):
            cast = weights.portable(jax.lax.stop_gradient(operands[name]), straight=True, transposed=False)
            found |= _kept_weights(operands, name, cast)
    return found


def _forward_on_kernels(
    operands: Arrays, *, launch: Launch, activation: Activation, keep: bool, **_: Any
) -> Arrays:
    found: dict[str, jax.Array] = {}

    def product(lhs: Arrays, name: str, **epilogue: Any) -> Arrays:
        rhs, is_kept = factor(operands, name), keep and name in _to_cast(operands)
        if is_kept:
            cast = weights.on_kernels(operands[name], launch=launch, straight=True, transposed=True)
            rhs = {"rhs": cast["qvalue_t"], "rhs_scale": cast["scale"].mT}
            found.update(_kept_weights(operands, name, cast))
        arrays = {**lhs, **rhs, **_bias(operands, name), "group_sizes": operands["group_sizes"]}
        params = {"transpose_rhs": is_kept, "out_dtype": operands["x"].dtype, **epilogue}
        return scaled.product(arrays, launch=launch, quantization="fp8", **params)

    rows = {"lhs": operands["x"], "lhs_rows": operands["tokens"]}
    hidden = product(rows, "up", activation=activation, keep_preactivation=keep, may_cast_out=True)
    return {**hidden, "rows": product(factor(hidden, "out", "lhs"), "down", **_LINEAR)["out"], **found}


# The backward pass.


def has_gradients(activation: object, hidden: int) -> bool:
    """A block of dz must not hold both gates and values."""
    return activation not in GATED or hidden % BLOCK == 0


def _gradient_types(operands: Types, *, wanted: Wanted, **_: Any) -> Types:
    x, z = operands["x"], operands["preactivation"]
    shapes = {name: operands[name].shape[-3:] for name in ("up", "down")}
    shapes |= {"rows": (z.shape[-2], x.shape[-1]), "preactivation": z.shape[-2:]}
    types = {f"d_{name}": result_like(x, 2, shapes[name], dtype) for name, dtype in wanted}
    return {"d_row_weights": result_like(operands["row_weights"], 0), **types}


def _gradients_in_parts(operands: Arrays, *, activation: Activation, wanted: Wanted, **params: Any) -> Arrays:
    def call(operator: Operator, arrays: Arrays, **own: Any) -> Arrays:
        return _call(operator, operands, arrays, params, **own)

    x, d_out, tokens = operands["x"], operands["d_out"], operands["tokens"]
    kept = {name: operands[name] for name in ("preactivation", "row_weights")}
    factors = {"lhs": d_out, "lhs_rows": tokens, **factor(operands, "down")}
    found = dict(call(ACTIVATION_GRADIENT, factors | kept, activation=activation, keep_out=True))
    d_z = found["d_preactivation"]
    factors = {"lhs": d_z, **factor(operands, "up")}
    found["d_rows"] = call(PRODUCT, factors, transpose_rhs=True, out_dtype=x.dtype, **_LINEAR)["out"]
    of_wgrad = {
        "up": {"lhs": x, "lhs_rows": tokens, "rhs": d_z},
        "down": {"lhs": found["out"], "rhs": d_out, "rhs_rows": tokens},
    }
    for name, dtype in wanted:
        if name in of_wgrad:
            own = {"num_groups": operands[name].shape[-3], "out_dtype": dtype}
            found[f"d_{name}"] = call(GATHERED_WGRAD, of_wgrad[name], **own)["out"]
    return found


def _gradients_on_kernels(
    operands: Arrays, *, launch: Launch, activation: Activation, wanted: Wanted, **_: Any
) -> Arrays:
    x, tokens, sizes = operands["x"], operands["tokens"], {"group_sizes": operands["group_sizes"]}
    dtypes = dict(wanted)

    def cast(arrays: Arrays, uses: dict[str, str | None], **attributes: str) -> Arrays:
        """`uses` names the gradient that needs each result, or None if it is always needed."""
        results = [name for name, use in uses.items() if use is None or use in dtypes]
        return scaled.cast({**arrays, **sizes}, launch, operands["up"].shape[-3], results, **attributes)

    def dgrad(cotangent: Arrays, name: str) -> jax.Array:
        factors = factor(cotangent, "rows", "lhs") | factor(operands, name) | sizes
        return scaled.product(factors, launch=launch, transpose_rhs=True, out_dtype=x.dtype, **_LINEAR)["out"]

    def wgrad(rows: Arrays, cotangent: Arrays, name: str) -> jax.Array:
        factors = {**cotangent, **factor(rows, "wgrad_lhs", "wgrad_lhs")}
        return scaled.multiply_blocks(factors, launch, operands[name].shape[-2:], dtypes[name])

    d_y = cast({"in": operands["d_out"], "in_rows": tokens}, {"rows": None, "wgrad_rhs": "down"})
    back = cast(
        {"in": dgrad(d_y, "down"), **{name: operands[name] for name in ("preactivation", "row_weights")}},
        {"rows": "rows", "wgrad_rhs": "up", "wgrad_lhs": "down", "d_preactivation": "preactivation"},
        activation=activation or "none",
    )
    found = {"d_row_weights": back["d_row_weights"].sum(-1)}
    if "preactivation" in dtypes:
        found["d_preactivation"] = back["d_preactivation"][..., : operands["up"].shape[-1]]
    if "down" in dtypes:
        found["d_down"] = wgrad(back, d_y, "down")
    if "up" in dtypes:
        found["d_up"] = wgrad(cast({"in": x, "in_rows": tokens}, {"wgrad_lhs": None}), back, "up")
    if "rows" in dtypes:
        found["d_rows"] = dgrad(back, "up")
    return found


def _samples(operands: Arrays, **_: Any) -> list[Arrays]:
    gather = {"lhs": operands["x"], "lhs_rows": operands["tokens"], "group_sizes": operands["group_sizes"]}
    return [
        {"group_sizes": x["group_sizes"], "tokens": x["lhs_rows"]} for x in samples.even_and_skewed(gather)
    ]


_operator = functools.partial(
    Operator,
    function="expert_mlp",
    table=_OPERANDS,
    obstacle=cuda.obstacle,
    is_empty=lambda operands, **_: any(0 in x.shape for x in operands.values()),
    has_weights=True,
    samples=_samples,
)

# Its result "rows" is y, sorted. With `keep`, the others are z and the weights that it has quantised.
FORWARD = _operator(
    "expert_float8_forward",
    result_types=_forward_types,
    portable=_forward_in_parts,
    kernel=_forward_on_kernels,
)
autodiff.define_jvp_of(FORWARD, _forward_in_parts)

# It takes quantised weights. Its results are d_row_weights, and d_<name> for each of "rows" (the sorted x),
# "up", "down" and "preactivation" that is `wanted`. It has no derivative.
GRADIENTS = _operator(
    "expert_float8_gradients",
    result_types=_gradient_types,
    portable=_gradients_in_parts,
    kernel=_gradients_on_kernels,
)
