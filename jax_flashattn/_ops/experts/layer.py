"""The layer's two products, and a gradient rule that keeps only x and the pre-activation z.

For a row with routing weight s, there are two ways to compute the same output:

    fused:    a = activation(x W1 + b1) in the epilogue,    out = Σ s · (a W2 + b2)
    unfused:  z = x W1 + b1,                                out = Σ (s · activation(z)) W2 + Σ s · b2

The fused form takes fewer passes over memory. But the gradient of its s needs every row of a W2, whereas the
unfused form gets that from z. So the fused form has the tangent of the unfused one. Each half of that is
checkpointed: the backward pass gathers x and activates z again, and repeats no product. The tangent is made
of differentiable parts, so both modes and all orders follow, and a frozen operand has no term.

`_fused_gradients` is a faster form of its transpose, with the activation's derivative in an epilogue.

With `quantization` the same rules run on 8-bit products. A quantised operand has its scales beside it, as
<name>_scale. With quantised x, or such weights alone, the fused form is differentiated as it stands.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from ..._core import Arrays, Implementation, Operator, vary_together
from ..._core.autodiff import Types
from ..._core.precision import accumulator_dtype, as_precision
from ..._core.tuning import Tuning
from ..._core.tuning import current as current_tuning
from ..grouped_gemm.activations import ACTIVATIONS, FUSED, Activation
from ..grouped_gemm.fused import ACTIVATION_GRADIENT, GATHERED_PRODUCT, GATHERED_WGRAD
from ..grouped_gemm.operands import Quantization, dtype_of, factor
from ..grouped_gemm.primitives import PRODUCT, WGRAD
from . import float8
from .rules import with_derivative_of, with_transpose
from .sorting import Sorting

ExpertActivation = Activation | Callable[[jax.Array], jax.Array]

# Gathering slows a product by a share of its time. A sorted copy costs the same for any number of columns.
_MOST_COLUMNS_TO_GATHER = 2048  # On an H100 the two tie here.
_LEAST_ROWS_TO_GATHER = 256  # For each expert. The copy of fewer rows is small beside the weights.


@dataclasses.dataclass(frozen=True)
class _Settings:
    """What is static in a call. The gradient rule may be traced after the caller's contexts have ended."""

    activation: ExpertActivation
    implementation: Implementation
    precision: Any
    tuning: Tuning | None
    quantization: Quantization

    def call(
        self, operator: Operator, sorting: Sorting, operands: Mapping[str, Any], **params: Any
    ) -> Arrays:
        return operator(
            vary_together({**operands, "group_sizes": sorting.group_sizes}),
            implementation=self.implementation,
            precision=self.precision,
            tuning=self.tuning,
            **({"quantization": self.quantization} if self.quantization else {}),
            **params,
        )

    def product(self, sorting: Sorting, operands: Mapping[str, Any], **params: Any) -> Arrays:
        operator = GATHERED_PRODUCT if "lhs_rows" in operands else PRODUCT
        params = {"activation": None, "keep_preactivation": False, "transpose_rhs": False} | params
        return self.call(operator, sorting, operands, out_dtype=dtype_of(operands, "lhs"), **params)

    def wgrad(self, sorting: Sorting, operands: Arrays, dtype: jnp.dtype) -> jax.Array:
        operator = GATHERED_WGRAD if operands.keys() & {"lhs_rows", "rhs_rows"} else WGRAD
        return self.call(operator, sorting, operands, num_groups=len(sorting.group_sizes), out_dtype=dtype)[
            "out"
        ]


def apply(
    operands: Arrays,
    experts: jax.Array,
    activation: ExpertActivation,
    implementation: Implementation,
    capacity: int | None = None,
    quantization: Quantization = None,
) -> jax.Array:
    """`expert_mlp` on checked operands by name, after `localize`. `capacity` is as for `Sorting.of`."""
    settings = _Settings(activation, implementation, as_precision(), current_tuning.value, quantization)
    operands, experts = vary_together((dict(operands), experts))
    if 0 in (*experts.shape, *operands["up"].shape[:2]):
        return jnp.zeros_like(operands["x"], dtype_of(operands, "x"))
    run = _run if callable(activation) else _run_jitted  # A function may be a new object at every call.
    return run(settings, capacity, operands, experts)


