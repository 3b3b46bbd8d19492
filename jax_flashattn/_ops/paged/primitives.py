"""The primitive of paged attention, and its call to the handler in csrc/ffi/paged.cc."""

from typing import Any, NoReturn

import jax
from jax.interpreters import ad

from ..._core import Arrays, Handler, Launch, Operator, Site, result_like
from ..._core.autodiff import Types
from ..._core.precision import accumulator_dtype
from . import portable, samples
from .operands import INDICES, OPERANDS, PAGES
from .portable import Options

# In memory these keep the caller's order, so the transposes around a call are free.
_HANDLER = Handler(
    "jfa_paged_attention",
    {"query": "htgd->thgd", "out": "htgd->thgd", "lse": "htg->thg", **dict.fromkeys(PAGES, "hpsd->pshd")},
    may_need_hopper=True,
)


def _result_types(arrays: Types, *, options: Options, **_: Any) -> Types:
    query = arrays["query"]
    lse = {"lse": result_like(query, 1, (), accumulator_dtype(query.dtype))} if options.returns_lse else {}
    return {"out": result_like(query, 1, (options.value_dim,)), **lse}


def _kernel(arrays: Arrays, *, launch: Launch, site: Site, options: Options, **_: Any) -> Arrays:
    batch_shape = arrays["query"].shape[:-3]
    if site.auto_devices == 1 and not site.is_exported:
        # XLA will not split the heads, so one head's integers do, and it drops their broadcast.
        first_head = (*[slice(None)] * (len(batch_shape) - 1), slice(1))
        arrays = {name: x[first_head] if name in INDICES else x for name, x in arrays.items()}
    types: Any = _result_types(jax.tree.map(jax.typeof, arrays), options=options)
    return _HANDLER(
        launch,
        arrays,
        types,
        batch_shape=batch_shape,
        scale=options.scale,
        soft_cap=options.soft_cap or 0.0,
        may_be_split=site.auto_devices > 1,
        window=-1 if options.window is None else options.window,
    )


attend = Operator(
    "jfa_paged_attention",
    function="paged_attention",
    table=OPERANDS,
    result_types=_result_types,
    portable=portable.attend,
    kernel=_kernel,
    is_empty=portable.is_empty,
    samples=samples.samples,
)


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError("paged_attention has no gradients. To train, use dot_product_attention.")


ad.primitive_jvps[attend.primitive] = _refuse
