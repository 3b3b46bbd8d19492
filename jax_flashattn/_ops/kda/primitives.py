"""The KDA primitives and their gradients. Reverse mode keeps only the inputs between its two calls."""

import functools
from typing import Any

import jax.numpy as jnp

from ... import _core
from ..._core import Arrays, autodiff
from ..._core.autodiff import Types
from . import cuda, portable
from .operands import OPERANDS, inputs_of


def _forward_types(arrays: Types, **_: Any) -> Types:
    v = arrays["v"]
    return {
        "out": _core.result_like(v, 0),
        "final_state": _core.result_like(v, 2, (arrays["q"].shape[-1], v.shape[-1]), jnp.float32),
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
_backward = _operator(
    "jfa_kda_backward",
    result_types=_backward_types,
    portable=portable.backward,
    kernel=cuda.backward,
)


def _gradients(arrays: Arrays, _wanted: Types, **params: Any) -> Arrays:
    return {name.removeprefix("d_"): x for name, x in _backward(arrays, **params).items()}


autodiff.define_first_derivative(
    forward,
    "jfa_kda_tangent",
    portable=portable.forward,
    gradients=_gradients,
    without_derivative=(_backward,),
    refusal="In bfloat16 and float16, chunk_kda has higher derivatives only with implementation='xla'.",
)
