"""Building a BlockMask, and the newer options under JAX's transforms and on meshes."""

import functools

import jax
import jax.numpy as jnp
import meshes
import numpy as np
import pytest
from attention_cases import Case, differentiate, expect, jit, make_inputs, patchy, split_static, to_blocks
from attention_reference import only
from element_bounds import assert_within_bounds
from fake_gpus import H100
from jax import P
from jax.sharding import AxisType

import jax_flashattn as jfa
from jax_flashattn._core import trial
from jax_flashattn._core.explain import find_uses
from jax_flashattn._ops.attention import bitmaps, samples

QKV = ("query", "key", "value")


def causal(b, h, i, j):
    return j <= i


def stored_bytes(mask):
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(mask))


def as_the_kernels_read(blocks, pool, transposed):
    """bool[..., T, S] in whole blocks, from the bytes of one flat pool."""
    rows = np.asarray(pool).reshape(-1, 2, 64, 2)[np.asarray(blocks), int(transposed)]
    bits = np.unpackbits(np.ascontiguousarray(rows).view(np.uint8), -1, bitorder="little")
    bits = (bits.mT if transposed else bits).swapaxes(-3, -2)
    return bits.reshape(*blocks.shape[:-2], 64 * blocks.shape[-2], -1).astype(bool)


@pytest.mark.parametrize(
    "build",
    [
        to_blocks,
        pytest.param(jit(to_blocks), marks=pytest.mark.slow),
        jit(functools.partial(to_blocks, max_partial_blocks=150)),
    ],
    ids=["compact", "traced", "limited"],
)
def test_both_orientations_hold_the_rule(build):
    dense = patchy(np.random.default_rng(0), (2, 3, 333, 470))
    mask = build(dense)
    np.testing.assert_array_equal(jit(jfa.BlockMask.to_dense)(mask), dense)
    blocks, pool = jit(bitmaps.in_one_pool)(mask._blocks[:, None], mask._bitmaps[:, None])
    for transposed in (False, True):
        np.testing.assert_array_equal(
            as_the_kernels_read(blocks, pool, transposed)[:, 0, :, :333, :470], dense
        )

    whole = np.pad(dense, ((0, 0), (0, 0), (0, 51), (0, 42)), "edge").reshape(2, 3, 6, 64, 8, 64)
    np.testing.assert_array_equal(mask._blocks == bitmaps.FULL, whole.all((3, 5)))
    np.testing.assert_allclose(mask.density, whole.any((3, 5)).mean(), rtol=1e-6)


def test_a_rule_that_reads_nothing_traced_is_compact_under_jit_too():
    mask = jax.jit(lambda: jfa.block_mask(causal, 2048, 2048))()
    assert stored_bytes(mask) == 32 * 32 * 4 + 4 * 1024
    assert mask.density == 33 / 64


@pytest.mark.slow
def test_an_exported_program_takes_a_mask():
    mask = jfa.block_mask(causal, 70, 90)
    saved = jax.export.export(jax.jit(jfa.BlockMask.to_dense))(mask).serialize()
    np.testing.assert_array_equal(jax.export.deserialize(saved).call(mask)[0, 0], np.tri(70, 90))


