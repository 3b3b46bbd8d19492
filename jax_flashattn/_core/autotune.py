"""Times the plans that a planner lists for each call of a program, and keeps the fastest."""

import concurrent.futures
import functools
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from . import dispatch
from .explain import Use, find_uses
from .planner import Choice
from .table import Arrays, DType
from .tuning import Entry, Tuning

# Against noise, a plan must be this much faster than the rule's, and at most this much slower on any sample.
_MARGIN = 1.02
# Plans round differently. Their results may differ by this part of the largest, which is 8 ulps of bfloat16.
_TOLERANCE = 2**-5
# A short call is repeated within its program until that takes so long, or Python's dispatch would be timed.
_PROGRAM_SECONDS, _MOST_REPEATS = 1e-3, 32
# The seconds of a timed turn: short while all plans compete, and longer in the final.
_HEAT_SECONDS, _FINAL_SECONDS, _ROUNDS = 0.004, 0.02, 3

Program = Callable[[Arrays], Arrays]


def autotune(fn: Callable[..., Any], *args: Any) -> Tuning:
    """Times the candidate kernels for this package's calls in `fn(*args)`, and checks that they agree.

    It only traces `fn`, and runs each distinct call alone, on made-up operands, on the first local GPU. Calls
    with one candidate, and calls that XLA splits over Auto mesh axes, are left to the rule.

    Args:
        fn: Anything that `jax.jit` takes. To tune the backward pass, pass the function that takes the
            gradient.
        *args: Its arguments, as arrays or `jax.ShapeDtypeStruct`s.

    Returns:
        The winners. Without a GPU there are none.

    Raises:
        RuntimeError: If two kernels disagree, which is a fault of this package.
    """
    calls = {
        str(choice.call): (use, choice)
        for use in find_uses(fn, *args)
        for choice in use.decision.choices
        if len(choice.rivals) > 1
    }
    # A thread of its own is outside any trace, mesh or tuning that the caller has entered.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return Tuning(thread.map(lambda found: _tune(*found), calls.values()))


def _tune(use: Use, choice: Choice) -> Entry:
    plans = [plan.name for plan in choice.rivals]
    entry = functools.partial(Entry, dispatch.gpus()[0].name, str(choice.call))
    samples = _make_samples(use, choice)

    def compile_plan(plan: str, repeats: int) -> Program:
        return _compile(use, Tuning([entry(plan)]), samples[0], repeats)

    rule = plans[0]
    once = _seconds_per_run(compile_plan(rule, 1), samples[0], 3)
    repeats = min(max(int(_PROGRAM_SECONDS / once), 1), _MOST_REPEATS)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        programs = dict(zip(plans, threads.map(lambda plan: compile_plan(plan, repeats), plans), strict=True))
    for sample in samples:
        _check_agreement(use, programs, sample, str(choice.call))

    seconds = _race(programs, samples, _HEAT_SECONDS)
    winner = min(plans, key=lambda plan: sum(seconds[plan]))
    if winner != rule:
        seconds |= _race({plan: programs[plan] for plan in (rule, winner)}, samples, _FINAL_SECONDS)
        winner = winner if beats(seconds[winner], seconds[rule]) else rule
    return entry(winner, {plan: 1e3 * statistics.mean(seconds[plan]) / repeats for plan in plans})


def beats(seconds: Sequence[float], rule: Sequence[float]) -> bool:
    """Given a plan's time and the rule's on each sample."""
    loses = any(own > _MARGIN * theirs for own, theirs in zip(seconds, rule, strict=True))
    return _MARGIN * sum(seconds) < sum(rule) and not loses


