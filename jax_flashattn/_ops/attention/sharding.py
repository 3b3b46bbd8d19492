"""Under an Explicit mesh, gives all of a problem's arrays the same split of batch and heads."""

import math
from typing import Any

import jax

from ..._core import Arrays


def _spec(x: jax.Array) -> tuple[Any, ...]:
    return tuple(jax.typeof(x).sharding.spec)


def check(given: Arrays) -> None:
    """Refuses what the kernels cannot take, in terms of the user's axes."""
    query, key = given["query"], given["key"]
    for name in ("query", "key", "value"):
        *_, sequence, heads, feature = _spec(given[name])
        if sequence is not None:
            raise ValueError(
                f"{name} has its sequence axis sharded over {sequence!r}; expected only batch and heads "
                "sharded. Reshard it, or call ring_attention under jax.shard_map."
            )
        if feature is not None:
            raise ValueError(
                f"{name} has its last axis sharded over {feature!r}; expected only batch and heads sharded"
            )
        mesh = jax.typeof(given[name]).sharding.mesh
        shards = math.prod(mesh.shape[axis] for axis in jax.tree.leaves(heads))
        if key.shape[-2] % shards:
            raise ValueError(
                f"key has {key.shape[-2]} heads; expected a multiple of {shards}, since the heads of {name} "
                f"are sharded over {heads!r}. Repeat the key and value heads first."
            )
        for axis, (ours, theirs) in enumerate(zip(_spec(given[name]), _spec(query), strict=True)):
            if None not in (ours, theirs) and ours != theirs:
                raise ValueError(
                    f"{name} has axis {axis} sharded over {ours!r}; expected the query's {theirs!r}"
                )


def align(arrays: Arrays) -> Arrays:
    """Splits the axes [..., h] of every array wherever query, key or value is split. That moves no data."""
    rank = arrays["key"].ndim - 2
    main = [arrays[name] for name in ("query", "key", "value")]
    leading = [next((spec[axis] for spec in map(_spec, main) if spec[axis]), None) for axis in range(rank)]
    meshes = [mesh for x in arrays.values() if (mesh := jax.typeof(x).sharding.mesh).explicit_axes]
    if not meshes:
        return arrays

    def aligned(x: jax.Array) -> jax.Array:
        spec = [axis if size != 1 else None for axis, size in zip(leading, x.shape, strict=False)]
        return jax.sharding.reshard(x, jax.NamedSharding(meshes[0], jax.P(*spec, *_spec(x)[rank:])))

    return jax.tree.map(aligned, arrays)
