"""Every KDA kernel on small ragged shapes.

    XLA_PYTHON_CLIENT_ALLOCATOR=platform compute-sanitizer --tool memcheck --report-api-errors no \
        python -m pytest tests/kda/test_kda_sanitizer.py -k cutlass

That allocator gives each buffer an allocation of its own, so that memcheck sees where it ends.
"""

import pytest
from kda_reference import check, draw, draw_documents


@pytest.mark.parametrize(
    ("dtype", "shape", "value_dim"),
    [
        ("bfloat16", (2, 65, 3, 128), 128),
        ("bfloat16", (3, 1, 1, 64), 64),
        ("float16", (2, 31, 1, 72), 100),
        ("float16", (2, 96, 2, 5), 3),
    ],
    ids=["one token over", "one token", "one token short", "whole chunks"],
)
def test_ragged_shapes(kernels, dtype, shape, value_dim):
    check(*draw("segments", dtype, shape, value_dim), kernels)


@pytest.mark.parametrize("length", [3, 705], ids=["decoding", "pieces"])
def test_gated_delta_net(kernels, length):
    check(*draw("long memory", "bfloat16", (1, length, 2, 128), 128, group=2, one_decay=True), kernels)


def test_documents_with_an_unused_state(kernels):
    check(*draw_documents([[65, 1]], 3, "bfloat16", 1, 128, 128), kernels)
