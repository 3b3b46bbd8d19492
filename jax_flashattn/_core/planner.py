"""Asks the C++ planners which kernel serves a custom call, and how much workspace it needs.

The handler applies the same rule again when the call runs, since only then is it known how XLA split the
batch.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from . import dispatch, extension
from .custom_call import Call, Launch, Shape
from .dispatch import Gpu, Obstacle
from .table import Arrays
from .tuning import Tuning, warn_of_unusable_entry

# For a program that may run on another machine. The handler takes the first plan that fits the workspace.
_OTHER_MACHINES = (Gpu("H100", 90, 132), Gpu("A100", 80, 108))
# A workspace grows at most in proportion to any size, but for the padding of its arrays, which this covers.
_PADDING_BYTES = 4096
# A symbolic size is planned as this, a multiple of every chunk and vector, and the workspace is scaled up.
_SYMBOLIC_UNIT = 256


class Site(NamedTuple):
    """What is known of the devices that will run a call."""

    shards: Shape = ()  # among how many devices each batch axis is split, as the operands' types say
    auto_devices: int = 1  # among how many XLA may split it further
    is_exported: bool = False


class Choice(NamedTuple):
    call: Call  # as one device gets it
    plan: extension.Plan
    is_tuned: bool
    rivals: tuple[extension.Plan, ...]  # what a tuner may try, the rule's choice first
    workspace_bytes: int  # on one device


class BlockedError(Exception):
    """No kernel serves a call."""

    def __init__(self, obstacle: Obstacle) -> None:
        self.obstacle = obstacle


class Planner:
    """The `launch` of an operator's `kernel`. It plans a call, adds the workspace, and makes it."""

    def __init__(self, site: Site, tuning: Tuning | None = None) -> None:
        self._site, self._tuning = site, tuning
        self.choices: list[Choice] = []

    def __call__(self, call: Call, operands: Arrays) -> dict[str, jax.Array]:
        batch = call.batch_shape
        sizes = {size for buffer in call.buffers for size in buffer.shape[len(batch) :]}
        symbolic = list(filter(jax.export.is_symbolic_dim, sizes))
        local = call.with_sizes(self._local_batch(batch), dict.fromkeys(symbolic, _SYMBOLIC_UNIT))
        gpus = dispatch.gpus()
        is_exact = len(gpus) == 1 and self._site.auto_devices == 1 and not self._site.is_exported
        choice = self._choose(local, gpus[0]) if is_exact else self._choose_for_any(local, gpus)
        self.choices.append(choice)

        # The workspace has the batch axes too, so that XLA splits it along with the other buffers.
        words = -(-choice.workspace_bytes // (4 * math.prod(local.batch_shape)))
        words *= math.prod((size + _SYMBOLIC_UNIT - 1) // _SYMBOLIC_UNIT for size in symbolic)
        workspace = ShapedArray((*batch, words), jnp.int32)
        return call.bind(operands, workspace, plan=choice.plan.name if choice.is_tuned else "")

    def _local_batch(self, batch: Shape) -> Shape:
        """One device's batch axes or, if that is not known, the least work that a device can get."""
        # An exported program may later be called on arguments that are split in any way.
        if self._site.is_exported or any(map(jax.export.is_symbolic_dim, batch)):
            return (1,) * len(batch)
        if not batch:  # The call may have fewer batch axes than its operator.
            return batch
        # Or it may have more, which are whole, and be for an operand that the examples share.
        shards = self._site.shards + (1,) * (len(batch) - len(self._site.shards))
        local = tuple(-(-size // count) for size, count in zip(batch, shards, strict=True))
        if self._site.auto_devices == 1:
            return local
        return (max(math.prod(local) // self._site.auto_devices, 1), *(1,) * (len(local) - 1))

    def _choose(self, call: Call, gpu: Gpu) -> Choice:
        """The order of choice: tuned, and then by rule."""
        plans = _built_plans(call, gpu)
        tuned = self._tuning._plan_for(gpu.name, str(call)) if self._tuning else None
        plan = next((plan for plan in plans if plan.name == tuned), plans[0])
        if tuned and plan.name != tuned:
            warn_of_unusable_entry(f"this build has no plan {tuned} for {call}")
        rivals = tuple(rival for rival in plans if rival.family == plans[0].family)
        return Choice(call, plan, plan.name == tuned, rivals, plan.workspace_bytes)

    def _choose_for_any(self, call: Call, gpus: list[Gpu]) -> Choice:
        """Leaves room for the rule's choice on any of the GPUs. That kernel fits any larger share too."""
        plans = [_built_plans(call, gpu)[0] for gpu in gpus or _OTHER_MACHINES[:1]]
        if self._site.is_exported or not gpus:
            for gpu in _OTHER_MACHINES:
                try:
                    plans.append(_plans(call, gpu)[0])
                except BlockedError:
                    if not call.may_need_hopper:
                        raise
        return Choice(call, plans[0], False, (), max(plan.workspace_bytes for plan in plans) + _PADDING_BYTES)


def dry_run(
    kernel: Callable[..., Arrays], operands: Mapping[str, Any], planner: Planner, **params: Any
) -> list[Choice]:
    """What `kernel` would launch on operands of these shapes and dtypes. Raises `BlockedError`."""
    _trace(kernel, operands, planner, {**params, "site": planner._site})
    return planner.choices


def obstacle_in_any_build(
    kernel: Callable[..., Arrays], operands: Mapping[str, Any], **params: Any
) -> Obstacle | None:
    """Why `kernel` could not serve these operands, whatever the GPU and whichever rows were built."""

    def launch(call: Call, _: Arrays) -> dict[str, jax.Array]:
        _plans(call, _OTHER_MACHINES[0])
        return call.blank_results()

    try:
        _trace(kernel, operands, launch, {**params, "site": Site()})
    except BlockedError as error:
        return error.obstacle
    return None


def _trace(
    kernel: Callable[..., Arrays], operands: Mapping[str, Any], launch: Launch, params: Mapping[str, Any]
) -> None:
    types = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in operands.items()}
    with jax.numpy_rank_promotion("allow"), jax.disable_jit(False):
        jax.eval_shape(lambda arrays: kernel(arrays, launch=launch, **params), types)


def _plans(call: Call, gpu: Gpu) -> list[extension.Plan]:
    if extension.module is None:
        raise BlockedError(Obstacle(extension.NOT_BUILT, extension.HOW_TO_BUILD))
    buffers = {buffer.name: (buffer.dtype.name, buffer.shape) for buffer in call.buffers}
    try:
        return extension.plan(
            call.target, buffers, dict(call.attributes), gpu.capability, gpu.multiprocessors
        )
    except extension.module.Unsupported as error:
        raise BlockedError(Obstacle(*error.args)) from None


def _built_plans(call: Call, gpu: Gpu) -> list[extension.Plan]:
    plans = _plans(call, gpu)
    if built := [plan for plan in plans if plan.kernel in extension.kernels]:
        return built
    on_hopper = any(plan.kernel in extension.kernels for plan in _plans(call, _OTHER_MACHINES[0]))
    raise BlockedError(dispatch.missing_kernel(plans[0].kernel, gpu, on_hopper))
