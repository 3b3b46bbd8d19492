"""A permutation of rows whose transpose is a gather too, where `rows[order]` would give a scatter-add."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .._core import vary_together


def permute_rows(rows: jax.Array, order: jax.Array, inverse: jax.Array) -> jax.Array:
    """`rows[order]`, for `rows` [..., R, D] and a permutation and its inverse, both [..., R]."""
    return _permute_p.bind(*vary_together((rows, order, inverse)))


def _gather(rows: jax.Array, order: jax.Array, _inverse: jax.Array) -> jax.Array:
    return jnp.take_along_axis(rows, order.astype("uint32")[..., None], axis=-2, mode="promise_in_bounds")


def _transpose(cotangent: Any, _rows: Any, order: jax.Array, inverse: jax.Array) -> list[jax.Array | None]:
    return [permute_rows(ad.instantiate_zeros(cotangent), inverse, order), None, None]


def _batch(
    axis: Any, operands: Sequence[jax.Array], dims: Sequence[int | None]
) -> tuple[jax.Array, int | None]:
    if all(dim is None for dim in dims):
        return permute_rows(*operands), None
    pairs = zip(operands, dims, strict=True)
    return permute_rows(
        *(batching.bdim_at_front(*pair, axis.size, axis.explicit_mesh_axis) for pair in pairs)
    ), 0


_permute_p = Primitive("permute_rows")
_permute_p.def_impl(_gather)
_permute_p.def_abstract_eval(lambda rows, order, inverse: rows)
mlir.register_lowering(_permute_p, mlir.lower_fun(_gather, multiple_results=False))
ad.defjvp(_permute_p, lambda tangent, rows, order, inverse: permute_rows(tangent, order, inverse), None, None)
ad.primitive_transposes[_permute_p] = _transpose
batching.fancy_primitive_batchers[_permute_p] = _batch
