"""The attention primitives and their gradients."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from ... import _core
from ..._core import Arrays, autodiff
from ..._core.autodiff import Types
from ..._core.precision import accumulator_dtype
from . import cuda, portable, samples, softmax
from .operands import OPERANDS
from .problem import Options, TermGradients, gradient_shape, is_empty
from .short_sequences import sharing_tiles
from .tiles import GPU_BLOCK_SIZE


def _types(*per_row: str) -> Callable[..., Types]:
    """The types of `out` and of results that have one number for each row."""

    def types(arrays: Types, **_: Any) -> Types:
        query = arrays["query"]
        row = _core.result_like(query, 1, dtype=accumulator_dtype(query.dtype))
        return {"out": _core.result_like(query, 1, arrays["value"].shape[-1:]), **dict.fromkeys(per_row, row)}

    return types


def _backward_types(arrays: Types, *, term_gradients: TermGradients, **_: Any) -> Types:
    types = {f"d_{name}": _core.result_like(arrays[name], 0) for name in ("query", "key", "value")}
    query = arrays["query"]
    for name, summed_axes in term_gradients:
        shape = gradient_shape(arrays, name, summed_axes)
        spec = [*query.sharding.spec[:-3], *[None] * len(OPERANDS[name].axes)]
        spec = [None if axis in summed_axes else spec[axis] for axis in range(-len(shape), 0)]
        types[f"d_{name}"] = query.update(
            shape=shape,
            dtype=accumulator_dtype(query.dtype),
            sharding=query.sharding.update(spec=jax.P(*spec)),
        )
    return types


def _backward_samples(arrays: Arrays, *, options: Options, **_: Any) -> list[Arrays]:
    """With the forward pass's own results, so that the weights are probabilities."""
    inputs = {
        name: x for name, x in arrays.items() if name not in ("out", "row_max", "row_sum", "d_out", "d_lse")
    }
    changes = samples.full_and_short(arrays)
    return [{**x, **forward({**inputs, **x}, implementation=None, options=options)} for x in changes]


_operator = functools.partial(
    _core.Operator, function="dot_product_attention", table=OPERANDS, is_empty=is_empty
)

forward = _operator(
    "jfa_attention_forward",
    result_types=_types("row_max", "row_sum"),
    portable=portable.forward,
    portable_on_cuda=functools.partial(portable.forward, block_size=GPU_BLOCK_SIZE),
    kernel=sharing_tiles(cuda.forward),
    obstacle=cuda.obstacle,
    samples=samples.full_and_short,
    comparable=portable.out_and_lse,  # row_max and row_sum depend on the blocks.
)
backward = _operator(
    "jfa_attention_backward",
    result_types=_backward_types,
    portable=portable.backward,
    portable_on_cuda=functools.partial(portable.backward, block_size=GPU_BLOCK_SIZE),
    kernel=sharing_tiles(cuda.backward),
    obstacle=cuda.obstacle,
    samples=_backward_samples,
)
# Makes out and lse from the forward pass's results, and carries their derivative. A custom_jvp would not do:
# under a second derivative of a scan, JAX drops its rule, and the derivative silently becomes zero.
_with_derivative = _operator(
    "jfa_attention_with_derivative", result_types=_types("lse"), portable=portable.out_and_lse
)


def name_for_remat(results: Arrays) -> Arrays:
    """A remat policy that saves this name keeps all the results, and so needs no second forward call."""
    return {name: checkpoint_name(x, "flash_attention") for name, x in results.items()}


def attend(arrays: Arrays, with_lse: bool, **params: Any) -> Arrays:
    """Differentiable `out`, and `lse` if asked: -inf for a row with no visible key."""
    arrays = _core.vary_together(arrays)
    return with_derivative(arrays, forward(jax.lax.stop_gradient(arrays), **params), with_lse, **params)


def with_derivative(arrays: Arrays, rows: Arrays, with_lse: bool, **params: Any) -> Arrays:
    """The same from `rows`, the results of a forward pass."""
    rows = name_for_remat(rows)
    results = _with_derivative({**arrays, **rows}, **params)
    if not with_lse:
        return {"out": results["out"]}
    # The select also drops such a row's cotangent, which is NaN if the caller merged two rows of -inf.
    return results | {"lse": jnp.where(rows["row_sum"] == 0, -jnp.inf, results["lse"])}


def gradients(arrays: Arrays, wanted: Types, **params: Any) -> Arrays:
    """By array name: those of query, key and value, and of any other in `wanted`. Some are in float32."""
    term_gradients = tuple(
        (
            name,
            tuple(axis for axis in range(-aval.ndim, 0) if aval.shape[axis] == 1)
            if OPERANDS[name].broadcasts
            else (),
        )
        for name, aval in wanted.items()
        if OPERANDS[name].term
    )
    operands = {name: x for name, x in arrays.items() if name != "sinks"}  # row_max and row_sum include them
    results = backward(operands, term_gradients=term_gradients, **params)
    found = {name.removeprefix("d_"): x for name, x in results.items()}

    dtype = arrays["row_sum"].dtype
    if "scales" in arrays:
        unscaled = found["query"].astype(dtype) / params["options"].scale
        found["query"] = arrays["scales"][..., None, None, None] * unscaled
        if "scales" in wanted:
            # A query past its length may hold NaN, and has a gradient of 0.
            terms = jnp.where(unscaled == 0, 0, arrays["query"].astype(dtype) * unscaled)
            found["scales"] = terms.sum((-3, -2, -1))
    if "sinks" in wanted:
        found["sinks"] = sinks_gradient(arrays)
    return found


def sinks_gradient(arrays: Arrays) -> jax.Array:
    out, d_out = (arrays[name].astype(arrays["row_sum"].dtype) for name in ("out", "d_out"))
    delta = jnp.where(out == 0, 0, out * d_out).sum(-1)
    share = softmax.probabilities(arrays["sinks"][..., None], arrays["row_max"], arrays["row_sum"])
    return (share * (arrays.get("d_lse", 0) - delta)).sum(-1)


autodiff.define_first_derivative(
    _with_derivative,
    "jfa_attention_tangent",
    portable=lambda arrays, **params: portable.out_and_lse(portable.forward(arrays, **params)),
    gradients=gradients,
    without_derivative=(forward, backward),
    refusal="dot_product_attention has first derivatives only, in either mode. For higher ones, use "
    "jax.nn.dot_product_attention, which keeps all the logits.",
)
