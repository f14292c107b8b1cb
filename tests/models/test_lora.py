import dataclasses

import jax
import numpy as np
import pytest

import jax_ane as ane
from jax_ane import models
from jax_ane.models import lora


@pytest.fixture
def model(model):
    """One layer compiles quicker."""
    return dataclasses.replace(model[0], n_layers=1), model[1] | {"layers": model[1]["layers"][:1]}


def test_new_adapters_change_nothing(model):
    config, params = model
    adapters = lora.init(config, params, 3, jax.random.key(0))
    assert np.std(adapters["layers"][0]["attention"]["wq"]["a"]) == pytest.approx(config.dim**-0.5, rel=0.2)
    jax.tree.map(np.testing.assert_array_equal, lora.merge(params, adapters), params)


def test_gradients_match_the_merged_model_and_frozen_weights_cost_nothing(model, tokens):
    config, params = model[0], jax.device_put(model[1])
    rng = np.random.default_rng(0)
    adapters = jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32) / 8, lora.shapes(config, 3))
    on_device = jax.jit(jax.grad(lambda a, p: models.loss(config, lora.attach(p, a), tokens)))
    expected = jax.jit(jax.grad(lambda a, p: models.loss(config, lora.merge(p, a), tokens, False)))(adapters, params)

    def spent():
        before = ane.stats()
        jax.block_until_ready(on_device(adapters, params))
        return ane.stats() - before

    with ane.resident(params) as frozen:
        first, second = spent(), spent()
        assert first.weight_bytes_staged - second.weight_bytes_staged >= 2 * models.param_count(config)
        assert frozen.staged_bytes > 0
    assert second.weight_grad_calls <= len(jax.tree.leaves(adapters)) and second.fallbacks == 0
    errors = jax.tree.map(lambda x, y: np.linalg.norm(x - y) / np.linalg.norm(y), on_device(adapters, params), expected)
    assert max(jax.tree.leaves(errors)) < 1e-2  # as for the whole model's gradients


@pytest.mark.parametrize("rank", [0, -1, 49, 2.0])
def test_a_senseless_rank_is_refused(model, rank):
    with pytest.raises(ValueError, match="rank must be an integer from 1"):
        lora.init(*model, rank, jax.random.key(0))
