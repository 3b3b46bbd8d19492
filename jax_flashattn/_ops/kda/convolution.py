"""What `KimiDeltaAttention` does to each projection: a short causal convolution, SiLU, and perhaps a norm.

The primitives' operands start with the axes [..., B, H], like those of `chunk_kda`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from ..._core import (
    Arrays,
    DType,
    Handler,
    Implementation,
    Launch,
    Operand,
    Operator,
    Table,
    autodiff,
    planner,
    result_like,
    vary_together,
)
from ..._core.autodiff import Types

_EPSILON = 1e-6
_TAPS = 4  # The kernels'.
_RUN = 64  # Tokens whose shares of the kernel's gradient one thread adds up.
_FEWEST_TOKENS = 32  # On fewer, XLA's fusions take less time than the copies around a call.

_OPERANDS = Table(
    {"t": "sequence", "d": "channel", "w": "tap"},
    arguments=[
        Operand("x", "td", DType.INPUT, differentiable=True),
        Operand("kernel", "wd", DType.ACCUMULATOR, differentiable=True),
        Operand("positions", "t", DType.COUNT),
    ],
    internal=[Operand("out", "td", DType.INPUT)],
)
_MEMORY_ORDER = dict.fromkeys(("x", "out", "d_x", "d_out"), "htd->thd")
_FORWARD = Handler("jfa_kda_forward/convolution", _MEMORY_ORDER)
_BACKWARD = Handler("jfa_kda_backward/convolution", _MEMORY_ORDER)


def unit(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.sum(x * x, -1, keepdims=True) + _EPSILON)


def convolve(
    x: jax.Array,
    history: jax.Array | None,
    kernel: jax.Array,
    positions: jax.Array,
    *,
    normalises: bool,
    implementation: Implementation,
) -> jax.Array:
    """silu(convolution of x), computed in float32 and given in the dtype of x.

    Args:
        x: [B, T, H, D].
        history: [B, W - 1, H, D], the tokens before x, or None for zeros.
        kernel: float32[W, H, D]. Its last tap takes the token itself.
        positions: int32[B or 1, T]: how far back each token's taps may reach.
        normalises: Whether each head is then divided by its norm.
        implementation: As in `chunk_kda`, but what no kernel serves is left to XLA without a warning.
    """
    length, before = x.shape[1], 0 if history is None else history.shape[1]
    if history is not None:
        x, positions = jnp.concatenate([history, x], 1), jnp.pad(positions, ((0, 0), (before, 0)))
    arrays = {"x": x.swapaxes(1, 2), "kernel": kernel.swapaxes(0, 1)[None], "positions": positions[:, None]}
    is_short = isinstance(length, int) and length < _FEWEST_TOKENS
    if implementation == "xla" or is_short or len(kernel) > _TAPS or not _has_kernels(x.dtype, x.shape[3]):
        out = _portable(arrays, normalises=normalises)["out"]
    else:
        # The zeros give both the rows and heads of x, and their sharding.
        zeros = jnp.zeros_like(arrays["x"][:, :, :1, 0], jnp.int32)
        taps = jnp.pad(arrays["kernel"], ((0, 0), (0, 0), (_TAPS - len(kernel), 0), (0, 0)))
        arrays["kernel"] = taps + zeros[..., None].astype(jnp.float32)
        arrays["positions"] = jnp.minimum(arrays["positions"], len(kernel) - 1) + zeros
        out = _forward(vary_together(arrays), implementation=implementation, normalises=normalises)["out"]
    return out.swapaxes(1, 2)[:, before:]


@functools.cache
def _has_kernels(dtype: jnp.dtype, dim: int) -> bool:
    token = {
        "x": jax.ShapeDtypeStruct((1, 1, dim), dtype),
        "kernel": jax.ShapeDtypeStruct((1, _TAPS, dim), jnp.float32),
        "positions": jax.ShapeDtypeStruct((1, 1), jnp.int32),
    }
    return planner.obstacle_in_any_build(_forward_kernel, token, normalises=True) is None


def _portable(arrays: Arrays, *, normalises: bool, **_: Any) -> Arrays:
    x, kernel, positions = (arrays[row.name] for row in _OPERANDS.arguments)
    length, span = x.shape[-2], kernel.shape[-2] - 1
    padded = jnp.pad(x.astype(jnp.float32), [(0, 0)] * (x.ndim - 2) + [(span, 0), (0, 0)])
    taps = [
        jnp.where(positions[..., None] >= span - tap, padded[..., tap : tap + length, :], 0)
        * kernel[..., tap : tap + 1, :]
        for tap in range(span + 1)
    ]
    y = jax.nn.silu(functools.reduce(jnp.add, taps))
    return {"out": (unit(y) if normalises else y).astype(x.dtype)}


def _portable_backward(arrays: Arrays, **params: Any) -> Arrays:
    def function(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return _portable({**arrays, "x": x, "kernel": kernel}, **params)["out"]

    d_x, d_kernel = jax.vjp(function, arrays["x"], arrays["kernel"])[1](arrays["d_out"])
    return {"d_x": d_x, "d_kernel": d_kernel}


def _forward_kernel(arrays: Arrays, *, launch: Launch, normalises: bool, **_: Any) -> Arrays:
    x = arrays["x"]
    return _FORWARD(
        launch, arrays, {"out": x}, batch_shape=x.shape[:-2], normalises=normalises, epsilon=_EPSILON
    )


def _backward_kernel(arrays: Arrays, *, launch: Launch, normalises: bool, **_: Any) -> Arrays:
    *batch, length, dim = arrays["x"].shape
    shares = jax.ShapeDtypeStruct((*batch, (length + _RUN - 1) // _RUN, _TAPS, dim), jnp.float32)
    types: dict[str, Any] = {"d_x": arrays["x"], "d_kernel": shares}
    results = _BACKWARD(
        launch, arrays, types, batch_shape=tuple(batch), normalises=normalises, epsilon=_EPSILON
    )
    return {"d_x": results["d_x"], "d_kernel": results["d_kernel"].sum(-3)}


_operator = functools.partial(
    Operator,
    function="KimiDeltaAttention",
    table=_OPERANDS,
    is_empty=lambda arrays, **_: 0 in arrays["x"].shape,
)
_forward = _operator(
    "jfa_kda_convolution",
    result_types=lambda arrays, **_: {"out": result_like(arrays["x"], 0)},
    portable=_portable,
    kernel=_forward_kernel,
)
_backward = _operator(
    "jfa_kda_convolution_backward",
    result_types=lambda arrays, **_: {f"d_{name}": result_like(arrays[name], 0) for name in ("x", "kernel")},
    portable=_portable_backward,
    kernel=_backward_kernel,
)


def _gradients(arrays: Arrays, _wanted: Types, **params: Any) -> Arrays:
    return {name.removeprefix("d_"): x for name, x in _backward(arrays, **params).items()}


autodiff.define_first_derivative(
    _forward,
    "jfa_kda_convolution_tangent",
    portable=_portable,
    gradients=_gradients,
    without_derivative=(_backward,),
    refusal="In 16 bits, KimiDeltaAttention has higher derivatives only with implementation='xla'.",
)
