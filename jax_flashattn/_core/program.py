"""What a lowering rule can learn about the program around it.

XLA decides how Auto mesh axes split an array only after lowering, and tells Python only through callbacks
that defeat the compilation cache. So the shardings of the program's arguments are all there is to go by.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
from jax.core import ShapedArray
from jax.extend.mlir.dialects import sdy
from jax.sharding import AbstractMesh, AxisType

MeshAxes = tuple[str, ...]


class Argument(NamedTuple):
    shape: tuple[int, ...]
    splits: tuple[MeshAxes, ...]  # for each axis, the mesh axes of several devices that split it
    mesh: AbstractMesh


def mesh_axes(*entries: Any) -> MeshAxes:
    """The names in some entries of a PartitionSpec, each once."""
    return tuple(dict.fromkeys(jax.tree.leaves(entries)))


def auto_devices(ctx: Any) -> int:
    """The number of devices among which XLA, and not the user, shares out this operation."""
    return count_auto_devices(operand_mesh(ctx), getattr(ctx.module_context.axis_context, "num_devices", 1))


def count_auto_devices(mesh: AbstractMesh, devices_of_program: int) -> int:
    """`mesh` is the operands'. It is empty where only jit's in_shardings name one."""
    return devices_of_program if mesh.empty else math.prod(mesh.shape[axis] for axis in mesh.auto_axes)


def operand_mesh(ctx: Any) -> AbstractMesh:
    return mesh_of(ctx.avals_in)


def mesh_of(avals: Iterable[ShapedArray]) -> AbstractMesh:
    meshes = (aval.sharding.mesh for aval in avals)
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def is_exported(ctx: Any) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def arguments(ctx: Any) -> list[Argument]:
    """The program's arguments that have a sharding."""
    main = ctx.module_context.symbol_table["main"]
    if "arg_attrs" not in main.attributes:
        return []
    return [
        _argument(tuple(getattr(kind, "shape", ())), sdy.TensorShardingAttr(attributes["sdy.sharding"]))
        for kind, attributes in zip(main.type.inputs, main.arg_attrs, strict=True)
        if "sdy.sharding" in attributes
    ]


def _argument(shape: tuple[int, ...], sharding: Any) -> Argument:
    sizes = {axis.name: axis.size for axis in map(sdy.MeshAxisAttr, sdy.MeshAttr(sharding.mesh_or_ref).axes)}
    splits = tuple(
        tuple(axis.name for axis in map(sdy.AxisRefAttr, dimension.axes) if sizes[axis.name] > 1)
        for dimension in map(sdy.DimensionShardingAttr, sharding.dimension_shardings)
    )
    mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes))
    return Argument(shape, splits, mesh)
