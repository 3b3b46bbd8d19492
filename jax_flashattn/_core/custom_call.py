"""A custom call to one C++ handler, in a form that XLA can partition along its batch axes."""

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

from .extension import custom_call_name

# The FFI is strict about widths: a bare Python float would arrive as a double.
_ATTRIBUTE_TYPES: dict[type, Any] = {float: np.float32, int: np.int32}

Shape = tuple[int, ...]
Layout = tuple[int, ...]  # axes from minor to major


class Buffer(NamedTuple):
    name: str
    dtype: np.dtype
    shape: Shape
    layout: Layout
    replaces: str = ""  # For a result: the operand whose memory it takes.

    def __str__(self) -> str:
        return f"{self.name}={self.dtype.name}[{','.join(map(str, self.shape))}]"


class Call(NamedTuple):
    """What a handler will be given, as `Call` in csrc/ffi/call.h has it. The workspace is added last."""

    target: str
    operands: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    attributes: tuple[tuple[str, bool | int | float | str], ...]
    batch_shape: Shape  # A buffer's axis of size 1 may be broadcast along it.
    may_need_hopper: bool = False

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return self.operands + self.results

    def __str__(self) -> str:
        """A `Tuning` is keyed on this text, so a change to it is a change of that format."""
        operands, results = (", ".join(sorted(map(str, x))) for x in (self.operands, self.results))
        attributes = ", ".join(f"{name}={x}" for name, x in sorted(self.attributes))
        return f"{self.target}({operands}; {attributes}) -> {results}"

    def with_sizes(self, batch_shape: Shape, others: Mapping[Any, int]) -> "Call":
        """The call with new batch axes, and with any size among `others` replaced in the remaining axes."""

        def resize(buffer: Buffer) -> Buffer:
            axes = zip(buffer.shape, self.batch_shape, batch_shape, strict=False)
            batch = (new if own == whole else 1 for own, whole, new in axes)
            rest = (others.get(size, size) for size in buffer.shape[len(batch_shape) :])
            return buffer._replace(shape=(*batch, *rest))

        operands, results = (tuple(map(resize, x)) for x in (self.operands, self.results))
        return self._replace(operands=operands, results=results, batch_shape=batch_shape)

    def blank_results(self) -> dict[str, jax.Array]:
        """For a `Launch` that only looks at the call."""
        return {buffer.name: jax.numpy.empty(buffer.shape, buffer.dtype) for buffer in self.results}

    def bind(
        self, arrays: Mapping[str, jax.Array], workspace: ShapedArray, plan: str, repeats: int = 1
    ) -> dict[str, jax.Array]:
        """Makes the call. `plan` is a plan's name, or empty for the rule's. `repeats` is for timing."""
        row_major = tuple(range(workspace.ndim))[::-1]
        results = (*self.results, Buffer("workspace", workspace.dtype, workspace.shape, row_major))
        inputs = [arrays[buffer.name] for buffer in self.operands]
        *values, _ = _custom_call_p.bind(
            *(inputs if _trusts_slices() else map(_own_buffer, inputs)),
            call=self._replace(results=results),
            plan=plan,
            repeats=repeats,
        )
        return {buffer.name: _own_buffer(x) for buffer, x in zip(self.results, values, strict=True)}


# What an `Operator` gives its `kernel`, to make calls with. See `Planner`.
Launch = Callable[[Call, Mapping[str, jax.Array]], dict[str, jax.Array]]


class Handler:
    """A custom-call target that takes its buffers and attributes by name.

    Call it only from an `Operator`'s `kernel`: it has no rule for any transform.

    Args:
        target: The name under which the extension registers the handler.
        memory_order: For each buffer that is not row-major, its last axes as the handler names them and as
            they lie in memory, such as "hsd->shd".
        may_need_hopper: Whether a program for unknown GPUs, such as an exported one, may make a call that
            only Hopper serves. It may where the user has asked for such a feature, as with FP8.
    """

    def __init__(
        self, target: str, memory_order: Mapping[str, str] | None = None, *, may_need_hopper: bool = False
    ) -> None:
        self.target = target
        self._may_need_hopper = may_need_hopper
        self._memory_order = memory_order or {}
        jax.ffi.register_ffi_target_as_batch_partitionable(custom_call_name(target))

    def __call__(
        self,
        launch: Launch,
        operands: Mapping[str, jax.Array],
        results: Mapping[str, jax.Array | jax.ShapeDtypeStruct],
        *,
        batch_shape: Shape,
        in_place: Mapping[str, str] | None = None,
        **attributes: bool | int | float | str,
    ) -> dict[str, jax.Array]:
        """Calls the handler.

        Args:
            launch: As given to the `kernel`.
            operands: Arrays by name.
            results: Anything with a shape and a dtype, by name.
            batch_shape: The leading axes of every buffer, which index independent problems.
            in_place: For a result, the operand that it overwrites. XLA copies one that is still needed.
            **attributes: A float arrives as float32, and an int as int32.
        """

        def buffers(arrays: Mapping[str, Any]) -> tuple[Buffer, ...]:
            return tuple(
                Buffer(name, x.dtype, x.shape, self._layout(name, x.ndim), (in_place or {}).get(name, ""))
                for name, x in arrays.items()
            )

        given = buffers(operands), buffers(results), tuple(attributes.items())
        call = Call(self.target, *given, batch_shape, self._may_need_hopper)
        return launch(call, operands)

    def _layout(self, name: str, rank: int) -> Layout:
        logical, physical = self._memory_order.get(name, "->").split("->")
        leading = rank - len(logical)
        return (*range(leading), *(leading + logical.index(axis) for axis in physical))[::-1]