def _run(settings: _Settings, capacity: int | None, operands: Arrays, experts: jax.Array) -> jax.Array:
    sorting = Sorting.of(experts, len(operands["up"]), capacity, settings.implementation)
    if settings.activation in FUSED:
        has_8_bit_weights = operands.keys() & {"up_scale", "down_scale"}
        if "x_scale" in operands or (has_8_bit_weights and not settings.quantization):
            return _both_products(settings, sorting, operands)
        return _fused(settings, sorting, operands)
    z = _first_half(settings, sorting, operands)
    return _second_half(settings, sorting, {**operands, "z": z})


_run_jitted = jax.jit(_run, static_argnums=(0, 1))


def activate(activation: ExpertActivation, z: jax.Array) -> jax.Array:
    """The activation of each row of `z`, in at least float32."""
    wide = accumulator_dtype(z.dtype)
    function = jax.vmap(activation) if callable(activation) else ACTIVATIONS[activation]
    return function(z.astype(wide)).astype(wide)


def _checkpointed(half: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Makes the backward pass of `half` start from those of its operands that it reads."""
    return lambda settings, *arrays: jax.checkpoint(functools.partial(half, settings))(*arrays)


def _weights(operands: Arrays, name: str) -> dict[str, Any]:
    """The weights of that name and their bias, as a product's operands."""
    return {**factor(operands, name), "bias": operands.get(f"{name}_bias")}


@_checkpointed
def _first_half(settings: _Settings, sorting: Sorting, operands: Arrays) -> jax.Array:
    rows = jax.tree.map(sorting.dispatch, factor(operands, "x", "lhs"))
    return settings.product(sorting, rows | _weights(operands, "up"))["out"]


@_checkpointed
def _second_half(settings: _Settings, sorting: Sorting, operands: Arrays) -> jax.Array:
    z, weights = operands["z"], operands["weights"]
    hidden = activate(settings.activation, z) * sorting.sort_weights(weights)
    rows = settings.product(sorting, {"lhs": hidden.astype(z.dtype), **factor(operands, "down")})["out"]
    out = sorting.add_up(rows)
    if "down_bias" in operands:
        out += _weighted_biases(settings, sorting.experts, weights, operands["down_bias"].astype(z.dtype))
    return out


def _weighted_biases(
    settings: _Settings, experts: jax.Array, weights: jax.Array, bias: jax.Array
) -> jax.Array:
    """Σ s · b2 as a dense product, [T, E] by [E, D], which takes no pass over the R rows."""
    is_chosen = experts[..., None] == jnp.arange(len(bias), dtype=experts.dtype)[None, None]
    shares = jnp.where(is_chosen, weights[..., None], 0).sum(1).astype(bias.dtype)
    bias = jnp.where(is_chosen.any((0, 1))[:, None], bias, 0)  # An unused one may hold anything.
    # The mask keeps a padding token's cotangent, which may be NaN, out of the biases' gradient.
    has_expert = (experts < len(bias)).any(1, keepdims=True)
    return jnp.where(has_expert, jnp.dot(shares, bias, precision=settings.precision), 0)


def _sorted_lhs(sorting: Sorting, x: jax.Array, columns: int) -> dict[str, jax.Array]:
    """`x`, [T, D], as the sorted lhs of products that multiply it by this many columns in all."""
    rows, experts = sorting.choices.shape[0], len(sorting.group_sizes)
    is_known = not any(map(jax.export.is_symbolic_dim, (rows, experts, columns)))
    if is_known and rows >= _LEAST_ROWS_TO_GATHER * experts and columns <= _MOST_COLUMNS_TO_GATHER:
        return {"lhs": x, "lhs_rows": sorting._tokens[:, 0]}
    return {"lhs": sorting.dispatch(x)}


def _hidden(settings: _Settings, keep_preactivation: bool, sorting: Sorting, operands: Arrays) -> Arrays:
    """The results of the first product, with the activation in its epilogue."""
    product = functools.partial(
        settings.product, activation=settings.activation, keep_preactivation=keep_preactivation
    )

    def plain(sorting: Sorting, x: Arrays, up: Arrays) -> Arrays:
        return product(sorting, {**jax.tree.map(sorting.dispatch, x), **up})

    def fast(sorting: Sorting, x: Arrays, up: Arrays) -> Arrays:
        if "lhs_scale" in x or "rhs_scale" in up:
            return plain(sorting, x, up)
        return product(sorting, {**_sorted_lhs(sorting, x["lhs"], up["rhs"].shape[-1]), **up})

    return with_derivative_of(plain, fast)(sorting, factor(operands, "x", "lhs"), _weights(operands, "up"))


def _output(settings: _Settings, sorting: Sorting, operands: Arrays, hidden: jax.Array) -> jax.Array:
    factors = {"lhs": hidden, **_weights(operands, "down")}
    return sorting.combine(settings.product(sorting, factors)["out"], operands["weights"])


def _both_products(settings: _Settings, sorting: Sorting, operands: Arrays) -> jax.Array:
    return _output(settings, sorting, operands, _hidden(settings, False, sorting, operands)["out"])


def _in_8_bits(
    settings: _Settings, keep: bool, sorting: Sorting, operands: Arrays
) -> tuple[jax.Array, Arrays]:
    """The output, and the other results of `float8.FORWARD`."""
    arrays = {name: x for name, x in operands.items() if name != "weights"} | {
        "tokens": sorting._tokens[:, 0]
    }
    found = dict(settings.call(float8.FORWARD, sorting, arrays, activation=settings.activation, keep=keep))
    return sorting.combine(found.pop("rows"), operands["weights"]), found


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fused(settings: _Settings, sorting: Sorting, operands: Arrays) -> jax.Array:
    if settings.quantization:
        return _in_8_bits(settings, False, sorting, operands)[0]
    return _both_products(settings, sorting, operands)


def _output_and_kept(settings: _Settings, sorting: Sorting, operands: Arrays) -> tuple[jax.Array, Arrays]:
    """The backward pass needs z, and the weights that were quantised here, as cast_<name>."""
    if settings.quantization:
        out, found = _in_8_bits(settings, True, sorting, operands)
        return out, {"z" if name == "preactivation" else f"cast_{name}": x for name, x in found.items()}
    # ReLU's output can stand for z, since it has the same activation and slope.
    keep = settings.activation not in (None, "relu")
    hidden = _hidden(settings, keep, sorting, operands)
    return _output(settings, sorting, operands, hidden["out"]), {
        "z": hidden["preactivation" if keep else "out"]
    }


@functools.partial(_fused.defjvp, symbolic_zeros=True)
def _fused_jvp(settings: _Settings, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    sorting, operands = primals
    out, kept = _output_and_kept(settings, sorting, operands)
    moving = {name: x for name, x in tangents[1].items() if not isinstance(x, SymbolicZero)}
    rules = functools.partial(_tangent, settings), functools.partial(_gradients, settings)
    return out, with_transpose(*rules, operands["x"], (sorting, {**operands, **kept}), moving)


def _tangent(settings: _Settings, kept: tuple[Sorting, Arrays], moving: Arrays) -> jax.Array:
    """The tangent of the unfused form, from those of the operands in `moving`."""
    (sorting, operands), moving = kept, dict(moving)

    def through(half: Callable[..., jax.Array], *names: str) -> jax.Array:
        own = {name: moving[name] for name in names if name in moving}
        at = {name: operands[name] for name in own}
        return jax.jvp(lambda at: half(settings, sorting, operands | at), (at,), (own,))[1]

    if moving.keys() & {"x", "up", "up_bias"}:
        moving["z"] = through(_first_half, "x", "up", "up_bias")
    return through(_second_half, "z", "weights", "down", "down_bias")


def _gradients(settings: _Settings, kept: tuple[Sorting, Arrays], d_out: jax.Array, wanted: Types) -> Arrays:
    """The transpose of `_tangent`."""

    def plain(kept: tuple[Sorting, Arrays], d_out: jax.Array) -> Arrays:
        at = {name: kept[1][name] for name in wanted}
        return jax.vjp(functools.partial(_tangent, settings, kept), at)[1](d_out)[0]

    def fused(kept: tuple[Sorting, Arrays], d_out: jax.Array) -> Arrays:
        return _fused_gradients(settings, *kept, d_out, wanted)

    needs_dgrad = wanted.keys() - {"down", "down_bias"}
    has_fused_form = not settings.quantization or float8.has_gradients(
        settings.activation, kept[1]["down"].shape[1]
    )
    return (with_derivative_of(plain, fused) if needs_dgrad and has_fused_form else plain)(kept, d_out)


def _fused_gradients(
    settings: _Settings, sorting: Sorting, operands: Arrays, d_out: jax.Array, wanted: Types
) -> Arrays:
    # Or XLA would keep the forward pass's sorted copy of x, where there is one, instead of making another.
    x, d_out = jax.lax.optimization_barrier((operands["x"], d_out))
    weights = operands["weights"]
    row_weights, unsort = jax.vjp(lambda weights: sorting.sort_weights(weights)[:, 0], weights)
    arrays = {"x": x, "d_out": d_out, "preactivation": operands["z"], "row_weights": row_weights}
    for name in ("up", "down"):
        arrays |= factor(operands, f"cast_{name}", name) or factor(operands, name, name)
    uses = {"rows": "x", "up": "up", "down": "down", "preactivation": "up_bias"}
    needed = {
        name: wanted[use].dtype if name == use else x.dtype for name, use in uses.items() if use in wanted
    }
    if settings.quantization:
        arrays["tokens"] = sorting._tokens[:, 0]
        back = settings.call(
            float8.GRADIENTS, sorting, arrays, activation=settings.activation, wanted=tuple(needed.items())
        )
    else:
        back = _backward_products(settings, sorting, arrays, needed)

    found = {name: back[f"d_{name}"] for name in ("up", "down") if name in wanted}
    found["weights"] = unsort(back["d_row_weights"])[0]
    if "up_bias" in wanted:  # A bias is the weight of a column of ones.
        d_z, exact = back["d_preactivation"], dataclasses.replace(settings, quantization=None)
        factors = {"lhs": jnp.ones_like(d_z[:, :1]), "rhs": d_z}
        found["up_bias"] = exact.wgrad(sorting, factors, accumulator_dtype(x.dtype))[:, 0]
    if "x" in wanted:
        found["x"] = sorting.add_up(back["d_rows"])
    if "down_bias" in operands:
        biases = functools.partial(_weighted_biases, settings, sorting.experts)
        _, pull_back = jax.vjp(biases, weights, operands["down_bias"].astype(x.dtype))
        through_biases, found["down_bias"] = pull_back(d_out)
        found["weights"] += through_biases
    return {name: found[name].astype(aval.dtype) for name, aval in wanted.items()}


def _backward_products(
    settings: _Settings, sorting: Sorting, arrays: Arrays, wanted: Collection[str]
) -> Arrays:
    """What `float8.GRADIENTS` computes, in the operands' own precision."""
    x, up, down = arrays["x"], arrays["up"], arrays["down"]
    d_y = _sorted_lhs(sorting, arrays["d_out"], 2 * down.shape[1])  # Two products read them.
    factors = {**d_y, "rhs": down, **{name: arrays[name] for name in ("preactivation", "row_weights")}}
    params = {"activation": settings.activation, "keep_out": "down" in wanted}
    found = dict(settings.call(ACTIVATION_GRADIENT, sorting, factors, **params))
    d_z = found["d_preactivation"]
    if "down" in wanted:
        as_rhs = {name.replace("lhs", "rhs"): array for name, array in d_y.items()}
        found["d_down"] = settings.wgrad(sorting, {"lhs": found["out"], **as_rhs}, x.dtype)
    if "up" in wanted:
        found["d_up"] = settings.wgrad(sorting, {**_sorted_lhs(sorting, x, up.shape[2]), "rhs": d_z}, x.dtype)
    if "rows" in wanted:
        found["d_rows"] = settings.product(sorting, {"lhs": d_z, "rhs": up}, transpose_rhs=True)["out"]
    return found
