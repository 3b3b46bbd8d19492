"""The training step: accumulation, the optimiser, the schedule and loss scaling."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from lm_support import random_model, random_tokens, tiny_config

from jax_flashattn.models import GPT2Config, MoEConfig
from wikitext_lm import step
from wikitext_lm.batches import Batch

RECIPE = step.Recipe(
    max_steps=10,
    learning_rate=0.01,
    warmup_steps=2,
    weight_decay=0.5,
    max_grad_norm=0.5,
    seed=0,
    scale_loss=False,
)


def batch_of(*shape):
    tokens = random_tokens(*shape)
    return Batch(tokens, np.roll(tokens, 1, axis=-1), tokens % 3 > 0)


def gradients(model, batch):
    return jax.jit(functools.partial(step.gradients, model))(model.weights(), batch, jax.random.key(0))


def test_the_schedule_warms_up_and_follows_a_cosine():
    rates = [RECIPE.learning_rate_at(jnp.int32(done)) for done in (0, 1, 5, 9)]
    np.testing.assert_allclose(rates, [0.005, 0.01, 0.0055, 0.001], rtol=1e-5)


@jax.numpy_dtype_promotion("standard")  # For optax.
def test_accumulated_steps_equal_adamw_on_the_whole_batch():
    model = random_model(tiny_config(GPT2Config, dropout=0), implementation="xla")
    whole = Batch(*(x[0] for x in batch_of(1, 4, 8)[:3]))
    decayed = {name: x.ndim > 1 and not name.endswith("bias") for name, x in model.weights().items()}
    adamw = optax.adamw(RECIPE.learning_rate_at, b2=0.95, weight_decay=0.5, mask=decayed)
    optimiser = optax.chain(optax.clip_by_global_norm(0.5), adamw)

    @jax.jit
    def plain_step(weights, optimiser_state):
        def loss(weights):
            logits = model.with_weights(weights)(whole.inputs)
            return optax.softmax_cross_entropy_with_integer_labels(logits, whole.targets).mean(
                where=whole.scored
            )

        value, grads = jax.value_and_grad(loss)(weights)
        updates, optimiser_state = optimiser.update(grads, optimiser_state, weights)
        return optax.apply_updates(weights, updates), optimiser_state, value

    our_step = jax.jit(functools.partial(step.train_step, model, RECIPE))
    state, weights = step.initial_state(model.weights()), model.weights()
    optimiser_state = optimiser.init(weights)
    with jax.default_matmul_precision("highest"):
        for _ in range(3):
            state, metrics = our_step(state, batch_of(2, 2, 8))
            weights, optimiser_state, loss = plain_step(weights, optimiser_state)
            assert metrics["loss"] == pytest.approx(float(loss), rel=1e-5)
            assert metrics["grad_norm"] > RECIPE.max_grad_norm
    for name, weight in weights.items():
        # A key's bias shifts all of a query's logits alike, so Adam sees only rounding noise there.
        if not name.endswith("key.bias"):
            np.testing.assert_allclose(state.weights[name], weight, atol=1e-4)


@jax.numpy_dtype_promotion("standard")
@pytest.mark.slow
def test_loss_scaling_skips_overflows_and_grows_back():
    model = random_model(tiny_config(GPT2Config), 0.1, dtype=jnp.float16, implementation="xla")
    train = jax.jit(functools.partial(step.train_step, model, dataclasses.replace(RECIPE, scale_loss=True)))
    start, batch = step.initial_state(model.weights()), batch_of(1, 2, 8)

    def from_scale(scale, calm_steps):
        return train(
            start._replace(loss_scale=jnp.float32(scale), steps_at_loss_scale=jnp.int32(calm_steps)), batch
        )

    skipped, _ = from_scale(2.0**40, 5)
    assert (skipped.step, skipped.adam_count, skipped.loss_scale, skipped.steps_at_loss_scale) == (
        1,
        0,
        2.0**39,
        0,
    )
    jax.tree.map(np.testing.assert_array_equal, skipped.weights, start.weights)

    calm, metrics = from_scale(64, 5)
    grown, grown_metrics = from_scale(1024, step.LOSS_SCALE_GROWTH_STEPS - 1)
    assert (calm.adam_count, calm.loss_scale, calm.steps_at_loss_scale) == (1, 64, 6)
    assert (grown.loss_scale, grown.steps_at_loss_scale) == (2048, 0)
    assert grown_metrics["grad_norm"] == pytest.approx(float(metrics["grad_norm"]), rel=1e-2)


def test_the_kernels_give_the_portable_paths_gradients(kernels):
    # Every expert serves every token, so that no rounding can flip a route.
    config = tiny_config(MoEConfig, hidden_size=256, expert_hidden_size=128, top_k=4)
    batch = batch_of(1, 2, 200)
    with jax.default_matmul_precision("highest"):
        exact, _ = gradients(random_model(config, 0.05, implementation="xla"), batch)

    def error(implementation):
        grads, _ = gradients(
            random_model(config, 0.05, dtype=jnp.bfloat16, implementation=implementation), batch
        )
        return {name: np.linalg.norm(grads[name] - x) / np.linalg.norm(x) for name, x in exact.items()}

    ours, portable = error(kernels), error("xla")
    for name in exact:
        assert ours[name] < 2 * portable[name] < 0.1
