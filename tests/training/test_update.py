import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_ane import models
from jax_ane.training import update
from jax_ane.training.settings import Settings


def settings_with(**chosen):
    return Settings.for_model(models.preset("tiny"), **chosen)


def test_accumulation_weighs_micro_batches_by_their_counts():
    def objective(params, rows):
        counted = rows[:, 0] > 0
        return jnp.sum(counted * (rows @ params["w"]) ** 2), jnp.sum(counted, dtype=jnp.float32)

    rows = np.random.default_rng(0).uniform(1, 2, (3, 4, 2)).astype(np.float32)
    rows[0, :, 0] = rows[1, :3, 0] = 0  # counts of 0, 1 and 4
    params = {"w": jnp.array([0.5, -2.0])}
    expected, expected_grads = jax.value_and_grad(lambda p: jnp.mean((rows[rows[..., 0] > 0] @ p["w"]) ** 2))(params)
    for micro_batches in (rows, rows.reshape(1, 12, 2)):
        loss, grads = update.mean_loss_and_grads(objective, params, micro_batches)
        np.testing.assert_allclose([loss, *grads["w"]], [expected, *expected_grads["w"]], rtol=1e-5)


def test_updates_are_clipped_adamw_that_decays_only_matrices():
    settings = settings_with(lr=0.1, warmup=1, steps=5, clip=2.0)
    step = update.make_update(lambda p, scale: (scale * (p["matrix"].sum() + p["gain"].sum()), jnp.ones(())), settings)
    state = update.init_state(settings, {"matrix": jnp.ones((1, 2)), "gain": jnp.ones(2)})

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


@pytest.mark.parametrize(
    ("steps", "warmup", "rates"),
    [(6, 3, [0.25, 0.5, 0.75, 1, 0.55, 0.1]), (3, 0, [1, 0.55, 0.1]), (1, 0, [1]), (2, 9, [0.1, 0.2])],
)
def test_the_rate_warms_up_then_decays_to_a_tenth(steps, warmup, rates):
    schedule = update.lr_schedule(settings_with(lr=1.0, steps=steps, warmup=warmup))
    np.testing.assert_allclose([schedule(step) for step in range(steps)], rates, rtol=1e-5)
