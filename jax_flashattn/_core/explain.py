"""Finds our calls in a traced program, and says how each will run."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.interpreters import partial_eval

from . import dispatch, extension, program
from .operator import Decision, Operator
from .planner import Site

# implementation="cudnn" binds none of our primitives, but these of JAX's.
_CUDNN_PRIMITIVES = ("dot_product_attention_fwd_wrapper", "dot_product_attention_bwd_wrapper")


@dataclasses.dataclass(frozen=True)
class Explanation:
    function: str
    target: str
    operands: str
    path: str
    obstacle: str | None = None
    kernel: str | None = None
    tiles: Mapping[str, int] = dataclasses.field(default_factory=dict)
    workspace_bytes: int = 0
    is_tuned: bool = False

    def __str__(self) -> str:
        how = f", because {self.obstacle}" if self.obstacle else ""
        if self.kernel:
            chosen = "tuned" if self.is_tuned else "by rule"
            how = f", {self.kernel} ({chosen}), {self.workspace_bytes:,} bytes of workspace"
        return f"{self.function}: {self.target}({self.operands})\n    {self.path}{how}"


class Use(NamedTuple):
    """One equation of an operator's primitive."""

    operator: Operator
    operands: dict[str, ShapedArray]
    params: dict[str, Any]  # the operator's own
    site: Site
    decision: Decision


def explain(fn: Callable[..., Any], *args: Any) -> list[Explanation]:
    """Says how each of this package's calls in `fn(*args)` will run on this machine. It only traces `fn`.

    Args:
        fn: Anything that `jax.jit` takes. To see the backward pass, pass the function that takes the
            gradient.
        *args: Its arguments, as arrays or `jax.ShapeDtypeStruct`s.

    Returns:
        A printable record for each call, in the program's order; a loop's body counts once. It has the public
        `function`, the `target` that names the pass, its `operands` as text, and the `path`: "cutlass", "xla"
        or "cudnn". For "cutlass" it has the `kernel` with its settings, its `tiles`, the `workspace_bytes` on
        each device, and `is_tuned`. Otherwise `obstacle` says why the kernels do not serve the call.
    """
    records: list[Explanation] = []
    for equation, use in _walk(fn, *args):
        if equation.primitive.name in _CUDNN_PRIMITIVES:
            operands = _describe(
                dict(zip(("query", "key", "value"), (x.aval for x in equation.invars), strict=False))
            )
            records.append(
                Explanation(
                    "dot_product_attention", equation.primitive.name, operands, "cudnn", _asked_for("cudnn")
                )
            )
        elif use:
            records += _explain(use)
    return records


def find_uses(fn: Callable[..., Any], *args: Any) -> list[Use]:
    return [use for _, use in _walk(fn, *args) if use]


def _walk(fn: Callable[..., Any], *args: Any) -> list[tuple[JaxprEqn, Use | None]]:
    """The program's live equations, at any depth."""
    jaxpr = jax.make_jaxpr(fn)(*args).jaxpr
    equations = list(
        _equations(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0])
    )
    # A mesh that only jit's in_shardings or a sharding constraint names is in no array's type.
    shardings = [
        x for x in jax.tree.leaves([dict(x.params) for x in equations]) if isinstance(x, jax.NamedSharding)
    ]
    devices = max((x.mesh.size for x in shardings if not x.mesh.empty), default=1)
    return [(equation, _use_of(equation, devices)) for equation in equations]


def _equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner)


def _use_of(equation: JaxprEqn, devices: int) -> Use | None:
    operator = Operator.by_primitive.get(equation.primitive)
    if operator is None or not operator.has_a_choice:
        return None
    params = dict(equation.params)
    operands: dict[str, Any] = dict(zip(params.pop("names"), (x.aval for x in equation.invars), strict=True))
    implementation, tuning = params.pop("implementation"), params.pop("tuning")
    site = operator.site(operands, program.count_auto_devices(program.mesh_of(operands.values()), devices))
    decision = operator.decide(operands, params, implementation, site if dispatch.gpus() else None, tuning)
    return Use(operator, operands, params, site, decision)


def _explain(use: Use) -> Iterator[Explanation]:
    function, operands, decision = use.operator.function, _describe(use.operands), use.decision
    for choice in decision.choices:
        row = extension.rows[choice.plan.kernel]
        yield Explanation(
            function,
            choice.call.target,
            operands,
            "cutlass",
            kernel=choice.plan.name,
            tiles={name: int(size) for name, size in row.items() if name.startswith(("tile_", "block_"))},
            workspace_bytes=choice.workspace_bytes,
            is_tuned=choice.is_tuned,
        )
    if not decision.choices:
        reason = "its arrays are empty." if decision.is_empty else str(decision.obstacle or _asked_for("xla"))
        yield Explanation(function, use.operator.primitive.name, operands, "xla", reason)


def _asked_for(path: str) -> str:
    return f"implementation={path!r} asks for it."


def _describe(operands: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={x.dtype.name}[{','.join(map(str, x.shape))}]" for name, x in operands.items())
