"""The KDA primitives and their gradients. Reverse mode keeps only the inputs between its two calls."""

import functools
from typing import Any

import jax.numpy as jnp
from jax.core import ShapedArray

from ... import _core
from ..._core import Arrays, autodiff
from ..._core.autodiff import Types
from . import cuda, portable
from .operands import OPERANDS, inputs_of


def _states_like(v: ShapedArray, count: int, *matrix: int) -> ShapedArray:
    return _core.result_like(v, 2, (count, *matrix), jnp.float32)


def _forward_types(arrays: Types, **_: Any) -> Types:
    v, count = arrays["v"], arrays["segment_ends"].shape[-1] if "segment_ends" in arrays else 1
    return {
        "out": _core.result_like(v, 0),
        "final_state": _states_like(v, count, arrays["q"].shape[-1], v.shape[-1]),
    }


def _summary_types(arrays: Types, **_: Any) -> Types:
    v, key_dim = arrays["v"], arrays["q"].shape[-1]
    return {
        "final_state": _states_like(v, 1, key_dim, v.shape[-1]),
        "transition": _states_like(v, 1, key_dim, key_dim),
    }


def _backward_types(arrays: Types, **_: Any) -> Types:
    return {f"d_{name}": _core.result_like(x, 0) for name, x in inputs_of(arrays).items()}


def _is_empty(arrays: Types, **_: Any) -> bool:
    return 0 in arrays["v"].shape


_operator = functools.partial(_core.Operator, function="chunk_kda", table=OPERANDS, is_empty=_is_empty)

forward = _operator(
    "jfa_kda_forward",
    result_types=_forward_types,
    portable=portable.forward,
    kernel=cuda.forward,
)
backward = _operator(
    "jfa_kda_backward",
    result_types=_backward_types,
    portable=portable.backward,
    kernel=cuda.backward,
)
# What devices.py chains. Both need an `initial_state`.
summary = _operator(
    "jfa_kda_summary",
    result_types=_summary_types,
    portable=portable.summary,
    kernel=cuda.summary,
)
reverse_summary = _operator(
    "jfa_kda_reverse_summary",
    result_types=lambda arrays, **_: {"d_initial_state": _core.result_like(arrays["initial_state"], 0)},
    portable=portable.reverse_summary,
    kernel=cuda.reverse_summary,
)


def _gradients(arrays: Arrays, _wanted: Types, **params: Any) -> Arrays:
    return {name.removeprefix("d_"): x for name, x in backward(arrays, **params).items()}


autodiff.define_first_derivative(
    forward,
    "jfa_kda_tangent",
    portable=portable.forward,
    gradients=_gradients,
    without_derivative=(backward, summary, reverse_summary),
    refusal="In bfloat16 and float16, chunk_kda has higher derivatives only with implementation='xla'.",
)
