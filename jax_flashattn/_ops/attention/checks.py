"""The argument checks that only attention needs. Those of its arrays follow from their rows."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ..._core.arguments import (
    as_array,
    as_flag,
    as_floats,
    as_number,
    broadcastable,
    check_same_dtype,
    describe,
    static,
)
from .operands import LOGIT_AXES, OPERANDS, Row
from .problem import MAX_DISTANCE


def query_key_value(query: Any, key: Any, value: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    query, key, value = as_floats("query", query), as_array("key", key), as_array("value", value)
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


def window(size: Any, is_causal: Any) -> tuple[int | None, int | None]:
    """How far a query sees to its left and to its right. None is an open side."""
    sides = [static(side) for side in (size if isinstance(size, tuple | list) else (size, size))]
    expected = "expected a non-negative int, or a (left, right) pair of them with None for an open side"
    if len(sides) != 2 or any(side is not None and type(side) is not int for side in sides):
        raise TypeError(f"local_window_size is {describe(size)}; {expected}, not traced")
    if any(side is not None and side < 0 for side in sides):
        raise ValueError(f"local_window_size is {size}; {expected}")
    left, right = (None if side is None else min(side, MAX_DISTANCE) for side in sides)
    return left, 0 if as_flag("is_causal", is_causal) else right


def soft_cap(x: Any) -> float | None:
    if x is None:
        return None
    if not np.float32(cap := as_number("logits_soft_cap", x)) > 0:
        raise ValueError(f"logits_soft_cap is {x}; expected a positive number, or None for no cap")
    return cap


def dropout_rate(x: Any) -> float:
    if not 0 <= np.float32(rate := as_number("dropout_rate", x)) < 1:
        raise ValueError(f"dropout_rate is {x}; expected at least 0 and below 1")
    return rate
