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

_DECODED_TOKENS = max(
    (int(row["max_tokens"]) for name, row in extension.rows.items() if name.startswith("kda_decode/")),
    default=0,
)


def _memory_order(axes: str) -> str:
    """In memory an array keeps the caller's order, so the transposes around a call are free."""
    outer = "t" if "t" in axes else "n"
    return f"h{axes}->{outer}h{axes.replace(outer, '')}"


_MEMORY_ORDER = {
    prefix + row.name: _memory_order(row.axes)
    for row in OPERANDS.rows
    if len(row.axes) > 1
    for prefix in ("", "d_")
} | dict.fromkeys(("d_q", "d_k"), _memory_order("gtk"))
_FORWARD = _core.Handler("jfa_kda_forward", _MEMORY_ORDER)
_BACKWARD = _core.Handler("jfa_kda_backward", _MEMORY_ORDER)


def type_obstacle(arrays: Arrays) -> _core.Obstacle | None:
    """Why no build could serve the dtype and the head dimensions of this `q` and `v`."""
    return _type_obstacle(arrays["q"].dtype, _head_dim(arrays))


@functools.cache
def _type_obstacle(dtype: jnp.dtype, dim: int) -> _core.Obstacle | None:
    token = {
        **dict.fromkeys("qk", jax.ShapeDtypeStruct((1, 1, dim), dtype)),
        "v": jax.ShapeDtypeStruct((1, 1, 1, dim), dtype),
        "g": jax.ShapeDtypeStruct((1, 1, 1, dim), jnp.float32),
        "beta": jax.ShapeDtypeStruct((1, 1, 1), jnp.float32),
    }
    return planner.obstacle_in_any_build(forward, token, scale=1.0)


def forward(arrays: Arrays, *, launch: Launch, scale: float, **_: Any) -> Arrays:
    operands, length = _widened(arrays), arrays["q"].shape[-2]
    types: dict[str, Any] = {"out": operands["v"], "final_state": _states_type(operands)}
    # So few tokens are one piece for every kernel, and a CTA then writes only the columns that it has read.
    decodes = "initial_state" in arrays and isinstance(length, int) and length <= _DECODED_TOKENS
    in_place = {"final_state": "initial_state"} if decodes else {}
    results = _FORWARD(launch, operands, types, batch_shape=_batch(arrays), in_place=in_place, scale=scale)
    key_dim, value_dim = arrays["q"].shape[-1], arrays["v"].shape[-1]
    return {
        "out": results["out"][..., :value_dim],
        "final_state": results["final_state"][..., :key_dim, :value_dim],
    }


def backward(arrays: Arrays, *, launch: Launch, scale: float, **_: Any) -> Arrays:
    operands, inputs = _widened(arrays), inputs_of(arrays)
    # Each value head writes its own share of the gradients of q and k.
    types = {f"d_{name}": operands["v" if name in ("q", "k") else name] for name in inputs}
    results = _BACKWARD(launch, operands, types, batch_shape=_batch(arrays), scale=scale)
    for name in ("d_q", "d_k"):
        x = results[name]
        results[name] = x.squeeze(-3) if x.shape[-3] == 1 else x.sum(-3, jnp.float32).astype(x.dtype)
    return {f"d_{name}": _narrowed(results[f"d_{name}"], x) for name, x in inputs.items()}


def summary(arrays: Arrays, *, launch: Launch, scale: float, **_: Any) -> Arrays:
    operands, key_dim = _widened(arrays), arrays["q"].shape[-1]
    types = dict.fromkeys(("final_state", "transition"), _states_type(operands))
    results = _FORWARD(launch, operands, types, batch_shape=_batch(arrays), scale=scale)
    return {
        "final_state": _narrowed(results["final_state"], arrays["initial_state"]),
        "transition": results["transition"][..., :key_dim, :key_dim],
    }


def reverse_summary(arrays: Arrays, *, launch: Launch, scale: float, **_: Any) -> Arrays:
    operands = _widened(arrays)
    types = {"d_initial_state": _states_type(operands)}
    results = _BACKWARD(launch, operands, types, batch_shape=_batch(arrays), scale=scale)
    return {"d_initial_state": _narrowed(results["d_initial_state"], arrays["initial_state"])}


def _batch(arrays: Arrays) -> tuple[int, ...]:
    return arrays["q"].shape[:-2]


def _states_type(operands: Arrays) -> jax.ShapeDtypeStruct:
    *heads, _, dim = operands["v"].shape
    count = operands["segment_ends"].shape[-1] if "segment_ends" in operands else 1
    return jax.ShapeDtypeStruct((*heads, count, dim, dim), jnp.float32)


def _head_dim(arrays: Mapping[str, Any]) -> int:
    return max(arrays["q"].shape[-1], arrays["v"].shape[-1])


def _kernel_dim(arrays: Mapping[str, Any]) -> int:
    """The planner refuses one that is beyond all rows."""
    return next((dim for dim in HEAD_DIMS if dim >= _head_dim(arrays)), _head_dim(arrays))


def _widened(arrays: Arrays) -> Arrays:
    """Pads K and V with zeros, which change no result."""
    dim = _kernel_dim(arrays)

    def widen(name: str, x: jax.Array) -> jax.Array:
        if name == "g" and x.shape[-1] == 1:  # One decay a head.
            return x
        kept = x.ndim - len(OPERANDS[name].axes.lstrip("gtn"))
        return jnp.pad(x, [(0, 0)] * kept + [(0, dim - size) for size in x.shape[kept:]])

    return {name: widen(name, x) for name, x in arrays.items()}


def _narrowed(x: jax.Array, like: jax.Array) -> jax.Array:
    return jax.lax.slice(x, [0] * x.ndim, like.shape)
