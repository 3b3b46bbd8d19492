"""Outputs and gradients against the float64 reference, on every implementation."""

import itertools

import numpy as np
import pytest
from attention_cases import (
    DTYPES,
    PATTERNS,
    Case,
    check,
    expect,
    make_inputs,
    over_implementations,
    random_case,
)
from element_bounds import mismatch

KERNEL_DIMS = (64, 128, 256)
MASKINGS = ("causal", "window", "query_lengths", "key_lengths", "documents", "mask")
MAIN_FEATURES = (
    *MASKINGS[1:],
    *("bottom_right", "causal+offsets", "scattered_segments", "bias", "soft_cap", "alibi", "sinks"),
    *("traced_scale", "dropout", "reproducible", "d_lse"),
)
EVERYTHING = (
    "window+offsets+query_lengths+key_lengths+documents+mask+bias+"
    "soft_cap+alibi+sinks+traced_scale+dropout+d_lse"
)


@over_implementations(
    quick=[Case(), Case("causal", 601, 601, dtype="float16"), Case("causal", 300, 530, dtype="float32")],
    thorough=[
        Case(features, length, length, d, heads=4, key_heads=key_heads, dtype=dtype)
        for d in KERNEL_DIMS
        for features in ("", "causal")
        for length, key_heads, dtype in ((128, 4, "bfloat16"), (601, 2, "bfloat16"), (384, 4, "float16"))
    ],
)
def test_plain_and_causal(implementation, case):
    check(case, implementation)


@over_implementations(
    quick=[Case("causal", 1, 1), Case("", 17, 1025, 16), Case("causal", 1025, 8, 16)],
    thorough=[
        *(Case("causal", n, n, KERNEL_DIMS[i % 2]) for i, n in enumerate((8, 17, 127, 129, 192, 193, 1025))),
        *(
            Case(features, t, s, d)
            for features, d in (("", 64), ("causal", 128), ("bottom_right", 256))
            for t, s in ((1, 129), (129, 1), (127, 333), (333, 192), (8, 17))
        ),
        Case("bottom_right", 2048, 2080, 128, batch=(1,), heads=1),
        Case("causal", 2048, 2080, batch=(1,), heads=1),
    ],
)
def test_lengths_off_the_tile(implementation, case):
    check(case, implementation)


@over_implementations(
    quick=[Case("causal", 70, 90, 50, 20)],
    thorough=[
        Case(features, 270, 301, d, e, dtype=dtype)
        for d, e in (
            (8, 8),
            (32, 32),
            (40, 40),
            (50, 50),
            (96, 96),
            (192, 128),
            (64, 136),
            (200, 200),
            (1, 3),
        )
        for features, dtype in (("causal", "bfloat16"), ("key_lengths", "float16"))
    ],
)
def test_head_dimensions(implementation, case):
    check(case, implementation)


@over_implementations(
    quick=[
        Case("documents+bias", 40, 40, batch=(), heads=6, key_heads=2),
        Case("key_lengths+mask", 40, 50, batch=(2, 1, 3), heads=3, key_heads=3),
    ],
    thorough=[
        # More tiles than an H100 has SMs, so that each block takes several.
        *(Case("causal", 200, 200, d, batch=(7,), heads=21, key_heads=7) for d in KERNEL_DIMS),
        Case("", 130, 260, 128, batch=(9,), heads=16, key_heads=16),
        Case("query_lengths+key_lengths", 260, 260, batch=(36,), heads=2, key_heads=2),
        Case("documents+causal+reproducible", 260, 260, 128, batch=(12,), heads=8, key_heads=4),
        Case("causal", 1, 5, batch=(70000,), d=8, heads=1),  # above CUDA's limit on a grid's second axis
    ],
)
def test_batches_and_heads(implementation, case):
    check(case, implementation)


@over_implementations(
    quick=[Case(features, 301, 530, 16, dtype="float32") for features in (*MAIN_FEATURES, EVERYTHING)],
    thorough=[
        Case(features, 401, 530, d, heads=2 * key_heads, key_heads=key_heads, dtype=DTYPES[(i + j) % 2])
        for i, features in enumerate((*MAIN_FEATURES, EVERYTHING, EVERYTHING + "+reproducible"))
        for j, (d, key_heads) in enumerate(zip(KERNEL_DIMS, (2, 1, 1), strict=True))
    ],
)
def test_features(implementation, case):
    check(case, implementation)


LONG_ROW_FEATURES = ("bottom_right", "query_lengths+key_lengths+d_lse", "documents", "cache+reproducible")


