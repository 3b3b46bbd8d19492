"""A JAX primitive with two lowerings, the kernels and the portable path, and operands by name."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import AbstractMesh
from jax.typing import DTypeLike

from . import dispatch, partitioning
from .dispatch import Implementation, Obstacle
from .table import Table

Tree = TypeVar("Tree")
Function = Callable[..., Mapping[str, jax.Array]]


class Operator:
    """A primitive with abstract evaluation, a batching rule and both lowerings. `autodiff` adds gradients.

    Every operand and result starts with the same batch axes, any number of them, and `vmap` adds one more.
    The functions are called as `f(operands, **params)`, with a dict of the operands that are present. Each is
    given every param of the call, and ignores those that it does not know.
    `portable` and `kernel` are traced at lowering, on arrays typed with no sharding and no varying axes.

    `self.primitive` takes the operands in order, with the parameters `names` (theirs), `implementation` and
    `params`. Its results are in the order of `result_types`.

    Args:
        name: The primitive's name.
        function: The public function that errors and warnings name.
        table: Has a row for each operand, which gives its axes and says whether it broadcasts.
        result_types: The abstract results by name. Derive them from an operand's with `result_like`.
        portable: The results by name, in plain JAX.
        kernel: The same through a `Handler`, with any padding or workspace that only the kernels need.
            Without it, `portable` runs everywhere.
        obstacle: Why `kernel` cannot serve these abstract operands on a GPU, or None.
        is_empty: Whether the results are constants, so that `portable` gives them and nothing is launched.
        has_weights: Whether users also shard axes other than its batch axes, which an Auto mesh would gather.
        portable_on_cuda: `portable` as tuned for a GPU, if that differs.
    """

    def __init__(
        self,
        name: str,
        *,
        function: str,
        table: Table[Any],
        result_types: Callable[..., Mapping[str, ShapedArray]],
        portable: Function,
        kernel: Function | None = None,
        obstacle: Callable[..., Obstacle | None] = lambda *_, **__: None,
        is_empty: Callable[..., bool] = lambda *_, **__: False,
        has_weights: bool = False,
        portable_on_cuda: Function | None = None,
    ) -> None:
        self.function = function
        self.table = table
        self._result_types = result_types
        self._portable = portable
        self._portable_on_cuda = portable_on_cuda or portable
        self._kernel = kernel
        self._obstacle = obstacle
        self._is_empty = is_empty
        self._has_weights = has_weights
        self._jitted = functools.cache(lambda **params: jax.jit(functools.partial(self._bind, **params)))

        self.primitive = Primitive(name)
        self.primitive.multiple_results = True
        self.primitive.def_impl(self._run_eagerly)
        self.primitive.def_abstract_eval(self._abstract_eval)
        batching.fancy_primitive_batchers[self.primitive] = self._batch
        mlir.register_lowering(self.primitive, functools.partial(self._lower, False))
        mlir.register_lowering(self.primitive, functools.partial(self._lower, True), platform="cuda")

    def __call__(
        self, operands: Mapping[str, jax.Array | None], *, implementation: Implementation, **params: Any
    ) -> dict[str, jax.Array]:
        """Binds the primitive. Operands that are None are left out; `params` must be hashable."""
        present = {name: x for name, x in operands.items() if x is not None}
        values = self._bind(*present.values(), names=tuple(present), implementation=implementation, **params)
        results = self._result_types({name: jax.typeof(x) for name, x in present.items()}, **params)
        return dict(zip(results, values, strict=True))

    def result_types(
        self, operands: Mapping[str, ShapedArray], *, implementation: Implementation = None, **params: Any
    ) -> Mapping[str, ShapedArray]:
        """The abstract results by name, in the primitive's order. They are the same on every path."""
        return self._result_types(operands, **params)

    def _bind(self, *operands: jax.Array, **params: Any) -> Sequence[jax.Array]:
        return self.primitive.bind(*operands, **params)

    def _run_eagerly(self, *operands: jax.Array, **params: Any) -> Sequence[jax.Array]:
        tests = (("nan", jax.debug_nans, jnp.isnan), ("inf", jax.debug_infs, jnp.isinf))
        asked = {kind: test for kind, setting, test in tests if setting.value}
        # Under each of these settings the jitted bind runs op by op, which would call this method again.
        with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
            results = self._jitted(**params)(*operands)
            for kind, test in asked.items():
                if any(test(x).any() for x in results):
                    raise FloatingPointError(f"invalid value ({kind}) encountered in {self.function}")
        return results

    def _abstract_eval(
        self, *avals: ShapedArray, names: tuple[str, ...], implementation: Implementation, **params: Any
    ) -> list[ShapedArray]:
        operands = dict(zip(names, avals, strict=True))
        for name, aval in operands.items():
            for axis, mesh_axis in zip(self.table[name].axes[::-1], aval.sharding.spec[::-1], strict=False):
                if mesh_axis is not None:
                    raise ValueError(
                        f"{self.function}: the {self.table.axes[axis]} axis of {name} is sharded over "
                        f"{mesh_axis!r}; expected it whole on each device. Reshard it, or split the work "
                        "under jax.shard_map."
                    )
        return list(self._result_types(operands, **params).values())

    def _batch(
        self, axis: Any, operands: Sequence[jax.Array], dims: Sequence[int | None], **params: Any
    ) -> tuple[Sequence[jax.Array], list[int | None]]:
        if all(dim is None for dim in dims):
            results = self._bind(*operands, **params)
            return results, [None] * len(results)
        # A new axis, since folding it into a sharded one would gather that.
        operands = [
            x[None]
            if dim is None and self.table[name].broadcasts
            else batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis)
            for name, x, dim in zip(params["names"], operands, dims, strict=True)
        ]
        results = self._bind(*operands, **params)
        return results, [0] * len(results)

    def _choose(
        self,
        on_cuda: bool,
        implementation: Implementation,
        operands: Mapping[str, ShapedArray],
        **params: Any,
    ) -> Function:
        portable = self._portable_on_cuda if on_cuda else self._portable
        if implementation == "xla" or (implementation is None and not on_cuda):
            return portable
        if on_cuda:
            obstacle = (
                dispatch.device_obstacle()
                or self.table.obstacle(operands)
                or self._obstacle(operands, **params)
            )
        else:
            obstacle = dispatch.NOT_CUDA
        if obstacle is None:
            return portable if self._kernel is None or self._is_empty(operands, **params) else self._kernel
        if implementation == "cutlass":
            raise dispatch.refusal(self.function, obstacle)
        dispatch.warn_once(self.function, obstacle)
        return portable

    def _lower(
        self,
        on_cuda: bool,
        ctx: Any,
        *values: Any,
        names: tuple[str, ...],
        implementation: Implementation,
        **params: Any,
    ) -> Any:
        operands = dict(zip(names, ctx.avals_in, strict=True))
        function = self._choose(on_cuda, implementation, operands, **params)
        result_names = list(self._result_types(operands, **params))

        def flat_function(*arrays: jax.Array) -> list[jax.Array]:
            with jax.numpy_rank_promotion("allow"):  # whatever the user demands of their own code
                results = function(dict(zip(names, arrays, strict=True)), **params)
            return [results[name] for name in result_names]

        name, lead = next((name, aval) for name, aval in operands.items() if not self.table[name].broadcasts)
        batch_rank = lead.ndim - len(self.table[name].axes)
        split = partitioning.explicit_split(ctx, lead, batch_rank)
        # XLA can split the portable path by itself. Off a GPU, the default is still split as the kernels are,
        # so that a program tried on a CPU gives the warnings that it would give on a GPU.
        as_kernel = function is self._kernel if on_cuda else implementation is None
        if as_kernel and self._kernel is not None:
            batch = lead.shape[:batch_rank]
            split = partitioning.auto_split(ctx, self.function, batch, self._has_weights) or split
        if split:
            return mlir.lower_fun(split.on_each_device(flat_function, ctx.avals_out))(ctx, *values)

        # Abstract evaluation has checked the sharding types. From here on XLA's partitioner carries them,
        # so each function is written once for Auto, Explicit and Manual meshes.
        def plain(avals: Sequence[ShapedArray]) -> list[ShapedArray]:
            return [ShapedArray(aval.shape, aval.dtype) for aval in avals]

        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())), jax.disable_jit(False):
            ctx = ctx.replace(avals_in=plain(ctx.avals_in), avals_out=plain(ctx.avals_out))
            return mlir.lower_fun(flat_function)(ctx, *values)


def result_like(
    aval: ShapedArray, drop: int, trailing: Sequence[int] = (), dtype: DTypeLike | None = None
) -> ShapedArray:
    """Replaces the last `drop` axes by `trailing`, keeping the others' sharding and the varying mesh axes."""
    keep = aval.ndim - drop
    spec = jax.P(*aval.sharding.spec[:keep], *[None] * len(trailing))
    return aval.update(
        shape=(*aval.shape[:keep], *trailing),
        dtype=aval.dtype if dtype is None else jnp.dtype(dtype),
        weak_type=False,
        sharding=aval.sharding.update(spec=spec),
    )


def vary_together(arrays: Tree) -> Tree:
    """Under `shard_map`, makes a tree of arrays vary over the same mesh axes.

    Call it before differentiating an operator: the cast's transpose sums a replicated operand's gradient.
    """

    def varying(x: jax.Array) -> frozenset[Any]:
        return jax.typeof(x).manual_axis_type.varying

    union = frozenset().union(*map(varying, jax.tree.leaves(arrays)))

    def cast(x: jax.Array) -> jax.Array:
        missing = union - varying(x)
        return jax.lax.pcast(x, tuple(sorted(missing, key=str)), to="varying") if missing else x

    return jax.tree.map(cast, arrays)
