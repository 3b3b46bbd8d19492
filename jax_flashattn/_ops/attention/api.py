"""`dot_product_attention`: from the user's arguments to the primitives' arrays and back."""

import functools
import inspect
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ... import _core
from ..._core.arguments import as_flag, as_key
from ..._core.precision import as_precision
from ..quantize.quantized import Quantized
from . import checks, fp8, fp8_inputs, layout, primitives, sharding
from .block_mask import BlockMask
from .operands import OPERANDS
from .problem import Options

Window = int | jax.Array | tuple[int | jax.Array | None, int | jax.Array | None] | None
AttentionImplementation = Literal["cutlass", "xla", "cudnn"] | None
IMPLEMENTATIONS = ("cutlass", "xla", "cudnn")

# The static arguments that cuDNN serves. For arrays, their rows say so. Any other argument is refused.
_CUDNN_OPTIONS = ("implementation", "is_causal", "return_residual")


def dot_product_attention(
    query: ArrayLike | Quantized,
    key: ArrayLike | Quantized,
    value: ArrayLike | Quantized,
    bias: ArrayLike | None = None,
    mask: ArrayLike | BlockMask | None = None,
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
    relative_bias: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_rng: jax.Array | None = None,
    broadcast_dropout: bool = False,
    reproducible: bool = False,
    quantization: Literal["fp8"] | None = None,
) -> Any:
    """Scaled dot-product attention in memory linear in length. A superset of `jax.nn.dot_product_attention`.

    With query i at position p = i + query_offset, and key j:

        logit = cap(scale * q_i . k_j) + bias_ij - alibi_slopes[h] * |p - j|
                + relative_bias[h, clip(j - p, -R, R) + R],            cap(x) = c * tanh(x / c)

    A key is visible when every masking argument allows it. A row with no visible key gives 0 and no gradient.
    Gradients flow to query, key, value, bias, relative_bias, sinks and scale.

    Query, key and value may all be `float8_e4m3fn`, as arrays or as `Quantized` with a scale for each batch
    row and head. The output is then bfloat16, and the gradient that of the 16-bit call on the dequantised
    inputs. On Hopper the forward pass runs in FP8, at head dimensions from 80 to 256. A `mask`, a bias of
    any kind, a soft cap or dropout makes it dequantise the inputs for the 16-bit kernels, as other GPUs do.

    Args:
        query: [..., T, H, D], with any number of batch axes.
        key: [..., S, Hkv, D]. Query head n reads key head n // (H / Hkv).
        value: [..., S, Hkv, Dv].
        bias: Added to the logits. Broadcasts to [..., H, T, S] and is never expanded.
        mask: Boolean, True where visible. Broadcasts as `bias` does. Or a `BlockMask`.
        scale: A scalar, which may be traced. The default is 1 / sqrt(D).
        is_causal: Only keys j <= p are visible.
        query_seq_lengths: int[...]. Rows past it see no key.
        key_value_seq_lengths: int[...]. What lies past it, NaN included, reaches no result.
        local_window_size: (left, right): only keys p - left <= j <= p + right are visible. An int is both
            sides, and None is an open side. A side may be a traced scalar, which may then be negative.
        implementation: "cutlass" for the kernels or an error, "xla" for the portable path, "cudnn" to hand
            the call to `jax.nn`. None takes the kernels where they can serve, and on a GPU warns once if not.
        return_residual: Also return the log-sum-exp of the logits, float32[..., T, H] and differentiable.
        segment_ids: int[..., T], in any order. Only keys with the query's id are visible.
        key_value_segment_ids: int[..., S]. Defaults to `segment_ids` when T = S.
        query_offset: The first query's position, an int or int[...], which may be traced. The default, 0,
            aligns the first query with the first key; S - T aligns the last ones; a cache index decodes.
        logits_soft_cap: c above.
        alibi_slopes: float[H]. Constants: no gradient flows to them.
        relative_bias: float[H, 2R + 1], a logit for each distance from -R to R. Its ends serve longer ones.
        sinks: float[H]. One more logit for each head in the softmax's denominator, with no value.
        dropout_rate: The share of probabilities to drop.
        dropout_rng: A JAX key. It gives the same pattern on the kernels and the portable path.
        broadcast_dropout: Share one pattern over batch and heads.
        reproducible: Make gradients bit-identical from run to run.
        quantization: "fp8" rounds query, key and value to 8 bits inside the call, with a scale for each batch
            row and head. In the gradient the rounding counts as the identity.

    Returns:
        The output, [..., T, H, Dv] in the inputs' dtype; with `return_residual`, (output, log-sum-exp).
    """
    arguments = dict(locals())  # Arrays are read from here by their rows in operands.py.
    _core.check_implementation(implementation, IMPLEMENTATIONS)
    inputs, fp8_scales = fp8_inputs.unwrap(query, key, value)
    query, key, value = checks.query_key_value(*inputs, takes_fp8=True)
    in_fp8 = checks.quantization(quantization) or fp8_inputs.is_fp8(query)
    left, right, window = checks.window(local_window_size, is_causal)
    return_residual = arguments["return_residual"] = as_flag("return_residual", return_residual)
    dropout_rate = checks.dropout_rate(dropout_rate)
    for name in ("query", "key", "value", *(() if dropout_rate else ("dropout_rng", "broadcast_dropout"))):
        del arguments[name]
    if implementation == "cudnn":
        return _call_cudnn(query, key, value, **arguments)

    static_scale, given = checks.scale(arguments.pop("scale"), query)
    given |= window
    del arguments["local_window_size"]
    if isinstance(mask, BlockMask):
        given |= checks.block_mask(arguments.pop("mask"), query, key)
    if dropout_rate:
        given["dropout_rng"] = as_key("dropout_rng", arguments.pop("dropout_rng"))
    given |= {"query": query, "key": key, "value": value, **checks.optional_arrays(arguments, query, key)}
    given |= checks.segments(given, query.shape[-3], key.shape[-3])
    if relative_bias is not None:
        checks.relative_bias(relative_bias)
    options = Options(
        scale=static_scale,
        window_left=left,
        window_right=right,
        soft_cap=checks.soft_cap(logits_soft_cap),
        dropout_rate=dropout_rate,
        reproducible=as_flag("reproducible", reproducible),
        precision=as_precision(),
    )
    broadcast_dropout = as_flag("broadcast_dropout", broadcast_dropout)
    return _attention(given, fp8_scales, options, implementation, broadcast_dropout, return_residual, in_fp8)


