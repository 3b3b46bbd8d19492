"""`paged_attention` under JAX's transforms and on meshes, its errors, and which kernels it takes."""

import functools
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import paged_reference as reference
import pytest
from element_bounds import assert_within_bounds
from fake_gpus import A100, H100
from jax import P
from jax.sharding import AxisType
from meshes import cpu_mesh, gathers, no_warning, place
from paged_cases import attend
from paged_reference import FLOAT8, make_batch

import jax_flashattn as jfa
from jax_flashattn._ops.paged.operands import OPERANDS

slow = pytest.mark.slow
HEADS = {"query": P(None, "x"), **dict.fromkeys(("key_pages", "value_pages"), P(None, None, "x"))}


def small(**changes):
    return make_batch([40, 17, 150], [3, 1, 140], padding=2, **changes)


@slow
@pytest.mark.parametrize("shares_pages", [True, False])
def test_vmap(implementation, shares_pages):
    batches = [small(seed=seed) | {"sinks": np.full(4, seed, np.float32)} for seed in range(2)]
    shared = {name: batches[0][name] for name in ("key_pages", "value_pages", "page_table") * shares_pages}
    mapped = {name: np.stack([x[name] for x in batches]) for name in batches[0] if name not in shared}
    results = jax.jit(jax.vmap(lambda arrays: attend(arrays | shared, implementation)))(mapped)
    for i, batch in enumerate(batches):
        assert_within_bounds(
            {name: x[i] for name, x in results.items()}, reference.attention(**batch | shared)
        )


@slow
def test_a_scan_writes_and_attends_and_one_program_serves_any_mix(implementation):
    rng = np.random.default_rng(0)
    queries = np.int32([[140, 0, 3], [1, 20, 1], [1, 1, 1]])
    starts = np.pad(queries.cumsum(1, np.int32), [(0, 0), (1, 0)])
    query, key, value = (rng.standard_normal((3, 144, h, 64)).astype(jnp.bfloat16) for h in (4, 2, 2))
    table = rng.permutation(27).reshape(3, 9).astype(np.int32)
    steps = query, key, value, queries.cumsum(0, np.int32), starts
    blank = np.full((27, 16, 2, 64), np.nan, jnp.bfloat16)

    def step(write, attention, pages, inputs):
        query, *new, lengths, starts = inputs
        pages = [write(*each, table, lengths, query_starts=starts) for each in zip(pages, new, strict=True)]
        return pages, attention(query, *pages, table, lengths, query_starts=starts)

    ours = functools.partial(jfa.paged_attention, implementation=implementation)
    _, outs = jax.lax.scan(functools.partial(step, jfa.write_pages, ours), [blank, blank], steps)
    pages = [blank, blank]
    for out, *inputs in zip(outs, *steps, strict=True):
        pages, expected = step(reference.write, reference.attention, pages, inputs)
        assert_within_bounds({"out": out}, {"out": expected["out"]})


@slow
@pytest.mark.parametrize("mode", ["explicit", "auto", "shard_map"])
def test_heads_sharded_over_a_mesh(mode):
    arrays = small(heads=(8, 4), dims=(8, 8)) | {"sinks": np.arange(8, dtype=np.float32)}
    arrays["key_scale"] = np.float32([1, 2, 0.5, 0.25])
    rest = ("page_table", "key_value_seq_lengths")

    def step(arrays):
        new, starts = arrays["query"][:, ::2], arrays["query_starts"]
        written = write(
            arrays["key_pages"], new, *map(arrays.get, rest), query_starts=starts, scale=arrays["key_scale"]
        )
        return attention(arrays | {"key_pages": written})

    write, attention = reference.write, lambda arrays: reference.attention(**arrays)
    expected = step(arrays)
    write, attention = jfa.write_pages, functools.partial(attend, implementation=None)
    function = step
    if mode == "shard_map":
        specs = dict.fromkeys(arrays, P()) | HEADS | dict.fromkeys(("sinks", "key_scale"), P("x"))
        function = jax.shard_map(step, in_specs=(specs,), out_specs=P(None, "x"))
    with (
        jax.set_mesh(cpu_mesh(AxisType.Explicit if mode == "explicit" else AxisType.Auto, x=2)),
        no_warning(),
    ):
        placed = place(arrays, HEADS)
        compiled = jax.jit(function).lower(placed).compile()
        results = compiled(placed)
    assert results["out"].sharding.spec[1] == "x" and not gathers(compiled)
    assert_within_bounds(results, expected)


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        ({"query": P("x")}, "query has axis 0 sharded over 'x'; expected only its heads"),
        ({"query": P(None, "x")}, "the pages have 1 heads; expected a multiple of 2"),
    ],
)
def test_other_shardings_are_refused(specs, message):
    with jax.set_mesh(cpu_mesh(x=2)), pytest.raises(ValueError, match=message):
        jfa.paged_attention(**place(small(heads=(4, 1)), specs))


