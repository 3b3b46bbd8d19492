"""Formats results as Markdown. A figure that was not measured is text that says why."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence

from contenders import BOTH, FORWARD, OURS
from workers import Result

Results = Mapping[str, Result]  # By case.
Figure = float | str
Rates = Callable[[str, str, str], Figure]  # Takes a case, the passes and a contender.
PASSES = (FORWARD, BOTH)
NOT_RUN = "not run"


def table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    rule = ["---" if column < text_columns else "--:" for column in range(len(header))]
    first, *others = ("|" + "".join(f" {x} |" if x else " |" for x in row) for row in (header, *rows))
    return "\n".join([first, f"|{'|'.join(rule)}|", *others])


def absence(results: Results, case: str) -> str:
    return "failed" if "error" in results.get(case, {}) else NOT_RUN


def seconds(results: Results, case: str, passes: str, name: str) -> Figure:
    """Empty for a contender that the case does not have."""
    if "seconds" not in results.get(case, {}):
        return absence(results, case)
    figure = results[case]["seconds"].get(passes, {}).get(name, "")
    return figure.partition(":")[0] if isinstance(figure, str) else figure


def ratio(top: Figure, bottom: Figure) -> Figure:
    if isinstance(top, str):
        return top
    return bottom if isinstance(bottom, str) else top / bottom


def cell(style: str, *figures: Figure, scale: float = 1) -> str:
    """Figures as "a / b"."""
    if isinstance(figures[0], str) and len(set(figures)) == 1:
        return figures[0]
    return " / ".join(x if isinstance(x, str) else format(x * scale, style) for x in figures)


def mean_cell(style: str, *columns: Sequence[Figure]) -> str:
    """Geometric means as "a / b". A mean that lacks some of the cases says so."""
    means = []
    for column in columns:
        numbers = [x for x in column if not isinstance(x, str)]
        if not numbers:
            means.append(column[0])
            continue
        part = "" if len(numbers) == len(column) else f" ({len(numbers)} of {len(column)})"
        means.append(format(statistics.geometric_mean(numbers), style) + part)
    return " / ".join(means) if means[0][:1].isdigit() else cell(style, *means)


def teraflops(results: Results, forward_flops: Mapping[str, float], both_factor: float) -> Rates:
    def rate(case: str, passes: str, name: str) -> Figure:
        flops = forward_flops[case] * (both_factor if passes == BOTH else 1)
        return ratio(flops / 1e12, seconds(results, case, passes, name))

    return rate


def rate_columns(
    rates: Rates, cases: Sequence[str], names: Sequence[str], rivals: Sequence[str]
) -> dict[str, tuple[str, list[list[Figure]]]]:
    """By title, a style and the figures [passes][case]: each name's rate, then ours over each rival."""
    columns = {
        name: (".0f", [[rates(case, each, name) for case in cases] for each in PASSES]) for name in names
    }
    for rival in rivals:
        ratios = [[ratio(rates(x, each, OURS), rates(x, each, rival)) for x in cases] for each in PASSES]
        columns[f"Ours over {rival}"] = ".2f", ratios
    return columns


def rate_table(title: str, rates: Rates, cases: Sequence[str], names: Sequence[str], rival: str) -> str:
    columns = rate_columns(rates, cases, names, [rival])
    rows = [
        [case, *(cell(style, forward[i], both[i]) for style, (forward, both) in columns.values())]
        for i, case in enumerate(cases)
    ]
    means = ["**Geometric mean**", *(mean_cell(style, *figures) for style, figures in columns.values())]
    return table([title, *columns], [*rows, means])


def rate_summary(rates: Rates, cases: Sequence[str], names: Sequence[str]) -> str:
    """Geometric means with their range. The first name is ours."""
    rows = []
    for title, (style, figures) in rate_columns(rates, cases, names, names[1:]).items():
        numbers = [x for column in figures for x in column if not isinstance(x, str)]
        spread = f"{min(numbers):{style}} to {max(numbers):{style}}" if numbers else ""
        rows.append([title, *(mean_cell(style, column) for column in figures), spread])
    return table(["TFLOP/s", "Forward", "Forward+backward", "Range"], rows)
