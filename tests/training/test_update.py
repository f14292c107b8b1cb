import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jax_ane import models
from jax_ane.training import update
from jax_ane.training.settings import Settings


def settings_with(**chosen):
    return Settings.for_model(models.preset("tiny"), **chosen)


def test_micro_batches_of_0_3_and_29_counted_tokens_give_the_joined_gradient(small_model):
    config, params = models.load(small_model)
    tokens = np.random.default_rng(0).integers(256, size=(3, 2, 17))
    weights = (np.arange(32) < np.array([[0], [3], [29]])).astype(np.float32).reshape(3, 2, 16)

    def joined(params):
        logits = models.forward(config, params, tokens.reshape(6, 17)[:, :-1], offload=False).reshape(3, 2, 16, -1)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[..., 1:])[weights > 0].mean()

    objective = lambda params, batch: models.loss_sum(config, params, *batch)
    (total, count), grads = jax.jit(functools.partial(update.summed_loss_and_grads, objective))(
        params, (tokens, weights)
    )
    actual = jax.tree.map(lambda leaf: leaf / count, (total, grads))
    for leaf, expected in zip(*map(jax.tree.leaves, (actual, jax.jit(jax.value_and_grad(joined))(params)))):
        assert np.linalg.norm(leaf - expected) < 1e-2 * np.linalg.norm(expected)


def test_a_non_finite_update_changes_only_the_counts():
    settings = settings_with()
    step = update.Update(lambda p, x: (jnp.sum(jnp.sqrt(p["w"] * x)), jnp.ones(())), settings)
    state, _ = step(update.init_state({"w": jnp.ones((2, 2))}), np.float32([1]))
    before = jax.tree.map(np.array, state)
    for x in (-1, 0):  # a loss that is NaN, and a finite loss whose gradient is
        state, _ = step(state, np.float32([x]))
    jax.tree.map(np.testing.assert_array_equal, state, before._replace(step=3, skipped=2))


def test_updates_are_clipped_adamw_that_decays_only_matrices():
    settings = settings_with(lr=0.1, warmup=1, steps=5, clip=2.0)
    step = update.Update(lambda p, scale: (scale * (p["matrix"].sum() + p["gain"].sum()), jnp.ones(())), settings)
    state = update.init_state({"matrix": jnp.ones((1, 2)), "gain": jnp.ones(2)})

    matrix, gain, m, v = 1.0, 1.0, 0.0, 0.0
    for t, (scale, clipped, lr) in enumerate([(30.0, 1.0, 0.05), (-0.25, -0.25, 0.1)], 1):
        donated = state.params["matrix"]
        state, metrics = step(state, np.float32([scale]))
        m, v = 0.9 * m + 0.1 * clipped, 0.95 * v + 0.05 * clipped**2
        adam = m / (1 - 0.9**t) / np.sqrt(v / (1 - 0.95**t))
        matrix, gain = matrix - lr * (adam + 0.1 * matrix), gain - lr * adam
        assert donated.is_deleted()
        np.testing.assert_allclose([metrics["grad_norm"], metrics["lr"]], [2 * abs(scale), lr], rtol=1e-5)
    np.testing.assert_allclose([state.params["matrix"][0, 0], state.params["gain"][0]], [matrix, gain], rtol=1e-5)


def test_an_update_that_does_not_apply_scores_and_changes_nothing():
    settings = settings_with()
    step = update.Update(lambda p, x: (jnp.sum(p["w"] * x), jnp.ones(())), settings)
    state = update.init_state({"w": jnp.ones((2, 2))})
    before = jax.tree.map(np.array, state)
    for x in (3, np.nan):
        state, metrics = step(state, np.float32([x]), applies=False)
        np.testing.assert_equal(float(metrics["loss"]), 4 * x)
    jax.tree.map(np.testing.assert_array_equal, state, before)


def test_kept_gradients_lend_their_memory_and_are_never_read():
    settings = settings_with()
    step = update.Update(lambda p, x: (jnp.sum(p["w"] ** 2 * x), jnp.ones(())), settings)
    start = lambda: update.init_state({"w": jnp.ones((64, 64))})
    stale = jnp.full((64, 64), jnp.nan)
    address = stale.unsafe_buffer_pointer()
    state, _ = step(start()._replace(grads={"w": stale}), np.float32([3]))
    assert state.grads["w"].unsafe_buffer_pointer() == address
    np.testing.assert_array_equal(state.grads["w"], 6)
    jax.tree.map(np.testing.assert_array_equal, state._replace(grads=None), step(start(), np.float32([3]))[0])


@pytest.mark.parametrize(
    ("steps", "warmup", "rates"),
    [(6, 3, [0.25, 0.5, 0.75, 1, 0.55, 0.1]), (3, 0, [1, 0.55, 0.1]), (1, 0, [1]), (2, 9, [0.1, 0.2])],
)
def test_the_rate_warms_up_then_decays_to_a_tenth(steps, warmup, rates):
    schedule = update.lr_schedule(settings_with(lr=1.0, steps=steps, warmup=warmup))
    np.testing.assert_allclose([schedule(step) for step in range(steps)], rates, rtol=1e-5)


@pytest.mark.parametrize(("name", "rates"), [("linear", [0.5, 1, 0.7, 0.4, 0.1]), ("constant", [0.5, 1, 1, 1, 1])])
def test_the_other_schedules(name, rates):
    schedule = update.lr_schedule(settings_with(lr=1.0, steps=5, warmup=1, schedule=name))
    np.testing.assert_allclose([schedule(step) for step in range(5)], rates, rtol=1e-5)
