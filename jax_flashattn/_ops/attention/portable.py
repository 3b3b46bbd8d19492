"""Attention in plain JAX, tile by tile with an online softmax, in memory linear in length."""

import jax
import jax.numpy as jnp

from . import softmax
from .problem import Arrays, Options, bias_gradient_shape
from .tiles import BLOCK_SIZE, Block, Tiling

Triple = tuple[jax.Array, jax.Array, jax.Array]


def is_empty(arrays: Arrays) -> bool:
    return 0 in (*arrays["query"].shape, *arrays["key"].shape)


def forward(arrays: Arrays, *, options: Options, block_size: int = BLOCK_SIZE) -> Arrays:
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


def out_and_lse(rows: Arrays, **_: object) -> Arrays:
    return {"out": rows["out"], "lse": softmax.finite_lse(rows)}


def backward(
    arrays: Arrays,
    *,
    options: Options,
    bias_summed_axes: tuple[int, ...] | None,
    block_size: int = BLOCK_SIZE,
) -> Arrays:
    """Recomputes each tile's probabilities from max and sum. d_query always has the static scale."""
    tiling = Tiling(arrays, options, block_size)

    def differentiate_rows(rows: Block, gradients: Arrays) -> Arrays:
        query, d_out = tiling.take_rows(arrays["query"], rows), tiling.take_rows(arrays["d_out"], rows)
        row_max, row_sum = (rows.take(arrays[name], -1)[..., None] for name in ("row_max", "row_sum"))
        # The softmax's own term: the mean of d_probabilities under the probabilities.
        mean = (rows.take(arrays["out"], -2).astype(tiling.dtype) * d_out.astype(tiling.dtype)).sum(-1)[
            ..., None
        ]
        if "d_lse" in arrays:
            mean -= rows.take(arrays["d_lse"], -1)[..., None]

        def differentiate_tile(columns: Block, sums: Arrays) -> Arrays:
            tile = tiling.tile(query, rows, columns)
            probabilities = weights = softmax.probabilities(tile.logits, row_max, row_sum)
            d_probabilities = tiling.product("...gte,...se->...gts", d_out, tile.value)
            if tile.dropout_factor is not None:
                weights, d_probabilities = (
                    weights * tile.dropout_factor,
                    d_probabilities * tile.dropout_factor,
                )
            d_logits = probabilities * (d_probabilities - mean)
            sums = dict(sums)
            if bias_summed_axes is not None:
                update = d_logits.sum(bias_summed_axes, keepdims=True)
                sums["d_bias"] = _add_tile(sums["d_bias"], update, rows, columns)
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
    }
    if bias_summed_axes is not None:
        shape = bias_gradient_shape(arrays, bias_summed_axes)
        gradients = {**gradients, "d_bias": jnp.zeros(shape, tiling.dtype)}
    if not is_empty(arrays):
        gradients = tiling.for_each_row_block(differentiate_rows, gradients)
    scale = arrays["scales"][..., None, None] if "scales" in arrays else options.scale
    return {
        **gradients,
        "d_key": (scale * gradients["d_key"]).astype(arrays["key"].dtype),
        "d_value": gradients["d_value"].astype(arrays["value"].dtype),
    }


def _add_tile(total: jax.Array, update: jax.Array, rows: Block, columns: Block) -> jax.Array:
    row, column = (
        0 if size == 1 else block.start for size, block in zip(total.shape[-2:], (rows, columns), strict=True)
    )
    start = [jnp.int32(index) for index in (*[0] * (total.ndim - 2), row, column)]
    return jax.lax.dynamic_update_slice(
        total, jax.lax.dynamic_slice(total, start, update.shape) + update, start
    )


def tangent(arrays: Arrays, *, options: Options) -> Arrays:
    """The forward-mode derivative along the arrays named tangent_<array>."""
    tangents = {name: arrays[f"tangent_{name}"] for name in arrays if f"tangent_{name}" in arrays}
    # vmap may have given a bias and its tangent different broadcast axes.
    pairs = {name: jnp.broadcast_arrays(arrays[name], tangent) for name, tangent in tangents.items()}
    primals, tangents = ({name: pair[i] for name, pair in pairs.items()} for i in range(2))

    def attend(moved: Arrays) -> Arrays:
        return out_and_lse(forward({**arrays, **moved}, options=options))

    return jax.jvp(attend, (primals,), (tangents,))[1]