def _call_cudnn(query: jax.Array, key: jax.Array, value: jax.Array, **arguments: Any) -> Any:
    served = {*_CUDNN_OPTIONS, *(row.argument for row in OPERANDS.arguments if row.cudnn)}
    lacking = [
        name
        for name, parameter in inspect.signature(dot_product_attention).parameters.items()
        if name not in served and (x := arguments.get(name)) is not None
        # An argument whose default is not None is off when it is False or 0.
        if parameter.default is None or x
    ]
    window = arguments["local_window_size"]
    if isinstance(window, tuple | list) and any(side is None for side in window):
        lacking.append("an open side in local_window_size")
    if any(isinstance(side, jax.core.Tracer) for side in jax.tree.leaves(window)):
        lacking.append("a traced local_window_size")
    if isinstance(arguments["mask"], BlockMask):
        lacking.append("a BlockMask as mask")
    if fp8_inputs.is_fp8(query):
        lacking.append("inputs in float8_e4m3fn")
    if lacking:
        raise ValueError(
            f"implementation='cudnn' hands the call to jax.nn.dot_product_attention, which lacks "
            f"{', '.join(lacking)}; expected implementation None, 'cutlass' or 'xla'"
        )
    options = {name: x for name, x in arguments.items() if name in served}
    bias, mask = options.pop("bias"), options.pop("mask")
    return jax.nn.dot_product_attention(query, key, value, bias, mask, **options)


# Jitted so that in an eager call, too, XLA turns the transposes into layouts and copies nothing.
@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5, 6))
def _attention(
    given: _core.Arrays,
    fp8_scales: _core.Arrays,
    options: Options,
    implementation: _core.Implementation,
    broadcast_dropout: bool,
    return_lse: bool,
    in_fp8: bool,
) -> Any:
    given = dict(given)
    overflowed = given.pop("mask_overflowed", None)
    sharding.check(given)
    arrays = layout.to_operands(given, broadcast_dropout)
    arrays = sharding.align({**arrays, **fp8_inputs.lay_out_scales(fp8_scales, arrays)})
    attend = fp8.attend if in_fp8 else primitives.attend
    results = attend(arrays, return_lse, options=options, implementation=implementation)
    if overflowed is not None:
        results = {name: _nan_where(overflowed, x) for name, x in results.items()}
    out = layout.merge_heads(results["out"])
    if not return_lse:
        return out
    lse = layout.merge_heads(results["lse"][..., None])[..., 0]
    if "sinks" in given:  # An infinite sink was clamped on the way in.
        lse = jnp.where(given["sinks"][..., None, :] == jnp.inf, jnp.inf, lse)
    return out, lse


def _nan_where(batch_rows: jax.Array, x: jax.Array) -> jax.Array:
    """A product, so that the gradients are NaN too."""
    factor = jnp.where(batch_rows, jnp.nan, 1).astype(x.dtype)
    return x * jnp.expand_dims(factor, range(factor.ndim, x.ndim))
