"""`dot_product_attention`: from the user's arguments to the primitives' arrays and back."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ... import _core
from ..._core.arguments import as_number
from . import checks, dropout, primitives, sharding
from .problem import Arrays, Options, accumulator_dtype

Window = int | tuple[int | None, int | None] | None
AttentionImplementation = Literal["cutlass", "xla", "cudnn"] | None
IMPLEMENTATIONS = ("cutlass", "xla", "cudnn")


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: Window = None,
    implementation: AttentionImplementation = None,
    return_residual: bool = False,
    segment_ids: ArrayLike | None = None,
    key_value_segment_ids: ArrayLike | None = None,
    query_offset: ArrayLike | None = None,
    logits_soft_cap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: jax.Array | None = None,
    broadcast_dropout: bool = False,
    reproducible: bool = False,
) -> Any:
    """Scaled dot-product attention in memory linear in length. A superset of `jax.nn.dot_product_attention`.

    With query i at position p = i + query_offset, and key j:

        logit = cap(scale * q_i . k_j) + bias_ij - alibi_slopes[h] * |p - j|,    cap(x) = c * tanh(x / c)

    A key is visible when every masking argument allows it. A row with no visible key gives 0 and no gradient.
    Gradients flow to query, key, value, bias, sinks and scale.

    Args:
        query: [..., T, H, D], with any number of batch axes.
        key: [..., S, Hkv, D]. Query head n reads key head n // (H / Hkv).
        value: [..., S, Hkv, Dv].
        bias: Added to the logits. Broadcasts to [..., H, T, S] and is never expanded.
        mask: Boolean, True where visible. Broadcasts as `bias` does.
        scale: A scalar, which may be traced. The default is 1 / sqrt(D).
        is_causal: Only keys j <= p are visible.
        query_seq_lengths: int[...]. Rows past it see no key.
        key_value_seq_lengths: int[...]. What lies past it, NaN included, reaches no result.
        local_window_size: (left, right): only keys p - left <= j <= p + right are visible. An int is both
            sides, and None is an open side.
        implementation: "cutlass" for the kernels or an error, "xla" for the portable path, "cudnn" to hand
            the call to `jax.nn`. None takes the kernels where they can serve, and on a GPU warns once if not.
        return_residual: Also return the log-sum-exp of the logits, float32[..., T, H] and differentiable.
        segment_ids: int[..., T], in any order. Only keys with the query's id are visible.
        key_value_segment_ids: int[..., S]. Defaults to `segment_ids` when T = S.
        query_offset: The first query's position, an int or int[...], which may be traced. The default, 0,
            aligns the first query with the first key; S - T aligns the last ones; a cache index decodes.
        logits_soft_cap: c above.
        alibi_slopes: float[H]. Constants: no gradient flows to them.
        sinks: float[H]. One more logit for each head in the softmax's denominator, with no value.
        dropout_rate: The share of probabilities to drop.
        dropout_rng: A JAX key. It gives the same pattern on the kernels and the portable path.
        broadcast_dropout: Share one pattern over batch and heads.
        reproducible: Make gradients bit-identical from run to run.

    Returns:
        The output, [..., T, H, Dv] in the inputs' dtype; with `return_residual`, (output, log-sum-exp).
    """
    _core.check_implementation(implementation, IMPLEMENTATIONS)
    query, key, value = checks.query_key_value(query, key, value)
    *batch, rows, heads, dim = query.shape
    columns = key.shape[-3]
    left, right = checks.window(local_window_size, is_causal)
    return_residual = checks.flag("return_residual", return_residual)
    dropout_rate = checks.dropout_rate(dropout_rate)

    if implementation == "cudnn":
        _refuse_for_cudnn(
            segment_ids=segment_ids,
            key_value_segment_ids=key_value_segment_ids,
            query_offset=query_offset,
            logits_soft_cap=logits_soft_cap,
            alibi_slopes=alibi_slopes,
            sinks=sinks,
            dropout_rate=dropout_rate or None,
            reproducible=reproducible or None,
        )
        if isinstance(local_window_size, tuple | list) and None in local_window_size:
            _refuse_for_cudnn(**{"an open side in local_window_size": True})
        forwarded: dict[str, Any] = {
            "scale": scale,
            "is_causal": is_causal,
            "query_seq_lengths": query_seq_lengths,
            "key_value_seq_lengths": key_value_seq_lengths,
            "local_window_size": local_window_size,
            "return_residual": return_residual,
        }
        return jax.nn.dot_product_attention(
            query, key, value, bias, mask, implementation="cudnn", **forwarded
        )

    given = {"query": query, "key": key, "value": value}
    logits_shape = (*batch, heads, rows, columns)
    if bias is not None:
        given["bias"] = checks.real("bias", bias, logits_shape, "[..., heads, queries, keys]")
    if mask is not None:
        given["mask"] = checks.mask(mask, logits_shape)
    for name, x in (("alibi_slopes", alibi_slopes), ("sinks", sinks)):
        if x is not None:
            given[name] = checks.real(name, x, (*batch, heads), "[..., heads]")
    for name, x in (
        ("query_seq_lengths", query_seq_lengths),
        ("key_value_seq_lengths", key_value_seq_lengths),
        ("query_offset", query_offset),
    ):
        if x is not None:
            given[name] = checks.positions(name, x, batch)
    given |= _segments(segment_ids, key_value_segment_ids, batch, rows, columns)
    if dropout_rate:
        given["dropout_rng"] = checks.dropout_rng(dropout_rng)
    static_scale, scale_array = split_scale(scale, dim)
    if scale_array is not None:
        given["scale"] = scale_array

    options = Options(
        scale=static_scale,
        window_left=left,
        window_right=right,
        soft_cap=checks.soft_cap(logits_soft_cap),
        dropout_rate=dropout_rate,
        reproducible=checks.flag("reproducible", reproducible),
        precision=jax.default_matmul_precision.value,
    )
    broadcast_dropout = checks.flag("broadcast_dropout", broadcast_dropout)
    return _attention(given, options, implementation, broadcast_dropout, return_residual)


def _refuse_for_cudnn(**arguments: Any) -> None:
    if names := [name for name, x in arguments.items() if x is not None]:
        raise ValueError(
            f"implementation='cudnn' hands the call to jax.nn.dot_product_attention, which lacks "
            f"{', '.join(names)}; expected implementation None, 'cutlass' or 'xla'"
        )


def _segments(query_ids: Any, key_ids: Any, batch: list[int], rows: int, columns: int) -> Arrays:
    if query_ids is None:
        if key_ids is not None:
            raise ValueError(
                "segment_ids is None; expected the queries' ids, since key_value_segment_ids is given"
            )
        return {}
    query_ids = checks.segment_ids("segment_ids", query_ids, batch, rows)
    if key_ids is not None:
        key_ids = checks.segment_ids("key_value_segment_ids", key_ids, batch, columns)
    elif rows != columns:
        raise ValueError(
            f"key_value_segment_ids is None; expected the keys' ids, since segment_ids covers {rows} queries "
            f"and there are {columns} keys"
        )
    ids = {"query_segments": query_ids, "key_segments": query_ids if key_ids is None else key_ids}
    widest = np.result_type(*(x.dtype for x in ids.values()))
    return {name: x.astype(widest) for name, x in ids.items()}


def split_scale(scale: Any, dim: int) -> tuple[float, jax.Array | None]:
    """The scale as a static option, or else as an array: the kernels' fast path takes only moderate ones.

    Beside an array, the option is a power of two near the usual scale. It keeps d_query within float16's
    range until the array multiplies it.
    """
    if scale is None:
        return dim**-0.5, None
    if not isinstance(scale, jax.Array):
        scale = as_number("scale", scale)
        if 1e-10 <= scale <= 1e3:
            return scale, None
    return 0.5 ** (dim.bit_length() // 2) if isinstance(dim, int) else 1.0, checks.real(
        "scale", scale, (), "a scalar"
    )


# Jitted so that an eager call, too, leaves its transposes to XLA, which makes them free.
@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _attention(
    given: Arrays,
    options: Options,
    implementation: _core.Implementation,
    broadcast_dropout: bool,
    return_lse: bool,
) -> Any:
    sharding.check(given)
    arrays = sharding.align(to_arrays(given, broadcast_dropout))
    results = primitives.attend(arrays, options, implementation, return_lse)
    out = merge_heads(results["out"])
    if not return_lse:
        return out
    lse = merge_heads(results["lse"][..., None])[..., 0]
    if "sinks" in given:
        lse = jnp.where(given["sinks"][..., None, :] == jnp.inf, jnp.inf, lse)
    return out, lse


def split_heads(x: jax.Array, key_heads: int) -> jax.Array:
    """[..., t, heads, d] -> [..., h, g, t, d]"""
    return jnp.moveaxis(x.reshape(*x.shape[:-2], key_heads, x.shape[-2] // key_heads, x.shape[-1]), -4, -2)


def merge_heads(x: jax.Array) -> jax.Array:
    """[..., h, g, t, d] -> [..., t, heads, d]"""
    *batch, key_heads, group, rows, dim = x.shape
    return jnp.moveaxis(x, -2, -4).reshape(*batch, rows, key_heads * group, dim)


def to_arrays(given: Arrays, broadcast_dropout: bool = False) -> Arrays:
    """Lays checked arguments out as problem.py describes."""
    *batch, rows, heads, _ = given["query"].shape
    columns, key_heads = given["key"].shape[-3:-1]
    leading, group = (*batch, key_heads), heads // key_heads
    dtype = accumulator_dtype(given["query"].dtype)

    def split_axis(x: jax.Array, axis: int) -> jax.Array:
        split = (1, 1) if x.shape[axis] == 1 else (key_heads, group)
        return x.reshape(*x.shape[:axis], *split, *x.shape[axis:][1:])

    def for_each_head(x: jax.Array) -> jax.Array:
        return jnp.broadcast_to(x[..., None, :], (*leading, x.shape[-1]))

    arrays = {
        "query": split_heads(given["query"], key_heads),
        "key": given["key"].swapaxes(-3, -2),
        "value": given["value"].swapaxes(-3, -2),
    }
    for name, x in given.items():
        if name in ("bias", "mask"):
            arrays[name] = split_axis(x, -3)
        elif name in ("alibi_slopes", "sinks"):
            arrays[name] = jnp.broadcast_to(split_axis(x.astype(dtype), -1), (*leading, group))
        elif name in ("query_segments", "key_segments"):
            arrays[name] = for_each_head(x)
    if (
        "sinks" in given
    ):  # The largest finite sink takes all the weight too, and can be subtracted from itself.
        arrays["sinks"] = jnp.minimum(arrays["sinks"], jnp.finfo(dtype).max)
    bounds = {"query_seq_lengths": rows, "key_value_seq_lengths": columns, "query_offset": 0}
    if bounds.keys() & given.keys():
        values = (jnp.asarray(given.get(name, default), jnp.int32) for name, default in bounds.items())
        arrays["bounds"] = for_each_head(jnp.stack(jnp.broadcast_arrays(*values), -1))
    if "scale" in given:
        arrays["scales"] = jnp.broadcast_to(given["scale"].astype(dtype), leading)
    if "dropout_rng" in given:
        arrays["dropout_rows"], arrays["dropout_columns"] = dropout.draw_words(
            given["dropout_rng"], leading, group, rows, columns, broadcast_dropout
        )
    return arrays
