"""MLA and pages of 512 under each plan, on small ragged batches with NaN in all unused memory.

XLA_PYTHON_CLIENT_ALLOCATOR=platform compute-sanitizer --tool memcheck --report-api-errors no \
    python -m pytest tests/paged/test_paged_latent_sanitizer.py -k cutlass
"""

import jax.numpy as jnp
import numpy as np
import pytest
from decoding_cases import check_each_plan
from paged_reference import FLOAT8, attention, make_batch

import jax_flashattn as jfa

# Each is the batch, and the options of the call.
CASES = {
    "decoding": ({"lengths": [1, 63, 64, 65, 0, 700, 2100], "heads": (16, 1), "page_size": 64}, {}),
    "128_heads": ({"lengths": [130, 1500, 17], "heads": (128, 1), "padding": 2}, {}),
    "drafts": ({"lengths": [900, 3, 200], "queries": [3, 3, 3], "heads": (40, 1), "page_size": 48}, {}),
    "chunks": (
        {"lengths": [333, 5, 1200, 90], "queries": [333, 1, 70, 0], "heads": (5, 1), "padding": 3},
        {"scale": 0.3},
    ),
    "chunks_of_128_heads": (
        {"lengths": [70, 300], "queries": [70, 2], "heads": (128, 1), "page_size": 128},
        {},
    ),
    "options": (
        {"lengths": [1000, 40, 517], "queries": [1, 9, 30], "heads": (6, 2), "window": 300, "page_size": 32},
        {
            "local_window_size": 300,
            "logits_soft_cap": 2.5,
            "sinks": np.float32([3, -np.inf, 0, 8, 1, -2]),
            "key_scale": np.float32([2, -0.5]),
        },
    ),
    "narrower": ({"lengths": [300, 77], "heads": (3, 1), "dims": (328, 264), "dtype": jnp.float16}, {}),
    "separate_values": (
        {"lengths": [700, 90], "queries": [1, 40], "heads": (8, 2), "dims": (512, 512), "latent": False},
        {"value_scale": np.float32([2, -0.5])},
    ),
}


def check(name, implementation, **changes):
    batch, options = CASES[name]
    batch = {"dims": (576, 512), "latent": True} | batch | changes
    arrays = make_batch(**batch)
    options = options | ({"value_dim": batch["dims"][1]} if batch["latent"] else {})
    check_each_plan(
        lambda arrays: jfa.paged_attention(
            **arrays, **options, return_residual=True, implementation=implementation
        ),
        arrays,
        attention(**arrays, **options),
    )


@pytest.mark.parametrize("name", CASES)
def test_ragged_batches(kernels, name):
    check(name, kernels)


@pytest.mark.parametrize("name", ["decoding", "128_heads", "options"])
def test_8_bit_pages(kernels, name):
    check(name, kernels, page_dtype=FLOAT8)


def test_lengths_and_pages_out_of_range_change_no_other_sequence(kernels):
    arrays = make_batch([200, 70, 90, 300], heads=(128, 1), dims=(576, 512), latent=True)
    expected = attention(**arrays, value_dim=512)
    arrays["key_value_seq_lengths"][1:3] = 2**31 - 1, -(2**31)

    def sound_rows(arrays):
        results = jfa.paged_attention(**arrays, value_dim=512, return_residual=True, implementation=kernels)
        return [x[::3] for x in results]

    check_each_plan(sound_rows, arrays, {name: x._make(y[::3] for y in x) for name, x in expected.items()})
