"""Hopper's decoding kernel under each of its plans, on small ragged shapes with NaN in all unused memory.

XLA_PYTHON_CLIENT_ALLOCATOR=platform compute-sanitizer --tool memcheck --report-api-errors no \
    python -m pytest tests/attention/test_decoding_sanitizer.py -k cutlass
"""

import jax.numpy as jnp
import numpy as np
import paged_reference
import pytest
from attention_cases import Case, expect, make_inputs, split_static
from decoding_cases import check_each_plan

import jax_flashattn as jfa

DENSE = [
    Case("", 1, 1500, 128, heads=4),
    Case("cache+sinks", 3, 1100, 64, batch=(3,), heads=6, key_heads=2),
    Case("key_lengths", 1, 900, 64, heads=71),
    # Tiles begin and end in the middle of a query's heads.
    Case("cache+sharp", 50, 1300, 128, heads=7),
    Case("cache+soft_cap+sinks", 23, 2100, 256, heads=3),
    Case("traced_window+offsets+query_lengths+key_lengths", 70, 2100, 72, 40),
    Case("window+offsets", 30, 600, 72, 40),
    Case("traced_shifted_window+offsets+traced_scale", 9, 800, 136, 200),
    Case("wild_lengths+far_sinks", 2, 700, 24, batch=(5,)),
    Case("traced_empty_window", 2, 300),
    Case("negative_scale+key_lengths", 2, 700),
    Case("zero_scale+key_lengths", 2, 700),
    Case("distant_cap+key_lengths", 2, 700),
    Case("large_logits", 5, 900, 128),
    Case("huge_logits", 5, 900, 128),
    # A CTA has more pieces than its queue holds, and a lane measures several sequences.
    Case("key_lengths", 1, 150, 16, batch=(700,), heads=1),
    *(Case("cache", 40, 2100, d, dtype="float16") for d in (64, 128, 256)),
]


@pytest.mark.parametrize("case", DENSE, ids=str)
def test_dense_cache(kernels, case):
    inputs = make_inputs(case)
    arrays, static = split_static({name: x for name, x in inputs.items() if name != "d_out"})
    check_each_plan(
        lambda arrays: jfa.dot_product_attention(
            **arrays, **static, return_residual=True, implementation=kernels
        ),
        arrays,
        expect(inputs),
    )


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize(
    ("dtype", "dims", "page_size", "queries", "window"),
    [
        ("bfloat16", (128, 128), 16, None, None),
        ("bfloat16", (64, 48), 48, [1, 0, 40, 2, 1, 5], None),
        ("bfloat16", (256, 256), 256, [3, 1, 1, 0, 1, 30], 300),
        ("bfloat16", (112, 128), 32, [1, 1, 2, 1, 1, 3], 70),
        ("float16", (64, 64), 64, None, 1000),
        ("float16", (128, 128), 16, [1, 0, 40, 2, 1, 5], None),
        ("float16", (192, 128), 128, None, None),
    ],
)
def test_paged_cache(kernels, bits, dtype, dims, page_size, queries, window):
    arrays = paged_reference.make_batch(
        [2500, 1, 129, 16, 0, 700],
        queries,
        heads=(6, 2),
        dims=dims,
        page_size=page_size,
        dtype=jnp.dtype(dtype),
        page_dtype=paged_reference.FLOAT8 if bits == 8 else None,
        padding=0 if queries is None else 3,
        window=window,
    )
    arrays |= {"sinks": np.float32([1, -np.inf, 3, np.inf, 2, 1])} if window else {}
    arrays |= (
        {"key_scale": np.float32([0.5, -1.5]), "value_scale": np.float32([-2, 0.3])} if bits == 8 else {}
    )
    static = {"local_window_size": window, "logits_soft_cap": 4.0 if page_size == 32 else None}
    check_each_plan(
        lambda arrays: jfa.paged_attention(**arrays, **static, return_residual=True, implementation=kernels),
        arrays,
        paged_reference.attention(**arrays, **static),
    )
