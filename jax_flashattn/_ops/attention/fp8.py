"""Attention with a forward pass in FP8. Its gradient is the 16-bit one, on the dequantised inputs."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ... import _core
from ..._core import Arrays, DType, Launch, Table
from ..._core.autodiff import Types
from ..._core.planner import BlockedError
from . import cuda, fp8_inputs, portable, primitives, samples
from .operands import AXES, OPERANDS, Row
from .problem import Options, is_empty
from .tiles import GPU_BLOCK_SIZE

_SCALES = [
    Row("query_scale", "g", DType.ACCUMULATOR),
    Row("key_scale", "", DType.ACCUMULATOR),
    Row("value_scale", "", DType.ACCUMULATOR),
]
_HANDLER = _core.Handler("jfa_attention_forward/fp8", cuda.MEMORY_ORDER)

# The FP8 kernels have tiles of one head's queries, and take as long on narrower heads as at dimension 128.
_FEWEST_QUERIES = 65
_NARROWEST_HEAD = 65


def attend(arrays: Arrays, with_lse: bool, **params: Any) -> Arrays:
    """As `primitives.attend`. Query, key and value are rounded to 8 bits, unless they are already."""
    arrays = _core.vary_together(arrays)
    narrow = jax.lax.stop_gradient(arrays)
    if fp8_inputs.is_fp8(arrays["query"]):
        wide = fp8_inputs.dequantize(arrays, jnp.bfloat16)
    else:
        narrow = fp8_inputs.quantize(narrow)
        rounded = fp8_inputs.dequantize(narrow, arrays["query"].dtype)
        wide = {**arrays, **{x: fp8_inputs.straight_through(arrays[x], rounded[x]) for x in fp8_inputs.NAMES}}
    rows = forward(narrow, dtype=wide["query"].dtype, **params)
    return primitives.with_derivative(wide, rows, with_lse, **params)


def _dequantizing(wide_forward: Callable[..., Arrays]) -> Callable[..., Arrays]:
    def narrow_forward(arrays: Arrays, *, dtype: jnp.dtype, **params: Any) -> Arrays:
        return wide_forward(fp8_inputs.dequantize(arrays, dtype), **params)

    return narrow_forward


def _on_kernels(arrays: Arrays, **params: Any) -> Arrays:
    """The 16-bit kernels serve what no FP8 kernel does, and the shapes on which they are faster."""
    *_, queries, dim = arrays["query"].shape
    if queries >= _FEWEST_QUERIES and max(dim, arrays["value"].shape[-1]) >= _NARROWEST_HEAD:
        with contextlib.suppress(BlockedError):
            return _call_handler(arrays, **params)
    assert primitives.forward.kernel is not None
    return _dequantizing(primitives.forward.kernel)(arrays, **params)


def _call_handler(arrays: Arrays, *, launch: Launch, options: Options, dtype: jnp.dtype, **_: Any) -> Arrays:
    scales = {row.name: arrays[row.name] for row in _SCALES if row.name in arrays}
    operands = {name: x for name, x in arrays.items() if name not in scales}
    if "scales" in operands:  # A traced scale joins the query's.
        factor = operands.pop("scales")[..., None] / options.scale
        per_head = scales.get("query_scale", jnp.ones(arrays["query"].shape[:-2], jnp.float32))
        scales["query_scale"] = per_head * factor
    return cuda.call_forward(_HANDLER, operands, scales, launch=launch, options=options, dtype=dtype)


def _result_types(arrays: Types, *, dtype: jnp.dtype, **params: Any) -> Types:
    return primitives.forward.result_types({**arrays, "query": arrays["query"].update(dtype=dtype)}, **params)


forward = _core.Operator(
    "jfa_attention_forward_fp8",
    function="dot_product_attention",
    table=Table(AXES, OPERANDS.arguments, [*OPERANDS.rows[len(OPERANDS.arguments) :], *_SCALES]),
    is_empty=is_empty,
    result_types=_result_types,
    portable=_dequantizing(portable.forward),
    portable_on_cuda=_dequantizing(functools.partial(portable.forward, block_size=GPU_BLOCK_SIZE)),
    kernel=_on_kernels,
    obstacle=cuda.obstacle,
    samples=samples.full_and_short,
    comparable=portable.out_and_lse,
)
