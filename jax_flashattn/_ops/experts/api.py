"""`expert_mlp`: its contract and its checks."""

import jax
import numpy as np
from jax.typing import ArrayLike

from ..._core import Arrays, Implementation, check_implementation
from ..._core.arguments import as_counts, as_floats, describe, shaped
from ..._core.precision import accumulator_dtype
from ..grouped_gemm.activations import ACTIVATIONS, GATED
from ..grouped_gemm.api import as_factor, check_quantization, check_rows_and_weights, common_dtype
from ..grouped_gemm.operands import Quantization, dtype_of
from ..quantize.quantized import Quantized
from . import decoding, layer
from .layer import ExpertActivation
from .sorting import localize


def expert_mlp(
    x: ArrayLike | Quantized,
    experts: ArrayLike,
    weights: ArrayLike,
    up: ArrayLike | Quantized,
    down: ArrayLike | Quantized,
    *,
    up_bias: ArrayLike | None = None,
    down_bias: ArrayLike | None = None,
    activation: ExpertActivation = "swiglu",
    expert_offset: ArrayLike | None = None,
    quantization: Quantization = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Sends each token through the experts that the caller chose for it, and sums their weighted outputs.

    With e = experts[t, i]:

        out[t] = Σ_i weights[t, i] * (activation(x[t] @ up[e] + up_bias[e]) @ down[e] + down_bias[e])

    No token is dropped. Gradients flow to every float operand, in both modes and to any order, and are
    bit-identical from run to run. The backward pass keeps only `x`, the pre-activation and the routing, and
    with `quantization` the 8-bit weights.

    Args:
        x: [T, D]. If `x`, `up` and `down` differ in dtype, all are cast to the one with the widest range.
            It may be `Quantized` in blocks (1, 128), if `up` is too or `quantization` is set.
        experts: int[T, k], read on the device. An id that `up` does not hold, such as -1, adds exactly 0 in
            both passes.
        weights: float[T, k].
        up: [E, D, 2F] for a gated activation, with the gate first, and otherwise [E, D, F]. It may be
            `Quantized` in blocks (1, 128, 128). A `Quantized` operand gets no gradient.
        down: [E, F, D], and likewise.
        up_bias: [E, 2F] or [E, F], like the columns of `up`.
        down_bias: [E, D].
        activation: A name that `grouped_matmul` takes, or a function from one row of the pre-activation, in
            at least float32, to [F]. A function runs in XLA between the two products, as "geglu" does.
        expert_offset: If given, `up` and `down` hold the E experts from this id on. It may be traced.
        quantization: "fp8" runs both products and their gradients in 8 bits, as in `grouped_matmul`. Without
            it the activations between the products are not quantised, whatever the operands are.
        implementation: As in `grouped_matmul`, for both products.

    Returns:
        [T, D]. Wherever 8 bits are used it has the dtype of `x`, or bfloat16 if `x` is `Quantized`.
    """
    check_implementation(implementation)
    check_quantization(quantization)
    biases = {name: x for name, x in (("up_bias", up_bias), ("down_bias", down_bias)) if x is not None}
    operands = as_factor("x", x, "lhs") | as_factor("up", up, "rhs") | as_factor("down", down, "rhs")
    operands |= {name: as_floats(name, x) for name, x in ({"weights": weights} | biases).items()}
    check_rows_and_weights(operands, "x", "up", quantization)
    experts = as_counts("experts", experts)
    _check_whole(operands | {"experts": experts})
    _check_shapes(operands, experts)
    dtype = dtype_of(operands, "x")
    if not (quantization or operands.keys() & {"up_scale", "down_scale"}):
        dtype = common_dtype(*(operands[name].dtype for name in ("x", "up", "down")))
        operands |= {name: operands[name].astype(dtype) for name in ("x", "up", "down")}
    check_widths(activation, operands["up"], operands["down"])

    operands["weights"] = operands["weights"].astype(accumulator_dtype(dtype))
    offset, count = _as_offset(expert_offset), len(operands["up"])
    if not quantization and decoding.serves(operands, count, activation, implementation):
        return decoding.apply(operands, experts, offset, activation, implementation)
    experts, operands["weights"] = localize(experts, operands["weights"], offset, count)
    return layer.apply(operands, experts, activation, implementation, quantization=quantization)


def check_activation(activation: object) -> None:
    if not (callable(activation) or (isinstance(activation, str | None) and activation in ACTIVATIONS)):
        names = ", ".join(map(repr, ACTIVATIONS))
        raise ValueError(f"activation is {activation!r}; expected a function or one of {names}")


def check_widths(activation: ExpertActivation, up: jax.Array, down: jax.Array) -> None:
    """Checks that `activation` leads from the columns of `up` to the rows of `down`."""
    check_activation(activation)
    columns, width = up.shape[2], down.shape[1]
    if callable(activation):
        row = jax.ShapeDtypeStruct((columns,), accumulator_dtype(up.dtype))
        result = jax.eval_shape(lambda row: activation(row), row)
        if getattr(result, "shape", None) != (width,):
            raise ValueError(
                f"activation turns a row of {columns} into {describe(result)}; expected [F] = ({width},), "
                "as in down"
            )
    elif columns != (expected := width * (2 if activation in GATED else 1)):
        raise ValueError(
            f"up has {columns} columns; expected {expected}, for activation={activation!r} and "
            f"F = {width}, as in down"
        )


def _check_whole(arrays: Arrays) -> None:
    for name, x in arrays.items():
        if any(spec := jax.typeof(x).sharding.spec):
            raise ValueError(
                f"{name} is sharded as {spec}; expected it whole on each device. Call expert_mlp inside "
                "jax.shard_map, or use MixtureOfExperts, which does."
            )


def _check_shapes(operands: Arrays, experts: jax.Array) -> None:
    x, up, down = operands["x"], operands["up"], operands["down"]
    if x.ndim != 2:
        raise ValueError(f"x has shape {x.shape}; expected [T, D]. Flatten its batch axes, or use jax.vmap.")
    tokens, width = x.shape
    if experts.ndim != 2 or experts.shape[0] != tokens:
        raise ValueError(f"experts has shape {experts.shape}; expected [T, k] with T = {tokens}, as in x")
    if up.ndim != 3 or up.shape[1] != width:
        raise ValueError(
            f"up has shape {up.shape}; expected [E, D, 2F] or [E, D, F] with D = {width}, as in x"
        )
    if down.ndim != 3 or down.shape[::2] != up.shape[:2]:
        raise ValueError(
            f"down has shape {down.shape}; expected [E, F, D] with (E, D) = {up.shape[:2]}, as in up"
        )
    sizes = {"t": tokens, "k": experts.shape[1], "e": len(up), "d": width, "n": up.shape[2]}
    for name, axes in (("weights", "tk"), ("up_bias", "en"), ("down_bias", "ed")):
        if name in operands:
            shaped(name, operands[name], sizes, axes)


def _as_offset(offset: ArrayLike | None) -> jax.Array | int:
    if offset is None:
        return 0
    if isinstance(offset, int | np.integer) and offset < 0:
        raise ValueError(f"expert_offset is {offset}; expected at least 0")
    return shaped("expert_offset", as_counts("expert_offset", offset), {}, "")
