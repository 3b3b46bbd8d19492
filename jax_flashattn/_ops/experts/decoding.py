"""The layer for a few tokens, whose time goes to reading the chosen experts' weights and to launches.

Nothing is sorted or copied: each of two kernels finds the choices of its expert by itself. Under `vmap` or a
derivative, the call becomes that of `layer`.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import batching

from ..._core import Arrays, DType, Handler, Implementation, Launch, Operand, Table, autodiff
from ..._core.operator import Operator, result_like, vary_together
from ..._core.precision import as_precision
from ..._core.tuning import Tuning
from ..grouped_gemm import cuda
from ..quantize.quantized import E4M3
from . import layer
from .layer import ExpertActivation
from .sorting import localize

# A CTA serves 8 choices of one expert, so with many more than that the weights are read again and again.
_MOST_CHOICES_PER_EXPERT = 4
_MOST_CHOICES = 256  # Every CTA scans them all.
_VECTOR_BYTES = 16  # The kernels load the weights in runs of this many.

_OPERANDS = Table(
    {"t": "token", "k": "choice", "e": "expert", "d": "feature", "n": "column", "f": "hidden"},
    [
        Operand("x", "td", DType.INPUT, differentiable=True),
        Operand("experts", "tk", DType.COUNT),
        Operand("weights", "tk", DType.ACCUMULATOR, differentiable=True),
        Operand("up", "edn", DType.INPUT, differentiable=True),
        Operand("down", "efd", DType.INPUT, differentiable=True),
        Operand("up_scale", "edn", DType.ACCUMULATOR),
        Operand("down_scale", "efd", DType.ACCUMULATOR),
        Operand("up_bias", "en", DType.FLOAT, differentiable=True),
        Operand("down_bias", "ed", DType.FLOAT, differentiable=True),
    ],
)


def serves(
    operands: Arrays, num_experts: int, activation: ExpertActivation, implementation: Implementation
) -> bool:
    """Whether a call of `layer.apply`, whose tokens chose among `num_experts`, belongs here."""
    x, choices, sizes = operands["x"], operands["weights"].size, operands["down"].shape
    if implementation == "xla" or callable(activation) or cuda.obstacle({}, precision=as_precision()):
        return False
    if any(map(jax.export.is_symbolic_dim, (choices, *sizes))) or 0 in (choices, *sizes):
        return False
    weights_dtype = E4M3 if "up_scale" in operands else x.dtype
    expected = {"up": weights_dtype, "down": weights_dtype, "up_bias": x.dtype, "down_bias": x.dtype}
    fits = x.dtype.itemsize == 2 and all(
        operands[name].dtype == expected[name] for name in expected.keys() & operands
    )
    fits &= not any(size * operands["up"].dtype.itemsize % _VECTOR_BYTES for size in sizes[1:])
    return fits and choices <= min(_MOST_CHOICES_PER_EXPERT * num_experts, _MOST_CHOICES)


def apply(
    operands: Arrays,
    experts: jax.Array,
    offset: jax.Array | int,
    activation: ExpertActivation,
    implementation: Implementation,
) -> jax.Array:
    """As `localize` and then `layer.apply`."""
    weights = operands["weights"]
    if not isinstance(offset, int) or offset:  # The kernels skip ids out of range, which saves this launch.
        experts, weights = localize(experts, weights, offset, len(operands["up"]))
    operands = vary_together({**operands, "weights": weights, "experts": experts})
    return _DECODE(operands, activation=activation, implementation=implementation)["out"]


_HANDLER = Handler("jfa_grouped_product/decode")


def _on_kernels(operands: Arrays, *, launch: Launch, activation: str | None, **_: Any) -> Arrays:
    x, experts = operands["x"], operands["experts"]
    arrays = {name: array for name, array in operands.items() if name != "weights"}
    out = jax.ShapeDtypeStruct((*experts.shape, x.shape[1]), x.dtype)
    terms = _HANDLER(launch, arrays, {"out": out}, batch_shape=(), activation=activation or "none")["out"]
    # XLA fuses this with what makes the weights and with what takes the result.
    weights = localize(experts, operands["weights"], 0, len(operands["up"]))[1]
    return {"out": (terms.astype(weights.dtype) * weights[..., None]).sum(1).astype(x.dtype)}


def _sorted_layer(
    operands: Arrays,
    *,
    activation: ExpertActivation,
    implementation: Implementation = "xla",
    tuning: Tuning | None = None,
) -> Arrays:
    floats = dict(operands)
    experts, floats["weights"] = localize(floats.pop("experts"), floats["weights"], 0, len(floats["up"]))
    with contextlib.nullcontext() if tuning is None else tuning:
        return {"out": layer.apply(floats, experts, activation, implementation)}


def _jvp(operands: Arrays, tangents: Arrays, **params: Any) -> tuple[Arrays, Arrays]:
    at = {name: operands[name] for name in tangents}
    return jax.jvp(lambda at: _sorted_layer({**operands, **at}, **params), (at,), (dict(tangents),))


def _batch(
    axis: Any, arrays: Sequence[jax.Array], dims: Sequence[int | None], **params: Any
) -> tuple[list[jax.Array], list[int | None]]:
    if all(dim is None for dim in dims):
        return _DECODE.primitive.bind(*arrays, **params), [None]
    names = params.pop("names")

    def one(*arrays: jax.Array) -> jax.Array:
        return _sorted_layer(dict(zip(names, arrays, strict=True)), **params)["out"]

    return [jax.vmap(one, tuple(dims), spmd_axis_name=axis.spmd_name)(*arrays)], [0]


def _spread_evenly(operands: Arrays, **_: Any) -> list[Arrays]:
    shape, count = operands["experts"].shape, len(operands["up"])
    return [{"experts": jnp.arange(math.prod(shape), dtype="int32").reshape(shape) % count}]


_DECODE = Operator(
    "expert_decode",
    function="expert_mlp",
    table=_OPERANDS,
    result_types=lambda operands, **_: {"out": result_like(operands["x"], 0)},
    portable=_sorted_layer,
    kernel=_on_kernels,
    has_weights=True,
    samples=_spread_evenly,
)
autodiff.define_jvp(_DECODE, _jvp)
batching.fancy_primitive_batchers[_DECODE.primitive] = _batch
