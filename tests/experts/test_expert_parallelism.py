"""Expert parallelism on 8 CPU devices drops no token, whether or not a device's rows fit its buffer."""

import experts_reference as reference
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from experts_reference import DEEPSEEK_V3, QUICK_COMPILE, TOP_K, assert_gradients, assert_near, widen
from flax import nnx
from jax import P
from jax.sharding import AxisType
from meshes import cpu_mesh, no_warning

from jax_flashattn import linen
from jax_flashattn.nnx import MixtureOfExperts

D, F, E = 8, 4, 16


def check(mesh, tokens, token_spec, options, route, **axes):
    """Runs one program on even routing, and on a routing that sends every token to experts 0 and 1."""
    rng = np.random.default_rng(0)
    settings = options | {"use_router_bias": True, "use_bias": True}
    layer = nnx.eval_shape(lambda: MixtureOfExperts(D, F, E, TOP_K, **settings, rngs=nnx.Rngs(0)))
    graph, shapes, stats = nnx.split(layer, nnx.Param, nnx.BatchStat)
    params = jax.tree.map(lambda x: np.float32(rng.normal(0, 0.3, x.shape)), nnx.to_pure_dict(shapes))
    stats = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), stats)
    x, d_out = rng.standard_normal((2, tokens, D), np.float32)
    mask = np.arange(tokens) < tokens - 7

    hidden = axes.get("hidden_axis")
    specs = {
        "router": P(),
        "up": {"kernel": P("experts", None, None, hidden), "bias": P("experts", None, hidden)},
        "down": {"kernel": P("experts", hidden), "bias": P("experts")},
        "shared_up": P(None, None, hidden),
        "shared_down": P(hidden),
    }
    specs = {name: specs[name] for name in params}

    def objective(inputs):
        out, loss = nnx.merge(graph, inputs[0], nnx.to_pure_dict(stats))(inputs[1], mask=mask, **axes)
        return (out * d_out).sum() + 10 * loss, (out, loss)

    def expected(inputs):
        return reference.mixture(route, inputs[0], inputs[1][mask], np.zeros(E))

    def expected_objective(inputs):
        out, loss, _ = expected(inputs)
        return (out * d_out[mask]).sum() + 10 * loss

    step = jax.jit(jax.grad(objective, has_aux=True), compiler_options=QUICK_COMPILE)
    for favour in (0, 5):
        params["router"]["bias"][:] = np.where(np.arange(E) < 2, favour, -favour) / 2
        with jax.set_mesh(mesh), no_warning():
            gradients, (out, loss) = jax.device_get(step(jax.device_put((params, x), (specs, token_spec))))
        expected_out, expected_loss, load = expected(widen((params, x)))
        assert (load[0] == mask.sum()) == (favour > 0)
        assert_near(out[mask], expected_out.real, 1e-5)
        assert_near(loss, expected_loss.real, 1e-5)
        assert_gradients(expected_objective, (params, x), gradients, 1e-5, entries=12)


@pytest.mark.slow
def test_eight_devices_pool_their_tokens():
    check(cpu_mesh(experts=8), 256, P("experts"), {}, reference.mixtral)


@pytest.mark.slow
def test_experts_and_width_split_with_tokens_that_fill_no_whole_chunks():
    mesh = cpu_mesh(AxisType.Auto, experts=4, model=2)
    axes = {"token_sharding": P(), "expert_axis": "experts", "hidden_axis": "model"}
    check(mesh, 203, P(), DEEPSEEK_V3, reference.deepseek_v3, **axes)


@pytest.mark.slow
def test_an_activation_may_close_over_a_trained_array_while_one_device_overflows():
    rng = np.random.default_rng(0)
    x, up, down = (rng.standard_normal(shape, np.float32) for shape in [(400, D), (2, D, 2, F), (2, F, D)])
    experts, weights = np.zeros((400, 1), np.int32), np.ones((400, 1), np.float32)

    def objective(slope):
        options = {
            "activation": lambda z: jnp.tanh(slope * z[:F]) * z[F:],
            "router": lambda _: (experts, weights),
        }
        params = {"up": {"kernel": up}, "down": {"kernel": down}}
        return (
            linen.MixtureOfExperts(F, 2, 1, **options)
            .apply({"params": params}, x, expert_axis="experts")[0]
            .sum()
        )

    with jax.set_mesh(cpu_mesh(AxisType.Auto, experts=2)):
        gradient = jax.jit(jax.grad(objective), compiler_options=QUICK_COMPILE)(np.float32(0.5))
    gate, value = np.einsum("td,dif->itf", np.float64(x), up[0])
    assert_near(gradient, ((gate * value / np.cosh(0.5 * gate) ** 2) @ down[0]).sum(), 1e-4)


def test_a_width_that_the_callers_shard_map_left_whole_is_refused():
    layer = nnx.eval_shape(lambda: MixtureOfExperts(D, F, E, TOP_K, rngs=nnx.Rngs(0)))
    apply = jax.shard_map(lambda layer, x: layer(x, hidden_axis="model"), in_specs=P(), out_specs=P())
    with jax.set_mesh(cpu_mesh(model=2)), pytest.raises(ValueError, match="4 of hidden_features = 4 on each"):
        jax.eval_shape(apply, layer, np.ones((3, D), np.float32))
