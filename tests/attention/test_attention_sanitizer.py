"""Every attention kernel and feature on small ragged shapes, in one program.

    XLA_PYTHON_CLIENT_ALLOCATOR=platform compute-sanitizer --tool memcheck --report-api-errors no \
        python -m pytest tests/attention/test_attention_sanitizer.py -k cutlass

That allocator gives each buffer an allocation of its own, so that memcheck sees where it ends.
"""

import jax
import pytest
from attention_cases import Case, differentiate, expect, make_inputs, split_static
from element_bounds import assert_within_bounds


def ragged_cases(d):
    return [
        Case("", 131, 197, d),
        Case("sharp", 131, 400, d),  # Some warps of a warpgroup rescale their sums, and others do not.
        Case("causal", 197, 131, d - 8, d - 24, dtype="float16"),
        Case("window+offsets+query_lengths+key_lengths+sinks+d_lse", 131, 197, d),
        Case("causal+documents+reproducible", 197, 197, d),
        # Long rows, and then more tiles than SMs, which Hopper's kernels treat differently.
        Case("bottom_right+documents", 67, 1400, d),
        Case("bottom_right+key_lengths", 130, 1100, d // 2 + 8, 8, batch=(4,), heads=17, key_heads=17),
        Case("causal+dropout", 131, 197, d),
        # Only some warps have offsets to subtract.
        Case("large_logits+causal", 131, 197, d),
        Case("large_logits", 67, 1400, d),
        Case("wild_lengths", 17, 131, d, batch=(5,)),
        Case("mask_b1ts+bias_1hts+soft_cap+alibi+traced_scale+dropout", 131, 197, d),
        Case("mask_1ht1+bias_b11s", 5, 19, d),
        Case("cache", 3, 1100, d, heads=3),
        Case("sparse_b1ts+key_lengths", 197, 331, d),
        Case("compact_1hts+traced_window", 197, 331, d),
        Case("relative_5+bias_b11s+constant_bias+alibi+offsets", 131, 197, d),
        Case("soft_cap+causal", 131, 197, d),
    ]


@pytest.mark.parametrize("d", [64, 128, 256])
def test_ragged_shapes(kernels, d):
    cases = [make_inputs(case) for case in ragged_cases(d)]
    arrays, static = zip(*map(split_static, cases), strict=True)
    results = jax.jit(
        lambda arrays: [differentiate(a | s, kernels) for a, s in zip(arrays, static, strict=True)]
    )
    for actual, inputs in zip(results(arrays), cases, strict=True):
        assert_within_bounds(actual, expect(inputs))
