"""An identity that warns, when it is lowered, if weights are about to be gathered over Auto mesh axes."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from . import program
from .dispatch import Obstacle
from .partitioning import warn_of_gather


def watch_weights(
    x: jax.Array, weights: jax.Array, kept: program.MeshAxes, function: str, obstacle: Obstacle
) -> jax.Array:
    """Returns `x`. Warns if an Auto axis splits `weights`, other than `kept` splitting their first axis."""
    return _watch_p.bind(x, weights, shape=weights.shape, kept=kept, warning=(function, obstacle))


def _lower(
    ctx: Any, x: Any, _weights: Any, *, shape: tuple[int, ...], kept: program.MeshAxes, warning: Any
) -> list[Any]:
    auto_axes = set(program.operand_mesh(ctx).auto_axes)

    def is_gathered(argument: program.Argument) -> bool:
        first, *others = argument.splits[-len(shape) :]
        return bool(auto_axes & ({*first} - {*kept} | {*program.mesh_axes(others)}))

    # The weights are among the program's arguments whose last axes have their shape. An optimiser's state has
    # that shape too and may be sharded further, so the warning needs every candidate to be gathered.
    candidates = [argument for argument in program.arguments(ctx) if argument.shape[-len(shape) :] == shape]
    if candidates and all(map(is_gathered, candidates)):
        warn_of_gather(*warning)
    return [x]


def _run_eagerly(x: jax.Array, weights: jax.Array, **params: Any) -> jax.Array:
    _lower_only.lower(x, weights, tuple(params.items()))
    return x


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> tuple[jax.Array, Any]:
    return _watch_p.bind(*primals, **params), tangents[0]


def _batch(operands: Sequence[jax.Array], dims: Sequence[int | None], **params: Any) -> tuple[jax.Array, Any]:
    return _watch_p.bind(*operands, **params), dims[0]


_watch_p = Primitive("jfa_watch_weights")
_lower_only = jax.jit(lambda x, weights, params: _watch_p.bind(x, weights, **dict(params)), static_argnums=2)
_watch_p.def_impl(_run_eagerly)
_watch_p.def_abstract_eval(lambda x, weights, **_: x)
mlir.register_lowering(_watch_p, _lower)
ad.primitive_jvps[_watch_p] = _jvp
batching.primitive_batchers[_watch_p] = _batch
