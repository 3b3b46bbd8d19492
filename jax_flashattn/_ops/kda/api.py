"""`chunk_kda`: its contract and its checks."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ..._core import Arrays, DType, Implementation, check_implementation, report_fallback, vary_together
from ..._core.arguments import as_flag, as_floats, as_ids, as_number, check_same_dtype, shaped
from ..._core.precision import as_precision
from . import cuda, portable, primitives
from .operands import INPUTS, OPERANDS, swap_tokens_and_heads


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
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array | None]:
    """Kimi Delta Attention: the delta rule with a decay for each key channel, computed in chunks.

    Each head has a state S, [K, V], in float32 (float64 for float64 inputs). For each token in turn:

        S = exp(g)[:, None] * S
        S = S + beta * outer(k, v - k @ S)
        out = scale * q @ S

    Gradients flow to every floating-point argument, and keep at most one state for each chunk of tokens.
    The portable path multiplies at the highest precision, unless `jax.default_matmul_precision` is set.

    Args:
        q: [B, T, H, K].
        k: [B, T, H, K], in the dtype of `q`. It is not normalised here.
        v: [B, T, H, V], in the dtype of `q`.
        g: [B, T, H, K], the log decay: at most 0, and unbounded below.
        beta: [B, T, H]. The state is stable while beta * |k|^2 lies in [0, 2].
        scale: A finite scalar; by default 1 / sqrt(K).
        initial_state: [B, H, K, V], for each row's first segment; by default 0.
        output_final_state: Whether to return the state after each row's last token.
        segment_ids: int[B, T] or int[T]. The state restarts from 0 wherever the id changes.
        implementation: "cutlass" for the kernels or an error, "xla" for the portable path, or None for the
            kernels where they can serve: on a GPU, in bfloat16 or float16, with K and V up to 128.

    Returns:
        The output, [B, T, H, V] in the dtype of `q`, and the final state or None.
    """
    arguments = dict(locals())  # Arrays are read from here by their rows in operands.py.
    check_implementation(implementation)
    output_final_state = as_flag("output_final_state", output_final_state)
    inputs = _checked_inputs(arguments)
    batch, length, _, key_dim = inputs["q"].shape
    scale = key_dim**-0.5 if scale is None else scale
    factor = shaped("scale", OPERANDS["scale"].convert(scale, inputs["q"].dtype), {}, "")
    constant = None if isinstance(scale, jax.Array) else as_number("scale", scale)
    restarts = segment_restarts(segment_ids, batch, length)

    obstacle = cuda.type_obstacle(inputs)
    is_portable = obstacle is not None or implementation == "xla"
    if is_portable:
        restarts = report_fallback("chunk_kda", obstacle, implementation, restarts)
    if is_portable or segment_ids is not None:
        inputs["g"] = jnp.where(restarts[:, :, None, None], portable.FORGET, inputs["g"])

    # A GPU's default is TF32, whose errors add up along a row when keys repeat.
    precision = as_precision(default="highest")
    params = {"implementation": implementation, "precision": precision}

    # What cannot reach the kernels skips the primitives, and so has derivatives of every order.
    if is_portable:
        results = portable.chunk_kda(**vary_together({**inputs, "scale": factor}), precision=precision)
    else:  # The kernels take a constant scale. A traced one corrects their output.
        results = _through_primitives(inputs, scale=key_dim**-0.5 if constant is None else constant, **params)
        if constant is None:
            out = results["out"]
            results = {
                **results,
                "out": (out.astype(jnp.float32) * (factor * key_dim**0.5)).astype(out.dtype),
            }
    return results["out"], results["final_state"] if output_final_state else None


def _checked_inputs(arguments: dict[str, Any]) -> dict[str, jax.Array]:
    q, v = as_floats("q", arguments["q"]), as_floats("v", arguments["v"])
    if q.ndim != 4 or q.shape[3] == 0:
        raise ValueError(f"q has shape {q.shape}; expected [B, T, H, K] with K of at least 1")
    if v.ndim != 4 or v.shape[:3] != q.shape[:3]:
        raise ValueError(f"v has shape {v.shape}; expected [B, T, H, V] with [B, T, H] = {q.shape[:3]}")
    sizes = dict(zip("bthkv", (*q.shape, v.shape[3]), strict=True))
    arguments = arguments | {"q": q, "v": v}
    inputs = {}
    for row in INPUTS:
        if arguments[row.name] is None and row.name in (chunk_kda.__kwdefaults__ or ()):
            continue  # An optional argument is absent.
        x = row.convert(arguments[row.name], q.dtype)
        if row.dtype is DType.INPUT:
            check_same_dtype(row.name, x, "q", q)
        axes = f"bth{row.axes[1:]}" if "t" in row.axes else f"bh{row.axes}"
        inputs[row.name] = shaped(row.name, x, sizes, axes)
    return inputs


def _through_primitives(inputs: Arrays, **params: Any) -> Arrays:
    inputs = {
        name: x.astype(jnp.float32) if OPERANDS[name].dtype is DType.FLOAT else x
        for name, x in inputs.items()
    }
    return swap_tokens_and_heads(primitives.forward(vary_together(swap_tokens_and_heads(inputs)), **params))


def segment_restarts(segment_ids: ArrayLike | None, batch: int, length: int) -> jax.Array:
    """bool[B or 1, T]: the tokens whose id differs from the one before."""
    if segment_ids is None:
        return jnp.zeros((1, length), bool)
    if isinstance(segment_ids, jax.Array) and jnp.issubdtype(segment_ids.dtype, jnp.integer):
        ids = segment_ids  # Only compared, so any width will do.
    else:
        ids = as_ids("segment_ids", segment_ids)
    ids = jnp.atleast_2d(shaped("segment_ids", ids, {"b": batch, "t": length}, "bt", "t"))
    return ids != jnp.concatenate([ids[:, :1], ids[:, :-1]], axis=1)
