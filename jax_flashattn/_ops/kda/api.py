"""`chunk_kda`: its contract and its checks."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ..._core import Implementation, check_implementation, dispatch, vary_together
from ..._core.arguments import FLOATS, as_array, as_floats, as_ids, as_number, shaped
from . import cuda, portable, primitives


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
    check_implementation(implementation)
    if not isinstance(output_final_state, bool | np.bool_):
        raise TypeError(f"output_final_state is {output_final_state!r}; expected True or False")

    q, k, v = as_floats("q", q), as_floats("k", k), as_floats("v", v)
    if q.ndim != 4 or q.shape[3] == 0:
        raise ValueError(f"q has shape {q.shape}; expected [B, T, H, K] with K of at least 1")
    batch, length, heads, key_dim = q.shape
    if v.ndim != 4 or v.shape[:3] != q.shape[:3]:
        raise ValueError(f"v has shape {v.shape}; expected [B, T, H, V] with [B, T, H] = {q.shape[:3]}")
    for name, x in (("k", k), ("v", v)):
        if x.dtype != q.dtype:
            raise TypeError(f"{name} has dtype {x.dtype.name}; expected {q.dtype.name}, the dtype of q")
    k = shaped("k", k, {"[B, T, H, K]": q.shape})
    g = shaped("g", as_floats("g", g), {"[B, T, H, K]": q.shape})
    beta = shaped("beta", as_floats("beta", beta), {"[B, T, H]": q.shape[:3]})
    if initial_state is not None:
        shape = {"[B, H, K, V]": (batch, heads, key_dim, v.shape[3])}
        initial_state = shaped("initial_state", as_floats("initial_state", initial_state), shape)
    scale = key_dim**-0.5 if scale is None else scale
    factor = shaped("scale", as_array("scale", scale), {"a scalar": ()})
    if factor.dtype not in FLOATS and not jnp.issubdtype(factor.dtype, jnp.integer):
        raise TypeError(f"scale has dtype {factor.dtype.name}; expected a real number")
    constant = None if isinstance(scale, jax.Array) else as_number("scale", scale)
    factor = factor.astype(jnp.float64 if q.dtype == jnp.float64 else jnp.float32)
    restarts = segment_restarts(segment_ids, batch, length)

    obstacle = cuda.type_obstacle({"q": q, "v": v})
    if obstacle and implementation == "cutlass":
        raise dispatch.refusal("chunk_kda", obstacle)
    if obstacle:
        warned = primitives.warn_on_cuda(
            {"segment_ids": restarts}, implementation=implementation, obstacle=obstacle
        )
        restarts = warned["segment_ids"]
    if obstacle or segment_ids is not None:
        g = jnp.where(restarts[:, :, None, None], portable.FORGET, g)

    # Read now, since the portable path may be traced at lowering, when the caller's context has ended.
    # A GPU's default is TF32, whose errors add up along a row when keys repeat.
    precision = jax.default_matmul_precision.value or "highest"
    params = {"implementation": implementation, "precision": precision}

    # What cannot reach the kernels skips the primitives, and so has derivatives of every order.
    if obstacle or implementation == "xla":
        out, state = portable.chunk_kda(*vary_together((q, k, v, g, beta, factor, initial_state)), precision)
    elif constant is not None:
        out, state = _through_primitives(q, k, v, g, beta, initial_state, scale=constant, **params)
    else:  # The kernels take a constant.
        out, state = _through_primitives(q, k, v, g, beta, initial_state, scale=key_dim**-0.5, **params)
        out = (out.astype(jnp.float32) * (factor * key_dim**0.5)).astype(out.dtype)
    return out, state if output_final_state else None


def _through_primitives(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    g: jax.Array,
    beta: jax.Array,
    initial_state: jax.Array | None,
    **params: Any,
) -> tuple[jax.Array, jax.Array]:
    """Heads go before tokens, so that XLA can split them as it splits rows."""
    tokens = {"q": q, "k": k, "v": v, "g": g.astype(jnp.float32), "beta": beta.astype(jnp.float32)}
    arrays = {name: x.swapaxes(1, 2) for name, x in tokens.items()}
    if initial_state is not None:
        arrays["initial_state"] = initial_state.astype(jnp.float32)
    results = primitives.forward(vary_together(arrays), **params)
    return results["out"].swapaxes(1, 2), results["final_state"]


def segment_restarts(segment_ids: ArrayLike | None, batch: int, length: int) -> jax.Array:
    """bool[B or 1, T]: the tokens whose id differs from the one before."""
    if segment_ids is None:
        return jnp.zeros((1, length), bool)
    if isinstance(segment_ids, jax.Array) and jnp.issubdtype(segment_ids.dtype, jnp.integer):
        ids = segment_ids  # Only compared, so any width will do.
    else:
        ids = as_ids("segment_ids", segment_ids)
    ids = jnp.atleast_2d(shaped("segment_ids", ids, {"[B, T]": (batch, length), "[T]": (length,)}))
    return ids != jnp.concatenate([ids[:, :1], ids[:, :-1]], axis=1)
