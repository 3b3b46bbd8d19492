"""Everything in 8 bits beside our bfloat16 and DeepGEMM. Each part has a file."""

import tables

from suites import fp8_attention, fp8_grouped, fp8_weights

PARTS = (fp8_grouped, fp8_weights, fp8_attention)

WORKERS = 3
CASES = {case: steps for part in PARTS for case, steps in part.CASES.items()}


def report(results: tables.Results) -> str:
    return "\n\n".join(part.report(results) for part in PARTS)
