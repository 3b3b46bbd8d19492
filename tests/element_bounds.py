"""Compares arrays with a reference that bounds the error of each element."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np


class Expected(NamedTuple):
    value: np.ndarray
    bound: np.ndarray


def rounding(x, dtype):
    """The most that rounding `x` to `dtype` can change it."""
    limits = jnp.finfo(dtype)
    return float(limits.eps) / 2 * np.abs(x) + float(limits.smallest_subnormal)


def excess(actual, expected):
    """Each element's error over its bound. It is infinite where only one side is NaN."""
    actual = np.asarray(actual, np.float64)
    same = (actual == expected.value) | (np.isnan(actual) & np.isnan(expected.value))
    with np.errstate(invalid="ignore", divide="ignore"):
        ratio = np.abs(actual - expected.value) / expected.bound
    return np.where(same, 0, np.where(np.isnan(ratio), np.inf, ratio))


def mismatch(actual, expected):
    """Says where `actual` leaves its bounds, or returns None."""
    actual = np.asarray(actual, np.float64)
    if actual.shape != expected.value.shape:
        return f"shape {actual.shape}, expected {expected.value.shape}"
    ratio = excess(actual, expected)
    wrong = np.argwhere(ratio > 1)
    if not len(wrong):
        return None
    worst = tuple(map(int, np.unravel_index(np.argmax(ratio), ratio.shape)))
    return (
        f"{len(wrong)} of {actual.size} wrong, {np.isnan(actual).sum()} NaN, between {wrong.min(0)} and "
        f"{wrong.max(0)} of {actual.shape}; at {worst}, {actual[worst]:.6g} for {expected.value[worst]:.6g} "
        f"is {ratio[worst]:.3g} times the bound"
    )


def mismatches(actual, expected):
    """A line for each array of the dict `actual` that differs from its `Expected`, is missing or is extra."""
    if actual.keys() != expected.keys():
        return [f"got {sorted(actual)}, expected {sorted(expected)}"]
    return [f"{name}: {fault}" for name in expected if (fault := mismatch(actual[name], expected[name]))]


def assert_within_bounds(actual, expected):
    faults = mismatches(actual, expected)
    assert not faults, "\n".join(faults)
