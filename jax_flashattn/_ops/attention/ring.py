"""Attention over a sequence that is sharded across devices, by passing keys and values round a ring.

Each device's shard is one chunk of the sequence, or two in zigzag order. The chunks are one more batch
axis of the arrays in operands.py, and each pair of chunks is an ordinary problem with a query offset.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from ... import _core
from ..._core import Arrays
from ..._core.arguments import as_flag
from ..._core.precision import as_precision
from . import api, checks, layout, primitives, softmax
from .problem import Options

AnyArray = TypeVar("AnyArray", jax.Array, np.ndarray)

_TRAVELLING = ("key", "value", "key_segments", "key_start")
_CHUNK_AXIS = -4  # of query [..., chunks, t, heads, d] and of key [..., chunks, h, s, d]


def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    local_window_size: api.Window = None,
    segment_ids: ArrayLike | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    zigzag: bool = False,
    implementation: _core.Implementation = None,
) -> jax.Array:
    """`dot_product_attention` over a sequence sharded along a mesh axis. Call it inside `jax.shard_map`.

    Memory per device, forward and backward, is linear in the shard's length.

    Args:
        query: This device's shard, [..., T, H, D].
        key: [..., S, Hkv, D].
        value: [..., S, Hkv, Dv].
        axis_name: The mesh axis that shards the sequence.
        scale: As for `dot_product_attention`.
        is_causal: Likewise, by position in the whole sequence.
        local_window_size: Likewise. Contiguous shards that a static window cannot reach are not sent.
        segment_ids: This device's shard, int[..., T]. Needs T = S.
        logits_soft_cap: As for `dot_product_attention`.
        sinks: Likewise, float[H]. A row counts its sink once, however many devices there are.
        zigzag: The sequence was put in the order of `to_zigzag`, which gives all devices equal causal work.
        implementation: "cutlass", "xla" or None, as for `dot_product_attention`.

    Returns:
        This device's shard of the output, [..., T, H, Dv], in the order of `query`.
    """
    _core.check_implementation(implementation)
    query, key, value = checks.query_key_value(query, key, value)
    try:
        devices = lax.axis_size(axis_name)
    except NameError:
        raise ValueError(
            f"axis_name is {axis_name!r}; expected an axis of an enclosing jax.shard_map"
        ) from None
    rows, columns = query.shape[-3], key.shape[-3]
    chunks = 2 if as_flag("zigzag", zigzag) else 1
    if rows % chunks or columns % chunks:
        raise ValueError(
            f"query and key have shards of {rows} and {columns}; expected even lengths with zigzag"
        )

    def chunked(x: jax.Array, axis: int) -> jax.Array:
        return x.reshape(*x.shape[:axis], chunks, x.shape[axis] // chunks, *x.shape[axis:][1:])

    if segment_ids is not None and rows != columns:
        raise ValueError(
            f"key has length {columns}; expected the query's, {rows}, since segment_ids is given"
        )
    static_scale, given = checks.scale(scale, query)
    given |= {"query": chunked(query, -3), "key": chunked(key, -3), "value": chunked(value, -3)}
    given |= checks.optional_arrays({"segment_ids": segment_ids, "sinks": sinks}, query, key)
    if segment_ids is not None:
        given["query_segments"] = given["key_segments"] = chunked(given["query_segments"], -1)
    if sinks is not None:
        given["sinks"] = given["sinks"][..., None, :]
    left, right, window = checks.window(local_window_size, is_causal)
    given |= window
    options = Options(static_scale, left, right, checks.soft_cap(logits_soft_cap), precision=as_precision())

    ring = Ring(axis_name, devices, chunks, options, implementation)
    arrays = _core.vary_together(
        {**layout.to_operands(given), **ring.starts(rows // chunks, columns // chunks)}
    )
    return layout.merge_heads(_attend(ring, arrays)).reshape(*query.shape[:-1], value.shape[-1])


@dataclasses.dataclass(frozen=True)
class Ring:
    axis_name: Any
    devices: int
    chunks: int
    options: Options
    implementation: _core.Implementation

    def starts(self, rows: int, columns: int) -> Arrays:
        """Where this device's chunks of queries and keys begin in the whole sequence, int32[chunks]."""
        device = lax.axis_index(self.axis_name)
        index = jnp.stack([device, 2 * self.devices - 1 - device][: self.chunks])
        return {"query_start": index * rows, "key_start": index * columns}

    def forward(self, arrays: Arrays) -> Arrays:
        def attend(problem: Arrays, merged: Arrays, _: Arrays) -> tuple[Arrays, Arrays]:
            part = primitives.forward(problem, implementation=self.implementation, options=self.options)
            return softmax.merge(merged, part), {}

        query, start = arrays["query"], softmax.start(arrays)
        shape = (*query.shape[:-1], arrays["value"].shape[-1])
        nothing = {"out": jnp.zeros_like(query, start["row_sum"].dtype, shape=shape), **start}
        merged, _ = self._circulate(arrays, attend, nothing, {})
        return {**merged, "out": merged["out"].astype(query.dtype)}

    def backward(self, arrays: Arrays) -> Arrays:
        """Given the whole row's results, each pair of chunks gives its exact share of the gradients."""
        dtype = arrays["row_sum"].dtype

        def differentiate(problem: Arrays, staying: Arrays, travelling: Arrays) -> tuple[Arrays, Arrays]:
            wanted = {name: jax.typeof(problem[name]) for name in staying}
            part = primitives.gradients(
                problem, wanted, implementation=self.implementation, options=self.options
            )
            return tuple(  # type: ignore[return-value]
                {name: x + part[name].astype(dtype) for name, x in sums.items()}
                for sums in (staying, travelling)
            )

        def zeros(*names: str) -> Arrays:
            return {name: jnp.zeros_like(arrays[name], dtype) for name in names if name in arrays}

        staying, travelling = self._circulate(
            arrays, differentiate, zeros("query", "scales"), zeros("key", "value")
        )
        gradients = {**staying, **travelling}
        if "sinks" in arrays:
            gradients["sinks"] = primitives.sinks_gradient(arrays)
        return {name: x.astype(arrays[name].dtype) for name, x in gradients.items()}

    def _circulate(
        self, arrays: Arrays, visit: Callable[..., tuple[Arrays, Arrays]], staying: Arrays, travelling: Arrays
    ) -> tuple[Arrays, Arrays]:
        """Folds `visit(problem, staying, travelling)` over all the keys that this device's queries may see.

        The sums in `staying` remain on this device. Those in `travelling` are sent on with the keys that they
        belong to, and return to the keys' own device at the end.
        """

        def visit_shard(keys: Arrays, staying: Arrays, travelling: Arrays) -> tuple[Arrays, Arrays]:
            for _ in range(self.chunks):
                staying, travelling = visit(self._problem({**arrays, **keys}), staying, travelling)
                keys, travelling = self._swap_chunks(keys), self._swap_chunks(travelling)
            return staying, travelling

        def step(_: Any, carry: tuple[Arrays, Arrays, Arrays]) -> tuple[Arrays, Arrays, Arrays]:
            next_keys = self._send(carry[0], 1)  # needs nothing from the visit, so XLA may overlap them
            staying, travelling = visit_shard(*carry)
            return next_keys, staying, self._send(travelling, 1)

        first, last = self._shard_range(arrays["query"].shape[-2], arrays["key"].shape[-2])
        keys = self._send({name: arrays[name] for name in _TRAVELLING if name in arrays}, first)
        staying, travelling = visit_shard(*lax.fori_loop(first, last, step, (keys, staying, travelling)))
        return staying, self._send(travelling, -last)

    def _shard_range(self, rows: int, columns: int) -> tuple[int, int]:
        """The least and greatest n for which a device needs the keys of the device n places before it."""
        left, right = self.options.window_left, self.options.window_right
        if self.chunks == 1 and rows == columns > 0 and left is not None and right is not None:
            ahead, behind = -(-right // rows), -(-left // rows)
            if ahead + behind < self.devices:
                return -ahead, behind
        return 0, self.devices - 1

    def _send(self, arrays: Arrays, places: int) -> Arrays:
        if places % self.devices == 0:
            return arrays
        pairs = [(device, (device + places) % self.devices) for device in range(self.devices)]
        return jax.tree.map(lambda x: lax.ppermute(x, self.axis_name, pairs), arrays)

    def _swap_chunks(self, arrays: Arrays) -> Arrays:
        if self.chunks == 1:
            return arrays
        axes = {"key_segments": -3, "key_start": -1}
        return {name: jnp.flip(x, axes.get(name, _CHUNK_AXIS)) for name, x in arrays.items()}

    def _problem(self, arrays: Arrays) -> Arrays:
        problem = {name: x for name, x in arrays.items() if name != "sinks"}  # softmax.start has them
        offset = problem.pop("query_start") - problem.pop("key_start")
        if (self.options.window_left, self.options.window_right) != (None, None) or "window" in problem:
            *leading, columns, _ = arrays["key"].shape
            lengths = [jnp.full_like(offset, n) for n in (arrays["query"].shape[-2], columns)]
            problem["bounds"] = jnp.broadcast_to(jnp.stack([*lengths, offset], -1)[:, None], (*leading, 3))
        return problem


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(ring: Ring, arrays: Arrays) -> jax.Array:
    return ring.forward(arrays)["out"]


def _save(ring: Ring, arrays: Arrays) -> tuple[jax.Array, tuple[Arrays, Arrays]]:
    results = primitives.name_for_remat(ring.forward(arrays))
    return results["out"], (arrays, results)


def _backward(ring: Ring, saved: tuple[Arrays, Arrays], d_out: jax.Array) -> tuple[Any]:
    arrays, results = saved
    gradients = ring.backward({**arrays, **results, "d_out": d_out})
    return ({name: gradients.get(name) for name in arrays},)


_attend.defvjp(_save, _backward)


def _zigzag_order(shape: tuple[int, ...], num_shards: int, axis: int) -> np.ndarray:
    if not isinstance(num_shards, int | np.integer) or num_shards < 1:
        raise ValueError(f"num_shards is {num_shards!r}; expected a positive int")
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"axis is {axis}; expected an axis of x, whose shape is {shape}")
    if shape[axis] % (2 * num_shards):
        raise ValueError(
            f"x has length {shape[axis]}; expected a multiple of 2 * num_shards = {2 * num_shards}"
        )
    chunks = np.arange(shape[axis]).reshape(2 * num_shards, shape[axis] // (2 * num_shards))
    return np.stack([chunks[:num_shards], chunks[::-1][:num_shards]], 1).ravel()


def to_zigzag(x: AnyArray, num_shards: int, axis: int = 1) -> AnyArray:
    """Reorders a whole sequence so that shard i of n holds chunks i and 2n - 1 - i of 2n equal ones.

    Apply it to tokens, positions and segment ids before sharding them. A NumPy array stays on the host.

    Args:
        x: The whole sequence. Its length must be a multiple of 2n.
        num_shards: n, the size of the mesh axis that will shard it.
        axis: The sequence axis of `x`.
    """
    return x.take(_zigzag_order(x.shape, num_shards, axis), axis)


def from_zigzag(x: AnyArray, num_shards: int, axis: int = 1) -> AnyArray:
    """Undoes `to_zigzag`.

    Args:
        x: The whole sequence, in zigzag order.
        num_shards: As given to `to_zigzag`.
        axis: The sequence axis of `x`.
    """
    return x.take(np.argsort(_zigzag_order(x.shape, num_shards, axis)), axis)
