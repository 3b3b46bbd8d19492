"""The attention primitives and the rules that differentiate them.

`attend` runs the forward primitive. Its JVP is the tangent primitive, whose transpose is the backward one, so
reverse mode calls two handlers and never lowers the tangent.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.core import ShapedArray
from jax.interpreters import ad

from ... import _core
from . import cuda, portable, softmax
from .problem import Arrays, Options, accumulator_dtype, bias_gradient_shape
from .tiles import GPU_BLOCK_SIZE

DIFFERENTIABLE = ("query", "key", "value", "bias", "scales", "sinks")

Types = Mapping[str, ShapedArray]


def _types(*per_row: str) -> Callable[..., Types]:
    """The types of `out` and of results that have one number for each row."""

    def types(arrays: Types, **_: Any) -> Types:
        query = arrays["query"]
        row = _core.result_like(query, 1, dtype=accumulator_dtype(query.dtype))
        return {"out": _core.result_like(query, 1, arrays["value"].shape[-1:]), **dict.fromkeys(per_row, row)}

    return types


def _backward_types(arrays: Any, *, options: Options, bias_summed_axes: tuple[int, ...] | None) -> Types:
    types = {f"d_{name}": _core.result_like(arrays[name], 0) for name in ("query", "key", "value")}
    if bias_summed_axes is not None:
        query, shape = arrays["query"], bias_gradient_shape(arrays, bias_summed_axes)
        spec = [
            None if axis in bias_summed_axes else query.sharding.spec[axis] for axis in range(-len(shape), 0)
        ]
        types["d_bias"] = query.update(
            shape=shape,
            dtype=accumulator_dtype(query.dtype),
            sharding=query.sharding.update(spec=jax.P(*spec)),
        )
    return types


_ROWS = ("query group", "sequence")
_WHOLE_AXES = {
    **dict.fromkeys(("query", "out", "d_out"), (*_ROWS, "feature")),
    **dict.fromkeys(("key", "value"), ("sequence", "feature")),
    **dict.fromkeys(("row_max", "row_sum", "d_lse", "dropout_rows"), _ROWS),
    **dict.fromkeys(("bias", "mask"), (*_ROWS, "key sequence")),
    **dict.fromkeys(("query_segments", "key_segments", "dropout_columns"), ("sequence",)),
    **dict.fromkeys(("alibi_slopes", "sinks"), ("query group",)),
    **dict.fromkeys(("bounds", "scales"), ()),
}
_operator = functools.partial(
    _core.Operator,
    function="dot_product_attention",
    whole_axes=_WHOLE_AXES | {f"tangent_{name}": _WHOLE_AXES[name] for name in DIFFERENTIABLE},
    broadcastable={"bias", "tangent_bias", "mask"},
)

forward = _operator(
    "jfa_attention_forward",
    result_types=_types("row_max", "row_sum"),
    portable=portable.forward,
    portable_on_cuda=functools.partial(portable.forward, block_size=GPU_BLOCK_SIZE),
    kernel=cuda.forward,
    obstacle=functools.partial(cuda.obstacle, "forward"),
)
backward = _operator(
    "jfa_attention_backward",
    result_types=_backward_types,
    portable=portable.backward,
    portable_on_cuda=functools.partial(portable.backward, block_size=GPU_BLOCK_SIZE),
    kernel=cuda.backward,
    obstacle=functools.partial(cuda.obstacle, "backward"),
)
# Makes out and lse from the forward pass's results, and gives them a derivative. Not a custom_jvp, whose rule
# JAX drops when it splits a scan under a second derivative, leaving a silent zero.
_with_derivative = _operator(
    "jfa_attention_with_derivative",
    result_types=_types("lse"),
    portable=portable.out_and_lse,
    kernel=portable.out_and_lse,
    obstacle=lambda *_, **__: None,
)
_tangent = _operator(
    "jfa_attention_tangent",
    result_types=_types("lse"),
    portable=portable.tangent,
    kernel=portable.tangent,  # never chosen
    obstacle=lambda *_, **__: _core.Obstacle(
        "forward-mode differentiation has no kernel", "Use reverse mode (jax.grad, jax.vjp, jax.jacrev)"
    ),
)


def name_for_remat(results: Arrays) -> Arrays:
    """A remat policy that saves this name keeps all the results, and so needs no second forward call."""
    return {name: checkpoint_name(x, "flash_attention") for name, x in results.items()}


def attend(arrays: Arrays, options: Options, implementation: _core.Implementation, with_lse: bool) -> Arrays:
    """Differentiable `out`, and `lse` if asked: -inf for a row with no visible key."""
    arrays = _core.vary_together(arrays)
    params: dict[str, Any] = {"implementation": implementation, "options": options}
    rows = name_for_remat(forward(jax.lax.stop_gradient(arrays), **params))
    results = _with_derivative({**arrays, **rows}, **params)
    if not with_lse:
        return {"out": results["out"]}
    # This also drops such a row's cotangent, which may be NaN, as when two of them were merged.
    return results | {"lse": jnp.where(rows["row_sum"] == 0, -jnp.inf, results["lse"])}


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, names: tuple[str, ...], **params: Any
) -> tuple[list[jax.Array], list[Any]]:
    arrays = dict(zip(names, primals, strict=True))
    # Returning the results bare would hand an enclosing derivative a silent zero.
    results = list(_with_derivative(arrays, **params).values())
    moved = {
        f"tangent_{name}": tangent
        for name, tangent in zip(names, tangents, strict=True)
        if name in DIFFERENTIABLE and not isinstance(tangent, ad.Zero)
    }
    if not moved:
        return results, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]
    return results, list(_tangent(arrays | moved, **params).values())


ad.primitive_jvps[_with_derivative.primitive] = _jvp


def _transpose(
    cotangents: Sequence[Any],
    *operands: Any,
    names: tuple[str, ...],
    implementation: _core.Implementation,
    options: Options,
) -> list[jax.Array | None]:
    named = dict(zip(names, operands, strict=True))
    wanted = {name.removeprefix("tangent_"): x.aval for name, x in named.items() if ad.is_undefined_primal(x)}
    arrays = {name: x for name, x in named.items() if not name.startswith("tangent_")}
    d_out, d_lse = cotangents
    arrays["d_out"] = ad.instantiate_zeros(d_out)
    if not isinstance(d_lse, ad.Zero):
        arrays["d_lse"] = d_lse
    found = gradients(arrays, wanted, options, implementation)
    return [
        found[name.removeprefix("tangent_")].astype(x.aval.dtype) if ad.is_undefined_primal(x) else None
        for name, x in named.items()
    ]


ad.primitive_transposes[_tangent.primitive] = _transpose


def gradients(
    arrays: Arrays, wanted: Types, options: Options, implementation: _core.Implementation
) -> Arrays:
    """By array name: those of query, key and value, and of any other in `wanted`. Some are in float32."""
    summed_axes = None
    if "bias" in wanted:
        shape = wanted["bias"].shape
        summed_axes = tuple(axis for axis in range(-len(shape), 0) if shape[axis] == 1)
    results = backward(
        {name: x for name, x in arrays.items() if name != "sinks"},  # max and sum hold them
        implementation=implementation,
        options=options,
        bias_summed_axes=summed_axes,
    )
    found = {name.removeprefix("d_"): x for name, x in results.items()}

    dtype = arrays["row_sum"].dtype
    if "scales" in arrays:
        unscaled = found["query"].astype(dtype) / options.scale
        found["query"] = arrays["scales"][..., None, None, None] * unscaled
        if "scales" in wanted:
            terms = jnp.where(
                unscaled == 0, 0, arrays["query"].astype(dtype) * unscaled
            )  # padding may hold NaN
            found["scales"] = terms.sum((-3, -2, -1))
    if "sinks" in wanted:
        found["sinks"] = sinks_gradient(arrays)
    return found


def sinks_gradient(arrays: Arrays) -> jax.Array:
    out, d_out = (arrays[name].astype(arrays["row_sum"].dtype) for name in ("out", "d_out"))
    mean = jnp.where(out == 0, 0, out * d_out).sum(-1)
    share = softmax.probabilities(arrays["sinks"][..., None], arrays["row_max"], arrays["row_sum"])
    return (share * (arrays.get("d_lse", 0) - mean)).sum(-1)


def _refuse_second_derivative(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError(
        "dot_product_attention has first derivatives only, in either mode. For higher ones, use "
        "jax.nn.dot_product_attention, which keeps all the logits."
    )


for _each in (forward, backward, _tangent):
    ad.primitive_jvps[_each.primitive] = _refuse_second_derivative
