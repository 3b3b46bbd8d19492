"""The argument checks that only attention needs. Those of its arrays follow from their rows."""

import itertools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._core.arguments import (
    as_array,
    as_counts,
    as_flag,
    as_floats,
    as_number,
    broadcastable,
    check_same_dtype,
    describe,
    static,
)
from .block_mask import BlockMask
from .fp8_inputs import is_fp8
from .operands import LOGIT_AXES, OPERANDS, Row
from .problem import MAX_DISTANCE, OPEN_SIDE


def query_key_value(
    query: Any, key: Any, value: Any, *, takes_fp8: bool = False
) -> tuple[jax.Array, jax.Array, jax.Array]:
    query, key, value = as_array("query", query), as_array("key", key), as_array("value", value)
    if not (takes_fp8 and is_fp8(query)):
        as_floats("query", query)
    for name, x in (("query", query), ("key", key), ("value", value)):
        if x.ndim < 3 or 0 in x.shape[-2:]:
            raise ValueError(
                f"{name} has shape {x.shape}; expected [..., length, heads, dim] with heads and dim above 0"
            )
        check_same_dtype(name, x, "query", query)
        if x.shape[:-3] != query.shape[:-3]:
            raise ValueError(
                f"{name} has batch axes {x.shape[:-3]}; expected the query's, {query.shape[:-3]}"
            )
    if key.shape[-1] != query.shape[-1]:
        raise ValueError(f"key has head dimension {key.shape[-1]}; expected the query's, {query.shape[-1]}")
    if value.shape[-3:-1] != key.shape[-3:-1]:
        raise ValueError(
            f"value has length and heads {value.shape[-3:-1]}; expected the key's, {key.shape[-3:-1]}"
        )
    if query.shape[-2] % key.shape[-2]:
        raise ValueError(
            f"query has {query.shape[-2]} heads; expected a multiple of the key's {key.shape[-2]}"
        )
    return query, key, value


def optional_arrays(arguments: Mapping[str, Any], query: jax.Array, key: jax.Array) -> dict[str, jax.Array]:
    """Checks the `arguments` that have a row and are not None, and returns them under their rows' names."""
    return {
        row.name: _array(row, arguments[row.argument], query, key)
        for row in OPERANDS.arguments
        if arguments.get(row.argument) is not None
    }


def _array(row: Row, argument: Any, query: jax.Array, key: jax.Array) -> jax.Array:
    """With the rank of the batch axes and the row's together. Only the sequence axes must be given whole."""
    x = row.convert(argument, query.dtype)
    *batch, queries, heads, _ = query.shape
    known = {"g": ("heads", heads), "t": ("queries", queries), "s": ("keys", key.shape[-3])}
    given = dict(zip(row.axes[::-1], x.shape[::-1], strict=False))
    axes = [known.get(axis, (OPERANDS.axes[axis], given.get(axis, 1))) for axis in row.axes]
    names = f"[{', '.join(['...', *(name for name, _ in axes)])}]" if axes else "the batch axes"
    shape = (*batch, *(size for _, size in axes))
    whole = [axis for axis in row.axes if axis in LOGIT_AXES[1:] and not row.broadcasts]
    if any(given.get(axis) != known[axis][1] for axis in whole):
        raise ValueError(f"{row.argument} has shape {x.shape}; expected {names} = {shape}")
    return broadcastable(row.argument, x, shape, names)


def segments(given: Mapping[str, jax.Array], queries: int, keys: int) -> dict[str, jax.Array]:
    """The ids of both queries and keys in one dtype, or neither."""
    if "query_segments" not in given:
        if "key_segments" in given:
            raise ValueError(
                "segment_ids is None; expected the queries' ids, since key_value_segment_ids is given"
            )
        return {}
    if "key_segments" not in given and queries != keys:
        raise ValueError(
            f"key_value_segment_ids is None; expected the keys' ids, since segment_ids covers {queries} "
            f"queries and there are {keys} keys"
        )
    ids = {name: given.get(name, given["query_segments"]) for name in ("query_segments", "key_segments")}
    widest = np.result_type(*(x.dtype for x in ids.values()))
    return {name: x.astype(widest) for name, x in ids.items()}


