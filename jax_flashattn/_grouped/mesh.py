"""An expert layer on a mesh. XLA cannot split a sort or a grouped product, so each device runs its own."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax import P, lax
from jax.sharding import AbstractMesh

from .._ffi import Obstacle, mesh_axes, warn_of_gather, watch_weights

_HIDDEN_SPLIT = Obstacle(
    "Auto mesh axes split the experts' weights in a way that the call does not name",
    "Pass expert_axis if they split the experts; to split their width, give the mesh Explicit axes",
)


@dataclasses.dataclass(frozen=True)
class ExpertLayout:
    """Which mesh axes split the tokens, and which one the experts.

    The devices along `expert_axis` pool their tokens, each runs its own experts on the pool, and the partial
    results are summed back to their owners. No weight moves, and there is room for any routing. Other
    Explicit axes that split the experts' matrices are left to the grouped products.
    """

    mesh: AbstractMesh
    tokens: P
    expert_axis: str | None

    @classmethod
    def find(
        cls, x: jax.Array, kernel: jax.Array, tokens: P | None, expert_axis: str | None
    ) -> "ExpertLayout":
        """Fills in what was not given from the types of `x` [..., features] and `kernel` [experts, ...]."""
        x_sharding, kernel_sharding = jax.typeof(x).sharding, jax.typeof(kernel).sharding
        meshes = (jax.sharding.get_abstract_mesh(), x_sharding.mesh, kernel_sharding.mesh)
        mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
        expert_axis = expert_axis or kernel_sharding.spec[0]
        if tokens is None:
            tokens = cls._default_tokens(x, mesh, expert_axis)
        elif not isinstance(tokens, P) or any(tokens[x.ndim - 1 :]) or len(tokens) > x.ndim:
            raise ValueError(
                f"token_sharding is {tokens!r}; expected a PartitionSpec for the axes {x.shape[:-1]} of x"
            )
        for name, axes in (("token_sharding", mesh_axes(*tokens)), ("expert_axis", mesh_axes(expert_axis))):
            if unknown := set(axes) - set(mesh.axis_names):
                raise ValueError(
                    f"{name} names {unknown}; expected axes of the current mesh, {mesh.axis_names}"
                )
        layout = cls(mesh, tokens, expert_axis)
        layout._check_divides(x, kernel)
        return layout

    @staticmethod
    def _default_tokens(x: jax.Array, mesh: AbstractMesh, expert_axis: str | None) -> P:
        if mesh.manual_axes:
            return P(expert_axis)
        if mesh.explicit_axes:
            return P(*jax.typeof(x).sharding.spec[:-1])
        # An Auto mesh does not say, but any split is right, and this one is free under data parallelism.
        splits = mesh.size > 1 and x.ndim > 1 and x.shape[0] % mesh.size == 0
        return P(mesh.axis_names) if splits else P()

    @property
    def token_axes(self) -> tuple[str, ...]:
        return mesh_axes(*self.tokens)

    @property
    def _unsplit_axes(self) -> frozenset[str]:
        """The axes that no enclosing `shard_map` has split yet."""
        return frozenset(mesh_axes(*self.tokens, self.expert_axis)) - set(self.mesh.manual_axes)

    def _check_divides(self, x: jax.Array, kernel: jax.Array) -> None:
        sizes = [("x", size, axes) for size, axes in zip(x.shape, self.tokens, strict=False)]
        for name, size, axes in (*sizes, ("the experts' kernel", len(kernel), self.expert_axis)):
            shards = math.prod(self.mesh.shape[axis] for axis in self._unsplit_axes & set(mesh_axes(axes)))
            if size % shards:
                raise ValueError(
                    f"{name} has an axis of {size}; expected a multiple of {shards}, to split over {axes!r}"
                )

    def on_each_device(self, function: Callable[..., Any], x: jax.Array, shared: Any, experts: Any) -> Any:
        """`function(self, x, shared, experts)`, which gives (y, loss), on each device's x and experts."""
        function = functools.partial(function, self)
        if self.mesh.empty:
            return function(x, shared, experts)
        with jax.sharding.use_abstract_mesh(self.mesh):
            tokens, first = self._unsplit(self.tokens), self._unsplit(P(self.expert_axis))
            width_axes = self._width_axes(experts)
            if self.mesh.explicit_axes:
                x = self._place("x", x, tokens)
                shared = jax.tree.map(lambda w: self._place("the router", w, P()), shared)
                experts = jax.tree.map(lambda w: self._place("an expert", w, first, width_axes), experts)
            if self._unsplit_axes:
                for kernel in (w for w in jax.tree.leaves(experts) if w.ndim > 2):
                    x = watch_weights(x, kernel, mesh_axes(*first), "MixtureOfExperts", _HIDDEN_SPLIT)
                function = jax.shard_map(
                    function,
                    in_specs=(tokens, P(), first),
                    out_specs=(tokens, P()),
                    axis_names=self._unsplit_axes | set(self.mesh.auto_axes),
                )
            y, loss = function(x, shared, experts)
            return jax.sharding.reshard(y, jax.typeof(x).sharding) if width_axes else y, loss

    def _unsplit(self, spec: P) -> P:
        return P(*(tuple(a for a in mesh_axes(axes) if a in self._unsplit_axes) or None for axes in spec))

    def _width_axes(self, experts: Any) -> frozenset[str]:
        specs = (jax.typeof(w).sharding.spec[1:] for w in jax.tree.leaves(experts))
        return frozenset(mesh_axes(*map(tuple, specs))) - self._unsplit_axes

    def _place(self, name: str, x: jax.Array, leading: P, kept: frozenset[str] = frozenset()) -> jax.Array:
        """Splits the first axes of `x` as `leading` says, and the others only over the `kept` mesh axes."""
        given = jax.typeof(x).sharding.spec
        others = [tuple(a for a in mesh_axes(axes) if a in kept) or None for axes in given[len(leading) :]]
        lost = {a for a in mesh_axes(*given) if self.mesh.shape[a] > 1} - {*mesh_axes(*leading, *others)}
        if lost:
            reason = f"{name} is split over {sorted(lost)}, and the layer needs it whole along those axes"
            warn_of_gather("MixtureOfExperts", Obstacle(reason, "Reshard it first with jax.sharding.reshard"))
        return jax.sharding.reshard(x, P(*leading, *others))

    # These run on each device.

    def first_expert(self, experts_here: int) -> jax.Array | None:
        return None if self.expert_axis is None else lax.axis_index(self.expert_axis) * experts_here

    def pool(self, rows: jax.Array) -> jax.Array:
        return lax.all_gather(rows, self.expert_axis, tiled=True) if self._pools else rows

    def sum_to_owners(self, rows: jax.Array) -> jax.Array:
        if self._pools:
            return lax.psum_scatter(rows, self.expert_axis, tiled=True)
        return rows if self.expert_axis is None else lax.psum(rows, self.expert_axis)

    @property
    def _pools(self) -> bool:
        return bool(set(mesh_axes(self.expert_axis)) & set(self.token_axes))
