"""What `jfa.autotune` gains: each program is tuned, and then timed with and without its tuning."""

import dataclasses
import functools
import statistics

import tables
from contenders import BOTH, FORWARD, Contender, Problem, Programs, jax_program, machine
from workers import Steps

import jax_flashattn as jfa
from suites import attention, grouped

RULE, TUNED = "Rule", "Tuned"


def tune(problem: Problem, contender: Contender, passes: str) -> Steps:
    programs = Programs(problem, {RULE: contender}, [passes])
    yield None

    tuning = jfa.autotune(jax_program(contender.function, passes, problem.differentiable), *programs.shapes)
    entries = [
        {
            "target": str(entry.target),
            "problem": str(entry.problem),
            "winner": str(entry.kernel),
            "milliseconds": {plan: float(time) for plan, time in entry.milliseconds.items()},
        }
        for entry in tuning.entries
    ]
    result = {"entries": entries, "machine": machine()}
    yield result

    programs.add({TUNED: dataclasses.replace(contender, tracing=lambda: tuning)})
    yield None

    return result | {"seconds": programs.time()}


def _attention(passes: str, *sizes: int, queries: int | None = None, window: int | None = None) -> tuple:
    shape = attention.Shape(*sizes, queries=queries)
    contender = attention.ours(is_causal=shape.causal, local_window_size=window and (window, 0))
    label = f"{shape} window {window}" if window else str(shape)
    return f"attention {label}, {passes}", functools.partial(tune, shape.problem(), contender, passes)


def _grouped(passes: str, *sizes: int) -> tuple:
    shape = grouped.Shape(*sizes)
    return f"grouped ({shape}), {passes}", functools.partial(tune, shape.problem(), grouped.ours(), passes)


FULL, CAUSAL = False, True
WORKERS = 6
CASES = dict(
    [
        # Batch, keys, heads, key heads, dimension.
        _attention(FORWARD, 4, 4096, 32, 32, 64, FULL),
        _attention(FORWARD, 32, 1024, 12, 12, 64, CAUSAL),
        _attention(FORWARD, 2, 8192, 32, 8, 128, CAUSAL),
        _attention(FORWARD, 16, 1024, 16, 16, 128, FULL),
        _attention(FORWARD, 4, 4096, 8, 8, 256, CAUSAL),
        _attention(FORWARD, 1, 2048, 8, 8, 128, CAUSAL),
        _attention(FORWARD, 256, 197, 12, 12, 64, FULL),
        _attention(FORWARD, 512, 64, 16, 16, 128, FULL),
        _attention(FORWARD, 3, 3001, 14, 2, 64, CAUSAL),
        _attention(FORWARD, 2, 8192, 16, 4, 128, CAUSAL, window=256),
        _attention(BOTH, 16, 1024, 12, 12, 64, CAUSAL),
        _attention(BOTH, 1, 8192, 32, 8, 128, CAUSAL),
        _attention(BOTH, 4, 2048, 8, 8, 256, FULL),
        _attention(BOTH, 24, 577, 16, 16, 64, FULL),
        _attention(BOTH, 1, 4096, 8, 1, 128, CAUSAL),
        _attention(BOTH, 2, 8192, 8, 4, 256, CAUSAL, window=1024),
        _attention(FORWARD, 1, 131072, 32, 8, 128, queries=1),
        _attention(FORWARD, 17, 16384, 32, 8, 128, queries=1),
        _attention(FORWARD, 64, 2048, 12, 12, 64, queries=1),
        _attention(FORWARD, 8, 8191, 8, 4, 256, queries=1),
        _attention(FORWARD, 4, 32768, 32, 8, 128, queries=4),
        _attention(FORWARD, 1, 65536, 32, 8, 128, queries=256),
        # M, G, K, N.
        _grouped(FORWARD, 64, 8, 4096, 14336),
        _grouped(FORWARD, 512, 128, 2048, 1536),
        _grouped(FORWARD, 4096, 64, 2048, 2048),
        _grouped(FORWARD, 65536, 128, 768, 2048),
        _grouped(FORWARD, 10007, 7, 1000, 3000),
        _grouped(BOTH, 2048, 64, 1024, 2048),
        _grouped(BOTH, 32768, 32, 2880, 2880),
        _grouped(BOTH, 98304, 128, 1536, 256),
    ]
)


def times(results: tables.Results, case: str) -> list[tables.Figure]:
    """By the rule, tuned, and the first over the second."""
    passes = case.rpartition(", ")[2]
    rule, tuned = (tables.seconds(results, case, passes, name) for name in (RULE, TUNED))
    return [rule, tuned, tables.ratio(rule, tuned)]


def candidates(entry: dict) -> str:
    """The rule's plan is first, and the winner bold. Names are cut to the parts that differ."""
    plans = entry["milliseconds"]
    paths = [plan.split("/") for plan in plans]
    shared = set.intersection(*(set(path[:-1]) for path in paths))

    def show(plan: str, path: list[str]) -> str:
        text = f"{'/'.join(part for part in path if part not in shared)} {plans[plan]:.3f}"
        return f"**{text}**" if plan == entry["winner"] else text

    return f"{paths[0][0]}: {', '.join(map(show, plans, paths))}"


def summary(results: tables.Results) -> str:
    gains = {case: gain for case in CASES if not isinstance(gain := times(results, case)[2], str)}
    if not gains:
        return "No program was timed."
    rows = [[f"Geometric mean of {len(gains)} programs", statistics.geometric_mean(gains.values())]]
    for title, case in (("Best", max(gains, key=gains.get)), ("Worst", min(gains, key=gains.get))):
        rows.append([f"{title}: {case}", gains[case]])
    return tables.table(["", "Gain"], ([title, f"{gain:.3f}"] for title, gain in rows))


def report(results: tables.Results) -> str:
    rows = []
    for case in CASES:
        rule, tuned, gain = times(results, case)
        entries = results.get(case, {}).get("entries", [])
        plans = "<br>".join(map(candidates, (x for x in entries if x["milliseconds"])))
        milliseconds = (tables.cell(".3f", x, scale=1e3) for x in (rule, tuned))
        rows.append([case, plans, *milliseconds, tables.cell(".3f", gain)])
    table = tables.table(["Program", "Candidates, ms", "Rule, ms", "Tuned, ms", "Gain"], rows, text_columns=2)
    return f"{summary(results)}\n\n<details><summary>Every program</summary>\n\n{table}\n\n</details>"
