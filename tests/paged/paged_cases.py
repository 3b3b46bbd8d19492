"""Runs a batch of paged_reference.py on every kernel that serves it, and compares the results."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import paged_reference as reference
import pinning
from element_bounds import assert_within_bounds, mismatches

import jax_flashattn as jfa
from jax_flashattn._core import dispatch, extension, planner
from jax_flashattn._core.tuning import Entry

# Lengths and queries: decoding, a whole prompt, chunks on short and long keys, and sequences with no queries.
MIXED = ((700, 150, 1, 333, 0, 2300, 64, 40), (1, 150, 1, 70, 0, 19, 3, 0))
DECODING = ((1, 15, 16, 17, 129, 2300, 0), None)


def attend(inputs, implementation):
    out, lse = jfa.paged_attention(**inputs, return_residual=True, implementation=implementation)
    return {"out": out, "lse": lse}


def _tunings(function, arrays):
    """By name, the first plan of each built row, and each that leaves the decoding kernel out."""
    (gpu,), (call,) = dispatch.gpus(), pinning.calls(function, arrays)
    plans = {}
    for plan in planner._built_plans(call, gpu):
        plans.setdefault((plan.kernel, "decoded_queries=0" in plan.name), plan.name)
    return {name: jfa.Tuning([Entry(gpu.name, str(call), name)]) for name in plans.values()}


def on_each_kernel(inputs, implementation):
    """The results by plan. The NumPy arrays among `inputs` are traced."""
    arrays = {name: x for name, x in inputs.items() if isinstance(x, np.ndarray)}

    def function(arrays):
        return attend(inputs | arrays, implementation)

    def each_plan(arrays):
        for name, tuning in tunings.items():
            with tuning:
                yield name, function(arrays)

    tunings = _tunings(function, arrays) if implementation == "cutlass" else {"portable": jfa.Tuning([])}
    return jax.device_get(jax.jit(lambda arrays: dict(each_plan(arrays)))(arrays))


def check(inputs, implementation):
    expected = reference.attention(**inputs)
    results = on_each_kernel(inputs, implementation)
    faults = [
        f"{plan}: {fault}" for plan, actual in results.items() for fault in mismatches(actual, expected)
    ]
    assert not faults, "\n".join(faults)


def for_row(name):
    """For tests/test_rows.py: a function, its arrays, and a check of its results."""
    row = extension.rows[name]
    dim, dtype = int(row["key_dim"]), jnp.dtype(row["dtype"])
    page_dtype = reference.FLOAT8 if row["page_bits"] == "8" else dtype
    shapes = {"heads": (6, 1), "dims": (dim, dim), "page_size": 48}
    arrays = reference.make_batch(*MIXED, **shapes, dtype=dtype, page_dtype=page_dtype, padding=5)
    arrays |= {"sinks": np.linspace(-2, 4, 6, dtype=np.float32), "key_scale": np.float32(0.7)}
    expected = functools.cache(lambda: reference.attention(**arrays))
    return (
        lambda arrays: attend(arrays, "cutlass"),
        arrays,
        lambda actual: assert_within_bounds(actual, expected()),
    )
