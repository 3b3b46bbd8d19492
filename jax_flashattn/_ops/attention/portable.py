"""Attention in plain JAX, tile by tile with an online softmax, in memory linear in length."""

from typing import Any

import jax
import jax.numpy as jnp

from ..._core import Arrays
from . import softmax
from .operands import OPERANDS
from .problem import Options, TermGradients, gradient_shape, is_empty
from .tiles import BLOCK_SIZE, Block, Tile, Tiling, with_logit_axes

Triple = tuple[jax.Array, jax.Array, jax.Array]


def forward(arrays: Arrays, *, options: Options, block_size: int = BLOCK_SIZE, **_: Any) -> Arrays:
    tiling = Tiling(arrays, options, block_size)
    query, value = arrays["query"], arrays["value"]
    start = softmax.start(arrays)

    def attend_rows(rows: Block, results: Arrays) -> Arrays:
        query_rows = tiling.take_rows(query, rows)

        def attend_tile(columns: Block, state: Triple) -> Triple:
            old_max, total, weighted = state
            tile = tiling.tile(query_rows, rows, columns)
            new_max = jnp.maximum(old_max, jax.lax.stop_gradient(tile.logits).max(-1))
            weights, rescale = jnp.exp(tile.logits - new_max[..., None]), jnp.exp(old_max - new_max)
            total = rescale * total + weights.sum(-1)
            if tile.dropout_factor is not None:
                weights *= tile.dropout_factor
            update = tiling.product("...gts,...se->...gte", weights, tile.value)
            return new_max, total, rescale[..., None] * weighted + update

        state = (
            rows.take(start["row_max"], -1),
            rows.take(start["row_sum"], -1),
            jnp.zeros((*query_rows.shape[:-1], value.shape[-1]), tiling.dtype),
        )
        row_max, total, weighted = tiling.for_each_column_block(rows, attend_tile, state)
        out = (weighted / softmax.divisor(total)[..., None]).astype(query.dtype)
        return {
            "out": rows.put_new(results["out"], out, -2),
            "row_max": rows.put_new(results["row_max"], row_max, -1),
            "row_sum": rows.put_new(results["row_sum"], total, -1),
        }

    results: Arrays = {"out": jnp.zeros((*query.shape[:-1], value.shape[-1]), query.dtype), **start}
    return results if is_empty(arrays) else tiling.for_each_row_block(attend_rows, results)


def out_and_lse(rows: Arrays, **_: Any) -> Arrays:
    return {"out": rows["out"], "lse": softmax.finite_lse(rows)}


def backward(
    arrays: Arrays,
    *,
    options: Options,
    term_gradients: TermGradients,
    block_size: int = BLOCK_SIZE,
    **_: Any,
) -> Arrays:
    """Recomputes each tile's probabilities from max and sum. d_query always has the static scale."""
    tiling = Tiling(arrays, options, block_size)

    def differentiate_rows(rows: Block, gradients: Arrays) -> Arrays:
        query, d_out = tiling.take_rows(arrays["query"], rows), tiling.take_rows(arrays["d_out"], rows)
        row_max, row_sum = (rows.take(arrays[name], -1)[..., None] for name in ("row_max", "row_sum"))
        # FlashAttention's delta, rowsum(out * d_out): the mean of d_probabilities under the probabilities.
        out = rows.take(arrays["out"], -2)
        delta = (out.astype(tiling.dtype) * d_out.astype(tiling.dtype)).sum(-1)[..., None]
        if "d_lse" in arrays:
            delta -= rows.take(arrays["d_lse"], -1)[..., None]

        def differentiate_tile(columns: Block, sums: Arrays) -> Arrays:
            tile = tiling.tile(query, rows, columns)
            probabilities = weights = softmax.probabilities(tile.logits, row_max, row_sum)
            d_probabilities = tiling.product("...gte,...se->...gts", d_out, tile.value)
            if tile.dropout_factor is not None:
                weights, d_probabilities = (
                    weights * tile.dropout_factor,
                    d_probabilities * tile.dropout_factor,
                )
            d_logits = probabilities * (d_probabilities - delta)
            sums = dict(sums)
            for name, _ in term_gradients:
                total = sums[f"d_{name}"]
                sums[f"d_{name}"] = _add_term_gradient(name, total, d_logits, tiling, tile, rows, columns)
            if tile.cap_slope is not None:
                d_logits *= tile.cap_slope
            sums["d_query"] += tiling.product("...gts,...sd->...gtd", d_logits, tile.key)
            sums["d_key"] = columns.add(
                sums["d_key"], tiling.product("...gts,...gtd->...sd", d_logits, query), -2
            )
            sums["d_value"] = columns.add(
                sums["d_value"], tiling.product("...gts,...gte->...se", weights, d_out), -2
            )
            return sums

        sums: Arrays = {**gradients, "d_query": jnp.zeros(query.shape, tiling.dtype)}
        sums = tiling.for_each_column_block(rows, differentiate_tile, sums)
        d_query = options.scale * sums["d_query"]
        return {**sums, "d_query": rows.add(gradients["d_query"], d_query.astype(query.dtype), -2)}

    gradients: Arrays = {
        "d_query": jnp.zeros_like(arrays["query"]),
        "d_key": jnp.zeros(arrays["key"].shape, tiling.dtype),
        "d_value": jnp.zeros(arrays["value"].shape, tiling.dtype),
        **{
            f"d_{name}": jnp.zeros(gradient_shape(arrays, name, summed_axes), tiling.dtype)
            for name, summed_axes in term_gradients
        },
    }
    if not is_empty(arrays):
        gradients = tiling.for_each_row_block(differentiate_rows, gradients)
    scale = arrays["scales"][..., None, None] if "scales" in arrays else options.scale
    return {
        **gradients,
        "d_key": (scale * gradients["d_key"]).astype(arrays["key"].dtype),
        "d_value": gradients["d_value"].astype(arrays["value"].dtype),
    }


def _add_term_gradient(
    name: str, total: jax.Array, d_logits: jax.Array, tiling: Tiling, tile: Tile, rows: Block, columns: Block
) -> jax.Array:
    """Adds a tile's share to `total`, the gradient of an operand, by differentiating its row's `term`."""
    term, expanded = OPERANDS[name].term, with_logit_axes(name, total)
    assert term is not None
    start, shape = [jnp.int32(0)] * expanded.ndim, list(expanded.shape)
    for axis, block in enumerate((rows, columns), d_logits.ndim - 2):
        if shape[axis] != 1:
            start[axis], shape[axis] = jnp.int32(block.start), block.size
    x = tiling.part(name, rows, columns).astype(total.dtype)

    # The step has the gradient's shape, which under vmap may differ from the operand's.
    def term_after(step: jax.Array) -> jax.Array:
        return jnp.broadcast_to(term(x + step, tile.pairs), d_logits.shape)

    (update,) = jax.vjp(term_after, jnp.zeros(shape, total.dtype))[1](d_logits)
    update += jax.lax.dynamic_slice(expanded, start, shape)
    return jax.lax.dynamic_update_slice(expanded, update, start).reshape(total.shape)
