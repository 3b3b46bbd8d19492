"""Between the user's axes and the primitives', which operands.py describes."""

import jax
import jax.numpy as jnp

from ..._core import Arrays
from . import dropout
from .operands import OPERANDS, Row
from .problem import full_shape


def split_heads(x: jax.Array, kv_heads: int) -> jax.Array:
    """[..., t, heads, d] -> [..., h, g, t, d]"""
    return jnp.moveaxis(x.reshape(*x.shape[:-2], kv_heads, x.shape[-2] // kv_heads, x.shape[-1]), -4, -2)


def merge_heads(x: jax.Array) -> jax.Array:
    """[..., h, g, t, d] -> [..., t, heads, d]"""
    *batch, kv_heads, heads_per_kv, queries, dim = x.shape
    return jnp.moveaxis(x, -2, -4).reshape(*batch, queries, kv_heads * heads_per_kv, dim)


def to_operands(given: Arrays, broadcast_dropout: bool = False) -> Arrays:
    """The primitives' operands, from checked arguments under the names of their rows."""
    rest = dict(given)
    query, key, value = rest.pop("query"), rest.pop("key"), rest.pop("value")
    arrays = {
        "query": split_heads(query, key.shape[-2]),
        "key": key.swapaxes(-3, -2),
        "value": value.swapaxes(-3, -2),
    }
    *leading, heads_per_kv, queries, _ = arrays["query"].shape
    keys = key.shape[-3]

    bounds = {"query_seq_lengths": queries, "key_value_seq_lengths": keys, "query_offset": 0}
    if bounds.keys() & rest.keys():
        values = [jnp.asarray(rest.pop(name, default), jnp.int32) for name, default in bounds.items()]
        rest["bounds"] = jnp.stack(jnp.broadcast_arrays(*values), -1)
    if "dropout_rng" in rest:
        arrays["dropout_rows"], arrays["dropout_columns"] = dropout.draw_seeds(
            rest.pop("dropout_rng"), tuple(leading), heads_per_kv, queries, keys, broadcast_dropout
        )
    if "sinks" in rest:
        # inf - inf is NaN in the softmax. The largest finite sink takes all the weight just as well.
        rest["sinks"] = jnp.minimum(rest["sinks"], jnp.finfo(rest["sinks"].dtype).max)
    return arrays | {name: _lay_out(OPERANDS[name], x, arrays) for name, x in rest.items()}


def _lay_out(row: Row, x: jax.Array, arrays: Arrays) -> jax.Array:
    """Splits the axis of heads into [h, g], or adds the axis h. Then expands `x`, unless it broadcasts."""
    if row.becomes:
        raise NotImplementedError(f"to_operands does not pack {row.name} into {', '.join(row.becomes)}")
    axis = x.ndim - len(row.axes)
    if row.axes.startswith("g"):
        heads = (1, 1) if x.shape[axis] == 1 else arrays["query"].shape[-4:-2]
        x = x.reshape(*x.shape[:axis], *heads, *x.shape[axis + 1 :])
    else:
        x = jnp.expand_dims(x, axis)
    if row.broadcasts:
        return x
    padded = (1,) * (arrays["key"].ndim - 3 - axis) + x.shape
    return jnp.broadcast_to(x, full_shape(arrays, row.name, padded))
