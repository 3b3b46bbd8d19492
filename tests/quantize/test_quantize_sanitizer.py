"""The kernels that make or read 8-bit weights on small ragged shapes, in one program.

    XLA_PYTHON_CLIENT_ALLOCATOR=platform compute-sanitizer --tool memcheck --report-api-errors no \
        python -m pytest tests/quantize/test_quantize_sanitizer.py

That allocator gives each buffer an allocation of its own, so that memcheck sees where it ends.
"""

import pytest
import quantize_cases as cases
import routing_cases


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_ragged_shapes(kernels, dtype):
    programs = [
        cases.quantize(dtype, (7, 136), (1, 128)),
        cases.quantize("float32", (2, 130, 136), (1, 128, 128)),
        cases.quantize(dtype, (1, 300, 2, 72), (1, None, 1, None)),
        cases.both_ways(dtype, (2, 136, 8)),
        cases.weight_only(dtype, (1, 0, 130), 144, 96, extras="c bias alpha", activation="swiglu"),
        cases.weight_only(dtype, (1, 0, 17), 16, 144, transpose_rhs=True),
        routing_cases.decode(dtype, width=144, hidden=48, in_8_bits=True),
    ]
    cases.run_together(programs)
