"""An expert layer on a mesh. XLA cannot split a sort or a grouped product, so each device runs its own."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import P, lax
from jax.sharding import AbstractMesh

from .._core import Arrays, Obstacle, mesh_axes, warn_of_gather, watch_weights
from .._ops.grouped_gemm.operands import BLOCK
from .grouped_dense import Kernel, values_of

_NAME = "MixtureOfExperts"
_UNNAMED_SPLIT = Obstacle(
    "Auto mesh axes split the experts' weights in a way that the call does not name",
    "Pass expert_axis if they split the experts, and hidden_axis if they split their width",
)


def kernel_of(layer: Any) -> Kernel:
    """That of a layer's parameters, or of a module, where it may be an NNX variable."""
    return layer.kernel.get_value() if hasattr(layer.kernel, "get_value") else layer.kernel


@dataclasses.dataclass(frozen=True)
class ExpertLayout:
    """Which mesh axes split the tokens, the experts, and each expert's hidden width.

    The devices along `expert_axis` all-gather their tokens, each runs its own experts on them, and a
    reduce-scatter returns the results. No weight moves, and no routing can drop a token. The devices
    along `hidden_axes` hold the same tokens, and their results are summed too.
    """

    mesh: AbstractMesh
    tokens: P
    expert_axis: str | None
    hidden_axes: tuple[str, ...]

    @classmethod
    def find(
        cls,
        x: jax.Array,
        kernel: jax.Array,
        tokens: P | None,
        expert_axis: str | None,
        hidden_axis: str | None,
    ) -> "ExpertLayout":
        """Fills in what was not given from the types of `x` [..., D] and `kernel` [experts, ..., hidden]."""
        x_sharding, kernel_sharding = jax.typeof(x).sharding, jax.typeof(kernel).sharding
        meshes = (jax.sharding.get_abstract_mesh(), x_sharding.mesh, kernel_sharding.mesh)
        mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
        expert_axis = expert_axis or kernel_sharding.spec[0]
        if tokens is None:
            tokens = cls._default_tokens(x, mesh, expert_axis, hidden_axis)
        elif not isinstance(tokens, P) or any(tokens[x.ndim - 1 :]) or len(tokens) > x.ndim:
            raise ValueError(
                f"token_sharding is {tokens!r}; expected a PartitionSpec for the axes {x.shape[:-1]} of x"
            )
        named = {"token_sharding": tuple(tokens), "expert_axis": [expert_axis], "hidden_axis": [hidden_axis]}
        for name, entries in named.items():
            if unknown := set(mesh_axes(*entries)) - set(mesh.axis_names):
                raise ValueError(
                    f"{name} names {unknown}; expected axes of the current mesh, {mesh.axis_names}"
                )
        taken = mesh_axes(*tokens, expert_axis)
        if set(mesh_axes(hidden_axis)) & set(taken):
            raise ValueError(
                f"hidden_axis is {hidden_axis!r}; expected an axis that splits neither tokens nor experts"
            )
        hidden_axes = tuple(a for a in mesh_axes(hidden_axis or kernel_sharding.spec[-1]) if a not in taken)
        layout = cls(mesh, P(*tokens[: x.ndim - 1]), expert_axis, hidden_axes)
        layout._check_divides(x, kernel)
        return layout

    @staticmethod
    def _default_tokens(
        x: jax.Array, mesh: AbstractMesh, expert_axis: str | None, hidden_axis: str | None
    ) -> P:
        if mesh.manual_axes:
            return P(expert_axis)
        if mesh.explicit_axes:
            return P(*jax.typeof(x).sharding.spec[:-1])
        # Auto axes do not show how x is split. Any split is right, and this one is free in data parallelism.
        axes = tuple(axis for axis in mesh.axis_names if axis not in mesh_axes(hidden_axis))
        shards = math.prod(mesh.shape[axis] for axis in axes)
        return P(axes) if shards > 1 and x.ndim > 1 and x.shape[0] % shards == 0 else P()

    @property
    def token_axes(self) -> tuple[str, ...]:
        return mesh_axes(*self.tokens)

    @property
    def _unsplit_axes(self) -> frozenset[str]:
        """The axes that no enclosing `shard_map` has split yet."""
        return frozenset(mesh_axes(*self.tokens, self.expert_axis, self.hidden_axes)) - set(
            self.mesh.manual_axes
        )

    def _check_divides(self, x: jax.Array, kernel: jax.Array) -> None:
        sizes = [("x", size, axes) for size, axes in zip(x.shape, self.tokens, strict=False)]
        for name, size, axes in (*sizes, ("the experts' kernel", len(kernel), self.expert_axis)):
            shards = math.prod(self.mesh.shape[axis] for axis in self._unsplit_axes & set(mesh_axes(axes)))
            if size % shards:
                raise ValueError(
                    f"{name} has an axis of {size}; expected a multiple of {shards}, to split over {axes!r}"
                )

    def check_width(self, name: str, width: int, kernel: jax.Array) -> None:
        """Checks that the devices along `hidden_axes` get equal shares of `width`, the kernel's last axis."""
        shards = math.prod(self.mesh.shape[axis] for axis in self.hidden_axes)
        if width % shards:
            raise ValueError(
                f"{name} is {width}; expected a multiple of {shards}, to split over {self.hidden_axes}"
            )
        split = math.prod(self.mesh.shape[axis] for axis in self.hidden_axes if axis in self.mesh.manual_axes)
        if split > 1 and kernel.shape[-1] * split != width:
            raise ValueError(
                f"a kernel has {kernel.shape[-1]} of {name} = {width} on each device; expected "
                f"{width // split}, since hidden_axis splits them"
            )

    def check_whole_blocks(self, width: int, is_flat: bool) -> None:
        """For quantised kernels. `is_flat` says that the gates and the values share one axis."""
        shards = math.prod(self.mesh.shape[axis] for axis in self.hidden_axes)
        if shards > 1 and width % (shards * BLOCK):
            raise ValueError(
                f"hidden_features is {width}; expected a multiple of {shards * BLOCK}, to split the blocks "
                f"of Quantized kernels over {self.hidden_axes}"
            )
        if shards > 1 and is_flat:
            raise ValueError(
                f"up.kernel is [E, D, 2F]; expected [E, D, 2, F], to split F over {self.hidden_axes}"
            )

    def on_each_device(self, function: Callable[..., Any], tokens: Arrays, parameters: Any) -> Any:
        """`function(self, tokens, parameters)` on each device's shards. It gives (y, loss, load).

        `tokens` holds "x" and other arrays with its leading axes. `parameters` is the layer's `Parameters`.
        """
        function = functools.partial(function, self)
        if not self._unsplit_axes and not self.mesh.explicit_axes:
            return function(tokens, parameters)

        experts, hidden = self.expert_axis, self.hidden_axes
        entries = {
            "up": lambda w: (experts, *[None] * (w.ndim - 2), hidden),
            "down": lambda w: (experts, hidden if w.ndim == 3 else None),
            "shared_up": lambda w: (*[None] * (w.ndim - 1), hidden),
            "shared_down": lambda _: (hidden,),
        }

        def specs_of(name: str, tree: Any) -> Any:
            return jax.tree.map(lambda w: self._spec(*entries[name](w)) if name in entries else P(), tree)

        token_spec = self._spec(*self.tokens)
        specs = parameters._make(map(specs_of, parameters._fields, parameters))
        with jax.sharding.use_abstract_mesh(self.mesh):
            if not set(hidden) & set(self.mesh.auto_axes):  # The watch allows only a split of the first axis.
                for layer in (parameters.up, parameters.down):
                    x = watch_weights(
                        tokens["x"], values_of(kernel_of(layer)), mesh_axes(experts), _NAME, _UNNAMED_SPLIT
                    )
                    tokens = {**tokens, "x": x}
            if self.mesh.explicit_axes:
                tokens = {name: self._reshard(name, x, token_spec) for name, x in tokens.items()}
                parameters = parameters._make(
                    jax.tree.map(functools.partial(self._reshard, name), tree, spec)
                    for name, tree, spec in zip(parameters._fields, parameters, specs, strict=True)
                )
            if self._unsplit_axes:
                function = jax.shard_map(
                    function, in_specs=(token_spec, specs), out_specs=(token_spec, P(), P())
                )
            return function(tokens, parameters)

    def _spec(self, *entries: Any) -> P:
        return P(*(tuple(a for a in mesh_axes(axes) if a in self._unsplit_axes) or None for axes in entries))

    def _reshard(self, name: str, x: jax.Array, spec: P) -> jax.Array:
        lost = set(mesh_axes(*jax.typeof(x).sharding.spec)) - set(mesh_axes(*spec))
        if any(self.mesh.shape[axis] > 1 for axis in lost):
            reason = f"{name} is split over {sorted(lost)} along an axis that the layer needs whole"
            warn_of_gather(_NAME, Obstacle(reason, "Reshard it first with jax.sharding.reshard"))
        return jax.sharding.reshard(x, spec)

    # These run on each device.

    def first_expert(self, experts_here: int) -> jax.Array | int:
        return 0 if self.expert_axis is None else lax.axis_index(self.expert_axis) * experts_here

    def gather_tokens(self, rows: jax.Array) -> jax.Array:
        return lax.all_gather(rows, self.expert_axis, tiled=True) if self._gathers_tokens else rows

    def share_along_hidden(self, tokens: jax.Array, down: Any) -> tuple[jax.Array, Any]:
        """Prepares for a split of the hidden width, in which only one device may add the bias of `down`.

        Casting the tokens to varying here sums their gradient over devices once, before they are pooled.
        """
        if not self.hidden_axes:
            return tokens, down
        is_first = lax.axis_index(self.hidden_axes) == 0
        down = jax.tree.map(lambda w: w if w.ndim == 3 else jnp.where(is_first, w, 0), down)
        return lax.pcast(tokens, self.hidden_axes, to="varying"), down

    def sum_to_owners(self, rows: jax.Array) -> jax.Array:
        """Sums over `expert_axis`, and leaves each device its own tokens."""
        if self._gathers_tokens:
            return lax.psum_scatter(rows, self.expert_axis, tiled=True)
        return rows if self.expert_axis is None else lax.psum(rows, self.expert_axis)

    @property
    def _gathers_tokens(self) -> bool:
        return bool(set(mesh_axes(self.expert_axis)) & set(self.token_axes))
