"""Splits an operator's batch axes over devices where XLA cannot, and warns where nothing can.

XLA splits a custom call only by cutting the same leading axes of all its operands. It gathers the rest.
"""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh

from . import program
from .dispatch import Obstacle
from .program import mesh_axes

FlatFunction = Callable[..., list[jax.Array]]

_REMEDY = "Give the mesh Explicit axes, as jax.make_mesh does by default, or call it inside jax.shard_map"
_CANNOT_SPLIT = Obstacle("on Auto mesh axes XLA cannot split its matrices", _REMEDY)
_BROADCAST = Obstacle(
    "on Auto mesh axes XLA cannot split the batch axes or heads that a mask or bias is broadcast along",
    _REMEDY,
)
_TOO_FEW = Obstacle(
    "XLA can split only its batch axes and key heads, and these do not divide among the devices",
    "Use more rows or repeat the key heads, or split the work yourself inside jax.shard_map",
)


@functools.cache
def warn_of_gather(function: str, obstacle: Obstacle) -> None:
    warnings.warn(f"jax_flashattn.{function} gathers operands that are sharded: {obstacle}", stacklevel=2)


class BatchSplit(NamedTuple):
    """The mesh axes that split each batch axis. An array whose axis has size 1 is shared along it."""

    mesh: AbstractMesh
    entries: tuple[Any, ...]  # as in a PartitionSpec

    def _spec(self, x: jax.Array | ShapedArray) -> jax.P:
        return jax.P(
            *(None if size == 1 else axes for axes, size in zip(self.entries, x.shape, strict=False))
        )

    def on_each_device(self, function: FlatFunction, results: Sequence[ShapedArray]) -> FlatFunction:
        """`function` on each device's shards. A result that is not split is summed over the devices."""
        out_specs = [self._spec(aval) for aval in results]

        def on_shards(*arrays: jax.Array) -> list[jax.Array]:
            return [
                jax.lax.psum(x, tuple(a for a in mesh_axes(self.entries) if a not in mesh_axes(*spec)))
                for x, spec in zip(function(*arrays), out_specs, strict=True)
            ]

        def on_whole(*arrays: jax.Array) -> list[jax.Array]:
            in_specs = tuple(map(self._spec, arrays))
            if self.mesh.explicit_axes:
                arrays = jax.sharding.reshard(
                    arrays, tuple(jax.NamedSharding(self.mesh, s) for s in in_specs)
                )
            axes = frozenset(self.mesh.explicit_axes or self.mesh.auto_axes)
            return jax.shard_map(
                on_shards,
                mesh=self.mesh,
                in_specs=in_specs,
                out_specs=out_specs,
                axis_names=axes,
                check_vma=False,
            )(*arrays)

        return on_whole


def _is_broadcast(ctx: Any, batch: tuple[int, ...]) -> bool:
    return any(aval.shape[: len(batch)] != batch for aval in ctx.avals_in)


def explicit_split(ctx: Any, lead: ShapedArray, batch_rank: int, on_kernels: bool) -> BatchSplit | None:
    """The split in the type of `lead`, an operand with every batch axis, unless it can be left to XLA.

    XLA cannot split along an axis that is broadcast. And it might split a custom call otherwise than its
    types say, to suit a consumer, while the kernel and its workspace were chosen for the typed split.
    """
    mesh, entries = lead.sharding.mesh, lead.sharding.spec[:batch_rank]
    has_devices = any(mesh.shape[axis] > 1 for axis in mesh.explicit_axes)
    if (on_kernels and has_devices) or (any(entries) and _is_broadcast(ctx, lead.shape[:batch_rank])):
        return BatchSplit(mesh, tuple(entries))
    return None


def auto_split(
    ctx: Any, function: str, batch: tuple[int, ...], has_weights: bool, is_pooled: bool
) -> BatchSplit | None:
    """A split over the Auto axes, unless XLA can find one itself. Warns if there is none.

    A call that `has_weights` may have those sharded instead of its batch axes, so it is never left to XLA.
    Nor is one with an operand that `is_pooled`, which XLA sees as broadcast.
    """
    devices = program.auto_devices(ctx)
    if devices == 1:
        return None
    if not (has_weights or is_pooled or _is_broadcast(ctx, batch)):
        if not any(map(jax.export.is_symbolic_dim, batch)) and math.prod(batch) % devices:
            warn_of_gather(function, _TOO_FEW)
        return None
    split = _split_like_arguments(ctx, batch, devices)
    if split is None:
        warn_of_gather(function, _CANNOT_SPLIT if has_weights else _BROADCAST)
    return split


def _split_like_arguments(ctx: Any, batch: tuple[int, ...], devices: int) -> BatchSplit | None:
    """Splits each batch axis as the program's arguments split an axis of that size, if that uses all devices.

    Any split gives the right result, and this one most likely moves no data.
    """
    mesh = program.operand_mesh(ctx)
    arguments = [x for x in program.arguments(ctx) if any(x.splits)]
    if not arguments or not (mesh.empty or mesh.are_all_axes_auto):
        return None
    mesh = arguments[0].mesh if mesh.empty else mesh
    # Leading axes first: where batch and heads have one size, an argument's first axis is the batch.
    seen = sorted(
        (position, size, axes)
        for x in arguments
        if x.mesh.shape == mesh.shape
        for position, (size, axes) in enumerate(zip(x.shape, x.splits, strict=True))
        if axes
    )
    choices = [[*dict.fromkeys(axes for _, size, axes in seen if size == wanted), None] for wanted in batch]
    for entries in itertools.product(*choices):
        names = jax.tree.leaves(entries)
        if len(set(names)) == len(names) and math.prod(mesh.shape[name] for name in names) == devices:
            return BatchSplit(mesh, entries)
    return None
