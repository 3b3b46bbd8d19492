"""Runs one random case, with NaN in the memory around its arrays, and compares it with its reference."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from attention_cases import jit, split_static
from element_bounds import excess, mismatches
from operators import OPERATORS

MARGIN = 1024  # Elements after a slice, in its parent.


class Outcome(NamedTuple):
    faults: list[str]
    ratios: dict[str, float]  # For each array, the largest of its elements' errors over their bounds.


def all_ones(size, dtype):
    """Every bit set: NaN in each float type, and -1 as an integer."""
    if dtype == np.bool_:
        return np.ones(size, dtype)
    return np.full(size * np.dtype(dtype).itemsize, 255, np.uint8).view(dtype)


def poison_free_memory(sizes):
    """Fills and frees blocks of these sizes in bytes, so that the allocator hands them out next.

    Twice over, since a program may ask for them in another order.
    """
    blocks = [jax.device_put(all_ones(size, np.uint8)) for size in 2 * sorted(sizes, reverse=True)]
    for block in jax.block_until_ready(blocks):
        block.delete()


def slice_offsets(seed):
    """None for whole arrays, or where they may start in their parents. XLA can pass a slice in place."""
    return [None, None, (1, 3, 5, 7), (1, 8, 256)][np.random.default_rng([seed, 2]).integers(4)]


def describe(operator, seed):
    offsets = slice_offsets(seed)
    return f"{operator} {seed}: {OPERATORS[operator].draw(seed)}" + (
        f", sliced at {offsets}" if offsets else ""
    )


def run_trial(trial, offsets, seed):
    arrays, static = split_static(trial.inputs)
    rng = np.random.default_rng(seed)
    starts = {name: int(rng.choice(offsets)) for name in arrays} if offsets else {}
    parents = {
        name: np.concatenate([all_ones(start, x.dtype), x.ravel(), all_ones(MARGIN, x.dtype)])
        for name, start in starts.items()
        for x in [arrays[name]]
    }

    def function(given):
        for name, start in starts.items():
            given[name] = given[name][start:-MARGIN].reshape(arrays[name].shape)
        return trial.function(given | static)

    given = jax.block_until_ready(jax.device_put(arrays | parents))
    compiled = jit(function).lower(given).compile()
    results = [x.size * jnp.dtype(x.dtype).itemsize for x in jax.tree.leaves(compiled.out_info)]
    poison_free_memory([*results, compiled.memory_analysis().temp_size_in_bytes])
    return jax.device_get(compiled(given))


def compare(actual, expected):
    comparable = [
        name for name, x in expected.items() if name in actual and actual[name].shape == x.value.shape
    ]
    ratios = {name: float(excess(actual[name], expected[name]).max(initial=0)) for name in comparable}
    return Outcome(mismatches(actual, expected), ratios)


def run_case(operator, seed, implementation):
    draw, prepare = OPERATORS[operator]
    trial = prepare(draw(seed), implementation)
    return compare(run_trial(trial, slice_offsets(seed), seed), trial.expected)
