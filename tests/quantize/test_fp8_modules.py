"""`GroupedDense` and `MixtureOfExperts` with `Quantized` kernels, and with `quantization="fp8"`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from experts_reference import QUICK_COMPILE
from flax import nnx
from jax import P
from jax.sharding import AxisType
from meshes import cpu_mesh, no_warning

import jax_flashattn as jfa
from jax_flashattn import linen
from jax_flashattn.nnx import GroupedDense, MixtureOfExperts

D, E = 144, 4


def random_parameters(module):
    """Of a module that has only shapes, as plain dicts of NumPy arrays."""
    rng = np.random.default_rng(0)
    graph, shapes = nnx.split(module)
    params = jax.tree.map(lambda x: np.float32(rng.normal(0, 0.1, x.shape)), nnx.to_pure_dict(shapes))
    return graph, params


def mixture(hidden, **options):
    return nnx.eval_shape(
        lambda: MixtureOfExperts(D, hidden, E, 2, use_bias=True, **options, rngs=nnx.Rngs(0))
    )


@jax.jit
def in_8_bits(kernel):
    if kernel.ndim == 4 and kernel.shape[-1] % 128:
        kernel = jax.lax.collapse(kernel, 2)
    return jfa.quantize(kernel, (1, 128, *[1] * (kernel.ndim - 3), 128), implementation="xla")


def quantised(params):
    """The parameters with 8-bit experts, and with the float32 values that those stand for."""
    narrow, wide = dict(params), dict(params)
    for name in ("up", "down"):
        kernel = jax.device_get(in_8_bits(params[name]["kernel"]))
        values = jax.jit(jfa.Quantized.dequantize)(kernel).reshape(params[name]["kernel"].shape)
        narrow[name], wide[name] = (params[name] | {"kernel": x} for x in (kernel, np.asarray(values)))
    return narrow, wide


def with_parameters(module, params):
    module = nnx.clone(module)
    for path, variable in nnx.to_flat_state(nnx.state(module)):
        variable.set_value(params[path[0]] if len(path) == 1 else params[path[0]][path[1]])
    return module


def error(actual, expected):
    actual, expected = (np.asarray(x, np.float64) for x in (actual, expected))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def tokens(count):
    return np.random.default_rng(1).standard_normal((count, D)).astype(jnp.bfloat16)


@pytest.mark.parametrize("width", [128, pytest.param(48, marks=pytest.mark.slow)])
def test_grouped_dense_takes_a_quantized_kernel(implementation, width):
    options = {"activation": "swiglu", "dtype": jnp.bfloat16, "implementation": implementation}
    layer = nnx.eval_shape(lambda: GroupedDense(2, D, width, **options, rngs=nnx.Rngs(0)))
    params = random_parameters(layer)[1]
    params["kernel"], x, sizes = in_8_bits(params["kernel"]), tokens(9), np.int32([2, 7])

    @jax.jit
    def run(layer, params):
        return layer(x, sizes), linen.GroupedDense(2, width, **options).apply({"params": params}, x, sizes)

    kernel = np.float64(jax.jit(jfa.Quantized.dequantize)(params["kernel"])).reshape(2, D, 2, width)
    z = np.einsum("td,tdif->itf", np.float64(x), kernel.repeat(sizes, 0))
    gate, value = z + params["bias"].repeat(sizes, 0).swapaxes(0, 1)
    for out in run(with_parameters(layer, params), params):
        assert out.dtype == jnp.bfloat16
        assert error(out, gate / (1 + np.exp(-gate)) * value) < 5e-3


@pytest.mark.slow
def test_grouped_dense_quantises_as_grouped_matmul_does(implementation):
    options = {"quantization": "fp8", "implementation": implementation}
    dense = options | {"dtype": jnp.bfloat16, "use_bias": False}
    layer = nnx.eval_shape(lambda: GroupedDense(2, D, 64, **dense, rngs=nnx.Rngs(0)))
    (graph, params), x, sizes = random_parameters(layer), tokens(9), np.int32([2, 7])
    functions = [
        lambda params: jfa.grouped_matmul(x, params["kernel"], sizes, None, x.dtype, **options),
        lambda params: nnx.merge(graph, params)(x, sizes),
        lambda params: linen.GroupedDense(2, 64, **dense).apply({"params": params}, x, sizes),
    ]

    def with_gradient(function, params):
        out, pull_back = jax.vjp(function, params)
        return out, pull_back(out)

    expected, *others = jax.jit(lambda params: [with_gradient(f, params) for f in functions])(params)
    for actual in others:
        jax.tree.map(np.testing.assert_array_equal, actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "hidden"), [(3, 128), (40, 48)])
def test_the_mixture_takes_quantized_kernels(implementation, count, hidden):
    options = {"dtype": jnp.bfloat16, "implementation": implementation}
    layer, x = mixture(hidden, **options), tokens(count)
    narrow, wide = quantised(random_parameters(layer)[1])
    twin = linen.MixtureOfExperts(hidden, E, 2, use_bias=True, **options)
    run = jax.jit(lambda layer: layer(x)[0])
    expected, actual = (run(with_parameters(layer, params)) for params in (wide, narrow))
    assert error(actual, expected) < 1e-2
    np.testing.assert_array_equal(jax.jit(twin.apply)({"params": narrow}, x)[0], actual)


def objective(module, x, **axes):
    out = module(x, **axes)[0]
    return jnp.square(out.astype(jnp.float32)).sum(), out


@pytest.mark.slow
def test_the_mixture_trains_in_8_bits(implementation):
    options = {"dtype": jnp.bfloat16, "implementation": implementation}
    params, x = random_parameters(mixture(128))[1], tokens(40)
    step = jax.jit(jax.grad(objective, (0, 1), has_aux=True))
    exact, rounded = (
        jax.tree.leaves(step(with_parameters(mixture(128, **options, quantization=q), params), x))
        for q in (None, "fp8")
    )
    assert [x.dtype for x in rounded] == [x.dtype for x in exact]
    assert all(0.005 < error(*pair) < 0.15 for pair in zip(rounded, exact, strict=True))
    twin = linen.MixtureOfExperts(128, E, 2, use_bias=True, **options, quantization="fp8")
    assert error(jax.jit(twin.apply)({"params": params}, x)[0], rounded[-1]) < 5e-3


@pytest.mark.slow
@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_a_mesh_gives_the_result_of_one_device(quantization):
    """The experts and their width are split. Without `quantization` the kernels are `Quantized`."""
    layer, x = mixture(256, quantization=quantization), np.float32(tokens(64))
    params = random_parameters(layer)[1]
    params = params if quantization else quantised(params)[0]
    specs = {
        "router": P(),
        "up": {"kernel": P("experts", None, None, "model"), "bias": P("experts", None, "model")},
        "down": {"kernel": P("experts", "model"), "bias": P("experts")},
    }
    step = jax.jit(jax.grad(objective, 1, has_aux=True), compiler_options=QUICK_COMPILE)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = step(with_parameters(layer, params), x)
    with jax.set_mesh(cpu_mesh(experts=2, model=2)), no_warning():
        sharded, x = jax.device_put((params, x), (specs, P("experts")))
        actual = step(with_parameters(layer, sharded), x)
    # A last bit of a sum can move an 8-bit rounding.
    assert max(map(error, actual, expected)) < (5e-3 if quantization else 1e-5)


def test_errors():
    def shapes(*shape, blocks):
        return jax.eval_shape(lambda: jfa.quantize(jnp.zeros(shape), blocks))

    def call(hidden, name, kernel, **axes):
        layer = mixture(hidden, dtype=jnp.bfloat16)
        getattr(layer, name).kernel.set_value(kernel)
        jax.eval_shape(lambda layer: layer(tokens(4), **axes), layer)

    with pytest.raises(ValueError, match="quantization is 'int8'; expected None or 'fp8'"):
        mixture(8, quantization="int8")
    with pytest.raises(ValueError, match=r"up.kernel is Quantized .* reshape it to \[G, K, 2N\]"):
        call(48, "up", shapes(E, D, 2, 48, blocks=(1, 128, 1, 128)))
    with pytest.raises(ValueError, match=r"down.kernel is quantised in blocks of \(1, 1, 128\)"):
        call(48, "down", shapes(E, 48, D, blocks=(1, 1, 128)))
    with pytest.raises(TypeError, match=r"router\.kernel is Quantized"):
        call(48, "router", shapes(D, E, blocks=(128, 128)))
    with jax.set_mesh(cpu_mesh(AxisType.Auto, model=2)):
        with pytest.raises(ValueError, match="hidden_features is 128; expected a multiple of 256"):
            call(128, "down", shapes(E, 128, D, blocks=(1, 128, 128)), hidden_axis="model")
        with pytest.raises(ValueError, match=r"up.kernel is \[E, D, 2F\]; expected \[E, D, 2, F\]"):
            call(256, "up", shapes(E, D, 512, blocks=(1, 128, 128)), hidden_axis="model")
    params = {"kernel": shapes(2, D, 16, blocks=(1, 128, 128))}
    with pytest.raises(ValueError, match=r"kernel has shape \(2, 144, 16\); expected \(2, 144, 8\)"):
        linen.GroupedDense(2, 8, use_bias=False, dtype=jnp.bfloat16).apply(
            {"params": params}, tokens(4), np.int32([2, 2])
        )


def test_a_quantized_input_is_named():
    x = jfa.quantize(np.ones((4, 128), np.float32), (1, 128), implementation="xla")
    dense = nnx.eval_shape(lambda: GroupedDense(2, 128, 8, rngs=nnx.Rngs(0)))
    experts = nnx.eval_shape(lambda: MixtureOfExperts(128, 8, 2, 1, rngs=nnx.Rngs(0)))
    for call in (lambda: dense(x, np.array([1, 3])), lambda: experts(x)):
        with pytest.raises(TypeError, match="the input is Quantized"):
            call()