@over_implementations(
    thorough=[
        *(
            Case(features, 150, 1400, d, heads=2, key_heads=1 + i // 2, dtype=DTYPES[i % 2])
            for d in KERNEL_DIMS
            for i, features in enumerate(LONG_ROW_FEATURES)
        ),
        *(Case("wild_lengths", 70, 1400, d, batch=(5,), heads=1) for d in KERNEL_DIMS),
        # Enough heads for taller forward tiles, and for the pass to clear and round sums. Narrow, for speed.
        Case("", 130, 1100, 72, 8, batch=(4,), heads=17, key_heads=17, dtype="float16"),
        Case("cache+sinks", 130, 1100, 72, 8, batch=(17,), heads=4, key_heads=2),
        Case("documents+query_lengths", 70, 1100, 8, batch=(17,), heads=4, key_heads=1),
        Case("bottom_right+reproducible", 70, 1100, 8, batch=(17,), heads=4, key_heads=4),
    ]
)
def test_long_rows(implementation, case):
    """Hopper's kernels take other forms here. With shorter rows, d_query has a pass of its own."""
    check(case, implementation)


@over_implementations(
    quick=[
        Case("left_window", 256, 256),
        Case("open_left+broadcast_dropout", 60, 70, key_heads=2),
        Case("open_right+negative_scale"),
    ],
    thorough=[
        *(
            Case(features, d=KERNEL_DIMS[i % 2])
            for i, features in enumerate(
                (
                    "open_left",
                    "open_right",
                    "diagonal",
                    "huge_window",
                    "narrow_bias",
                    "sharp",
                    "causal+zero_scale",
                )
            )
        ),
        Case("distant_cap"),
        Case("distant_sinks+negative_offset", d=128),
        Case("tiny_scale+sinks"),
        Case("causal+dropout", d=128, dtype="float16"),
        Case("narrow_bias", dtype="float16"),
        Case("causal+sharp", d=128, dtype="float16"),
        Case("bias+reproducible"),
        Case("bias", 128, 128, 32, batch=(8,), heads=4, key_heads=4),
        *(Case(f"{features}+causal", 1100, 1100, 128, heads=1) for features in ("documents", "window")),
    ],
)
def test_variants_of_features(implementation, case):
    check(case, implementation)


@over_implementations(
    thorough=[
        Case("+".join(pair), d=KERNEL_DIMS[i % 2])
        for i, pair in enumerate(itertools.combinations(MASKINGS, 2))
    ]
)
def test_pairs_of_maskings(implementation, case):
    check(case, implementation)


def broadcast_case(bias, mask):
    return Case(f"bias_{bias}+mask_{mask}", 261, 270, 32, heads=4, key_heads=2)


@over_implementations(
    quick=[broadcast_case("b11s", "1ht1"), broadcast_case("1ht1", "b11s")],
    thorough=[
        broadcast_case(bias, mask) for bias, mask in zip(PATTERNS, PATTERNS[5:] + PATTERNS[:5], strict=True)
    ],
)
def test_broadcast_patterns(implementation, case):
    check(case, implementation)


HIDING = ("wild_lengths", "left_padding", "negative_offset", "infinite_bias", "causal+wild_offsets")


@over_implementations(
    quick=[Case(f"{features}+d_lse", 300, 300, 16, batch=(5,), heads=1) for features in HIDING],
    thorough=[
        Case(features + more, d=d, batch=(5,), heads=1)
        for features in (*HIDING, "window+wild_offsets")
        for more, d in (("", 128), ("+sinks", 64), ("+reproducible", 256))
    ],
)
def test_rows_with_no_visible_key(implementation, case):
    check(case, implementation)


@over_implementations(
    quick=[Case("bottom_right", 7, 128), Case("cache", 1, 5000, 16, heads=4)],
    thorough=[
        Case("bottom_right", 1, 128),
        *(
            Case("cache", t, s, d, batch=(3,), heads=heads, key_heads=key_heads, dtype=dtype)
            for d in KERNEL_DIMS
            for t, s, heads, key_heads, dtype in (
                (1, 4099, 8, 2, "bfloat16"),
                (3, 2500, 5, 1, "float16"),
                (8, 3000, 2, 2, "bfloat16"),
            )
        ),
        Case("", 1, 20000, 128, batch=(1,), heads=4),
        Case("cache", 5, 700, 128, heads=32),  # more packed rows than a tile holds
        Case("cache", 1, 300, 64, batch=(40,), heads=8, key_heads=4),
        Case("cache", 2, 2000, 192, 128, heads=4),
        *(
            Case(f"cache+{features}", 4, 2100, KERNEL_DIMS[i % 2], heads=6, key_heads=2)
            for i, features in enumerate(
                ("window", "sinks", "alibi+soft_cap", "bias+mask", "documents", "dropout", "query_lengths")
            )
        ),
        Case("wild_lengths+sinks", 2, 2100, batch=(5,)),
        Case("wild_lengths", 1, 2100, 128, batch=(5,)),
    ],
)
def test_decoding(implementation, case):
    check(case, implementation)


@over_implementations(quick=map(random_case, range(4)), thorough=map(random_case, range(4, 40)))
def test_random_combinations(implementation, case):
    check(case, implementation)


@pytest.mark.parametrize("name", ["out", "lse", "query", "key", "value"])
def test_bounds_catch_one_wrongly_hidden_key(name):
    inputs = make_inputs(Case("", 601, 601, batch=(), heads=1))
    logits = inputs["key"][:, 0].astype(np.float32) @ inputs["query"][300, 0].astype(np.float32)
    mask = np.ones((601, 601), bool)
    mask[300, np.argsort(logits)[400]] = False  # a key of about average weight
    assert mismatch(expect(inputs | {"mask": mask})[name].value, expect(inputs)[name])
