"""`write_pages` against its reference, bit for bit."""

import jax
import jax.numpy as jnp
import numpy as np
import paged_reference as reference
import pytest
from paged_reference import FLOAT8, NONSENSE

import jax_flashattn as jfa

RNG = np.random.default_rng(0)


def check(*arrays, **options):
    with jax.numpy_rank_promotion("raise"):
        actual = jax.jit(jfa.write_pages)(*arrays, **options)
    assert actual.dtype == arrays[0].dtype
    np.testing.assert_array_equal(np.float32(actual), np.float32(reference.write(*arrays, **options)))
    return np.float32(actual)


def draw(tokens, page_dtype=jnp.bfloat16, dtype=jnp.bfloat16):
    """Pages of 5 slots, new tokens, and a table for 4 sequences."""
    table = RNG.permutation(12).reshape(4, 3).astype(np.int32)
    return (
        np.full((12, 5, 2, 3), np.nan, page_dtype),
        RNG.standard_normal((tokens, 2, 3)).astype(dtype),
        table,
    )


def test_one_token_each():
    written = check(*draw(6), np.int32([1, 5, 6, 15]))
    assert np.isfinite(written).sum() == 4 * 2 * 3


def test_chunks_between_padding():
    written = check(*draw(22), np.int32([12, 3, 7, 5]), query_starts=np.int32([2, 13, 13, 20, 21]))
    assert np.isfinite(written).sum() == 19 * 2 * 3


@pytest.mark.parametrize(("page_dtype", "largest"), [(FLOAT8, 448), (jnp.float16, 65504)])
def test_it_divides_by_the_scale_and_saturates(page_dtype, largest):
    pages, new, table = draw(4, page_dtype, np.float32)
    new[:2, 0, 0] = 1e6, -np.inf
    written = check(pages, new, table, np.int32([1, 5, 6, 15]), scale=np.float32([0.25, 2]))
    assert (np.nanmin(written), np.nanmax(written)) == (-largest, largest)


def test_what_is_out_of_range_writes_nothing():
    pages, new, table = draw(16)
    starts = np.int32([0, 4, 8, 12, 16])
    assert (
        np.isfinite(
            check(pages, new, table, np.int32([2, 17, -(2**31), 2**31 - 1]), query_starts=starts)
        ).sum()
        == 24
    )
    table[:, 0] = NONSENSE
    assert np.isnan(check(pages, new, table, np.int32([4] * 4), query_starts=starts)).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"new": np.zeros((4, 2, 4), np.float32)}, r"new has shape \(4, 2, 4\); expected \[tokens, 2, 3\]"),
        ({"new": np.zeros((3, 2, 3), np.float32)}, "new has 3 rows; expected one for each of 4 sequences"),
        ({"pages": np.zeros((12, 5, 2, 3), np.int8)}, "pages has dtype int8"),
        ({"scale": np.ones(3)}, r"scale has shape \(3,\)"),
    ],
)
def test_errors(change, message):
    arrays = dict(zip(("pages", "new", "page_table"), draw(4), strict=True))
    with pytest.raises((TypeError, ValueError), match=message):
        jfa.write_pages(**arrays | change, key_value_seq_lengths=[1] * 4)
