"""Two primitives that are closed under differentiation and transposition.

    product:        out[rows of g] = activation(alpha[g] · lhs[rows of g] @ rhs[g] + beta[g] · c + bias[g])
    outer product:  out[g] = alpha[g] · lhs[rows of g].T @ rhs[rows of g]

Both multiply in the dtype of `lhs`. Their tangents are sums of bilinear calls, one for each operand that is
differentiated, so a frozen operand costs nothing and derivatives of any order follow.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.interpreters import ad

from ..._core import Operator, result_like, vary_together
from . import cuda, portable
from .activations import ACTIVATIONS, Activation
from .groups import Groups, accumulator_dtype

_GROUP_AXES = {"group_sizes": ["group"], "group_offset": [], "alpha": ["group"]}


def _product_types(
    operands: dict[str, ShapedArray],
    *,
    activation: Activation,
    transpose_rhs: bool,
    out_dtype: jnp.dtype,
    keep_preactivation: bool,
    **_: Any,
) -> dict[str, ShapedArray]:
    columns = operands["rhs"].shape[-2 if transpose_rhs else -1]
    widths = {"out": columns // 2 if activation == "swiglu" else columns}
    if keep_preactivation:
        widths["preactivation"] = columns
    return {name: result_like(operands["lhs"], 1, [width], out_dtype) for name, width in widths.items()}


def _outer_product_types(
    operands: dict[str, ShapedArray], *, num_groups: int, out_dtype: jnp.dtype, **_: Any
) -> dict[str, ShapedArray]:
    lhs, rhs = operands["lhs"], operands["rhs"]
    return {"out": result_like(lhs, 2, [num_groups, lhs.shape[-1], rhs.shape[-1]], out_dtype)}


PRODUCT = Operator(
    "grouped_product",
    function="grouped_matmul",
    whole_axes={
        "lhs": ["row", "contracted"],
        "rhs": ["group", "second", "last"],
        "bias": ["group", "column"],
        "c": ["row", "column"],
        "beta": ["group"],
        **_GROUP_AXES,
    },
    result_types=_product_types,
    portable=portable.product,
    kernel=cuda.product,
    obstacle=cuda.obstacle,
    broadcastable={"rhs"},
    has_weights=True,
)

OUTER_PRODUCT = Operator(
    "grouped_outer_product",
    function="grouped_matmul",
    whole_axes={"lhs": ["row", "column"], "rhs": ["row", "column"], **_GROUP_AXES},
    result_types=_outer_product_types,
    portable=portable.outer_product,
    kernel=cuda.outer_product,
    obstacle=cuda.obstacle,
    has_weights=True,
)


class _Bilinear:
    """Both products with no epilogue but `alpha`, on the groups and with the settings of one call."""

    def __init__(self, operands: dict[str, Any], num_groups: int, params: dict[str, Any]) -> None:
        self.groups = Groups(operands["group_sizes"], operands.get("group_offset"), num_groups)
        self._settings = {name: params[name] for name in ("implementation", "precision")}

    def _bind(self, operator: Operator, operands: dict[str, Any], **params: Any) -> jax.Array:
        operands |= {"group_sizes": self.groups.sizes, "group_offset": self.groups.offset}
        present = {name: x for name, x in operands.items() if x is not None}
        operands = dict(zip(present, vary_together(list(present.values())), strict=True))
        return operator(operands, **self._settings, **params)["out"]

    def product(
        self, lhs: jax.Array, rhs: jax.Array, alpha: jax.Array | None, dtype: jnp.dtype, transpose: bool
    ) -> jax.Array:
        epilogue = {"activation": None, "keep_preactivation": False, "out_dtype": dtype}
        return self._bind(
            PRODUCT, {"lhs": lhs, "rhs": rhs, "alpha": alpha}, transpose_rhs=transpose, **epilogue
        )

    def outer_product(
        self, lhs: jax.Array, rhs: jax.Array, alpha: jax.Array | None, dtype: jnp.dtype
    ) -> jax.Array:
        operands = {"lhs": lhs, "rhs": rhs, "alpha": alpha}
        return self._bind(OUTER_PRODUCT, operands, num_groups=self.groups.num_groups, out_dtype=dtype)

    def summed_outer_product(
        self, lhs: jax.Array, rhs: jax.Array, alpha: jax.Array | None, dtype: jnp.dtype, axes: Sequence[int]
    ) -> jax.Array:
        """`outer_product`, summed over the batch `axes`: the gradient of weights that those axes share."""
        if not axes:
            return self.outer_product(lhs, rhs, alpha, dtype)
        wide, rows, count = accumulator_dtype(lhs.dtype), lhs.shape[-2], self.groups.num_groups
        if any(jax.typeof(lhs).sharding.spec):  # Merging the examples would gather them.
            return self.outer_product(lhs, rhs, alpha, wide).sum(axes, keepdims=True).astype(dtype)

        # Sorts the rows of all the examples by group, so that no example needs a gradient of its own.
        def merge(x: jax.Array) -> jax.Array:
            kept = [1 if axis in axes else size for axis, size in enumerate(x.shape[:-2])]
            merged_rows = math.prod(x.shape[axis] for axis in axes) * rows
            x = jnp.moveaxis(x, axes, range(x.ndim - 2 - len(axes), x.ndim - 2))
            return x.reshape(*kept, merged_rows, x.shape[-1])

        if alpha is not None:
            rhs = (self.groups.spread(alpha, rows) * rhs.astype(wide)).astype(rhs.dtype)
        # Negative keys put the rows of no group, whose key is 0, last.
        order = jnp.argsort(merge(self.groups.spread(jnp.arange(-count, 0, dtype="int32"), rows)), axis=-2)
        lhs, rhs = (jnp.take_along_axis(merge(x), order, axis=-2) for x in (lhs, rhs))
        starts, ends = self.groups.bounds(rows)
        sizes = (ends - starts).sum(axes, dtype="int32", keepdims=True)
        merged = _Bilinear({"group_sizes": sizes}, count, self._settings)
        return merged.outer_product(lhs, rhs, None, dtype)


def _nonzero(names: Sequence[str], tangents: Sequence[Any]) -> dict[str, jax.Array]:
    return {name: t for name, t in zip(names, tangents, strict=True) if type(t) is not ad.Zero}


def _activation_tangent(activation: Activation, z: jax.Array, dz: jax.Array) -> jax.Array:
    wide = accumulator_dtype(z.dtype)
    return jax.jvp(ACTIVATIONS[activation], (z.astype(wide),), (dz.astype(wide),))[1].astype(z.dtype)


def _product_jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[Any],
    *,
    names: tuple[str, ...],
    **params: Any,
) -> tuple[list[jax.Array], list[jax.Array]]:
    x, d = dict(zip(names, primals, strict=True)), _nonzero(names, tangents)
    lhs, rhs, alpha = x["lhs"], x["rhs"], x.get("alpha")
    activation, dtype, transpose = params["activation"], params["out_dtype"], params["transpose_rhs"]
    rows, wide = lhs.shape[-2], accumulator_dtype(lhs.dtype)
    bilinear = _Bilinear(x, rhs.shape[-3], params)
    spread = functools.partial(bilinear.groups.spread, rows=rows)

    terms = []
    if "lhs" in d:
        terms.append(bilinear.product(d["lhs"], rhs, alpha, dtype, transpose))
    if "rhs" in d:
        terms.append(bilinear.product(lhs, d["rhs"], alpha, dtype, transpose))
    if "bias" in d:
        # A bias is the weight of a column of ones, so its gradient is one more outer product.
        ones = jnp.ones_like(lhs.sum(-1, keepdims=True))
        terms.append(bilinear.product(ones, d["bias"][..., None, :], None, dtype, False))
    scaled = []
    if "alpha" in d:
        scaled.append(spread(d["alpha"]) * bilinear.product(lhs, rhs, None, wide, transpose))
    if "c" in d:
        scaled.append(spread(x["beta"]) * d["c"].astype(wide))
    if "beta" in d:
        scaled.append(spread(d["beta"]) * x["c"].astype(wide))
    if scaled:
        in_a_group = spread(jnp.ones(rhs.shape[-3])) > 0
        terms.append(jnp.where(in_a_group, functools.reduce(jnp.add, scaled), 0).astype(dtype))
    dz = functools.reduce(jnp.add, terms)

    # ReLU's slope can be read off its output.
    keep = params["keep_preactivation"] or activation not in (None, "relu")
    keeping: dict[str, Any] = params | {"keep_preactivation": keep}
    results = PRODUCT(x, **keeping)
    z, d_out = results["preactivation" if keep else "out"], dz
    if activation:
        # The checkpoint makes `z` the only residual, in place of several float32 factors of the slope.
        d_out = jax.checkpoint(functools.partial(_activation_tangent, activation), prevent_cse=False)(z, dz)
    return ([results["out"], z], [d_out, dz]) if params["keep_preactivation"] else ([results["out"]], [d_out])


def _outer_product_jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[Any],
    *,
    names: tuple[str, ...],
    num_groups: int,
    out_dtype: jnp.dtype,
    **params: Any,
) -> tuple[list[jax.Array], list[jax.Array]]:
    x, d = dict(zip(names, primals, strict=True)), _nonzero(names, tangents)
    lhs, rhs, alpha = x["lhs"], x["rhs"], x.get("alpha")
    outer_product = _Bilinear(x, num_groups, params).outer_product
    terms = []
    if "lhs" in d:
        terms.append(outer_product(d["lhs"], rhs, alpha, out_dtype))
    if "rhs" in d:
        terms.append(outer_product(lhs, d["rhs"], alpha, out_dtype))
    if "alpha" in d:
        unscaled = outer_product(lhs, rhs, None, d["alpha"].dtype)
        terms.append((d["alpha"][..., None, None] * unscaled).astype(out_dtype))
    return [outer_product(lhs, rhs, alpha, out_dtype)], [functools.reduce(jnp.add, terms)]


def _linear_operand(operands: dict[str, Any], activation: Activation = None) -> str:
    linear = [name for name, x in operands.items() if ad.is_undefined_primal(x)]
    if linear not in (["lhs"], ["rhs"]) or activation or operands.keys() & {"bias", "c"}:
        raise NotImplementedError(
            f"grouped_matmul cannot be transposed in {' and '.join(linear)} here; expected lhs or rhs alone, "
            "with no bias, c or activation. jax.vjp serves every case."
        )
    return linear[0]


def _product_transpose(
    cotangents: Sequence[Any],
    *operands: Any,
    names: tuple[str, ...],
    activation: Activation,
    transpose_rhs: bool,
    **params: Any,
) -> list[jax.Array | None]:
    x = dict(zip(names, operands, strict=True))
    linear = _linear_operand(x, activation)
    lhs, rhs, alpha = x["lhs"], x["rhs"], x.get("alpha")
    cotangent = ad.instantiate_zeros(cotangents[0])
    if linear == "lhs":
        bilinear, dtype = _Bilinear(x, rhs.shape[-3], params), lhs.aval.dtype
        result = bilinear.product(cotangent.astype(dtype), rhs, alpha, dtype, not transpose_rhs)
    else:
        bilinear, cotangent = _Bilinear(x, rhs.aval.shape[-3], params), cotangent.astype(lhs.dtype)
        shared = [axis for axis, size in enumerate(lhs.shape[:-2]) if size != rhs.aval.shape[axis]]
        left, right = (cotangent, lhs) if transpose_rhs else (lhs, cotangent)
        result = bilinear.summed_outer_product(left, right, alpha, rhs.aval.dtype, shared)
        if jax.typeof(result).sharding.spec != rhs.aval.sharding.spec:  # An operand from outside the mesh.
            result = jax.sharding.reshard(result, rhs.aval.sharding.spec)
    return [result if name == linear else None for name in names]


def _outer_product_transpose(
    cotangents: Sequence[Any],
    *operands: Any,
    names: tuple[str, ...],
    num_groups: int,
    **params: Any,
) -> list[jax.Array | None]:
    x = dict(zip(names, operands, strict=True))
    linear = _linear_operand(x)
    known = x["rhs" if linear == "lhs" else "lhs"]
    weights = ad.instantiate_zeros(cotangents[0])
    bilinear = _Bilinear(x, num_groups, params)
    result = bilinear.product(known, weights, x.get("alpha"), known.dtype, linear == "lhs")
    return [result if name == linear else None for name in names]


ad.primitive_jvps[PRODUCT.primitive] = _product_jvp
ad.primitive_jvps[OUTER_PRODUCT.primitive] = _outer_product_jvp
ad.primitive_transposes[PRODUCT.primitive] = _product_transpose
ad.primitive_transposes[OUTER_PRODUCT.primitive] = _outer_product_transpose
