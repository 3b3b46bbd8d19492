"""How a model spreads over the current mesh, if that has the Auto axes "data", "experts" and "sequence".

Rows of the batch are split over "data" and "experts", and their positions over "sequence". Experts' weights
are split over "experts". A fourth axis, "tensor", is optional: it splits heads and the widths of MLPs, and
the positions once more in the experts and the loss. XLA partitions most layers by itself. The few that it
would gather run under `shard_map`.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from flax import nnx
from jax import P

Arrays = TypeVar("Arrays")

MESH_AXES = ("data", "experts", "sequence")
TOKEN_SPEC = P(("data", "experts"), "sequence")

# The axis of each weight that "tensor" splits: the outputs of a layer's first products, and the inputs of its
# last, so that the layer needs one sum over devices.
_TENSOR_SPLITS = {
    r"\.(query|key|value|decay_up|out_gate_up|feed_forward\.up|feed_forward\.gate)\.kernel$": 1,
    r"\.(query|key|value|out_gate_up|feed_forward\.up|feed_forward\.gate)\.bias$": 0,
    r"\.(out|feed_forward\.down)\.kernel$": 0,
}


def is_active() -> bool:
    mesh = jax.sharding.get_abstract_mesh()
    return mesh.size > 1 and set(MESH_AXES) <= set(mesh.auto_axes)


def splits(axis: str) -> bool:
    mesh = jax.sharding.get_abstract_mesh()
    return is_active() and axis in mesh.auto_axes and mesh.shape[axis] > 1


def has_whole_rows(x: jax.Array) -> bool:
    """Whether a kernel can take a device's share of x [B, T, F] as it lies."""
    if splits("tensor") or jax.typeof(x).sharding.mesh.explicit_axes:
        return False
    return not is_active() or divides(x)


def divides(x: jax.Array) -> bool:
    """Whether the active mesh cuts x [B, T, ...] into equal shares."""
    sizes = jax.sharding.get_abstract_mesh().shape
    return x.shape[0] % (sizes["data"] * sizes["experts"]) == 0 and x.shape[1] % sizes["sequence"] == 0


def weight_spec(name: str, shape: Sequence[int] | None = None, *, fsdp: bool = False) -> P:
    """How to split a weight, or its optimiser state, over the current mesh.

    Args:
        name: Its name in `LanguageModel.weights`.
        shape: Its shape. Without it, only experts are split. With it, a mesh axis "tensor" splits heads and
            the widths of MLPs, where it divides them.
        fsdp: Whether "data" also splits the first free axis that it divides. This needs `shape`.
    """
    experts = ["experts"] if ".experts.up." in name or ".experts.down." in name else []
    if shape is None:
        if fsdp:
            raise ValueError("shape is None; expected the weight's shape, since fsdp is True.")
        return P(*experts)
    sizes = jax.sharding.get_abstract_mesh().shape
    if "data" not in sizes:
        raise ValueError(
            f"the current mesh has the axes {tuple(sizes)}; expected {MESH_AXES}, by jax.set_mesh."
        )
    entries: list[str | None] = [*experts, *[None] * (len(shape) - len(experts))]

    def split_first(axes: Sequence[int], mesh_axis: str) -> None:
        fitting = [axis for axis in axes if not entries[axis] and shape[axis] % sizes[mesh_axis] == 0]
        if fitting and sizes[mesh_axis] > 1:
            entries[fitting[0]] = mesh_axis

    if "tensor" in sizes:
        split_first([axis for pattern, axis in _TENSOR_SPLITS.items() if re.search(pattern, name)], "tensor")
    # Vectors are too small to be worth a collective each.
    if fsdp and not name.endswith(("bias", "scale")):
        split_first(range(len(shape)), "data")
    return P(*entries)


def _finest_token_spec() -> P:
    """For layers that treat each token alone, and whose weights "tensor" does not split."""
    return P(TOKEN_SPEC[0], ("sequence", "tensor")) if splits("tensor") else TOKEN_SPEC


def expert_options() -> dict[str, Any]:
    """For a call of `MixtureOfExperts` on x [B, T, F]."""
    if not is_active():
        return {}
    return {"token_sharding": _finest_token_spec(), "expert_axis": "experts" if splits("experts") else None}


def split_tokens(x: jax.Array) -> jax.Array:
    """Pins the split of x [B, T, ...]."""
    return jax.lax.with_sharding_constraint(x, TOKEN_SPEC) if is_active() else x


def whole(table: jax.Array) -> jax.Array:
    """Gathers a sharded table. XLA would rather look up all devices' tokens on each, in memory that grows."""
    return jax.lax.with_sharding_constraint(table, P()) if is_active() else table


def on_each_device(function: Callable[..., Arrays], shared: Any, *tokens: jax.Array | None) -> Arrays:
    """`function(shared, *tokens)` on each device's share of arrays [B, T, ...], giving others.

    If `shared` is a layer, XLA goes on splitting its heads over "tensor". Otherwise that splits positions.
    """
    if not is_active():
        return function(shared, *tokens)
    has_heads = isinstance(shared, nnx.Module)
    spec = TOKEN_SPEC if has_heads else _finest_token_spec()
    axes = (*MESH_AXES, "tensor") if splits("tensor") and not has_heads else MESH_AXES

    def on_shares(shared: Any, *tokens: jax.Array | None) -> Arrays:
        # Cast here, the gradients are summed over devices once, in float32, and not at each use.
        return function(jax.lax.pcast(shared, axes, to="varying"), *tokens)

    in_specs = (P(), *[spec] * len(tokens))
    manual = frozenset(axes if splits("tensor") else jax.sharding.get_abstract_mesh().axis_names)
    return jax.shard_map(on_shares, in_specs=in_specs, out_specs=spec, axis_names=manual)(shared, *tokens)
