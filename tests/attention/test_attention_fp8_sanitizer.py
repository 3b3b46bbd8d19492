"""The FP8 kernels on small ragged shapes. test_attention_sanitizer.py has the command."""

import attention_cases
import fp8_cases
import jax
import pytest
from attention_cases import Case


@pytest.mark.parametrize("d", [128, 256])
def test_ragged_shapes(kernels, d):
    for case in [
        Case("sharp", 131, 1197, d - 16, d - 48),
        Case("causal+documents+sinks+negative_scale", 197, 197, d),
        Case("wild_lengths+wild_offsets+window", 67, 131, d, batch=(5,)),
        Case("bottom_right+key_lengths", 70, 150, d, 16, batch=(4,), heads=34, key_heads=17),
    ]:
        inputs = fp8_cases.make_inputs(case)
        actual = jax.device_get(fp8_cases.forward(inputs, kernels))
        fp8_cases.assert_matches(actual, attention_cases.expect(inputs))
    assert fp8_cases.long_row_error("drift", 67000, d, kernels) < 0.02  # Three sweeps.
