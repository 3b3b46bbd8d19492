"""A gather of rows whose transpose is a gather too, where `rows[index]` would give a scatter-add."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ..._core import result_like, vary_together
from ..._core.precision import accumulator_dtype


def gather_sum(rows: jax.Array, sources: jax.Array, targets: jax.Array) -> jax.Array:
    """Row b of the result, [..., B, D], is the sum of the rows that `sources[b]` names.

    Args:
        rows: [..., A, D].
        sources: int[..., B, m]. If B · m exceeds A · n, the surplus entries are at least A, and add 0.
        targets: int[..., A, n], the same pairs seen from the other side: the results that each row goes to.
    """
    return _gather_sum_p.bind(*vary_together((rows, sources, targets)))


def _evaluate(rows: jax.Array, sources: jax.Array, targets: jax.Array) -> jax.Array:
    index = jax.lax.collapse(sources, -2).astype("uint32")[..., None]
    has_surplus = index.shape[-2] != targets.shape[-2] * targets.shape[-1]
    mode = "fill" if has_surplus else "promise_in_bounds"
    terms = jnp.take_along_axis(rows, index, axis=-2, mode=mode, fill_value=0)
    if sources.shape[-1] == 1:
        return terms
    terms = terms.reshape(*sources.shape, rows.shape[-1])
    return terms.astype(accumulator_dtype(rows.dtype)).sum(-2).astype(rows.dtype)


def _result_type(rows: ShapedArray, sources: ShapedArray, _targets: ShapedArray) -> ShapedArray:
    return result_like(rows, 2, [sources.shape[-2], rows.shape[-1]])


def _transpose(cotangent: Any, _rows: Any, sources: jax.Array, targets: jax.Array) -> list[jax.Array | None]:
    return [gather_sum(ad.instantiate_zeros(cotangent), targets, sources), None, None]


def _batch(
    axis: Any, operands: Sequence[jax.Array], dims: Sequence[int | None]
) -> tuple[jax.Array, int | None]:
    if all(dim is None for dim in dims):
        return gather_sum(*operands), None
    pairs = zip(operands, dims, strict=True)
    return gather_sum(*(batching.bdim_at_front(*x, axis.size, axis.explicit_mesh_axis) for x in pairs)), 0


_gather_sum_p = Primitive("jfa_gather_sum")
_gather_sum_p.def_impl(_evaluate)
_gather_sum_p.def_abstract_eval(_result_type)
mlir.register_lowering(_gather_sum_p, mlir.lower_fun(_evaluate, multiple_results=False))
ad.defjvp(_gather_sum_p, lambda tangent, _rows, *indices: gather_sum(tangent, *indices), None, None)
ad.primitive_transposes[_gather_sum_p] = _transpose
batching.fancy_primitive_batchers[_gather_sum_p] = _batch