def scale(x: Any, query: jax.Array) -> tuple[float, dict[str, jax.Array]]:
    """The static scale, and the operand `scales` if `x` is traced or too extreme for the plain kernels.

    Beside that operand, the static scale is a power of two near 1 / sqrt(D). It keeps d_query within
    float16's range until the operand multiplies it.
    """
    dim = query.shape[-1]
    if x is None:
        return dim**-0.5, {}
    if not isinstance(x, jax.Array):
        x = as_number("scale", x)
        if 1e-10 <= x <= 1e3:
            return x, {}
    scales = broadcastable("scale", OPERANDS["scales"].convert(x, query.dtype), (), "a scalar")
    return 0.5 ** (dim.bit_length() // 2) if isinstance(dim, int) else 1.0, {"scales": scales}


def window(size: Any, is_causal: Any) -> tuple[int | None, int | None, dict[str, jax.Array]]:
    """How far a query sees to its left and to its right, and the operand `window` if a side is traced.

    None is an open side, or a traced one.
    """
    is_pair = isinstance(size, tuple | list) or getattr(size, "shape", ()) == (2,)
    sides = [static(side) for side in (size if is_pair else (size, size))]
    expected = "expected a non-negative int, or a (left, right) pair of them with None for an open side"
    if len(sides) != 2 or not all(x is None or type(x) is int or _is_traced_int(x) for x in sides):
        raise TypeError(f"local_window_size is {describe(size)}; {expected}")
    if any(type(side) is int and side < 0 for side in sides):
        raise ValueError(f"local_window_size is {size}; {expected}")
    left, right = (min(side, MAX_DISTANCE) if type(side) is int else None for side in sides)
    traced = {}
    if any(map(_is_traced_int, sides)):
        counts = [as_counts("local_window_size", x if _is_traced_int(x) else OPEN_SIDE) for x in sides]
        traced["window"] = jnp.maximum(jnp.stack(counts), -MAX_DISTANCE)
    return left, 0 if as_flag("is_causal", is_causal) else right, traced


def _is_traced_int(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer) and x.shape == () and jnp.issubdtype(x.dtype, jnp.integer)


def block_mask(mask: BlockMask, query: jax.Array, key: jax.Array) -> dict[str, jax.Array]:
    """The mask's arrays under their rows' names, and `mask_overflowed`, each with all the batch axes."""
    *batch, queries, heads, _ = query.shape
    own_batch = mask._blocks.shape[:-3]
    shape = (*mask._blocks.shape[:-2], mask.query_length, mask.key_length)
    full = (*batch, heads, queries, key.shape[-3])
    axes = itertools.zip_longest(shape[::-1], full[::-1], fillvalue=1)
    if shape[-2:] != full[-2:] or any(size not in (1, whole) for size, whole in axes):
        raise ValueError(
            f"mask is a BlockMask of shape {shape}; expected [..., heads, queries, keys] = {full}, where "
            "batch and heads may be 1"
        )

    arrays = {"mask_blocks": mask._blocks, "mask_bitmaps": mask._bitmaps, "mask_overflowed": mask._overflowed}
    return {
        name: jnp.reshape(x, ((1,) * len(batch) + x.shape)[len(own_batch) :])
        for name, x in arrays.items()
        if x is not None
    }


def relative_bias(table: Any) -> None:
    shape = as_array("relative_bias", table).shape
    if not shape or shape[-1] % 2 == 0:
        raise ValueError(f"relative_bias has shape {shape}; expected [heads, 2R + 1], with an odd last axis")


def soft_cap(x: Any) -> float | None:
    if x is None:
        return None
    if not np.float32(cap := as_number("logits_soft_cap", x)) > 0:
        raise ValueError(f"logits_soft_cap is {x}; expected a positive number, or None for no cap")
    return cap


def quantization(x: Any) -> bool:
    """Whether it asks for FP8."""
    if x is not None and not (isinstance(x, str) and x == "fp8"):
        raise ValueError(f"quantization is {x!r}; expected None or 'fp8'")
    return x is not None


def dropout_rate(x: Any) -> float:
    if not 0 <= np.float32(rate := as_number("dropout_rate", x)) < 1:
        raise ValueError(f"dropout_rate is {x}; expected at least 0 and below 1")
    return rate
