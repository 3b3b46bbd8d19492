"""Attention with a forward pass in FP8. Its gradient is the 16-bit one, on the dequantised inputs."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ... import _core
from ..._core import Arrays, DType, Launch, Site, Table
from ..._core.autodiff import Types
from ..._core.planner import BlockedError
from . import cuda, fp8_inputs, portable, primitives, samples
from .operands import AXES, OPERANDS, Row
from .problem import Options, is_empty
from .tiles import GPU_BLOCK_SIZE

_SCALES = [
    Row("query_scale", "g", DType.ACCUMULATOR),
    Row("key_scale", "", DType.ACCUMULATOR),
    Row("value_scale", "", DType.ACCUMULATOR),
]
_FORWARD = _core.Handler("jfa_attention_forward/fp8", cuda.MEMORY_ORDER, may_need_hopper=True)
_DECODING = _core.Handler("jfa_attention_forward/fp8_decoding", cuda.MEMORY_ORDER, may_need_hopper=True)

# A tile of the FP8 kernel is at least 128 queries of one head, with dimension 128.
_FEW_QUERIES = 64
_NARROW_HEAD = 64
_FEW_ROWS = 4096  # Over all heads. Their tiles would leave three quarters of an H100 idle.
_MOST_DECODED_ROWS = 512  # Of a KV head. Beside 8-bit keys, every 64 rows widen them anew.


def attend(arrays: Arrays, with_lse: bool, **params: Any) -> Arrays:
    """As `primitives.attend`. Query, key and value are rounded to 8 bits, unless they are already."""
    arrays = _core.vary_together(arrays)
    narrow = jax.lax.stop_gradient(arrays)
    came_narrow = fp8_inputs.is_fp8(arrays["query"])
    if came_narrow:
        wide = fp8_inputs.dequantize(arrays, jnp.bfloat16)
    else:
        narrow = fp8_inputs.quantize(narrow)
        rounded = fp8_inputs.dequantize(narrow, arrays["query"].dtype)
        wide = {**arrays, **{x: fp8_inputs.straight_through(arrays[x], rounded[x]) for x in fp8_inputs.NAMES}}
    rows = forward(narrow, dtype=wide["query"].dtype, came_narrow=came_narrow, **params)
    return primitives.with_derivative(wide, rows, with_lse, **params)


def _dequantizing(wide_forward: Callable[..., Arrays]) -> Callable[..., Arrays]:
    def narrow_forward(arrays: Arrays, *, dtype: jnp.dtype, **params: Any) -> Arrays:
        return wide_forward(fp8_inputs.dequantize(arrays, dtype), **params)

    return narrow_forward


def _on_kernels(arrays: Arrays, *, site: Site, came_narrow: bool, **params: Any) -> Arrays:
    """The 16-bit kernels serve what no 8-bit kernel does, and the shapes on which they are faster."""
    *_, heads_per_kv, queries, dim = arrays["query"].shape
    with contextlib.suppress(BlockedError):
        if _is_decoding(arrays, site):
            if heads_per_kv * queries <= _MOST_DECODED_ROWS:
                with_wide_query = fp8_inputs.dequantize(arrays, params["dtype"], ["query"])
                return _call(_DECODING, "key", with_wide_query, **params)
        elif queries > _FEW_QUERIES and max(dim, arrays["value"].shape[-1]) > _NARROW_HEAD:
            return _call(_FORWARD, "query", arrays, **params)
    assert primitives.forward.kernel is not None
    results = _dequantizing(primitives.forward.kernel)(arrays, site=site, **params)
    if not came_narrow:
        _warn_of_idle_casts_once()
    return results


@functools.cache
def _warn_of_idle_casts_once() -> None:
    warnings.warn(
        "jax_flashattn.dot_product_attention has no 8-bit kernel for this call, so quantization='fp8' only "
        "makes it slower and less accurate. Leave it out. That kernel needs a Hopper GPU, head dimensions "
        f"from 80 to 256 in steps of 16, more than {_FEW_QUERIES} queries, "
        "and no mask, bias, soft cap or dropout.",
        stacklevel=2,
    )


def _is_decoding(arrays: Arrays, site: Site) -> bool:
    """Whether the queries are few beside the keys, and too few to fill the FP8 kernel's tiles or the GPU."""
    (*heads, queries, _), keys = arrays["query"].shape, arrays["key"].shape[-2]
    if queries <= _FEW_QUERIES:
        return keys >= 8 * _FEW_QUERIES
    if any(map(jax.export.is_symbolic_dim, heads)):
        return False
    rows_on_device = math.prod(heads) * queries // (math.prod(site.shards) * site.auto_devices)
    return rows_on_device <= _FEW_ROWS and keys >= 2 * _FEW_ROWS


def _call(
    handler: _core.Handler,
    scaled: str,
    arrays: Arrays,
    *,
    launch: Launch,
    options: Options,
    dtype: Any,
    **_: Any,
) -> Arrays:
    """A traced scale joins that of the array named `scaled`."""
    scales = {row.name: arrays[row.name] for row in _SCALES if row.name in arrays}
    operands = {name: x for name, x in arrays.items() if name not in scales}
    if "scales" in operands:
        own = scales.get(f"{scaled}_scale", jnp.ones(arrays[scaled].shape[:-2], jnp.float32))
        factor = operands.pop("scales") / options.scale
        scales[f"{scaled}_scale"] = own * jnp.expand_dims(factor, range(factor.ndim, own.ndim))
    return cuda.call_forward(handler, operands, scales, launch=launch, options=options, dtype=dtype)


def _result_types(arrays: Types, *, dtype: jnp.dtype, **params: Any) -> Types:
    return primitives.forward.result_types({**arrays, "query": arrays["query"].update(dtype=dtype)}, **params)


forward = _core.Operator(
    "jfa_attention_forward_fp8",
    function="dot_product_attention",
    table=Table(AXES, OPERANDS.arguments, [*OPERANDS.rows[len(OPERANDS.arguments) :], *_SCALES]),
    is_empty=is_empty,
    result_types=_result_types,
    portable=_dequantizing(portable.forward),
    portable_on_cuda=_dequantizing(functools.partial(portable.forward, block_size=GPU_BLOCK_SIZE)),
    kernel=_on_kernels,
    obstacle=cuda.obstacle,
    samples=samples.full_and_short,
    comparable=portable.out_and_lse,
)
