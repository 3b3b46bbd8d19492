"""Two primitives that are closed under differentiation and transposition.

    product:  out[rows of g] = activation(alpha[g] · lhs[rows of g] @ rhs[g] + beta[g] · c + bias[g])
    wgrad:    out[g] = alpha[g] · lhs[rows of g].T @ rhs[rows of g]

The gradient of the weights is a wgrad. That of the rows, dgrad, is a product with `transpose_rhs` flipped.
Both primitives multiply in the dtype of `lhs`. Their tangents are sums of bilinear calls, one for each
operand that is differentiated, so a frozen operand costs nothing and derivatives of any order follow.

With `quantization`, a call rounds its own operands to 8 bits, and so do the calls of its gradient rule. That
makes each cast count as the identity. An operand that comes quantised, with its scales, is a constant.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from ..._core import Arrays, Operator, autodiff, result_like, vary_together
from ..._core.autodiff import Types
from ..._core.precision import accumulator_dtype
from . import cuda, portable, samples, scaled
from .activations import ACTIVATIONS, GATED, Activation
from .groups import Groups
from .operands import OPERANDS, WGRAD_OPERANDS, dequantized, dtype_of, factor

# The params that say what one call computes. The calls of a gradient rule inherit all the others.
_OWN_PARAMS = ("activation", "transpose_rhs", "out_dtype", "keep_preactivation", "num_groups")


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
    widths = {"out": columns // 2 if activation in GATED else columns}
    if keep_preactivation:
        widths["preactivation"] = columns
    return {name: result_like(operands["lhs"], 1, [width], out_dtype) for name, width in widths.items()}


def _wgrad_types(
    operands: dict[str, ShapedArray], *, num_groups: int, out_dtype: jnp.dtype, **_: Any
) -> dict[str, ShapedArray]:
    lhs, rhs = operands["lhs"], operands["rhs"]
    return {"out": result_like(lhs, 2, [num_groups, lhs.shape[-1], rhs.shape[-1]], out_dtype)}


def _product_is_empty(operands: Types, *, transpose_rhs: bool, **_: Any) -> bool:
    rhs = operands["rhs"]
    return 0 in (*operands["lhs"].shape[:-1], rhs.shape[-3], rhs.shape[-2 if transpose_rhs else -1])


def _wgrad_is_empty(operands: Types, *, num_groups: int, **_: Any) -> bool:
    return 0 in (*operands["lhs"].shape, operands["rhs"].shape[-1], num_groups)


PRODUCT = Operator(
    "grouped_product",
    function="grouped_matmul",
    table=OPERANDS,
    result_types=_product_types,
    portable=portable.product,
    kernel=scaled.product,
    obstacle=cuda.obstacle,
    is_empty=_product_is_empty,
    has_weights=True,
    samples=samples.even_and_skewed,
)

WGRAD = Operator(
    "grouped_wgrad",
    function="grouped_matmul",
    table=WGRAD_OPERANDS,
    result_types=_wgrad_types,
    portable=portable.wgrad,
    kernel=scaled.wgrad,
    obstacle=cuda.obstacle,
    is_empty=_wgrad_is_empty,
    has_weights=True,
    samples=samples.even_and_skewed,
)


class _Bilinear:
    """Both products with no epilogue but `alpha`, on the groups and with the settings of one call."""

    def __init__(self, operands: Arrays, num_groups: int, params: Mapping[str, Any]) -> None:
        self.groups = Groups(operands["group_sizes"], operands.get("group_offset"), num_groups)
        self._settings = {name: x for name, x in params.items() if name not in _OWN_PARAMS}

    def _bind(self, operator: Operator, operands: dict[str, Any], **params: Any) -> jax.Array:
        operands |= {"group_sizes": self.groups.sizes, "group_offset": self.groups.offset}
        present = {name: x for name, x in operands.items() if x is not None}
        operands = dict(zip(present, vary_together(list(present.values())), strict=True))
        return operator(operands, **self._settings, **params)["out"]

    def product(
        self, factors: Arrays, alpha: jax.Array | None, dtype: jnp.dtype, transpose: bool
    ) -> jax.Array:
        epilogue = {"activation": None, "keep_preactivation": False, "out_dtype": dtype}
        return self._bind(PRODUCT, {**factors, "alpha": alpha}, transpose_rhs=transpose, **epilogue)

    def wgrad(self, lhs: jax.Array, rhs: jax.Array, alpha: jax.Array | None, dtype: jnp.dtype) -> jax.Array:
        operands = {"lhs": lhs, "rhs": rhs, "alpha": alpha}
        return self._bind(WGRAD, operands, num_groups=self.groups.num_groups, out_dtype=dtype)

    def summed_wgrad(
        self, lhs: jax.Array, rhs: jax.Array, alpha: jax.Array | None, dtype: jnp.dtype, axes: Sequence[int]
    ) -> jax.Array:
        """`wgrad`, summed over the batch `axes`: the gradient of weights that those axes share."""
        if not axes:
            return self.wgrad(lhs, rhs, alpha, dtype)
        wide, rows, count = accumulator_dtype(lhs.dtype), lhs.shape[-2], self.groups.num_groups
        if any(jax.typeof(lhs).sharding.spec):  # Merging sharded examples, as below, would gather them.
            return self.wgrad(lhs, rhs, alpha, wide).sum(axes, keepdims=True).astype(dtype)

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
        return merged.wgrad(lhs, rhs, None, dtype)


def _check_every_tangent_has_a_term(tangents: Arrays, *with_a_term: str) -> None:
    if lacking := tangents.keys() - with_a_term:
        raise NotImplementedError(f"the grouped product's JVP has no term for {', '.join(sorted(lacking))}")


def _activation_tangent(activation: Activation, z: jax.Array, dz: jax.Array) -> jax.Array:
    wide = accumulator_dtype(z.dtype)
    return jax.jvp(ACTIVATIONS[activation], (z.astype(wide),), (dz.astype(wide),))[1].astype(z.dtype)


def _product_jvp(x: Arrays, d: Arrays, **params: Any) -> tuple[Arrays, Arrays]:
    _check_every_tangent_has_a_term(d, "lhs", "rhs", "bias", "alpha", "c", "beta")
    d = {name: tangent for name, tangent in d.items() if f"{name}_scale" not in x}
    if not d:
        results = PRODUCT(x, **params)
        return results, jax.tree.map(jnp.zeros_like, results)
    left, right, rhs, alpha = factor(x, "lhs", "lhs"), factor(x, "rhs"), x["rhs"], x.get("alpha")
    lhs = dequantized(left, "lhs", dtype_of(x, "lhs"))["lhs"]
    activation, dtype, transpose = params["activation"], params["out_dtype"], params["transpose_rhs"]
    rows, wide = lhs.shape[-2], accumulator_dtype(lhs.dtype)
    bilinear = _Bilinear(x, rhs.shape[-3], params)
    spread = functools.partial(bilinear.groups.spread, rows=rows)

    terms = []
    if "lhs" in d:
        terms.append(bilinear.product({"lhs": d["lhs"], **right}, alpha, dtype, transpose))
    if "rhs" in d:
        terms.append(bilinear.product({"lhs": lhs, "rhs": d["rhs"]}, alpha, dtype, transpose))
    if "bias" in d:
        # A bias is the weight of a column of ones, so its gradient is one more wgrad.
        ones = jnp.ones_like(lhs.sum(-1, keepdims=True))
        exact = _Bilinear(x, rhs.shape[-3], {name: x for name, x in params.items() if name != "quantization"})
        terms.append(exact.product({"lhs": ones, "rhs": d["bias"][..., None, :]}, None, dtype, False))
    by_row = []
    if "alpha" in d:
        by_row.append(spread(d["alpha"]) * bilinear.product(left | right, None, wide, transpose))
    if "c" in d:
        by_row.append(spread(x["beta"]) * d["c"].astype(wide))
    if "beta" in d:
        by_row.append(spread(d["beta"]) * x["c"].astype(wide))
    if by_row:
        in_a_group = spread(jnp.ones(rhs.shape[-3])) > 0
        terms.append(jnp.where(in_a_group, functools.reduce(jnp.add, by_row), 0).astype(dtype))
    dz = functools.reduce(jnp.add, terms)

    # ReLU's slope can be read off its output.
    keep = params["keep_preactivation"] or activation not in (None, "relu")
    keeping: dict[str, Any] = params | {"keep_preactivation": keep}
    results = PRODUCT(x, **keeping)
    z, d_out = results["preactivation" if keep else "out"], dz
    if activation:
        # The checkpoint makes `z` the only residual, in place of several float32 factors of the slope.
        d_out = jax.checkpoint(functools.partial(_activation_tangent, activation), prevent_cse=False)(z, dz)
    return results, {"out": d_out, "preactivation": dz}


def _wgrad_jvp(
    x: Arrays, d: Arrays, *, num_groups: int, out_dtype: jnp.dtype, **params: Any
) -> tuple[Arrays, Arrays]:
    _check_every_tangent_has_a_term(d, "lhs", "rhs", "alpha")
    lhs, rhs, alpha = x["lhs"], x["rhs"], x.get("alpha")
    wgrad = _Bilinear(x, num_groups, params).wgrad
    terms = []
    if "lhs" in d:
        terms.append(wgrad(d["lhs"], rhs, alpha, out_dtype))
    if "rhs" in d:
        terms.append(wgrad(lhs, d["rhs"], alpha, out_dtype))
    if "alpha" in d:
        unscaled = wgrad(lhs, rhs, None, d["alpha"].dtype)
        terms.append((d["alpha"][..., None, None] * unscaled).astype(out_dtype))
    return {"out": wgrad(lhs, rhs, alpha, out_dtype)}, {"out": functools.reduce(jnp.add, terms)}


def _linear_operand(known: Arrays, wanted: Types, activation: Activation = None) -> str:
    linear = list(wanted)
    if (
        linear not in (["lhs"], ["rhs"])
        or activation
        or known.keys() - {"d_out", "rhs_scale", *(row.name for row in WGRAD_OPERANDS.rows)}
    ):
        raise NotImplementedError(
            f"grouped_matmul cannot be transposed in {' and '.join(linear)} here; expected lhs or rhs alone, "
            "with no bias, c or activation. jax.vjp serves every case."
        )
    return linear[0]


def _product_transpose(
    x: Arrays, wanted: Types, *, activation: Activation, transpose_rhs: bool, **params: Any
) -> Arrays:
    alpha = x.get("alpha")
    if _linear_operand(x, wanted, activation) == "lhs":  # dgrad
        rhs, dtype = x["rhs"], wanted["lhs"].dtype
        bilinear = _Bilinear(x, rhs.shape[-3], params)
        factors = {"lhs": x["d_out"].astype(dtype), **factor(x, "rhs")}
        return {"lhs": bilinear.product(factors, alpha, dtype, not transpose_rhs)}
    lhs, weights = x["lhs"], wanted["rhs"]
    d_out = x["d_out"].astype(lhs.dtype)
    shared = [axis for axis, size in enumerate(lhs.shape[:-2]) if size != weights.shape[axis]]
    left, right = (d_out, lhs) if transpose_rhs else (lhs, d_out)
    result = _Bilinear(x, weights.shape[-3], params).summed_wgrad(left, right, alpha, weights.dtype, shared)
    if jax.typeof(result).sharding.spec != weights.sharding.spec:  # The weights came from outside the mesh.
        result = jax.sharding.reshard(result, weights.sharding.spec)
    return {"rhs": result}


def _wgrad_transpose(x: Arrays, wanted: Types, *, num_groups: int, **params: Any) -> Arrays:
    linear = _linear_operand(x, wanted)
    known = x["rhs" if linear == "lhs" else "lhs"]
    bilinear = _Bilinear(x, num_groups, params)
    factors = {"lhs": known, "rhs": x["d_out"]}
    return {linear: bilinear.product(factors, x.get("alpha"), known.dtype, linear == "lhs")}


autodiff.define_jvp(PRODUCT, _product_jvp)
autodiff.define_jvp(WGRAD, _wgrad_jvp)
autodiff.define_transpose(PRODUCT, _product_transpose)
autodiff.define_transpose(WGRAD, _wgrad_transpose)