@pytest.mark.slow
def test_no_array_of_all_pairs_exists():
    def build(ids):
        return jfa.block_mask(lambda b, h, i, j: ids[i] == ids[j], 4096, 4096)

    compiled = jax.jit(build).lower(jax.ShapeDtypeStruct((4096,), jnp.int32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4096**2


def test_only_a_row_past_the_limit_gives_nan(implementation):
    inputs = make_inputs(Case("d_lse", 130, 130, 8))
    inputs["mask"] = np.stack([np.tri(130, dtype=bool), np.tri(130, k=-1, dtype=bool)])[:, None]
    inputs["mask"][1, 0, 0, 129] = True  # a fourth partial block
    arrays, _ = split_static(inputs)
    limited = functools.partial(to_blocks, max_partial_blocks=3)

    def run(arrays):
        return differentiate(arrays | {"as_blocks": limited}, implementation), limited(arrays["mask"])

    actual, mask = jax.device_get(jit(run)(arrays))
    assert all(np.isnan(x[1].astype(np.float32)).all() for x in actual.values())
    first = {name: x[:1] for name, x in inputs.items()}
    assert_within_bounds({name: x[:1] for name, x in actual.items()}, expect(first))
    assert np.isnan(mask.density)
    with pytest.raises(ValueError, match="more partial blocks than max_partial_blocks"):
        mask.to_dense()


@pytest.mark.slow
def test_the_portable_path_skips_hidden_tiles():
    """NaN in a tile that is visited would spread."""
    inputs = make_inputs(Case("", 70, 2700, 8, batch=()))
    inputs["mask"] = np.broadcast_to(np.arange(2700) // 700 % 3 == 0, (1, 70, 2700)).copy()
    inputs["mask"][..., 1800:2100] = False
    inputs["value"][1000] = np.nan
    for form in ({}, {"as_blocks": to_blocks}):
        assert_within_bounds(jit(lambda x, form=form: differentiate(x | form, "xla"))(inputs), expect(inputs))


MAPPED = Case("traced_b1ts+relative_5+traced_window", 70, 200, 8, batch=(4,), heads=4, key_heads=2)


def in_scan(row):
    return lambda *args: jax.lax.map(lambda x: jax.checkpoint(row)(*x), args)


def in_shard_map(rows):
    return jax.shard_map(
        rows, mesh=meshes.cpu_mesh(AxisType.Auto, data=2), in_specs=P("data"), out_specs=P("data")
    )


def gradients_by_row(transform, implementation):
    inputs = make_inputs(MAPPED)

    def attend(query, key, value, mask, windows, table):
        sides = tuple(windows.reshape(-1, 2)[0])
        options = {"relative_bias": table.reshape(-1, 4, 11)[0], "local_window_size": sides}
        return jfa.dot_product_attention(
            query, key, value, mask=to_blocks(mask), **options, implementation=implementation
        )

    def run(arrays):
        def rows(query, key, value, table):
            windows, tables = (jnp.stack([x] * 4) for x in (arrays["local_window_size"], table))
            return transform(attend)(query, key, value, arrays["mask"], windows, tables)

        out, vjp = jax.vjp(rows, *(arrays[name] for name in (*QKV, "relative_bias")))
        return dict(zip(("out", *QKV, "relative_bias"), (out, *vjp(arrays["d_out"])), strict=True))

    assert_within_bounds(
        jit(run)(split_static(inputs)[0]), only(expect(inputs), "out", *QKV, "relative_bias")
    )


@pytest.mark.slow
@pytest.mark.parametrize("transform", [jax.vmap, in_scan])
def test_building_and_attending_row_by_row(implementation, transform):
    gradients_by_row(transform, implementation)


@pytest.mark.slow
def test_building_and_attending_inside_shard_map():
    gradients_by_row(in_shard_map, "xla")


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_a_mask_for_each_row_of_a_sharded_batch(axis_type):
    inputs = make_inputs(MAPPED)
    arrays, _ = split_static(inputs)
    arrays["mask"] = to_blocks(inputs["mask"], max_partial_blocks=8)
    specs = dict.fromkeys((*QKV, "d_out"), P("data", None, "model")) | {"mask": P("data")}
    with jax.set_mesh(meshes.cpu_mesh(axis_type, data=4, model=2)):
        arrays = {name: jax.device_put(x, specs.get(name, P())) for name, x in arrays.items()}
        assert_within_bounds(jit(lambda arrays: differentiate(arrays, "xla"))(arrays), expect(inputs))
        assert jax.jit(lambda: jfa.block_mask(causal, 128, 128).density)() == 3 / 4


@pytest.mark.slow
def test_forward_mode_reaches_the_relative_bias():
    inputs = make_inputs(Case("relative_5+compact_11ts", 70, 1100, 8, dtype="float32"))
    table, mask = inputs["relative_bias"], to_blocks(inputs["mask"])

    def loss(table):
        out = jfa.dot_product_attention(
            *map(inputs.get, QKV), mask=mask, relative_bias=table, implementation="xla"
        )
        return (out * inputs["d_out"]).sum()

    with jax.default_matmul_precision("highest"):
        actual = jit(lambda table: jax.jvp(loss, (table,), (table,))[1])(table)
    np.testing.assert_allclose(actual, (expect(inputs)["relative_bias"].value * table).sum(), rtol=1e-3)


def test_the_tuners_masks_are_valid():
    arrays = {
        "query": jnp.zeros((1, 1, 640, 8)),
        "key": jnp.zeros((1, 640, 8)),
        "mask_blocks": jnp.zeros((1, 1, 10, 10), jnp.int32),
        "mask_bitmaps": jnp.zeros((1, 4, 2, 64, 2), jnp.uint32),
    }
    full, short = jit(samples.full_and_short)(arrays)
    for transposed in (False, True):
        dense = as_the_kernels_read(full["mask_blocks"], full["mask_bitmaps"], transposed)
        np.testing.assert_array_equal(dense[0, 0], np.tri(640))
    assert 0 < np.count_nonzero(short["mask_blocks"]) < np.count_nonzero(full["mask_blocks"])


@pytest.mark.slow
def test_the_tuner_has_samples_for_both_passes(pretend):
    pretend(H100)
    arrays, static = split_static(make_inputs(MAPPED))
    uses = find_uses(lambda arrays: differentiate(arrays | static, "cutlass"), arrays)
    choices = [(use, choice.call) for use in uses for choice in use.decision.choices]
    assert len(choices) == 2
    for use, call in choices:
        made = jax.eval_shape(functools.partial(trial.make_samples, use, call))
        assert [{"mask_blocks", "window", "relative_bias"} <= x.keys() for x in made] == [True, True]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rule": np.ones((8, 8), bool)}, r"rule is bool\[8, 8\]; expected a function"),
        ({"rule": lambda b, h, i, j: i - j}, "rule returns dtype int32; expected bool"),
        ({"rule": lambda b, h, i, j: None}, "the result of rule is None"),
        ({"rule": lambda b, h, i, j: (i < j).any(-1)}, "rule returns shape .*one value for each element"),
        ({"rule": lambda b, h, i, j: i < j if h == 0 else i > j}, "rule needs the values of its arguments"),
        ({"rule": lambda b, h, i, j: np.ones(8, bool)[j]}, "index JAX arrays, not NumPy's"),
        ({"query_length": 0}, "query_length is 0; expected a positive integer"),
        ({"heads": 2.0}, "heads is 2.0; expected a positive integer"),
        ({"max_partial_blocks": -1}, "max_partial_blocks is -1; expected None or an int"),
        ({"query_length": 2**22, "key_length": 2**22}, r"fewer than 2\^30 blocks"),
    ],
)
def test_bad_argument_of_the_builder_is_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jfa.block_mask(**{"rule": causal, "query_length": 8, "key_length": 8} | changes)


def abstract_mask(*lengths, **sizes):
    return jax.eval_shape(lambda: jfa.block_mask(causal, *lengths, **sizes, max_partial_blocks=1))


@pytest.mark.parametrize(
    ("make", "static", "message"),
    [
        (lambda: {"mask": abstract_mask(5, 6)}, {}, r"mask is a BlockMask of shape \(1, 5, 6\); expected"),
        (lambda: {"mask": abstract_mask(5, 5, batch=3)}, {}, r"\(3, 1, 5, 5\); expected .*\(2, 4, 5, 5\)"),
        (lambda: {"mask": abstract_mask(5, 5, heads=2)}, {}, r"\(2, 5, 5\); expected"),
        (lambda: {"mask": abstract_mask(5, 5)}, {"implementation": "cudnn"}, "lacks a BlockMask"),
        (lambda: {"relative_bias": np.ones((4, 6))}, {}, r"relative_bias has shape \(4, 6\); .*odd"),
        (lambda: {"relative_bias": np.ones((3, 5))}, {}, r"relative_bias has shape \(3, 5\); expected"),
        (lambda: {"local_window_size": 2.0}, {}, r"local_window_size is float32\[\]; expected"),
        (lambda: {"local_window_size": np.int32([1, 2, 3])}, {}, r"local_window_size is int32\[3\]"),
        (lambda: {"local_window_size": 2}, {"implementation": "cudnn"}, "lacks a traced local_window_size"),
    ],
)
def test_bad_option_is_named(make, static, message):
    x = np.ones((2, 5, 4, 8), np.float32)
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda traced: jfa.dot_product_attention(x, x, x, **traced, **static), make())
