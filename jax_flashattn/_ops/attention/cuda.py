"""The calls to the CUDA handlers in csrc/ffi/attention.cc, and when they can serve."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from ... import _core
from ..._core import Arrays, DType, Launch, dispatch
from . import bitmaps
from .operands import OPERANDS
from .problem import Options, TermGradients, gradient_shape

HEAD_DIM_MULTIPLE = 8  # TMA needs rows of whole 16 bytes

# Each run of so many keys adds to the next copy of relative_bias's gradient, in turn. A few copies spread the
# atomic additions, and one for each run fixes their order.
_KEYS_PER_COPY = 16
_COPIES = 8

# In memory these keep the caller's order, sequence before heads, so the transposes around a call are free.
MEMORY_ORDER = {
    prefix + row.name: f"h{row.axes}->{row.axes[-2]}h{row.axes[:-2]}{row.axes[-1]}"
    for row in OPERANDS.rows
    if row.dtype is DType.INPUT
    for prefix in ("", "d_")
}
_FORWARD = _core.Handler("jfa_attention_forward", MEMORY_ORDER)
_BACKWARD = _core.Handler("jfa_attention_backward", MEMORY_ORDER)


def obstacle(arrays: Mapping[str, ShapedArray], **_: Any) -> _core.Obstacle | None:
    """The kernel and its workspace follow from these sizes, so they must be known."""
    if any(map(jax.export.is_symbolic_dim, (*arrays["query"].shape[-3:], *arrays["value"].shape[-2:]))):
        return _core.Obstacle("a length or a head dimension is symbolic", "Keep only batch axes symbolic")
    return None


def forward(arrays: Arrays, *, launch: Launch, options: Options, **_: Any) -> Arrays:
    return call_forward(_FORWARD, arrays, {}, launch=launch, options=options, dtype=arrays["query"].dtype)


def call_forward(
    handler: _core.Handler, arrays: Arrays, extra: Arrays, *, launch: Launch, options: Options, dtype: Any
) -> Arrays:
    """`extra` operands go to the handler as they are. `dtype` is the output's."""
    operands = {**_operands(arrays), **extra}
    query = operands["query"]
    types = {
        "out": jax.ShapeDtypeStruct((*query.shape[:-1], operands["value"].shape[-1]), dtype),
        **dict.fromkeys(("row_max", "row_sum"), jax.ShapeDtypeStruct(query.shape[:-1], jnp.float32)),
    }
    results = handler(launch, operands, types, batch_shape=query.shape[:-3], **_attributes(options))
    for gpu in dispatch.gpus():
        if gpu.capability // 10 == 10:
            dispatch.suggest_cudnn_once(gpu)
    return results | {"out": results["out"][..., : arrays["value"].shape[-1]]}


def backward(
    arrays: Arrays, *, launch: Launch, options: Options, term_gradients: TermGradients, **_: Any
) -> Arrays:
    operands = _operands(arrays)
    names = ("query", "key", "value")
    types: dict[str, Any] = {f"d_{name}": operands[name] for name in names}
    for name, summed_axes in term_gradients:
        # The kernel sums with atomics, in no fixed order. For a reproducible result, XLA sums instead.
        shape = gradient_shape(arrays, name, () if options.reproducible else summed_axes)
        if name == "relative_bias":
            runs = -(-arrays["key"].shape[-2] // _KEYS_PER_COPY)
            shape = (*shape[:-1], runs + 1 if options.reproducible else _COPIES, shape[-1])
        types[f"d_{name}"] = jax.ShapeDtypeStruct(shape, jnp.float32)
    attributes = {**_attributes(options), "reproducible": options.reproducible}
    results = _BACKWARD(launch, operands, types, batch_shape=arrays["query"].shape[:-3], **attributes)

    gradients = {f"d_{name}": results[f"d_{name}"][..., : arrays[name].shape[-1]] for name in names}
    for name, summed_axes in term_gradients:
        x = results[f"d_{name}"].sum(-2) if name == "relative_bias" else results[f"d_{name}"]
        gradients[f"d_{name}"] = x.sum(summed_axes, keepdims=True) if options.reproducible else x
    return gradients


def _operands(arrays: Arrays) -> Arrays:
    operands = dict(arrays)
    for name, x in arrays.items():
        if OPERANDS[name].dtype is DType.INPUT and (padding := -x.shape[-1] % HEAD_DIM_MULTIPLE):
            operands[name] = jnp.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, padding)])
        if OPERANDS[name].dtype is DType.REAL and x.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
            operands[name] = x.astype(jnp.float32)
    if "mask_blocks" in arrays:
        operands["mask_blocks"], operands["mask_bitmaps"] = bitmaps.in_one_pool(
            arrays["mask_blocks"], arrays["mask_bitmaps"]
        )
    if "key_segments" in arrays and arrays["key_segments"].dtype == jnp.int64:
        # The kernels compare 32 bits, so an id becomes its rank among the row's.
        ids = {name: arrays[name] for name in ("query_segments", "key_segments")}
        ordered = jnp.sort(jnp.concatenate(list(ids.values()), -1))
        rank = jnp.vectorize(jnp.searchsorted, signature="(n),(t)->(t)")
        operands |= {name: rank(ordered, x).astype(jnp.int32) for name, x in ids.items()}
    return operands


def _attributes(options: Options) -> dict[str, Any]:
    return {
        "scale": options.scale,
        "window_left": -1 if options.window_left is None else options.window_left,
        "window_right": -1 if options.window_right is None else options.window_right,
        "soft_cap": options.soft_cap or 0.0,
        "dropout_rate": options.dropout_rate,
    }
