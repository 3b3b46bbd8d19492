"""Runs a forward call under each plan of Hopper's decoding kernel."""

import jax
import pinning
import pytest
from element_bounds import mismatches

from jax_flashattn._core import dispatch, extension


def check_each_plan(function, arrays, expected):
    """`function(arrays)` gives out and lse."""
    if dispatch.gpus()[0].capability != 90:
        pytest.skip("needs a Hopper GPU")
    calls = pinning.calls(function, arrays)
    rows = [row for row in extension.kernels if row.startswith(("attention_decode/", "attention_wide/"))]
    pins = {name: tuning for row in rows for name, tuning in pinning.pins(row, calls).items()}
    if not rows:
        pytest.skip("this build has no decoding kernel")
    assert pins

    def each_plan(arrays):
        for name, tuning in pins.items():
            with tuning:
                yield name, dict(zip(("out", "lse"), function(arrays), strict=True))

    results = jax.device_get(jax.jit(lambda arrays: dict(each_plan(arrays)))(arrays))
    expected = {name: expected[name] for name in ("out", "lse")}
    faults = [
        f"{plan}: {fault}" for plan, actual in results.items() for fault in mismatches(actual, expected)
    ]
    assert not faults, "\n".join(faults)
