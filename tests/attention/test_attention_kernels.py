"""What only a GPU can get wrong: races, graph replay and 32-bit offsets."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import Case, differentiate, expect, make_inputs, split_static
from element_bounds import assert_within_bounds


@pytest.mark.parametrize(
    "case",
    [
        *(
            Case("causal+reproducible", 1100, 1100, d, batch=(6,), heads=8, key_heads=2)
            for d in (64, 128, 256)
        ),
        Case("causal+reproducible", 300, 300, batch=(6,), heads=8, key_heads=2),
        Case(
            "documents+bias+dropout+sinks+traced_scale+reproducible",
            520,
            520,
            batch=(8,),
            heads=8,
            key_heads=2,
        ),
        Case("cache+reproducible", 2, 9000, 128, heads=8, key_heads=2),
    ],
    ids=str,
)
def test_reproducible_runs_are_bit_equal(kernels, case):
    arrays, static = split_static(make_inputs(case))
    arrays = jax.device_put(arrays)
    function = jax.jit(lambda arrays: differentiate(arrays | static, kernels))
    first = jax.device_get(function(arrays))
    for _ in range(30):
        for name, x in jax.device_get(function(arrays)).items():
            assert x.tobytes() == first[name].tobytes(), name


@pytest.mark.parametrize(
    "case",
    [
        Case("causal+documents+bias", d=128),
        Case("causal+reproducible"),
        Case("bottom_right", 70, 1100, 8, batch=(4,), heads=12, key_heads=12),
        Case("cache", 1, 3000),
    ],
    ids=str,
)
def test_replay_in_a_command_buffer_with_fresh_buffers_and_dirty_workspace(kernels, case):
    inputs = make_inputs(case)
    arrays, static = split_static(inputs)
    options = {"xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL", "xla_gpu_graph_min_graph_size": 1}
    function = jax.jit(lambda arrays: differentiate(arrays | static, kernels), compiler_options=options)
    held = []  # so that each run gets other addresses, while its workspace is what the last one left
    for _ in range(4):
        arrays = {name: np.roll(x, 1, 0) for name, x in arrays.items()}
        held.append((placed := jax.device_put(arrays), function(placed)))
        assert_within_bounds(held[-1][1], expect(arrays | static))


@pytest.mark.parametrize("is_causal", [True, False], ids=["short rows", "long rows"])
def test_last_batch_entry_beyond_2_to_the_31_elements(kernels, is_causal):
    """Takes 31 GB, with one array for all four inputs, and leaves room for the other test processes."""
    if jax.devices()[0].memory_stats()["bytes_limit"] < 40e9:
        pytest.skip("needs a GPU with 40 GB")
    last = make_inputs(Case("", 1024, 1024, 128, batch=(), heads=1))["query"]
    options = {"is_causal": is_causal, "scale": 1 / 64}  # or each query would see little but its own key
    batch = 2**31 // last.size + 1

    def inputs(x):
        return dict.fromkeys(("query", "key", "value", "d_out"), x) | options

    def last_entry(last):
        whole = jnp.where((jnp.arange(batch) == batch - 1)[:, None, None, None], last, 0)
        return {name: x[-1] for name, x in differentiate(inputs(whole), kernels).items()}

    assert_within_bounds(jax.jit(last_entry)(last), expect(inputs(last)))
