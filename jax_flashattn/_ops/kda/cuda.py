"""The calls to the CUDA handlers in csrc/ffi/kda.cc, and when they can serve."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from ... import _core
from ..._core import Arrays, Launch, extension, planner
from .operands import OPERANDS, inputs_of

HEAD_DIMS = extension.head_dims("kda_forward")

# In memory these keep the caller's order, so the transposes around a call are free.
_MEMORY_ORDER = {
    prefix + row.name: f"h{row.axes}->th{row.axes[1:]}"
    for row in OPERANDS.rows
    if "t" in row.axes
    for prefix in ("", "d_")
}
_FORWARD = _core.Handler("jfa_kda_forward", _MEMORY_ORDER)
_BACKWARD = _core.Handler("jfa_kda_backward", _MEMORY_ORDER)


def type_obstacle(arrays: Arrays) -> _core.Obstacle | None:
    """Why no build could serve the dtype and the head dimensions of this `q` and `v`."""
    return _type_obstacle(arrays["q"].dtype, _head_dim(arrays))


@functools.cache
def _type_obstacle(dtype: jnp.dtype, dim: int) -> _core.Obstacle | None:
    token = {
        **dict.fromkeys("qkv", jax.ShapeDtypeStruct((1, 1, dim), dtype)),
        "g": jax.ShapeDtypeStruct((1, 1, dim), jnp.float32),
        "beta": jax.ShapeDtypeStruct((1, 1), jnp.float32),
    }
    return planner.obstacle_in_any_build(forward, token, scale=1.0)


def forward(arrays: Arrays, *, launch: Launch, scale: float, **_: Any) -> Arrays:
    operands, dim = _widened(arrays), _kernel_dim(arrays)
    v = operands["v"]
    types: dict[str, Any] = {
        "out": v,
        "final_state": jax.ShapeDtypeStruct((*v.shape[:-2], dim, dim), jnp.float32),
    }
    results = _FORWARD(launch, operands, types, batch_shape=v.shape[:-2], scale=scale)
    key_dim, value_dim = arrays["q"].shape[-1], arrays["v"].shape[-1]
    return {
        "out": results["out"][..., :value_dim],
        "final_state": results["final_state"][..., :key_dim, :value_dim],
    }


def backward(arrays: Arrays, *, launch: Launch, scale: float, **_: Any) -> Arrays:
    operands, inputs = _widened(arrays), inputs_of(arrays)
    types = {f"d_{name}": operands[name] for name in inputs}
    results = _BACKWARD(launch, operands, types, batch_shape=arrays["v"].shape[:-2], scale=scale)
    return {
        f"d_{name}": jax.lax.slice(results[f"d_{name}"], [0] * x.ndim, x.shape) for name, x in inputs.items()
    }


def _head_dim(arrays: Mapping[str, Any]) -> int:
    return max(arrays["q"].shape[-1], arrays["v"].shape[-1])


def _kernel_dim(arrays: Mapping[str, Any]) -> int:
    """The planner refuses one that is beyond all rows."""
    return next((dim for dim in HEAD_DIMS if dim >= _head_dim(arrays)), _head_dim(arrays))


def _widened(arrays: Arrays) -> Arrays:
    """Pads K and V with zeros, which change no result."""
    dim = _kernel_dim(arrays)

    def widen(name: str, x: jax.Array) -> jax.Array:
        kept = x.ndim - len(OPERANDS[name].axes.removeprefix("t"))
        return jnp.pad(x, [(0, 0)] * kept + [(0, dim - size) for size in x.shape[kept:]])

    return {name: widen(name, x) for name, x in arrays.items()}
