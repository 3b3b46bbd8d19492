"""`grouped_matmul` with an epilogue, with skewed groups, and with few rows."""

import functools

import numpy as np
import tables
from contenders import FORWARD, OURS, compare

from suites.grouped import GROUPED, SHAPES, TORCH, Shape, ours, rates, uneven_sizes

ACTIVATIONS = ("relu", "gelu", "silu", "swiglu")
EPILOGUES = {OURS: ours()} | {name: ours(name) for name in ACTIVATIONS}
# The shorter K is, the more an epilogue weighs. These are the shortest and a usual one.
EPILOGUE_SHAPES = ("qwen3-30b-down", "olmoe-up")


def half_empty(rows: int, groups: int) -> np.ndarray:
    sizes = np.zeros(groups, int)
    sizes[::2] = uneven_sizes(rows, groups // 2)
    return sizes


def one_large(rows: int, groups: int) -> np.ndarray:
    return np.insert(uneven_sizes(rows // 5, groups - 1), groups // 2, rows - rows // 5)


SKEWED = {
    f"{name}, {label}": SHAPES[name]._replace(spread=spread)
    for name in ("qwen3-30b-up", "gpt-oss-down")
    for label, spread in (("half the groups empty", half_empty), ("80% of the rows in one group", one_large))
}
# No group is empty, so that every weight is read.
FEW_ROWS = Shape(64, 8, 4096, 14336, lambda rows, groups: 1 + uneven_sizes(rows - groups, groups))
DECODING = f"Decoding ({FEW_ROWS})"

WORKERS = 1
CASES = {
    **{x: functools.partial(compare, SHAPES[x].problem(), EPILOGUES, [FORWARD]) for x in EPILOGUE_SHAPES},
    **{name: functools.partial(compare, shape.problem(), GROUPED) for name, shape in SKEWED.items()},
    DECODING: functools.partial(compare, FEW_ROWS.problem(), GROUPED, [FORWARD]),
}


def report(results: tables.Results) -> str:
    def seconds(case: str, name: str) -> tables.Figure:
        return tables.seconds(results, case, FORWARD, name)

    epilogues = (
        [
            case,
            *(tables.cell(".3f", tables.ratio(seconds(case, x), seconds(case, OURS))) for x in ACTIVATIONS),
        ]
        for case in EPILOGUE_SHAPES
    )
    terabytes = 2 * FEW_ROWS.groups * FEW_ROWS.k * FEW_ROWS.n / 1e12
    bandwidths = (tables.cell(".2f", tables.ratio(terabytes, seconds(DECODING, x))) for x in GROUPED)
    return "\n\n".join(
        [
            tables.table(
                ["Forward time with a bias and an activation, over the plain one", *ACTIVATIONS], epilogues
            ),
            tables.rate_table(
                "Skewed groups, TFLOP/s", rates(results, SKEWED), list(SKEWED), list(GROUPED), TORCH
            ),
            tables.table(["Weights read, TB/s", *GROUPED], [[DECODING, *bandwidths]]),
        ]
    )
