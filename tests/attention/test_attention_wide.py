"""Heads of up to 512: the forward pass on Hopper's kernel, and the backward pass on the portable path."""

import jax
import jax.numpy as jnp
import pytest
from attention_cases import Case, check
from fake_gpus import A100, H100

import jax_flashattn as jfa
from jax_flashattn._core import dispatch

X = jax.ShapeDtypeStruct((2, 64, 2, 512), jnp.bfloat16)


def test_gradients_follow_from_the_kernels_results(kernels):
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
