"""The forward pass at head dimensions up to 512 under each plan, on small ragged shapes.

XLA_PYTHON_CLIENT_ALLOCATOR=platform compute-sanitizer --tool memcheck --report-api-errors no \
    python -m pytest tests/attention/test_attention_wide_sanitizer.py -k cutlass
"""

import pytest
from attention_cases import Case, expect, make_inputs, split_static
from decoding_cases import check_each_plan

import jax_flashattn as jfa

CASES = [
    Case("", 131, 197, 512),
    Case("causal+sharp", 333, 333, 512, heads=2, key_heads=2),
    Case("causal", 197, 131, 320, 264, dtype="float16"),
    Case("window+offsets+query_lengths+key_lengths+sinks", 131, 397, 512, heads=6, key_heads=2),
    Case("cache+soft_cap+traced_scale", 1, 1500, 512, heads=8, key_heads=2),
    Case("cache+traced_window", 16, 900, 72, 512, heads=8),
    Case("wild_lengths+wild_offsets+causal", 17, 131, 512, batch=(5,)),
    Case("huge_logits+far_sinks", 20, 700, 512),
    Case("bottom_right", 3, 70, 264, 8, batch=(70,), heads=4, key_heads=4),  # More tiles than SMs.
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_ragged_shapes(kernels, case):
    inputs = make_inputs(case)
    arrays, static = split_static({name: x for name, x in inputs.items() if name != "d_out"})
    check_each_plan(
        lambda arrays: jfa.dot_product_attention(
            **arrays, **static, return_residual=True, implementation=kernels
        ),
        arrays,
        expect(inputs),
    )
