"""Forces a row of a table of kernels, the way that a tuning does."""

import jax_flashattn as jfa
from jax_flashattn._core import dispatch, planner
from jax_flashattn._core.explain import find_uses
from jax_flashattn._core.tuning import Entry


def calls(function, *args):
    """The custom calls of a program, as one device gets them."""
    return [choice.call for use in find_uses(function, *args) for choice in use.decision.choices]


def pins(row, calls):
    """By the plan's name, a tuning for each plan of that row that serves any of the calls."""
    (gpu,) = dispatch.gpus()
    entries = [
        Entry(gpu.name, str(call), plan.name)
        for call in calls
        for plan in planner._plans(call, gpu)
        if plan.kernel == row
    ]
    return {plan: jfa.Tuning(x for x in entries if x.kernel == plan) for plan in (x.kernel for x in entries)}
