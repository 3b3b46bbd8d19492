"""The calls to the CUDA handlers in csrc/ffi/kda.cc, and when they can serve."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ... import _core
from ..._core import Arrays
from .operands import OPERANDS, inputs_of

HEAD_DIMS = (64, 128)
CHUNK = 32

# In memory these keep the caller's order, so the transposes around a call are free.
_MEMORY_ORDER = {
    prefix + row.name: f"h{row.axes}->th{row.axes[1:]}"
    for row in OPERANDS.rows
    if "t" in row.axes
    for prefix in ("", "d_")
}
_FORWARD = _core.Handler("jfa_kda_forward", _MEMORY_ORDER)
_BACKWARD = _core.Handler("jfa_kda_backward", _MEMORY_ORDER)


def type_obstacle(arrays: Mapping[str, Any]) -> _core.Obstacle | None:
    """Why no build could serve this `q` and `v`."""
    if found := _core.dtype_obstacle(arrays["q"].dtype):
        return found
    if (dim := _head_dim(arrays)) > HEAD_DIMS[-1]:
        return _core.Obstacle(f"the head dimension is {dim}", f"The kernels take at most {HEAD_DIMS[-1]}")
    return None


def obstacle(direction: str, arrays: Mapping[str, Any], **_: Any) -> _core.Obstacle | None:
    """Every reason why the "forward" or "backward" kernels cannot serve a call."""
    return type_obstacle(arrays) or _core.missing_kernel(
        f"kda_{direction}", f"{arrays['q'].dtype.name}/d{_kernel_dim(arrays)}"
    )


def forward(arrays: Arrays, *, scale: float, **_: Any) -> Arrays:
    operands, dim = _widened(arrays), _kernel_dim(arrays)
    v = operands["v"]
    types: dict[str, Any] = {
        "out": v,
        "final_state": jax.ShapeDtypeStruct((*v.shape[:-2], dim, dim), jnp.float32),
        "matrices": _for_each_chunk(v, 3, CHUNK, CHUNK),
    }
    results = _FORWARD(operands, types, batch_rank=v.ndim - 2, scale=scale)
    key_dim, value_dim = arrays["q"].shape[-1], arrays["v"].shape[-1]
    return {
        "out": results["out"][..., :value_dim],
        "final_state": results["final_state"][..., :key_dim, :value_dim],
    }


def backward(arrays: Arrays, *, scale: float, **_: Any) -> Arrays:
    operands, dim = _widened(arrays), _kernel_dim(arrays)
    v, inputs = operands["v"], inputs_of(arrays)
    types: dict[str, Any] = {
        **{f"d_{name}": operands[name] for name in inputs},
        "matrices": _for_each_chunk(v, 3, CHUNK, CHUNK),
        **dict.fromkeys(("errors", "d_writes"), _for_each_chunk(v, CHUNK, dim)),
        **dict.fromkeys(("states", "d_states"), _for_each_chunk(v, dim * dim, dtype=jnp.bfloat16)),
    }
    results = _BACKWARD(operands, types, batch_rank=v.ndim - 2, scale=scale)
    return {
        f"d_{name}": jax.lax.slice(results[f"d_{name}"], [0] * x.ndim, x.shape) for name, x in inputs.items()
    }


def _head_dim(arrays: Mapping[str, Any]) -> int:
    return max(arrays["q"].shape[-1], arrays["v"].shape[-1])


def _kernel_dim(arrays: Mapping[str, Any]) -> int:
    return next(dim for dim in HEAD_DIMS if dim >= _head_dim(arrays))


def _widened(arrays: Arrays) -> Arrays:
    """Pads K and V with zeros, which change no result."""
    dim = _kernel_dim(arrays)

    def widen(name: str, x: jax.Array) -> jax.Array:
        kept = x.ndim - len(OPERANDS[name].axes.removeprefix("t"))
        return jnp.pad(x, [(0, 0)] * kept + [(0, dim - size) for size in x.shape[kept:]])

    return {name: widen(name, x) for name, x in arrays.items()}


def _for_each_chunk(v: jax.Array, *shape: int, dtype: DTypeLike = jnp.float32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*v.shape[:-2], -(-v.shape[-2] // CHUNK), *shape), dtype)
