"""Compiles JAX and PyTorch functions for the same inputs, and makes a case of timing them."""

import contextlib
import dataclasses
import functools
import importlib
import importlib.util
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from timing import TURN_SECONDS, Call, median_seconds, seconds_per_call
from workers import Steps, describe

# run.py passes its flags to the workers in these variables.
TINY = os.environ.get("BENCHMARK_TINY") == "1"
NO_PEERS = os.environ.get("BENCHMARK_NO_PEERS") == "1"

KERNELS = "xla" if TINY else "cutlass"
CUDNN = "xla" if TINY else "cudnn"
OURS = "Ours"
FORWARD, BOTH = "forward", "forward+backward"
NOT_INSTALLED = "not installed"

# JAX keeps the GPU memory that it has once used, so only a case this small may run while others compile.
WARM_UP_BYTES = 3 * 2**29

# Only compiling goes to these threads: tracing holds Python's lock, and reads its own thread's settings.
COMPILER = ThreadPoolExecutor()

Arrays = tuple[Any, ...]  # The output's cotangent, then the inputs.


def size(full: int, tiny: int) -> int:
    return min(full, tiny) if TINY else full


def normal(seed: int, *shape: int, dtype: Any = jnp.bfloat16) -> jax.Array:
    """Drawn in float32: JAX's own bfloat16 draw takes few distinct values, and data decides a GPU's power."""
    return jax.random.normal(jax.random.key(seed), shape).astype(dtype)


@dataclasses.dataclass(frozen=True)
class Problem:
    draw: Callable[[], Arrays]
    differentiable: int  # How many of the leading inputs get a gradient.


@dataclasses.dataclass(frozen=True)
class Contender:
    function: Callable[..., Any]  # Of the inputs.
    peer: str | None = None  # The package that it comes from, unless it is ours.
    takes_tensors: bool = False  # PyTorch's, which share the memory of JAX's arrays.
    arrange: Callable[..., Arrays] = lambda *arrays: arrays  # Applied before the timing.
    tracing: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext


def jax_program(function: Callable[..., Any], passes: str, differentiable: int) -> Callable[..., Any]:
    """A function of `Arrays` that returns the output and, for both passes, the gradients."""

    def program(cotangent: Any, *inputs: Any) -> tuple[Any, ...]:
        if passes == FORWARD:
            return (function(*inputs),)
        leading, others = inputs[:differentiable], inputs[differentiable:]
        out, pull_back = jax.vjp(lambda *leading: function(*leading, *others), *leading)
        return out, *pull_back(cotangent)

    return program


def _torch_call(function: Callable[..., Any], passes: str, differentiable: int, arrays: Arrays) -> Call:
    import torch

    cotangent, *inputs = map(torch.from_dlpack, jax.block_until_ready(arrays))
    if passes == FORWARD:
        return lambda: (function(*inputs),)
    leaves = [x.detach().requires_grad_() for x in inputs[:differentiable]]

    def call() -> tuple[Any, ...]:
        out = function(*leaves, *inputs[differentiable:])
        return out, *torch.autograd.grad(out, leaves, cotangent)

    return call


def peak_bytes(compiled: jax.stages.Compiled) -> int:
    """What XLA reserves for a program: arguments, results and temporaries."""
    sizes = compiled.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return held + sizes.temp_size_in_bytes


def failure(error: Exception) -> str:
    return f"failed: {describe(error)}"


def machine() -> str:
    """What a result was measured on."""
    if not TINY and jax.default_backend() != "gpu":
        raise RuntimeError("JAX finds no GPU. On a CPU, pass --tiny")
    device = "a CPU at tiny sizes" if TINY else jax.devices()[0].device_kind
    torch = sys.modules.get("torch")
    return f"{device}, JAX {jax.__version__}" + (f", PyTorch {torch.__version__}" if torch else "")


