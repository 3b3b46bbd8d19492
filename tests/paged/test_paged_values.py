"""`paged_attention` against its float64 reference. Unused slots hold NaN, and unused entries nonsense."""

import jax.numpy as jnp
import numpy as np
import paged_reference as reference
import pytest
from element_bounds import Expected, assert_within_bounds
from paged_cases import DECODING, MIXED, check, on_each_kernel
from paged_reference import FLOAT8, make_batch

import jax_flashattn as jfa

slow = pytest.mark.slow
SINKS = np.float32([-np.inf, 0.5, 6, np.inf])


@pytest.mark.parametrize("batch", [MIXED, DECODING], ids=["mixed", "decoding"])
def test_batches(implementation, batch):
    check(make_batch(*batch, heads=(8, 2), dims=(128, 128), padding=3), implementation)


@slow
@pytest.mark.parametrize(
    ("heads", "dims", "page_size", "dtype", "page_dtype"),
    [
        ((2, 2), (64, 64), 256, "float16", None),
        ((7, 1), (72, 40), 48, "bfloat16", None),
        ((12, 2), (256, 256), 32, "bfloat16", None),
        ((71, 1), (8, 16), 64, "bfloat16", None),
        ((4, 2), (128, 128), 64, "bfloat16", FLOAT8),
        ((4, 2), (48, 64), 16, "float16", FLOAT8),
        ((2, 1), (192, 256), 80, "bfloat16", FLOAT8),
    ],
    ids=str,
)
def test_shapes(implementation, heads, dims, page_size, dtype, page_dtype):
    shapes = {"heads": heads, "dims": dims, "page_size": page_size}
    check(make_batch(*MIXED, **shapes, dtype=jnp.dtype(dtype), page_dtype=page_dtype), implementation)


@slow
@pytest.mark.parametrize(
    "options",
    [
        {"local_window_size": 0},
        {"local_window_size": 100, "sinks": SINKS},
        {"local_window_size": np.asarray(2100, np.int32)},
        {"local_window_size": np.asarray(-1, np.int32)},
        {"logits_soft_cap": 50.0},
        {"logits_soft_cap": 1.5, "key_scale": np.float32([2, -1])},
        {"key_scale": np.float32([0, -0.5]), "value_scale": np.float32([3, -0.25])},
        {"scale": np.asarray(-0.2, np.float32), "sinks": SINKS},
        {"scale": 30.0},
    ],
    ids=lambda options: "+".join(options),
)
def test_options(implementation, options):
    window = options.get("local_window_size")
    arrays = make_batch(*MIXED, dims=(128, 128), window=None if window is None else max(int(window), 0))
    check(arrays | options, implementation)


@slow
@pytest.mark.parametrize("page_dtype", [None, FLOAT8])
def test_more_tiles_than_multiprocessors(implementation, page_dtype):
    rng = np.random.default_rng(1)
    queries = rng.choice([1, 1, 2, 20, 45], 300 if implementation == "cutlass" else 20)
    lengths = queries + rng.integers(0, 300, len(queries))
    arrays = make_batch(lengths, queries, heads=(8, 2), dims=(128, 128), page_dtype=page_dtype, window=200)
    check(arrays | {"local_window_size": 200}, implementation)


@slow
@pytest.mark.parametrize(
    ("batch", "heads", "dims"),
    [(DECODING, 16, (576, 512)), (([300, 70, 9], [2, 40, 1]), 3, (576, 512)), (MIXED, 4, (96, 64))],
    ids=["decoding", "mixed", "narrow"],
)
def test_values_in_the_keys(implementation, batch, heads, dims):
    arrays = make_batch(*batch, heads=(heads, 1), dims=dims, latent=True, page_size=64, padding=2)
    check(arrays | {"value_dim": dims[1], "key_scale": np.float32([0.5])}, implementation)


@slow
@pytest.mark.parametrize(("page_size", "dtype"), [(1, "bfloat16"), (7, "float32")])
def test_the_portable_path_takes_any_page(page_size, dtype):
    arrays = make_batch([300, 9, 1], [5, 9, 1], dims=(5, 3), page_size=page_size, dtype=jnp.dtype(dtype))
    check(arrays, "xla")


@slow
def test_rows_before_the_first_start_and_before_the_first_key_give_zero(implementation):
    arrays = make_batch([5, 20, 300], [9, 200, 3], padding=4)
    arrays["query"] = np.roll(arrays["query"], 3, 0)
    arrays["query_starts"] += 3
    check(arrays, implementation)


@slow
def test_sequences_share_pages(implementation):
    arrays = make_batch([300, 300, 300], [1, 1, 200])
    arrays["page_table"][1:, :10] = arrays["page_table"][0, :10]
    check(arrays, implementation)


@slow
def test_a_sequence_out_of_range_changes_no_other(implementation):
    arrays = make_batch([200, 90, 90, 90, 90, 90, 300], [150, 1, 1, 70, 70, 70, 1])
    expected = reference.attention(**arrays)
    arrays["key_value_seq_lengths"][[1, 3, 4]] = 2**31 - 1, -(2**31), 10**6
    arrays["page_table"][[2, 5], 1:5] = reference.NONSENSE
    arrays["query_starts"][[0, -1]] = -7, 2**31 - 1
    sound = np.r_[:150, -1]
    expected = {name: Expected(x.value[sound], x.bound[sound]) for name, x in expected.items()}
    for actual in on_each_kernel(arrays, implementation).values():
        assert_within_bounds({name: x[sound] for name, x in actual.items()}, expected)


@slow
def test_what_is_unused_changes_no_bit(implementation):
    arrays = make_batch(*MIXED, dims=(128, 128), padding=9, window=300) | {"local_window_size": 300}
    huge = {
        name: np.nan_to_num(arrays[name].astype(np.float32), nan=1e4).astype(jnp.bfloat16)
        for name in ("query", "key_pages", "value_pages")
    }
    with_nan, with_huge = (on_each_kernel(x, implementation) for x in (arrays, arrays | huge))
    for plan, results in with_nan.items():
        for name, x in results.items():
            np.testing.assert_array_equal(x, with_huge[plan][name], f"{plan}: {name}")


@slow
def test_it_agrees_with_dense_attention(implementation):
    arrays = make_batch([64], [40])
    keys, values = (
        arrays[name][arrays["page_table"][0, :4]].reshape(64, 2, 64) for name in ("key_pages", "value_pages")
    )
    options = {"local_window_size": (17, 0), "logits_soft_cap": 9.0, "sinks": np.float32([0, 1, 2, 3])}
    wide = (x.astype(np.float32) for x in (arrays["query"], keys, values))
    dense = jfa.dot_product_attention(*wide, query_offset=24, **options, implementation="xla")
    paged = jfa.paged_attention(**arrays, **options, implementation=implementation)
    np.testing.assert_allclose(np.float32(paged), dense, atol=0.02)


@pytest.mark.parametrize(("tokens", "sequences", "width"), [(0, 2, 3), (3, 0, 3), (3, 2, 0)])
def test_empty_arrays(implementation, tokens, sequences, width):
    query, pages = np.ones((tokens, 2, 8), jnp.bfloat16), np.ones((2, 16, 1, 8), jnp.bfloat16)
    table, lengths, starts = (np.zeros(x, np.int32) for x in ((sequences, width), sequences, sequences + 1))
    out = jfa.paged_attention(
        query, pages, pages, table, lengths, query_starts=starts, implementation=implementation
    )
    assert out.shape == query.shape and not np.any(out)
    assert np.all(
        np.float32(jfa.write_pages(pages, 2 * query[:, :1], table, lengths, query_starts=starts)) == 1
    )
