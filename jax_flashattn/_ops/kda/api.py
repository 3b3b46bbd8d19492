"""`chunk_kda`: its contract and its checks."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ..._core import Arrays, DType, Implementation, check_implementation, report_fallback, vary_together
from ..._core.arguments import as_flag, as_floats, as_number, check_counts, check_same_dtype, shaped
from ..._core.precision import as_precision
from . import cuda, devices, portable, primitives
from .operands import OPERANDS, heads_first, heads_last
from .segments import Alignment, segment_restarts


def chunk_kda(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    g: ArrayLike,
    beta: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    initial_state: ArrayLike | None = None,
    output_final_state: bool = False,
    segment_ids: ArrayLike | None = None,
    max_segments: int | None = None,
    axis_name: Hashable | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array | None]:
    """Kimi Delta Attention: the delta rule with a decay for each key channel or for each head.

    Each value head has a state S, [K, V], in float32 (float64 for float64 inputs). For each token in turn:

        S = exp(g)[:, None] * S
        S = S + beta * outer(k, v - k @ S)
        out = scale * q @ S

    Gradients flow to every floating-point argument, and keep at most one state for each chunk of tokens.
    The portable path multiplies at the highest precision, unless `jax.default_matmul_precision` is set.

    Args:
        q: [B, T, Hk, K].
        k: [B, T, Hk, K], in the dtype of `q`. It is not normalised here.
        v: [B, T, H, V], in the dtype of `q`. H is a multiple of Hk, and head h uses head h // (H / Hk) of
            `q` and `k`.
        g: [B, T, H, K], the log decay: at most 0, and unbounded below. [B, T, H] gives each head one decay,
            as in gated DeltaNet.
        beta: [B, T, H]. The state is stable while beta * |k|^2 lies in [0, 2].
        scale: A finite scalar; by default 1 / sqrt(K).
        initial_state: [B, H, K, V], for each row's first segment; by default 0.
        output_final_state: Whether to return the state after each row's last token.
        segment_ids: int[B, T] or int[T]. The state restarts from 0 wherever the id changes.
        max_segments: N. Both states are then [B, N, H, K, V], one for each of a row's first N runs of equal
            ids. Later runs start from 0, and a state with no run comes back as it was given.
        axis_name: Inside `jax.shard_map`, the mesh axis that splits the tokens into contiguous shards. Both
            states are those of the whole sequence, and the same on every device. Not with `max_segments`.
        implementation: "cutlass" for the kernels or an error, "xla" for the portable path, or None for the
            kernels where they can serve: on a GPU, in bfloat16 or float16, with K and V up to 128.

    Returns:
        The output, [B, T, H, V] in the dtype of `q`, and the final state or None.
    """
    arguments = dict(locals())  # Arrays are read from here by their rows in operands.py.
    check_implementation(implementation)
    output_final_state = as_flag("output_final_state", output_final_state)
    if max_segments is not None:
        check_counts(max_segments=max_segments)
    if axis_name is not None:
        devices.check_axis(axis_name)
        if max_segments is not None:
            raise ValueError("max_segments came with axis_name; expected at most one of them")
    inputs = _checked_inputs(arguments)
    batch, length, _, key_dim = inputs["q"].shape
    scale = key_dim**-0.5 if scale is None else scale
    factor = shaped("scale", OPERANDS["scale"].convert(scale, inputs["q"].dtype), {}, "")
    constant = None if isinstance(scale, jax.Array) else as_number("scale", scale)
    restarts = segment_restarts(segment_ids, batch, length, axis_name)
    alignment = None if max_segments is None else Alignment.of(restarts, int(max_segments))
    restarts = alignment.restarts if alignment else restarts

    obstacle = cuda.type_obstacle(inputs)
    is_portable = obstacle is not None or implementation == "xla"
    if is_portable:
        restarts = report_fallback("chunk_kda", obstacle, implementation, restarts)
    if is_portable or segment_ids is not None:
        inputs["g"] = jnp.where(restarts[:, :, None, None], portable.FORGET, inputs["g"])
    operands = _operands(inputs, factor.dtype, alignment, axis_name)

    # A GPU's default is TF32, whose errors add up along a row when keys repeat.
    params: dict[str, Any] = {"implementation": implementation, "precision": as_precision(default="highest")}
    # What cannot reach the kernels skips the primitives, and so has derivatives of every order.
    if is_portable:
        operands, params["scale"] = vary_together((operands, factor))
    else:  # The kernels take a constant scale. A traced one corrects their output.
        operands, params["scale"] = vary_together(operands), key_dim**-0.5 if constant is None else constant
    if axis_name is None:
        results = (portable.forward if is_portable else primitives.forward)(operands, **params)
    else:
        results = (devices.portable_forward if is_portable else devices.forward)(
            operands, axis_name, **params
        )

    out = heads_last(results["out"])
    if alignment:
        out = alignment.restore(out)
    if constant is None and not is_portable:
        out = (out.astype(jnp.float32) * (factor * key_dim**0.5)).astype(out.dtype)
    if not output_final_state:
        return out, None
    state = heads_last(results["final_state"])
    if axis_name is not None:
        state = jax.lax.psum(devices.only_on(-1, state, axis_name), axis_name)
    return out, state if alignment else state.squeeze(1)


def _checked_inputs(arguments: dict[str, Any]) -> dict[str, jax.Array]:
    """g gets an axis of channels, and the state one of segments, if they lack it."""
    q, k, v = (as_floats(name, arguments[name]) for name in "qkv")
    if q.ndim != 4 or q.shape[3] == 0:
        raise ValueError(f"q has shape {q.shape}; expected [B, T, H, K] with K of at least 1")
    batch, length, key_heads, key_dim = q.shape
    heads = v.shape[2] if v.ndim == 4 else -1
    is_grouped = heads == key_heads or (heads > key_heads > 0 and heads % key_heads == 0)
    if v.shape[:2] != (batch, length) or not is_grouped:
        raise ValueError(
            f"v has shape {v.shape}; expected [B, T, H, V] with [B, T] = {q.shape[:2]} and H a multiple of "
            f"{key_heads}, the heads of q"
        )
    check_same_dtype("k", k, "q", q)
    check_same_dtype("v", v, "q", q)
    sizes = {
        "b": batch,
        "t": length,
        "h": heads,
        "k": key_dim,
        "v": v.shape[3],
        "n": arguments["max_segments"],
    }

    def checked(name: str, *allowed: str) -> jax.Array:
        return shaped(name, OPERANDS[name].convert(arguments[name], q.dtype), sizes, *allowed)

    k, g = shaped("k", k, sizes | {"h": key_heads}, "bthk"), checked("g", "bthk", "bth")
    inputs = {"q": q, "k": k, "v": v, "g": g if g.ndim == 4 else g[..., None], "beta": checked("beta", "bth")}
    if arguments["initial_state"] is not None:
        state = checked("initial_state", "bhkv" if sizes["n"] is None else "bnhkv")
        inputs["initial_state"] = state if state.ndim == 5 else state[:, None]
    return inputs


def _operands(
    inputs: Arrays, accumulator: jnp.dtype, alignment: Alignment | None, axis_name: Hashable | None
) -> dict[str, jax.Array]:
    """The arrays of operands.py."""
    inputs = {
        name: x.astype(accumulator) if OPERANDS[name].dtype is DType.FLOAT else x
        for name, x in inputs.items()
    }
    if alignment:
        inputs = {name: alignment.align(x) if "t" in OPERANDS[name].axes else x for name, x in inputs.items()}
    operands = heads_first(inputs)
    if alignment:  # The zeros give it the rows and heads of q, and their sharding.
        zeros = jnp.zeros_like(operands["q"][:, :, 0, :1], jnp.int32)
        operands["segment_ends"] = zeros + alignment.ends[:, None]
    if axis_name is not None:
        k, v = operands["k"], operands["v"]
        zeros = jnp.zeros_like(v, accumulator, (*v.shape[:3], 1, k.shape[-1], v.shape[-1]))
        operands["initial_state"] = devices.only_on(0, operands.get("initial_state", zeros), axis_name)
    return operands