def _make_samples(use: Use, choice: Choice) -> Sequence[Arrays]:
    """One device's operands: random numbers, and the sizes and ids that the operator's `samples` puts in."""
    table = use.operator.table
    batch = choice.call.batch_shape

    def draw(name: str, key: jax.Array) -> jax.Array:
        x = use.operands[name]
        shape = (*map(min, x.shape, batch), *x.shape[len(batch) :])
        match table[name].dtype:
            case DType.COUNT | DType.ID:
                return jnp.zeros(shape, x.dtype)
            case DType.BOOL:
                return jnp.ones(shape, x.dtype)
            case DType.RANDOM:
                return jax.random.bits(key, shape, x.dtype)
        return jax.random.uniform(key, shape, x.dtype, -1, 1)

    def draw_all() -> Arrays:
        keys = jax.random.split(jax.random.key(0, impl="rbg"), len(use.operands))
        return {name: draw(name, key) for name, key in zip(use.operands, keys, strict=True)}

    arrays = jax.jit(draw_all)()
    changes = jax.jit(functools.partial(use.operator.samples, **use.params))(arrays)
    return [arrays | change for change in changes]


def _compile(use: Use, tuning: Tuning, sample: Arrays, repeats: int) -> Program:
    def run(arrays: Arrays, last: jax.Array) -> tuple[Arrays, jax.Array]:
        # Each repeat depends on a value of the one before, so that XLA can neither merge nor hoist them.
        arrays, _ = jax.lax.optimization_barrier((arrays, last))
        results = use.operator(arrays, implementation="cutlass", tuning=tuning, **use.params)
        first = next(iter(results.values()))
        return results, first[(0,) * first.ndim].astype(jnp.float32)

    def program(arrays: Arrays) -> Arrays:
        last = jax.lax.fori_loop(1, repeats, lambda _, last: run(arrays, last)[1], jnp.float32(0))
        return run(arrays, last)[0]

    compiled = jax.jit(program).lower(sample).compile()
    jax.block_until_ready(compiled(sample))  # The first run loads the kernels.
    return compiled


def _check_agreement(use: Use, programs: Mapping[str, Program], sample: Arrays, problem: str) -> None:
    @jax.jit
    def agrees(results: Arrays, expected: Arrays) -> dict[str, jax.Array]:
        return jax.tree.map(_is_close, use.operator.comparable(results), use.operator.comparable(expected))

    rule, *others = programs
    expected = programs[rule](sample)
    for plan in others:
        if wrong := [name for name, ok in agrees(programs[plan](sample), expected).items() if not ok]:
            raise RuntimeError(f"{plan} and {rule} disagree on {', '.join(wrong)} in {problem}")


def _is_close(x: jax.Array, expected: jax.Array) -> jax.Array:
    x, expected = x.astype(jnp.float32), expected.astype(jnp.float32)
    largest = jnp.max(jnp.abs(expected), where=jnp.isfinite(expected), initial=0)
    return jnp.isclose(x, expected, rtol=0, atol=_TOLERANCE * largest, equal_nan=True).all()


def _race(
    programs: Mapping[str, Program], samples: Sequence[Arrays], turn_seconds: float
) -> dict[str, list[float]]:
    """Each program's median time on each sample.

    A GPU's clock follows the power that it has just drawn, so each turn first runs untimed, in a shuffled
    order.
    """
    shuffler = random.Random(0)
    medians: dict[str, list[float]] = {plan: [] for plan in programs}
    for sample in samples:
        runs = {
            plan: max(int(turn_seconds / _seconds_per_run(program, sample, 1)), 1)
            for plan, program in programs.items()
        }
        turns: dict[str, list[float]] = {plan: [] for plan in programs}
        for _ in range(_ROUNDS):
            for plan in shuffler.sample(list(programs), len(programs)):
                _seconds_per_run(programs[plan], sample, runs[plan])
                turns[plan].append(_seconds_per_run(programs[plan], sample, runs[plan]))
        for plan in programs:
            medians[plan].append(statistics.median(turns[plan]))
    return medians


def _seconds_per_run(program: Program, sample: Arrays, runs: int) -> float:
    start = time.perf_counter()
    for _ in range(runs - 1):
        program(sample)
    jax.block_until_ready(program(sample))
    return (time.perf_counter() - start) / runs
