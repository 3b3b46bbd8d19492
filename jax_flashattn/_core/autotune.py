"""Times the plans that a planner lists for each call of a program, and keeps the fastest."""

import concurrent.futures
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from . import dispatch, trial
from .explain import Use, find_uses
from .extension import Plan
from .planner import Choice
from .table import Arrays
from .trial import Program
from .tuning import Entry, Tuning

# Against noise, a plan must be this much faster than the rule's, and at most this much slower on any sample.
_MARGIN = 1.02
# A short call is repeated within its program until that takes so long, or Python's dispatch would be timed.
_PROGRAM_SECONDS, _MOST_REPEATS = 1e-3, 32
# The seconds of a timed turn: short while all plans compete, and longer in the final.
_HEAT_SECONDS, _FINAL_SECONDS, _ROUNDS = 0.01, 0.03, 3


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
    call, samples = choice.call, trial.make_samples(use, choice.call)

    def compile_plan(plan: Plan, repeats: int) -> Program:
        return jax.jit(trial.program(call, plan, repeats)).lower(samples[0]).compile()

    once = compile_plan(choice.rivals[0], repeats=1)
    jax.block_until_ready(once(samples[0]))  # A first run loads the kernels.
    repeats = min(max(int(_PROGRAM_SECONDS / _seconds_per_run(once, samples[0], 3)), 1), _MOST_REPEATS)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        compiled = threads.map(lambda plan: compile_plan(plan, repeats), choice.rivals)
        programs = {plan.name: program for plan, program in zip(choice.rivals, compiled, strict=True)}

    rule, compare = choice.rivals[0].name, trial.make_comparison(use, call)
    for sample in samples:
        expected = once(sample)
        for plan, program in programs.items():
            if wrong := [name for name, agrees in compare(program(sample), expected).items() if not agrees]:
                raise RuntimeError(f"{plan} and {rule} disagree on {', '.join(wrong)} in {call}")

    seconds = _race(programs, samples, _HEAT_SECONDS)
    winner = min(programs, key=lambda plan: sum(seconds[plan]))
    if winner != rule:
        seconds |= _race({plan: programs[plan] for plan in (rule, winner)}, samples, _FINAL_SECONDS)
        winner = winner if beats(seconds[winner], seconds[rule]) else rule
    if winner != rule and repeats > 1:
        # Repeats hide the host's time, which a plan with more kernels needs more of.
        rival = next(rival for rival in choice.rivals if rival.name == winner)
        alone = _race({rule: once, winner: compile_plan(rival, repeats=1)}, samples, _FINAL_SECONDS)
        winner = rule if _loses(alone[winner], alone[rule]) else winner
    milliseconds = {plan: 1e3 * statistics.mean(seconds[plan]) / repeats for plan in programs}
    return Entry(dispatch.gpus()[0].name, str(call), winner, milliseconds)


def beats(seconds: Sequence[float], rule: Sequence[float]) -> bool:
    """Given a plan's time and the rule's on each sample."""
    return _MARGIN * sum(seconds) < sum(rule) and not _loses(seconds, rule)


def _loses(seconds: Sequence[float], rule: Sequence[float]) -> bool:
    return any(own > _MARGIN * theirs for own, theirs in zip(seconds, rule, strict=True))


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
