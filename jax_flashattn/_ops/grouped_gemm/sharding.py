"""The grouped product on an Explicit mesh, where each device multiplies the shards that it holds.

Any of M, G, K and N may be split. A split of G or K ends in a sum over devices; one of M or N needs none.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import P, lax
from jax.sharding import AbstractMesh

from ..._core import Arrays, Implementation, Obstacle, mesh_axes, vary_together, warn_of_gather
from ..._core.precision import accumulator_dtype
from .activations import ACTIVATIONS, GATED, Activation
from .groups import Groups
from .operands import BLOCK, OPERANDS, Quantization
from .primitives import PRODUCT

Splits = Mapping[str, tuple[str, ...]]  # the mesh axes that split "m", "g", "k" and "n"


def product(
    operands: Arrays,
    *,
    activation: Activation,
    out_dtype: jnp.dtype,
    precision: Any,
    implementation: Implementation,
    transpose_rhs: bool = False,
    quantization: Quantization = None,
) -> jax.Array:
    """The product of checked operands, on one device or on several.

    If gated, `rhs` and `bias` may end in [2, N] instead of [2 · N]. Then a split keeps each pair together.
    A quantised operand has its scales beside it, as `lhs_scale` or `rhs_scale`.
    """
    shardings = [jax.typeof(x).sharding for x in operands.values()]
    mesh = next((sharding.mesh for sharding in shardings if any(sharding.spec)), None)
    params = {"out_dtype": out_dtype, "precision": precision, "implementation": implementation}
    if quantization:
        params["quantization"] = quantization
    if mesh is None:
        return _on_one_device(operands, activation=activation, transpose_rhs=transpose_rhs, **params)
    with jax.sharding.use_abstract_mesh(mesh):
        return _on_mesh(operands, mesh=mesh, activation=activation, transpose_rhs=transpose_rhs, **params)


def _on_one_device(operands: Arrays, **params: Any) -> jax.Array:
    operands = {name: lax.collapse(x, 2) if name.startswith("rhs") else x for name, x in operands.items()}
    if "bias" in operands:
        operands["bias"] = lax.collapse(operands["bias"], 1)
    return PRODUCT(vary_together(operands), keep_preactivation=False, **params)["out"]


def _axis_names(operands: Arrays, transpose_rhs: bool) -> dict[str, str]:
    """A letter for each axis of each operand, "." if it stays whole. Earlier operands decide the splits."""
    names = {row.name: row.axes.replace("l", ".") for row in (OPERANDS["rhs"], *OPERANDS.rows)}
    if operands["rhs"].ndim == 4:  # The gate and value have an axis of their own.
        names |= {name: names[name].replace("n", ".n") for name in ("rhs", "bias")}
    if transpose_rhs:
        names["rhs"] = "gnk"
    names["rhs_scale"] = names["rhs"]
    return {name: letters for name, letters in names.items() if name in operands}


def _cuts_a_block(operands: Arrays, axis_names: Mapping[str, str], letter: str, shards: int) -> bool:
    """Whether that split would give two devices values that share a scale."""
    if "rhs_scale" not in operands and ("lhs_scale" not in operands or letter != "k"):
        return False
    return (
        letter in "kn"
        and shards > 1
        and operands["rhs"].shape[axis_names["rhs"].index(letter)] % (shards * BLOCK) > 0
    )


def _find_splits(operands: Arrays, axis_names: Mapping[str, str], mesh: AbstractMesh) -> Splits:
    """Keeps every split that the operands agree on, and warns of the others."""
    given = [
        (name, letter, mesh_axes(entry))
        for name, letters in axis_names.items()
        for letter, entry in zip(letters, jax.typeof(operands[name]).sharding.spec, strict=True)
        if entry
    ]
    splits: dict[str, tuple[str, ...]] = dict.fromkeys("mgkn.", ())
    # A split of the rows wins. So weights sharded over the data axis are gathered, and the result is not.
    for name, letter, axes in sorted(given, key=lambda split: split[1] != "m"):
        is_free = letter != "." and not splits[letter] and not set(axes) & set(mesh_axes(splits))
        if is_free and not _cuts_a_block(
            operands, axis_names, letter, math.prod(mesh.shape[axis] for axis in axes)
        ):
            splits[letter] = axes
        # The sizes are a few integers, and not worth a warning.
        if name != "group_sizes" and any(mesh.shape[axis] > 1 for axis in set(axes) - set(splits[letter])):
            reason = f"the split of {name} over {axes} does not fit those of the other operands"
            warn_of_gather("grouped_matmul", Obstacle(reason, "Reshard it first with jax.sharding.reshard"))
    return splits


@functools.partial(
    jax.jit,
    static_argnames=(
        "mesh",
        "activation",
        "transpose_rhs",
        "out_dtype",
        "precision",
        "implementation",
        "quantization",
    ),
)
def _on_mesh(
    operands: Arrays, *, mesh: AbstractMesh, activation: Activation, out_dtype: jnp.dtype, **params: Any
) -> jax.Array:
    axis_names = _axis_names(operands, params["transpose_rhs"])
    splits = _find_splits(operands, axis_names, mesh)

    def spec(letters: str) -> P:
        return P(*(splits[letter] or None for letter in letters))

    # The activation needs finished sums, and a gated one needs each gate on the device of its value.
    splits_pairs = activation in GATED and operands["rhs"].ndim == 3 and bool(splits["n"])
    wide = accumulator_dtype(operands["lhs"].dtype)

    def on_shards(shards: Arrays) -> jax.Array:
        # XLA's CPU compiler aborts on a bfloat16 sum over devices, unless all mesh axes are manual.
        sums_wide = not jax.sharding.get_abstract_mesh().are_all_axes_manual
        shards = _own_share(_vary_with_wide_gradients(shards) if sums_wide else shards, splits)
        if not (splits["k"] or splits_pairs or (splits["g"] and sums_wide)):
            out = _on_one_device(shards, activation=activation, out_dtype=out_dtype, **params)
            return lax.psum(out, splits["g"])  # Exact: a row is 0 on all devices but one.
        z = _on_one_device(shards, activation=None, out_dtype=wide, **params)
        z = lax.psum(z, splits["g"] + splits["k"])
        return z if splits_pairs else ACTIVATIONS[activation](z).astype(out_dtype)

    specs = {name: spec(letters) for name, letters in axis_names.items()}
    operands = jax.sharding.reshard(operands, specs)
    if not mesh_axes(splits):  # Only group_sizes was sharded.
        return on_shards(operands)
    # JAX gives a nested shard_map's residuals wrong shapes, unless they are its inputs.
    function = jax.checkpoint(on_shards, prevent_cse=False) if mesh.manual_axes else on_shards
    axes = frozenset(mesh_axes(splits))  # The other mesh axes may split an axis that vmap hides.
    out = jax.shard_map(function, in_specs=(specs,), out_specs=spec("mn"), axis_names=axes)(operands)
    return ACTIVATIONS[activation](out).astype(out_dtype) if splits_pairs else out


def _vary_with_wide_gradients(shards: Arrays) -> Arrays:
    wide = {name: x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x for name, x in shards.items()}
    return {name: x.astype(shards[name].dtype) for name, x in vary_together(wide).items()}


def _own_share(shards: Arrays, splits: Splits) -> Arrays:
    """Narrows the operands that every device holds whole to this device's part of the work."""
    shards = dict(shards)
    if splits["g"]:
        listed = len(shards["group_sizes"])
        first = jnp.clip(shards.get("group_offset", 0), -listed, listed)
        shards["group_offset"] = first + lax.axis_index(splits["g"]) * len(shards["rhs"])
    if splits["m"]:
        sizes, rows = shards["group_sizes"], shards["lhs"].shape[0]
        first = lax.axis_index(splits["m"]) * rows
        bounds = Groups(sizes, None, len(sizes)).bounds(rows * lax.axis_size(splits["m"]))
        starts, ends = (jnp.clip(bound - first, 0, rows) for bound in bounds)
        shards["group_sizes"] = ends - starts
    if splits["k"]:  # One of the partial sums carries the bias and c.
        for name in shards.keys() & {"bias", "beta"}:
            shards[name] = jnp.where(lax.axis_index(splits["k"]) == 0, shards[name], 0)
    return shards
