"""A custom call to one C++ handler, in a form that XLA can partition along its batch axes."""

import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

# The FFI is strict about widths: a bare Python float would arrive as a double.
_ATTRIBUTE_TYPES: dict[type, Any] = {float: np.float32, int: np.int32}

Shape = tuple[int, ...]
Layout = tuple[int, ...]  # axes from minor to major


class Handler:
    """An FFI target that takes its buffers by name, as `Buffers` in csrc/ffi/call.h does.

    Call it only from an `Operator`'s `kernel`: it has no rule for any transform.

    Args:
        target: The name under which the extension registers the handler.
        memory_order: For each buffer that is not row-major, its last axes as the handler names them and as
            they lie in memory, such as "hsd->shd".
    """

    def __init__(self, target: str, memory_order: Mapping[str, str] | None = None) -> None:
        self.target = target
        self._memory_order = memory_order or {}
        jax.ffi.register_ffi_target_as_batch_partitionable(target)

    def __call__(
        self,
        operands: Mapping[str, jax.Array | None],
        results: Mapping[str, jax.Array | jax.ShapeDtypeStruct | None],
        *,
        batch_rank: int,
        **attributes: Any,
    ) -> dict[str, jax.Array]:
        """Calls the handler. Entries that are None are left out.

        Args:
            operands: Arrays by name.
            results: Anything with a shape and a dtype, by name. A workspace is one more result.
            batch_rank: How many leading axes of every buffer index independent problems.
            **attributes: A float arrives as float32 and an int as int32; others as they are.
        """
        inputs = {name: x for name, x in operands.items() if x is not None}
        outputs = {name: ShapedArray(x.shape, x.dtype) for name, x in results.items() if x is not None}
        attributes = {name: _ATTRIBUTE_TYPES.get(type(x), lambda x: x)(x) for name, x in attributes.items()}
        attributes |= {"operands": ",".join(inputs), "results": ",".join(outputs)}
        values = _custom_call_p.bind(
            *(inputs.values() if _trusts_slices() else map(_own_buffer, inputs.values())),
            target=self.target,
            result_types=tuple(outputs.values()),
            operand_layouts=tuple(self._layout(name, x.ndim) for name, x in inputs.items()),
            result_layouts=tuple(self._layout(name, x.ndim) for name, x in outputs.items()),
            batch_rank=batch_rank,
            attributes=tuple(attributes.items()),
        )
        return dict(zip(outputs, map(_own_buffer, values), strict=True))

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


def _lower(
    ctx: Any,
    *operands: ir.Value,
    target: str,
    result_types: tuple[ShapedArray, ...],
    operand_layouts: tuple[Layout, ...],
    result_layouts: tuple[Layout, ...],
    batch_rank: int,
    attributes: tuple[tuple[str, Any], ...],
) -> Any:
    shapes = [aval.shape for aval in (*ctx.avals_in, *result_types)]
    batch_rank = _partitionable_rank(shapes, batch_rank)
    # Both names are XLA's convention for batch-partitionable calls, which jax.lax.linalg follows too.
    extra = {"mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(batch_rank)})}
    if not any(jax.export.is_symbolic_dim(size) for shape in shapes for size in shape):
        extra["sdy.sharding_rule"] = _sharding_rule(
            shapes[: len(operands)], shapes[len(operands) :], batch_rank
        )
    rule = jax.ffi.ffi_lowering(
        target, operand_layouts=operand_layouts, result_layouts=result_layouts, extra_attributes=extra
    )
    return rule(ctx, *operands, **dict(attributes))


_custom_call_p = Primitive("jfa_custom_call")
_custom_call_p.multiple_results = True
_custom_call_p.def_abstract_eval(lambda *_, result_types, **__: result_types)
mlir.register_lowering(_custom_call_p, _lower)
