"""Every kernel of paged attention on small ragged batches, and on indices that make no sense.

    XLA_PYTHON_CLIENT_ALLOCATOR=platform compute-sanitizer --tool memcheck --report-api-errors no \
        python -m pytest tests/paged/test_paged_sanitizer.py -k cutlass

That allocator gives each buffer an allocation of its own, so that memcheck sees where it ends.
"""

import numpy as np
import pytest
from paged_cases import check, on_each_kernel
from paged_reference import FLOAT8, NONSENSE, make_batch

FORMS = {
    "d40": {"heads": (3, 1), "dims": (40, 24)},
    "d128": {"heads": (4, 2), "dims": (128, 128), "page_size": 32},
    "d256": {"heads": (2, 1), "dims": (256, 256)},
    "d128 in 8 bits": {"heads": (2, 1), "dims": (128, 128), "page_dtype": FLOAT8},
    "d256 in 8 bits": {"heads": (2, 1), "dims": (256, 256), "page_dtype": FLOAT8},
    "latent": {"heads": (2, 1), "dims": (576, 512), "latent": True},
}


@pytest.mark.parametrize("form", FORMS)
def test_ragged_batches_and_nonsense(kernels, form):
    arrays = make_batch([2100, 1, 70, 33], [67, 1, 70, 2], **FORMS[form], padding=1)
    arrays["value_dim"] = FORMS[form]["dims"][1]
    check(arrays, kernels)

    # The results are unspecified, but each call must end, and stay inside its buffers.
    tokens, rng = len(arrays["query"]), np.random.default_rng(0)
    arrays["page_table"][:] = rng.choice([*NONSENSE, 0, 1], arrays["page_table"].shape)
    arrays["key_value_seq_lengths"][:] = 2**31 - 1, -5, 10**6, 7
    for starts in ([0, tokens, 0, tokens, 0], [-9, 3, 2**31 - 1, 130, -(2**31)]):
        for results in on_each_kernel(arrays | {"query_starts": np.int32(starts)}, kernels).values():
            assert results["out"].shape[0] == tokens