def test_every_array_argument_has_a_row_and_reaches_the_handler(lower_for_cuda):
    parameters = inspect.signature(jfa.paged_attention).parameters
    arrays = {name for name, x in parameters.items() if re.search(r"\bArray|ndarray", str(x.annotation))}
    assert {row.argument for row in OPERANDS.arguments} == arrays
    inputs = dict.fromkeys(arrays, np.int32(2)) | small()
    text = lower_for_cuda(lambda inputs: jfa.paged_attention(**inputs), inputs, devices=[H100])
    names = re.search(r'operands = "([\w,]+)"', text)[1].split(",")
    assert set(names) == {row.name for row in OPERANDS.arguments if not row.becomes}


def test_there_are_no_gradients():
    arrays = small()
    with pytest.raises(NotImplementedError, match="paged_attention has no gradients"):
        jax.grad(lambda query: jfa.paged_attention(**arrays | {"query": query}).sum())(arrays["query"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"query": np.zeros((9, 3, 64), jnp.bfloat16)},
            r"expected \[tokens, heads, 64\], with a multiple of the 2",
        ),
        ({"query": np.zeros((9, 4, 64), np.float32)}, "key_pages has dtype bfloat16; expected float32"),
        ({"key_pages": np.zeros((9, 2, 64), jnp.bfloat16)}, r"key_pages has shape \(9, 2, 64\)"),
        ({"value_pages": np.zeros((1, 16, 2, 64), jnp.bfloat16)}, "value_pages has shape"),
        ({"value_pages": np.zeros((1, 16, 2, 64), FLOAT8)}, "value_pages has dtype float8_e4m3fn"),
        ({"value_pages": None}, "value_dim is None; expected how many of the keys' 64 channels"),
        ({"value_pages": None, "value_dim": 65}, "value_dim is 65"),
        ({"value_dim": 32}, "value_dim is 32; expected None or 64"),
        ({"page_table": [0, 1, 2]}, r"page_table has shape \(3,\)"),
        ({"page_table": np.zeros((3, 2))}, "page_table is .*; expected integers"),
        ({"key_value_seq_lengths": [1, 2]}, r"key_value_seq_lengths has shape \(2,\)"),
        ({"query_starts": [0, 1, 2]}, r"query_starts has shape \(3,\); expected \[N \+ 1\] = \(4,\)"),
        ({"sinks": np.ones(2)}, r"sinks has shape \(2,\)"),
        ({"key_scale": np.ones(4)}, r"key_scale has shape \(4,\)"),
        ({"local_window_size": -1}, "local_window_size is -1"),
        ({"logits_soft_cap": 0.0}, "logits_soft_cap is 0.0"),
        ({"implementation": "cudnn"}, "implementation is 'cudnn'"),
    ],
)
def test_errors(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jfa.paged_attention(**small() | change)


@pytest.mark.parametrize(
    ("device", "batch", "plan"),
    [
        (
            H100,
            small(dims=(128, 128), heads=(8, 2)),
            "paged_attention/sm90/bfloat16/d128/pages16.* decoded_queries=16",
        ),
        (H100, small(page_dtype=FLOAT8, heads=(8, 2)), "paged_attention/sm90/bfloat16/.*/pages8"),
        (H100, make_batch([40, 17]), "attention_decode/sm90/bfloat16/d64/"),
        (H100, make_batch([40, 17], [2, 3]), "attention_decode/sm90/bfloat16/d64/"),
        (A100, make_batch([40, 17]), "paged_attention/sm80/bfloat16/d64/"),
    ],
    ids=["mixed", "8 bits", "decoding", "few tokens", "ampere"],
)
def test_the_rule_chooses(pretend, device, batch, plan):
    pretend(device)
    (record,) = jfa.explain(lambda arrays: jfa.paged_attention(**arrays), batch)
    assert re.search(plan, str(record))


@pytest.mark.parametrize(
    ("device", "changes", "reason"),
    [
        (H100, {"page_size": 8}, "a page holds 8 tokens"),
        (H100, {"dims": (20, 20)}, "the head dimension is 20"),
        (H100, {"dims": (640, 640)}, "the head dimensions are 640 and 640"),
        (H100, {"dtype": np.float32}, "the inputs are float32"),
        (A100, {"page_dtype": FLOAT8}, "the pages have 8 bits"),
    ],
)
@slow
def test_what_the_kernels_lack_warns_or_is_refused(lower_for_cuda, device, changes, reason):
    lower = functools.partial(lower_for_cuda, devices=[device])
    with pytest.warns(UserWarning, match=f"paged_attention takes the slower portable path: {reason}"):
        assert "jfa_paged_attention" not in lower(lambda x: jfa.paged_attention(**x), small(**changes))
    with pytest.raises(ValueError, match=reason):
        lower(lambda x: attend(x, "cutlass"), small(**changes))


@slow
def test_the_portable_path_needs_no_more_memory_for_more_keys():
    def temporary_bytes(width):
        query, pages = (jax.ShapeDtypeStruct(x, np.float32) for x in ((512, 4, 32), (4096, 16, 2, 32)))
        indices = (jax.ShapeDtypeStruct(x, np.int32) for x in ((4, width), (4,), (5,)))
        function = jax.jit(lambda *x: jfa.paged_attention(*x[:-1], query_starts=x[-1], implementation="xla"))
        return function.lower(query, pages, pages, *indices).compile().memory_analysis().temp_size_in_bytes

    few, many = temporary_bytes(64), temporary_bytes(4096)
    assert many < 1.1 * few < 4096 * 16 * 2 * 32 * 4