def _own_buffer(x: jax.Array) -> jax.Array:
    """Keeps XLA's dynamic-slice fusion from passing a pointer into a larger array in place of x.

    As an operand that could be misaligned, and as a result it could overlap an operand. The barrier costs
    nothing unless x is such a slice, which is then copied. XLA can see through a barrier on several arrays.
    """
    return jax.lax.optimization_barrier(x)


def _trusts_slices() -> bool:
    """Whether the user would rather have an error for a misaligned slice than a copy of every slice."""
    return os.environ.get("JAX_FLASHATTN_ALIGNED_SLICES") == "1"


def _partitionable_rank(shapes: Sequence[Shape], batch_rank: int) -> int:
    """XLA cuts the same leading axes of every buffer, so it must stop at the first that is broadcast.

    It would otherwise pad an axis of size 1 and hand the padding to every device but the first.
    """
    for axis in range(batch_rank):
        if any(shape[axis] != shapes[0][axis] for shape in shapes):
            return axis
    return batch_rank


def _sharding_rule(
    operand_shapes: Sequence[Shape], result_shapes: Sequence[Shape], batch_rank: int
) -> ir.Attribute:
    """Tells Shardy that the batch axes are shared and that every other axis is needed whole."""
    names = itertools.chain("ijklmnopqrstuvwxyz", (f"z_{n}" for n in itertools.count(1)))
    sizes = {next(names): size for size in operand_shapes[0][:batch_rank]}
    batch_factors = list(sizes)

    def factors(shape: Shape) -> str:
        own = {next(names): size for size in shape[batch_rank:]}
        sizes.update(own)
        return f"[{', '.join([*batch_factors, *own])}]"

    operands = ", ".join(map(factors, operand_shapes))
    results = ", ".join(map(factors, result_shapes))
    listed = ", ".join(f"{name}={size}" for name, size in sizes.items())
    whole = ", ".join(list(sizes)[batch_rank:])
    return ir.Attribute.parse(
        f"#sdy.op_sharding_rule<({operands})->({results}) {{{listed}}} need_replication={{{whole}}}, custom>"
    )


def _lower(ctx: Any, *operands: ir.Value, call: Call, plan: str, repeats: int) -> Any:
    shapes = [buffer.shape for buffer in call.buffers]
    batch_rank = _partitionable_rank(shapes, len(call.batch_shape))
    # Both names are XLA's convention for batch-partitionable calls, which jax.lax.linalg follows too.
    extra = {"mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(batch_rank)})}
    if not any(jax.export.is_symbolic_dim(size) for shape in shapes for size in shape):
        extra["sdy.sharding_rule"] = _sharding_rule(
            shapes[: len(operands)], shapes[len(operands) :], batch_rank
        )
    names = [buffer.name for buffer in call.operands]
    aliases = {names.index(x.replaces): index for index, x in enumerate(call.results) if x.replaces}
    rule = jax.ffi.ffi_lowering(
        custom_call_name(call.target),
        operand_layouts=[buffer.layout for buffer in call.operands],
        result_layouts=[buffer.layout for buffer in call.results],
        operand_output_aliases=aliases,
        extra_attributes=extra,
        has_side_effect=repeats > 1,  # or XLA would keep only one of them
    )
    attributes = {name: _ATTRIBUTE_TYPES.get(type(x), lambda x: x)(x) for name, x in call.attributes}
    # csrc/ffi/xla_entry.cc reads these.
    attributes["target"], attributes["plan"] = call.target, plan
    attributes["operands"] = ",".join(names)
    attributes["results"] = ",".join(buffer.name for buffer in call.results)
    if aliases:
        attributes["replaced"] = ",".join(x.replaces for x in call.results)
    return [rule(ctx, *operands, **attributes) for _ in range(repeats)][-1]


_custom_call_p = Primitive("jfa_custom_call")
_custom_call_p.multiple_results = True
_custom_call_p.def_abstract_eval(lambda *_, call, **__: [ShapedArray(x.shape, x.dtype) for x in call.results])
mlir.register_lowering(_custom_call_p, _lower)
