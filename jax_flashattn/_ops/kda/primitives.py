"""The KDA primitives and the rules that differentiate them.

The forward primitive's JVP is the tangent primitive, whose transpose is the backward one. So reverse mode
calls two handlers, and keeps nothing between them but the inputs.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.interpreters import ad

from ... import _core
from . import cuda, portable

Types = Mapping[str, ShapedArray]


def _forward_types(arrays: Types, **_: Any) -> Types:
    v = arrays["v"]
    return {
        "out": _core.result_like(v, 0),
        "final_state": _core.result_like(v, 2, (arrays["q"].shape[-1], v.shape[-1]), jnp.float32),
    }


def _backward_types(arrays: Types, **_: Any) -> Types:
    return {f"d_{name}": _core.result_like(x, 0) for name, x in portable.inputs_of(arrays).items()}


_WHOLE_AXES = {
    **dict.fromkeys(("q", "k", "v", "g", "d_out"), ("sequence", "feature")),
    **dict.fromkeys(("initial_state", "d_final_state"), ("key", "value")),
    "beta": ("sequence",),
}
_operator = functools.partial(
    _core.Operator,
    function="chunk_kda",
    whole_axes=_WHOLE_AXES | {f"tangent_{name}": _WHOLE_AXES[name] for name in portable.INPUTS},
)

forward = _operator(
    "jfa_kda_forward",
    result_types=_forward_types,
    portable=portable.forward,
    kernel=cuda.forward,
    obstacle=functools.partial(cuda.obstacle, "forward"),
)
_backward = _operator(
    "jfa_kda_backward",
    result_types=_backward_types,
    portable=portable.backward,
    kernel=cuda.backward,
    obstacle=functools.partial(cuda.obstacle, "backward"),
)
_tangent = _operator(
    "jfa_kda_tangent",
    result_types=_forward_types,
    portable=portable.tangent,
    kernel=portable.tangent,  # never chosen
    obstacle=lambda *_, **__: _core.Obstacle(
        "forward-mode differentiation has no kernel", "Use reverse mode (jax.grad, jax.vjp, jax.jacrev)"
    ),
)


def _identity(arrays: Any, **_: Any) -> Any:
    return arrays


# Only a primitive learns the platform, at lowering, and so can warn on a GPU alone.
warn_on_cuda = _core.Operator(
    "jfa_kda_fallback_warning",
    function="chunk_kda",
    whole_axes={"segment_ids": ("T",)},
    result_types=_identity,
    portable=_identity,
    kernel=_identity,  # never chosen
    obstacle=lambda arrays, obstacle: obstacle,
)


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, names: tuple[str, ...], **params: Any
) -> tuple[list[jax.Array], list[jax.Array]]:
    arrays = dict(zip(names, primals, strict=True))
    moved = {
        f"tangent_{name}": x for name, x in zip(names, tangents, strict=True) if not isinstance(x, ad.Zero)
    }
    return list(forward(arrays, **params).values()), list(_tangent(arrays | moved, **params).values())


def _transpose(
    cotangents: Sequence[Any], *operands: Any, names: tuple[str, ...], **params: Any
) -> list[jax.Array | None]:
    named = dict(zip(names, operands, strict=True))
    d_out, d_final_state = cotangents
    arrays = {
        **portable.inputs_of(named),
        "d_out": ad.instantiate_zeros(d_out),
        "d_final_state": None if isinstance(d_final_state, ad.Zero) else d_final_state,
    }
    gradients = _backward(arrays, **params)
    return [
        gradients[name.replace("tangent_", "d_")] if ad.is_undefined_primal(x) else None
        for name, x in named.items()
    ]


def _refuse_second_derivative(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError(
        "In bfloat16 and float16, chunk_kda has higher derivatives only with implementation='xla'."
    )


ad.primitive_jvps[forward.primitive] = _jvp
ad.primitive_transposes[_tangent.primitive] = _transpose
for _each in (_backward, _tangent):
    ad.primitive_jvps[_each.primitive] = _refuse_second_derivative
