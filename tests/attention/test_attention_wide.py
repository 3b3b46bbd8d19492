"""Heads of up to 512: the forward pass on Hopper's kernel, and the backward pass on the portable path."""

import functools

import jax
import jax.numpy as jnp
import pytest
from attention_cases import Case, check, expect, jit, make_inputs, split_static
from element_bounds import assert_within_bounds
from fake_gpus import A100, H100

import jax_flashattn as jfa
from jax_flashattn._core import dispatch

CASES = [
    Case("", 131, 197, 512),
    Case("causal+sharp", 333, 333, 512, heads=2, key_heads=2),
    Case("causal", 197, 131, 320, 264, dtype="float16"),
    Case("window+offsets+query_lengths+key_lengths+sinks", 131, 397, 512, heads=6, key_heads=2),
    Case("cache+soft_cap+traced_scale", 1, 1500, 512, heads=8, key_heads=2),
    Case("cache+traced_window", 16, 900, 72, 512, heads=8),
    Case("wild_lengths+wild_offsets+causal", 17, 131, 512, batch=(5,)),
    Case("huge_logits+far_sinks", 20, 700, 512),
    Case("bottom_right", 3, 70, 264, 8, batch=(70,), heads=4, key_heads=4),  # More tiles than SMs.
]
X = jax.ShapeDtypeStruct((2, 64, 2, 512), jnp.bfloat16)


@pytest.fixture
def hopper(kernels):
    if any(gpu.capability != 90 for gpu in dispatch.gpus()):
        pytest.skip("needs Hopper")
    return kernels


@pytest.mark.parametrize("case", CASES, ids=str)
def test_forward(hopper, case):
    inputs = make_inputs(case)
    arrays, static = split_static({name: x for name, x in inputs.items() if name != "d_out"})
    attend = functools.partial(jfa.dot_product_attention, implementation=hopper, return_residual=True)
    out, lse = jit(functools.partial(attend, **static))(**arrays)
    expected = expect(inputs)
    assert_within_bounds({"out": out, "lse": lse}, {name: expected[name] for name in ("out", "lse")})


def test_gradients_follow_from_the_kernels_results(hopper):
    dispatch.warn_once.cache_clear()
    with pytest.warns(UserWarning, match="portable path: the head dimension is 512"):
        check(Case("causal+sinks+d_lse", 131, 131, 512), None)


def gradient(implementation):
    return jax.grad(lambda x: jfa.dot_product_attention(x, x, x, implementation=implementation).sum())


def test_only_the_backward_pass_falls_back(lower_for_cuda):
    with pytest.warns(UserWarning, match=r"head dimension is 512.*512 in a forward pass"):
        text = lower_for_cuda(gradient(None), X, devices=[H100])
    assert "@jfa_attention_forward" in text and "@jfa_attention_backward" not in text
    with pytest.raises(ValueError, match=r"head dimension is 512.*512 in a forward pass"):
        lower_for_cuda(gradient("cutlass"), X, devices=[H100])


@pytest.mark.parametrize(("device", "options"), [(A100, {}), (H100, {"alibi_slopes": [0.5, 0.25]})])
def test_what_the_kernel_lacks_is_refused(lower_for_cuda, device, options):
    def attend(x):
        return jfa.dot_product_attention(x, x, x, implementation="cutlass", **options)

    with pytest.raises(ValueError, match=r"head dimension is 512.*on Hopper with no mask"):
        lower_for_cuda(attend, X, devices=[device])
