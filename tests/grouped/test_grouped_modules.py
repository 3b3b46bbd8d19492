"""`GroupedDense` for NNX and Linen, and `MixtureOfExperts`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from grouped_reference import activate, assert_rounded_once, random_case, reference

import jax_flashattn.linen
import jax_flashattn.nnx
from jax_flashattn.nnx import GroupedDense, MixtureOfExperts

SIZES = np.int32([20, 0, 13])


@pytest.fixture(autouse=True)
def standard_promotion():
    """Flax's own layers mix dtypes."""
    with jax.numpy_dtype_promotion("standard"):
        yield


@pytest.mark.parametrize(("activation", "outputs"), [("gelu", (16,)), ("swiglu", (2, 16))])
def test_both_apis_compute_the_reference(implementation, activation, outputs):
    operands, cotangent, options = random_case(
        SIZES, 24, np.prod(outputs), extras="bias", activation=activation
    )
    expected = reference(operands, cotangent, **options)[0]["out"]
    params = {
        "kernel": operands["rhs"].reshape(3, 24, *outputs).astype(np.float32),
        "bias": operands["bias"].reshape(3, *outputs).astype(np.float32),
    }
    settings = {"activation": activation, "dtype": jnp.bfloat16, "implementation": implementation}

    layer = nnx.eval_shape(lambda: GroupedDense(3, 24, 16, **settings, rngs=nnx.Rngs(0)))
    assert (layer.kernel.shape, layer.bias.shape) == (params["kernel"].shape, params["bias"].shape)
    nnx.update(layer, params)
    linen_layer = jax_flashattn.linen.GroupedDense(3, 16, **settings)
    for out in (layer(operands["lhs"], SIZES), linen_layer.apply({"params": params}, operands["lhs"], SIZES)):
        assert out.dtype == jnp.bfloat16
        assert_rounded_once(out, expected)


@pytest.mark.slow
def test_each_group_is_initialised_like_a_dense_layer():
    layer = GroupedDense(8, 100, 30, activation="swiglu", use_bias=False, rngs=nnx.Rngs(0))
    linen_layer = jax_flashattn.linen.GroupedDense(8, 30, activation="swiglu", use_bias=False)
    params = linen_layer.lazy_init(
        jax.random.key(0), jax.ShapeDtypeStruct((5, 100), "float32"), np.ones(8, int)
    )
    assert layer.bias is None
    assert list(params["params"]) == ["kernel"]
    for kernel in (np.asarray(layer.kernel[...]), np.asarray(params["params"]["kernel"])):
        assert kernel.dtype == np.float32
        np.testing.assert_allclose(kernel.std(axis=(1, 2, 3)), 0.1, rtol=0.05)
        assert not np.allclose(kernel[0], kernel[1])


def test_dtypes_follow_flax():
    x = jax.ShapeDtypeStruct((33, 8), jnp.bfloat16)
    for param_dtype, expected in ((jnp.float32, jnp.float32), (jnp.bfloat16, jnp.bfloat16)):

        def run(x, param_dtype=param_dtype):
            return GroupedDense(3, 8, 8, param_dtype=param_dtype, rngs=nnx.Rngs(0))(x, SIZES)

        assert jax.eval_shape(run, x).dtype == expected


def test_partitioning_metadata_names_the_whole_parameter():
    axes, ones = ("expert", None, None, "model"), nnx.initializers.ones
    auto = (jax.sharding.AxisType.Auto,) * 2
    with jax.set_mesh(jax.make_mesh((2, 2), ("expert", "model"), auto, devices=jax.devices("cpu")[:4])):
        init = nnx.with_partitioning(ones, axes)
        layer = GroupedDense(4, 8, 6, activation="swiglu", kernel_init=init, rngs=nnx.Rngs(0))
    assert layer.kernel[...].sharding.spec == jax.P(*axes)

    module = jax_flashattn.linen.GroupedDense(
        3, 6, activation="swiglu", kernel_init=linen.with_partitioning(ones, axes)
    )
    params = jax.eval_shape(module.init, jax.random.key(0), np.ones((33, 8), np.float32), SIZES)
    assert linen.get_partition_spec(params)["params"]["kernel"] == jax.P(*axes)


def dense_experts(params, x, top_k):
    """Every expert on every token, in NumPy. Complex parameters carry a directional derivative."""
    probabilities = np.exp(x @ params["router"]["kernel"])
    probabilities /= probabilities.sum(-1, keepdims=True)
    chosen = probabilities.real >= np.sort(probabilities.real)[:, -top_k, None]
    weights = chosen * probabilities / (chosen * probabilities).sum(-1, keepdims=True)
    experts = chosen.shape[1]
    up, down = params["up"], params["down"]
    z = x @ up["kernel"].reshape(experts, x.shape[1], -1) + up["bias"].reshape(experts, 1, -1)
    outputs = activate("swiglu", z) @ down["kernel"] + down["bias"][:, None]
    return np.einsum("te,etd->td", weights, outputs), experts * chosen.mean(0) @ probabilities.mean(0) / top_k


