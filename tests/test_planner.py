"""What the planners choose, as `explain` and the lowered program show it. No GPU is needed."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pinning
import pytest
from fake_gpus import A100, H100, Device

import jax_flashattn as jfa
from jax_flashattn._core import dispatch, planner


def spec(*shape, dtype=jnp.bfloat16, sharding=None):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def qk(batch, queries, keys, heads, kv_heads, dim, **more):
    return spec(batch, queries, heads, dim, **more), spec(batch, keys, kv_heads, dim, **more)


def attend(**options):
    return lambda q, k: jfa.dot_product_attention(q, k, k, **options)


def step(function):
    return jax.value_and_grad(lambda *args: function(*args).astype(jnp.float32).sum(), (0, 1))


def workspace_bytes(text):
    """Of each custom call in a lowered program."""
    shapes = re.findall(r"custom_call @jfa.*tensor<([\dx]+)xi32>\)", text)
    return [4 * np.prod(list(map(int, shape.split("x")))) for shape in shapes]


@pytest.mark.parametrize(
    ("sizes", "options", "forward", "backward"),
    [
        ((8, 4096, 4096, 16, 16, 128), {}, "d128/plain/tiled_192x80", "fused_128x64 head_splits=1"),
        ((32, 512, 512, 16, 16, 128), {}, "d128/plain/tiled_128x128", "two_kernel_128x64 head_splits=1"),
        ((1, 4096, 4096, 8, 1, 64), {"is_causal": True}, "d64/plain/tiled", "fused_128x128 head_splits=8"),
        ((1, 4096, 4096, 8, 1, 128), {"reproducible": True}, "tiled", "two_kernel_128x64 head_splits=4"),
        ((8, 512, 512, 8, 8, 72), {"logits_soft_cap": 30.0}, "d128/cap/tiled", "d128/cap/fused"),
        ((8, 512, 512, 8, 8, 72), {"logits_soft_cap": 1e6}, "d128/general/tiled", "d128/general/fused"),
        ((8, 512, 512, 8, 8, 64), {"alibi_slopes": np.ones(8)}, "d64/terms/tiled", "d64/terms/fused"),
        ((8, 512, 512, 8, 8, 96), {"mask": np.ones((1, 512), bool)}, "d128/mask/tiled", "d128/mask/fused"),
        (
            (8, 512, 512, 8, 8, 64),
            {"mask": np.ones((1, 512), bool), "logits_soft_cap": 9.0},
            "general",
            "general",
        ),
        ((16, 1024, 1024, 16, 16, 72), {}, "d96/plain/tiled_192x96", "d96/plain/fused"),
        ((2, 8192, 8192, 12, 12, 160), {}, "d192/plain/tiled", "d192/plain/fused"),
        # One block holds all the keys.
        ((256, 197, 197, 12, 12, 64), {}, "tiled_128x208", "two_kernel"),
        # Documents keep a tile's walk short, so there is no need to split the heads.
        (
            (1, 32768, 32768, 32, 8, 128),
            {"is_causal": True, "segment_ids": np.arange(32768) // 900},
            "tiled",
            "fused_128x64 head_splits=1",
        ),
        ((2, 1, 65536, 32, 8, 128), {}, "d128/cache16_128x128 team=8 shares=16 split=1", "fused"),
        # A short cache takes one launch.
        ((1, 1, 256, 16, 16, 128), {}, "cache16_128x128 team=16 shares=1 split=0", "two_kernel"),
        ((64, 1, 16384, 71, 1, 64), {}, "d64/cache16", "fused"),
        *(((1, t, 65536, 8, 2, 128), {}, "d128/cache16", "fused") for t in (17, 256, 1000)),
        ((1, 8192, 65536, 8, 2, 128), {}, "tiled", "fused"),
        ((64, 1, 2048, 12, 12, 64), {}, "d64/plain/tiled_128x", "fused"),
        ((4, 1, 2048, 12, 12, 64), {}, "d64/cache16", "fused"),
        # 136 KV heads are just more than one wave.
        (
            (17, 1, 16384, 32, 8, 128),
            {"mask": np.ones((1, 16384), bool)},
            "decode_64x96 kv_splits=8",
            "fused",
        ),
        # A band's tiles are short and even, so splitting heads would only cost.
        (
            (2, 8192, 8192, 8, 4, 256),
            {"local_window_size": (1024, 0)},
            "tiled",
            "two_kernel_128x64 head_splits=1",
        ),
    ],
)
def test_the_rule_on_an_h100(pretend, sizes, options, forward, backward):
    pretend(H100)
    first, second = jfa.explain(step(attend(**options)), *qk(*sizes))
    assert (first.target, second.target) == ("jfa_attention_forward", "jfa_attention_backward")
    assert forward in first.kernel and backward in second.kernel
    assert (first.function, first.path, first.obstacle) == ("dot_product_attention", "cutlass", None)
    assert "x".join(map(str, first.tiles.values())) in first.kernel
    assert first.kernel in str(first)


def test_the_workspace_holds_only_what_the_kernel_uses(pretend, lower_for_cuda):
    """Two kernels need three floats a query, and one kernel an accumulator for dQ as well."""
    queries = 4 * 4096 * 32
    for window, floats in ((256, 3), (None, 3 + 128)):
        program = step(attend(is_causal=True, local_window_size=window)), *qk(4, 4096, 4096, 32, 8, 128)
        pretend(H100)
        forward, backward = (record.workspace_bytes for record in jfa.explain(*program))
        assert forward == 128
        assert 4 * floats * queries < backward < 1.04 * 4 * floats * queries
        allocated = workspace_bytes(lower_for_cuda(*program, devices=[H100]))
        np.testing.assert_allclose(allocated, [forward, backward], atol=64)


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Manual])
def test_the_plan_is_for_one_device(pretend, lower_for_cuda, axis_type):
    mesh = jax.make_mesh((4,), ("data",), devices=jax.devices("cpu")[:4])
    arrays = qk(8, 1, 65536, 32, 8, 128, sharding=jax.NamedSharding(mesh, jax.P("data")))
    function = attend()
    if axis_type == jax.sharding.AxisType.Manual:
        function = jax.shard_map(function, mesh=mesh, out_specs=jax.P("data"))
    pretend(H100)
    (alone,) = jfa.explain(attend(), *qk(2, 1, 65536, 32, 8, 128))
    with jax.set_mesh(mesh):
        (record,) = jfa.explain(function, *arrays)
        (allocated,) = workspace_bytes(lower_for_cuda(function, *arrays, devices=[H100]))
    assert (record.kernel, record.workspace_bytes) == (alone.kernel, alone.workspace_bytes)
    assert allocated == alone.workspace_bytes


def test_a_consumer_cannot_make_xla_split_a_call_otherwise_than_planned(lower_for_cuda):
    """Each device would get a quarter of a workspace that it needs whole."""

    def function(residual, *arrays):
        return jax.vmap(jfa.grouped_matmul)(*arrays) + residual

    mesh = jax.make_mesh((4,), ("data",), devices=jax.devices("cpu")[:4])
    whole, split = (jax.NamedSharding(mesh, x) for x in (jax.P(), jax.P("data")))
    arrays = (
        spec(8, 16, 8, sharding=whole),
        spec(8, 4, 8, 8, sharding=whole),
        spec(8, 4, dtype="int32", sharding=whole),
    )
    with jax.set_mesh(mesh):
        text = lower_for_cuda(function, spec(8, 16, 8, sharding=split), *arrays, devices=[H100])
    assert re.search(
        r'manual_computation.*manual_axes=\{"data"\}(?:(?!sdy.return).|\n)*custom_call @jfa', text
    )


def test_explain_sees_a_mesh_that_only_jit_names(pretend):
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:4])
    program = (
        jax.jit(attend(), in_shardings=jax.NamedSharding(mesh, jax.P("data"))),
        *qk(8, 1, 65536, 32, 8, 128),
    )
    pretend(H100)
    assert jfa.explain(*program)[0].kernel.endswith("team=1 shares=132 split=1")
    assert not jfa.autotune(*program)


@pytest.mark.parametrize("seed", range(6))
def test_the_workspace_fits_however_xla_splits_the_batch(pretend, seed):
    rng = np.random.default_rng(seed)
    pretend([H100, A100][seed % 2])
    (gpu,) = dispatch.gpus()
    queries, keys = int(rng.choice([1, 5, 700, 3000])), int(rng.integers(1, 9000))
    ids = {
        "segment_ids": np.ones((6, queries), np.int32),
        "key_value_segment_ids": np.ones((6, keys), np.int32),
    }
    program = (
        step(attend(**ids if seed < 3 else {})),
        *qk(6, queries, keys, 16, 4, int(rng.choice([64, 256]))),
    )
    for call in pinning.calls(*program):
        for devices in (2, 3, 8, 24, 64):
            plan = planner.Planner(planner.Site(auto_devices=devices))
            least = plan._local_batch(call.batch_shape)
            per_head = plan._choose_for_any(call.with_sizes(least, {}), [gpu]).workspace_bytes / np.prod(
                least
            )
            for rows, heads in np.ndindex(7, 5):
                if rows * heads * devices >= 24:
                    plans = planner._plans(call.with_sizes((rows, heads), {}), gpu)
                    fitting = next(x for x in plans if x.workspace_bytes <= per_head * rows * heads)
                    assert (
                        fitting == plans[0]
                        if rows * heads == np.prod(least)
                        else fitting.family == plans[0].family
                    )


def test_an_exported_program_has_room_for_either_family(pretend):
    program = step(attend(local_window_size=64)), *qk(2, 512, 512, 4, 4, 128)
    pretend(A100)
    on_ampere = jfa.explain(*program)[1].workspace_bytes
    pretend(H100)
    assert jfa.explain(*program)[1].workspace_bytes < on_ampere / 10
    export = jax.export.export(jax.jit(program[0]), platforms=["cuda"], disabled_checks=jfa.export_checks())
    assert workspace_bytes(export(*program[1:]).mlir_module())[1] >= on_ampere


def test_an_exported_program_has_room_for_any_split(pretend):
    pretend(H100)
    (one_head,) = jfa.explain(attend(), *qk(1, 1, 32768, 4, 1, 128))
    export = jax.export.export(jax.jit(attend()), platforms=["cuda"], disabled_checks=jfa.export_checks())
    (allocated,) = workspace_bytes(export(*qk(16, 1, 32768, 32, 8, 128)).mlir_module())
    assert allocated >= 16 * 8 * one_head.workspace_bytes


def delta_rule(x, implementation=None):
    return jfa.chunk_kda(x, x, x, x, x[..., 0], implementation=implementation)[0]


def test_export_takes_a_symbolic_length_rows_and_groups(pretend):
    pretend(H100)
    t, g = jax.export.symbolic_shape("t, g")

    def both(x, lhs, rhs, sizes):
        return delta_rule(x), jfa.grouped_matmul(lhs, rhs, sizes)

    shapes = spec(2, t, 3, 64), spec(t, 16), spec(g, 16, 8), spec(g, dtype="int32")
    exported = jax.export.export(jax.jit(both), platforms=["cuda"], disabled_checks=jfa.export_checks())(
        *shapes
    )
    assert exported.mlir_module().count("custom_call @jfa") == 2


def test_export_checks_name_the_released_targets():
    released = (
        "attention_forward attention_backward grouped_product grouped_outer_product kda_forward kda_backward"
    )
    names = [*released.split(), "multi_matmul", "paged_attention"]
    assert {check.is_custom_call() for check in jfa.export_checks()} == {f"jfa_{x}" for x in names}


def test_explain_lists_live_calls_in_order_and_inside_other_primitives(pretend):
    def model(x, weights):
        jfa.dot_product_attention(x, x, x)  # Unused.
        x, _ = jax.lax.scan(jax.checkpoint(lambda x, _: (delta_rule(x), None)), x, length=3)
        return jfa.grouped_matmul(x.reshape(-1, 64), weights, [100, 28])

    pretend(H100)
    records = jfa.explain(step(model), spec(1, 64, 2, 64), spec(2, 64, 64))
    assert {record.path for record in records} == {"cutlass"}
    targets = [record.target.removeprefix("jfa_") for record in records]
    assert (targets[:2], targets[-1]) == (["kda_forward", "grouped_product"], "kda_backward")
    assert sorted(targets[2:-1]) == ["grouped_outer_product", "grouped_product"]


@pytest.mark.parametrize(
    ("machine", "function", "x", "reason"),
    [
        ([], lambda x: attend()(x, x), spec(1, 8, 1, 64), "not an NVIDIA GPU"),
        ([Device("7.5")], lambda x: attend()(x, x), spec(1, 8, 1, 64), "capability 7.5"),
        ([H100], lambda x: attend()(x, x), spec(1, 8, 1, 64, dtype="float32"), "inputs are float32"),
        ([H100], lambda x: attend(implementation="cutlass")(x, x), spec(1, 8, 1, 520), "dimension is 520"),
        ([H100], lambda x: attend(implementation="xla")(x, x), spec(1, 8, 1, 64), "'xla' asks for it"),
        ([H100], lambda x: jax.jvp(attend(), (x, x), (x, x)), spec(1, 8, 1, 64), "forward-mode"),
        ([H100], delta_rule, spec(1, 8, 1, 64, dtype="float32"), "inputs are float32"),
        ([H100], lambda x: delta_rule(x, "xla"), spec(1, 8, 1, 64), "'xla' asks for it"),
        ([H100], lambda x: jfa.grouped_matmul(x, jnp.ones((1, 8, 8), x.dtype), [0]), spec(0, 8), "empty"),
    ],
)
def test_explain_says_why_not(pretend, machine, function, x, reason):
    pretend(*machine)
    record = jfa.explain(function, x)[-1]
    assert (record.path, record.kernel, record.workspace_bytes) == ("xla", None, 0)
    assert reason in record.obstacle and reason in str(record)


def test_explain_names_cudnn(kernels):
    records = jfa.explain(step(attend(implementation="cudnn")), *qk(2, 128, 128, 2, 2, 64))
    assert [record.path for record in records] == ["cudnn", "cudnn"]
