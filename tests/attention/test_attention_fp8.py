"""Attention on 8-bit inputs, and under quantization="fp8"."""

import fp8_cases
import pytest
from attention_cases import Case, over_implementations


@over_implementations(
    quick=[Case("causal+key_lengths+sinks", 70, 90, 80)],
    thorough=[Case("documents+d_lse", 200, 200, 128, dtype="float16"), Case("bias+soft_cap", 70, 90, 128)],
    kernels_only=[
        Case("", 128, 128, 128),
        Case("causal+d_lse", 1300, 1300, 128, batch=(1,)),
        Case("", 200, 2300, 256, batch=(1,), dtype="float16"),
        Case("window+offsets+query_lengths", 500, 700, 96, heads=4, key_heads=2),
        Case("documents+causal", 1200, 1200, 256, batch=(1,)),
        Case("scattered_segments+far_sinks", 150, 300, 192, 128, heads=4),
        Case("wild_lengths+wild_offsets+causal", 130, 200, 128, batch=(5,)),
        Case("negative_scale+traced_window", 300, 300, 256),
        Case("zero_scale+negative_offset", 100, 100, 128),
        Case("sharp", 100, 1500, 128, 64),
        Case("huge_logits", 100, 1100, 128),
        # The decoding kernel takes these two.
        Case("cache+sinks+soft_cap", 3, 1100, 128, heads=8, key_heads=2),
        Case("bottom_right+traced_scale", 70, 8200, 128, batch=(1,)),
    ],
)
def test_both_passes_give_the_reference(implementation, case):
    fp8_cases.check(case, implementation)


@pytest.mark.parametrize(
    ("kind", "dim"), [("offset", 128), ("drift", 256), ("middle_key", 128), ("last_key", 256)]
)
def test_a_long_row_stays_accurate(kernels, kind, dim):
    assert fp8_cases.long_row_error(kind, 131072, dim, kernels) < 0.02
