"""The table in which an operator lists its arrays. Each operator's own is in its `operands.py`."""

import dataclasses
import enum
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Generic, TypeVar

import jax
from jax.typing import DTypeLike

from . import arguments
from .dispatch import Obstacle
from .precision import accumulator_dtype

Arrays = Mapping[str, jax.Array]


class DType(enum.Enum):
    """The dtypes that an argument may have, and the one that it is converted to."""

    INPUT = enum.auto()  # the dtype of the operator's matrix products
    FLOAT = enum.auto()  # any of `arguments.FLOATS`, kept
    REAL = enum.auto()  # any floats, kept, or integers, converted to the accumulator's dtype
    ACCUMULATOR = enum.auto()  # floats or integers, converted to the accumulator's dtype
    COUNT = enum.auto()  # integers, saturated to int32
    ID = enum.auto()  # integers that are only compared with each other
    BOOL = enum.auto()
    RANDOM = enum.auto()  # a key of jax.random, or bits drawn from one


@dataclasses.dataclass(frozen=True)
class Operand:
    """One row of a table.

    Args:
        name: Its name in the primitives and in the C++ handlers.
        axes: A letter for each axis after the batch axes. A primitive needs these axes whole on each device.
        dtype: How it is checked and converted.
        argument: Its name in the public function, by default `name`.
        broadcasts: Whether its batch axes may have size 1. It is then never expanded, not even by `vmap`.
        is_pooled: Whether the kernels take all its batch rows as one array, which XLA cannot split.
        differentiable: Whether it gets a gradient. If not, it counts as a constant.
        kernels: Whether the kernels serve it. The portable path serves every row.
        cudnn: Whether `implementation="cudnn"` serves it.
        becomes: For an argument that no primitive takes, the rows that it is packed or folded into.
    """

    name: str
    axes: str
    dtype: DType
    _: dataclasses.KW_ONLY
    argument: str = ""
    broadcasts: bool = False
    is_pooled: bool = False
    differentiable: bool = False
    kernels: bool = True
    cudnn: bool = False
    becomes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "argument", self.argument or self.name)

    def convert(self, x: Any, input_dtype: DTypeLike) -> jax.Array:
        """The user's argument as an array of this row's dtype, or an error that names it."""
        name, wide = self.argument, accumulator_dtype(input_dtype)
        match self.dtype:
            case DType.INPUT | DType.FLOAT:
                return arguments.as_floats(name, x)
            case DType.REAL:
                return arguments.as_reals(name, x, wide)
            case DType.ACCUMULATOR:
                return arguments.as_reals(name, x, wide).astype(wide)
            case DType.COUNT:
                return arguments.as_counts(name, x)
            case DType.ID:
                return arguments.as_ids(name, x)
            case DType.BOOL:
                return arguments.as_mask(name, x)
            case DType.RANDOM:
                return arguments.as_key(name, x)


Row = TypeVar("Row", bound=Operand)


class Table(Generic[Row]):
    """An operator's arrays. `table[name]` is a row; d_<name> and tangent_<name> share the row of <name>.

    Args:
        axes: What each letter stands for, as errors name it.
        arguments: A row for each array argument of the public function.
        internal: The primitives' other operands, and their results.
    """

    def __init__(
        self, axes: Mapping[str, str], arguments: Sequence[Row], internal: Sequence[Row] = ()
    ) -> None:
        self.axes = axes
        self.arguments = tuple(arguments)
        self.rows = (*arguments, *internal)
        self._by_name = {row.name: row for row in self.rows}
        if len(self._by_name) < len(self.rows):
            raise ValueError("two rows of a table of operands have the same name")
        for row in self.rows:
            if unknown := {*row.axes} - axes.keys() | {*row.becomes} - self._by_name.keys():
                raise ValueError(f"the row {row.name} names {sorted(unknown)}, which its table lacks")

    def __getitem__(self, name: str) -> Row:
        for prefix in ("", "d_", "tangent_"):
            if row := self._by_name.get(name.removeprefix(prefix)):
                return row
        raise KeyError(f"{name} has no row in its operator's operands.py")

    def obstacle(self, names: Collection[str]) -> Obstacle | None:
        """Why the kernels cannot serve a call with these operands, if a row says so."""
        for row in map(self.__getitem__, names):
            if not row.kernels:
                return Obstacle(f"the kernels do not take {row.argument}", "Leave it out to use them")
        return None
