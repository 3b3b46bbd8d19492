"""What `chunk_kda` compiles to for a GPU. None of this needs one."""

import collections
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fake_gpus import A100, H100
from jax import P
from kda_reference import draw

from jax_flashattn import chunk_kda, explain


def inputs(dim=64, value_dim=64):
    return draw(dtype=jnp.bfloat16, shape=(2, 70, 2, dim), value_dim=value_dim)[0][:5]


def training_step(function):
    return jax.value_and_grad(lambda *x: function(*x)[0].astype(jnp.float32).sum(), range(5))


def handlers(text):
    return re.findall(r"custom_call @jfa_kda_(\w+)", text)


@pytest.mark.parametrize(
    "transform",
    [lambda f: f, jax.checkpoint, lambda f: jax.vmap(lambda *row: f(*(x[None] for x in row)))],
    ids=["plain", "remat", "vmap"],
)
def test_a_training_step_is_two_calls(lower_for_cuda, transform):
    text = lower_for_cuda(training_step(transform(chunk_kda)), *inputs())
    assert handlers(text) == ["forward", "backward"]
    assert "dot_general" not in text


def test_the_gradient_keeps_only_the_inputs():
    kept = jax.eval_shape(lambda *x: jax.vjp(lambda *x: chunk_kda(*x)[0], *x)[1], *inputs())
    assert sum(x.size for x in jax.tree.leaves(kept)) == sum(x.size for x in inputs())


def test_rows_and_heads_are_the_calls_batch_axes(lower_for_cuda):
    if jax.device_count() < 4:
        pytest.skip("needs 4 devices")
    with jax.set_mesh(jax.make_mesh((2, 2), ("rows", "heads"), (jax.sharding.AxisType.Explicit,) * 2)):
        text = lower_for_cuda(training_step(chunk_kda), *jax.device_put(inputs(), P("rows", None, "heads")))
        assert text.count('num_batch_dims = "2"') == 2
        with pytest.raises(ValueError, match=r"the sequence axis of \w+ is sharded over 'rows'"):
            chunk_kda(*jax.device_put(inputs(), P(None, "rows")))


def test_no_tokens_launch_nothing(lower_for_cuda):
    strict = functools.partial(chunk_kda, implementation="cutlass")
    assert not handlers(lower_for_cuda(training_step(strict), *(x[:, :0] for x in inputs())))


@pytest.mark.parametrize(
    ("dims", "built", "reason"),
    [
        ((64, 136), None, "the head dimension is 136"),
        ((72, 64), ["kda_forward/sm90/bfloat16/d64"], "kda_forward/sm90/bfloat16/d128 is not in this build"),
    ],
    ids=["too wide", "not built"],
)
def test_an_obstacle_is_a_warning_or_an_error(lower_for_cuda, dims, built, reason):
    with pytest.warns(UserWarning, match=reason):
        assert not handlers(lower_for_cuda(chunk_kda, *inputs(*dims), kernels=built))
    with pytest.raises(ValueError, match=reason):
        lower_for_cuda(functools.partial(chunk_kda, implementation="cutlass"), *inputs(*dims), kernels=built)


def precisions(function, *arguments, platform):
    """How many products have each precision."""
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    return collections.Counter(re.search(r"precision = \[(\w+)|$", line)[1] or "DEFAULT" for line in products)


def test_the_portable_path_has_full_precision_by_default():
    step = training_step(functools.partial(chunk_kda, implementation="xla"))
    assert precisions(step, *inputs(), platform="cuda").keys() == {"HIGHEST"}


@pytest.mark.parametrize(
    ("inside", "outside", "expected"),
    [("highest", "high", {"HIGHEST": 13}), ("high", "highest", {"HIGH": 8, "HIGHEST": 5})],
)
def test_the_precision_at_the_call_holds_at_lowering(inside, outside, expected):
    """The five products that sum decays or make the inverse are never lowered."""

    def call(*x):
        with jax.default_matmul_precision(inside):
            return chunk_kda(*x)

    with jax.default_matmul_precision(outside):
        assert precisions(call, *inputs(), platform="cpu") == expected
        assert precisions(training_step(call), *inputs(), platform="cpu").keys() == expected.keys()


def test_forward_mode_has_no_kernel(lower_for_cuda):
    def tangent(*x):
        return jax.jvp(lambda *x: chunk_kda(*x, implementation="cutlass")[0], x, x)[1]

    with pytest.raises(ValueError, match="forward-mode differentiation has no kernel"):
        lower_for_cuda(tangent, *map(np.asarray, inputs()))


@pytest.mark.parametrize(("gpu", "dim", "expected"), [(H100, 128, 2188), (H100, 64, 908), (A100, 128, 3456)])
def test_the_workspace_for_each_token_and_head(pretend, gpu, dim, expected):
    """docs/kda.md gives these."""
    pretend(gpu)
    x = jax.ShapeDtypeStruct((16, 1024, 16, dim), jnp.bfloat16)
    records = explain(lambda x: training_step(chunk_kda)(x, x, x, x, x[..., 0]), x)
    assert records[-1].workspace_bytes == expected * 16 * 1024 * 16
