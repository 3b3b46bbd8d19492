"""Under an Explicit mesh, gives all of a call's arrays the same split of the heads."""

import math
from typing import Any

import jax

from ..._core import Arrays
from .operands import OPERANDS

_HEAD_AXES = {"query": 1, "new": 1, "key_pages": 2, "value_pages": 2, "pages": 2}


def _spec(x: jax.Array) -> tuple[Any, ...]:
    return tuple(jax.typeof(x).sharding.spec)


def _reshard(arrays: Arrays, spec_of: Any) -> Arrays:
    meshes = [mesh for x in arrays.values() if (mesh := jax.typeof(x).sharding.mesh).explicit_axes]
    if not meshes:
        return arrays
    return {
        name: jax.sharding.reshard(x, jax.NamedSharding(meshes[0], jax.P(*spec_of(name))))
        for name, x in arrays.items()
    }


def align(given: Arrays) -> Arrays:
    """Splits the heads of the user's arrays wherever one of them is split, and refuses any other split."""
    split, kv_heads = None, given.get("key_pages", given.get("pages")).shape[2]  # type: ignore[union-attr]
    for name, head_axis in _HEAD_AXES.items():
        for axis, mesh_axes in enumerate(_spec(given[name]) if name in given else ()):
            if mesh_axes is None:
                continue
            if axis != head_axis:
                raise ValueError(
                    f"{name} has axis {axis} sharded over {mesh_axes!r}; expected only its heads sharded. To "
                    "give each device its own sequences and pages, use jax.shard_map."
                )
            if split not in (None, mesh_axes):
                raise ValueError(f"{name} has its heads sharded over {mesh_axes!r}; expected {split!r}")
            mesh, split = jax.typeof(given[name]).sharding.mesh, mesh_axes
            if kv_heads % (shards := math.prod(mesh.shape[each] for each in jax.tree.leaves(split))):
                raise ValueError(
                    f"the pages have {kv_heads} heads; expected a multiple of {shards}, since the heads of "
                    f"{name} are sharded over {split!r}. Repeat them, or use jax.shard_map."
                )

    def spec_of(name: str) -> tuple[Any, ...]:
        if name in _HEAD_AXES:
            return (*[None] * _HEAD_AXES[name], split)
        return (split,) if OPERANDS[name].dtype is OPERANDS["sinks"].dtype else ()

    return _reshard(given, spec_of)


def split_like_query(arrays: Arrays) -> Arrays:
    """Splits the first axis of the primitive's operands as the query's is. That moves no data."""
    return _reshard(arrays, lambda _: _spec(arrays["query"])[:1])