def time_calls(calls: Mapping[str, Call], turn_seconds: float = TURN_SECONDS) -> dict[str, float | str]:
    """The seconds that each call takes, or why it failed."""
    working, failed = {}, {}
    for name, call in calls.items():
        try:
            seconds_per_call(call, 1)
            working[name] = call
        except Exception as error:
            failed[name] = failure(error)
    return median_seconds(working, 1e-3 if TINY else turn_seconds) | failed


class Programs:
    """Each contender compiled for each of `passes`, from shapes alone. `absent` says why one is left out."""

    def __init__(self, problem: Problem, contenders: Mapping[str, Contender], passes: Sequence[str]) -> None:
        machine()  # Fails early without a GPU.
        self.problem = problem
        self.shapes = jax.eval_shape(problem.draw)
        self.contenders: dict[str, Contender] = {}
        self.compiled: dict[tuple[str, str], jax.stages.Compiled] = {}
        self.absent: dict[str, dict[str, str]] = {each: {} for each in passes}
        draw = COMPILER.submit(jax.jit(problem.draw).lower().compile)
        self.add(contenders)
        self.draw = draw.result()

    def add(self, contenders: Mapping[str, Contender]) -> None:
        contenders = {name: x for name, x in contenders.items() if not (NO_PEERS and x.peer)}
        self.contenders |= contenders
        jobs = {}
        for (name, contender), passes in itertools.product(contenders.items(), self.absent):
            with self._unless_failing(passes, name):
                if contender.peer and not importlib.util.find_spec(contender.peer):
                    self.absent[passes][name] = NOT_INSTALLED
                elif contender.takes_tensors:
                    importlib.import_module("torch")
                else:
                    jobs[passes, name] = COMPILER.submit(self._lower(contender, passes).compile)
        for key, job in jobs.items():
            with self._unless_failing(*key):
                self.compiled[key] = job.result()

    @contextlib.contextmanager
    def _unless_failing(self, passes: str, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.absent[passes][name] = failure(error)

    def _lower(self, contender: Contender, passes: str) -> jax.stages.Lowered:
        program = jax_program(contender.function, passes, self.problem.differentiable)
        with contender.tracing():
            return jax.jit(program).lower(*jax.eval_shape(contender.arrange, *self.shapes))

    def calls(self, passes: str, arrays: Arrays) -> dict[str, Call]:
        calls: dict[str, Call] = {}
        for name, contender in self.contenders.items():
            if name in self.absent[passes]:
                continue
            with self._unless_failing(passes, name):
                own = contender.arrange(*arrays)
                if contender.takes_tensors:
                    calls[name] = _torch_call(contender.function, passes, self.problem.differentiable, own)
                else:
                    calls[name] = functools.partial(self.compiled[passes, name], *own)
        return calls

    def warm_up(self) -> None:
        """Runs a small case once, since a first call loads kernels, and PyTorch's cuDNN compiles in it."""
        if max(map(peak_bytes, self.compiled.values()), default=0) > WARM_UP_BYTES:
            return
        arrays = self.draw()
        for passes in self.absent:
            for call in self.calls(passes, arrays).values():
                with contextlib.suppress(Exception):  # `time` meets the error again, and reports it.
                    seconds_per_call(call, 1)
        _release_torch_memory()

    def time(self) -> dict[str, dict[str, float | str]]:
        """Seconds by passes and contender. Text in place of a number says why there is none."""
        arrays = self.draw()
        seconds = {each: time_calls(self.calls(each, arrays)) | self.absent[each] for each in self.absent}
        _release_torch_memory()
        return seconds


def _release_torch_memory() -> None:
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


def compare(
    problem: Problem, contenders: Mapping[str, Contender], passes: Sequence[str] = (FORWARD, BOTH)
) -> Steps:
    """The usual case: compile, then time."""
    programs = Programs(problem, contenders, passes)
    programs.warm_up()
    yield None
    return {"seconds": programs.time(), "machine": machine()}