def small_experts(**settings):
    layer = nnx.eval_shape(
        lambda: MixtureOfExperts(16, 24, 5, 2, use_bias=True, **settings, rngs=nnx.Rngs(0))
    )
    graph, state = nnx.split(layer)
    rng = np.random.default_rng(0)

    def draw(tree):
        return jax.tree.map(lambda x: np.float32(0.3 * rng.standard_normal(x.shape)), tree)

    return (
        lambda params, x: nnx.merge(graph, params)(x),
        draw((nnx.to_pure_dict(state), np.empty((40, 16)))),
        draw,
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 2e-2)])
def test_experts_match_a_dense_computation(implementation, dtype, tolerance):
    if dtype == "float32" and implementation != "xla":
        pytest.skip("the kernels take 16-bit inputs")
    apply, inputs, draw = small_experts(dtype=jnp.dtype(dtype), implementation=implementation)
    cotangent, direction = draw(inputs[1]), draw(inputs)

    @jax.jit
    @jax.default_matmul_precision("highest")
    def run(inputs):
        (out, loss), vjp = jax.vjp(apply, *inputs)
        return (
            out,
            loss,
            vjp((cotangent.astype(dtype), np.float32(1))),
            jax.jvp(apply, inputs, direction)[1][0],
        )

    def assert_near(actual, expected):
        assert np.linalg.norm(np.float64(actual) - expected) <= tolerance * np.linalg.norm(expected)

    out, loss, gradients, tangent = jax.device_get(run(inputs))
    leaves, tree = jax.tree.flatten(jax.tree.map(np.complex128, inputs))
    moved_out, moved_loss = dense_experts(
        *jax.tree.map(lambda x, v: np.float64(x) + 1e-20j * v, inputs, direction), 2
    )
    assert (out.dtype, loss.dtype) == (jnp.dtype(dtype), np.float32)
    assert_near(out, moved_out.real)
    assert_near(loss, moved_loss.real)
    assert_near(tangent, moved_out.imag / 1e-20)
    for leaf, gradient in zip(leaves, jax.tree.leaves(gradients), strict=True):
        expected = []
        for index in range(0, leaf.size, leaf.size // 40):
            leaf.flat[index] += 1e-20j
            moved_out, moved_loss = dense_experts(*tree.unflatten(leaves), 2)
            leaf.flat[index] -= 1e-20j
            expected.append(((moved_out * cotangent).sum() + moved_loss).imag / 1e-20)
        assert_near(gradient.ravel()[:: leaf.size // 40], np.array(expected))


def test_weights_that_are_not_normalized_are_probabilities():
    normalized, (params, x), _ = small_experts()
    plain = small_experts(normalize_weights=False)[0]
    with jax.default_matmul_precision("highest"):
        expected, actual = (jax.jit(apply)(params, x)[0] for apply in (normalized, plain))
    scores = np.sort(np.exp(x @ params["router"]["kernel"]))
    share = scores[:, -2:].sum(-1, keepdims=True) / scores.sum(-1, keepdims=True)
    np.testing.assert_allclose(actual, share * expected, rtol=1e-4, atol=1e-5)


def test_experts_need_no_scatter(lower_for_cuda):
    apply, inputs, _ = small_experts(dtype=jnp.bfloat16)
    text = lower_for_cuda(jax.grad(lambda inputs: sum(x.sum() for x in apply(*inputs))), inputs)
    assert "scatter" not in text
    assert text.count('activation = "swiglu"') == 1


@pytest.mark.slow
def test_experts_map_over_a_sharded_batch():
    apply, (params, x), _ = small_experts(implementation="xla")
    x = x.reshape(2, 4, 5, 16)

    def gradient(params, x):
        return jax.grad(lambda params: apply(params, x)[0].sum())(params)

    with jax.set_mesh(jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])):
        sharded = jax.shard_map(gradient, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())
        summed = jax.jit(sharded)(params, jax.device_put(x, jax.P("data")))
    with jax.default_device(jax.devices("cpu")[0]):
        each = jax.jit(jax.vmap(gradient, (None, 0)))(params, x)
    for total, parts in zip(jax.tree.leaves(summed), jax.tree.leaves(each), strict=True):
        np.testing.assert_allclose(total, parts.sum(0), rtol=1e-4, atol=1e-5)


def test_bad_settings():
    rngs = nnx.Rngs(0)
    with pytest.raises(ValueError, match="top_k is 5; expected at most num_experts = 4"):
        MixtureOfExperts(8, 8, 4, 5, rngs=rngs)
    with pytest.raises(ValueError, match="num_groups is 0; expected a positive integer"):
        GroupedDense(0, 8, 8, rngs=rngs)
    with pytest.raises(ValueError, match="activation is 'tanh'"):
        GroupedDense(2, 8, 8, activation="tanh", rngs=rngs)
    with pytest.raises(ValueError, match=r"x has shape \(33, 9\); expected \[rows, 8\]"):
        jax.eval_shape(lambda: GroupedDense(3, 8, 8, rngs=nnx.Rngs(0))(jnp.ones((33, 9)), SIZES))
    with pytest.raises(ValueError, match=r"x has shape \(2, 16\); expected \[..., 8\]"):
        jax.eval_shape(lambda: MixtureOfExperts(8, 8, 4, 2, rngs=nnx.Rngs(0))(jnp.ones((2, 16))))
