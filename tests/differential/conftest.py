"""The cases and references come from each operator's own tests."""

import pathlib
import sys

TESTS = pathlib.Path(__file__).parents[1]
sys.path += [
    str(TESTS / folder)
    for folder in ("", "attention", "cross_entropy", "grouped", "kda", "norm", "paged", "quantize")
]
