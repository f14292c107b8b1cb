import jax
import numpy as np
import pytest

from jax_ane import models

_BASE = {"vocab_size": 50, "dim": 48, "hidden_dim": 72, "n_layers": 2, "n_heads": 8, "n_kv_heads": 2, "head_dim": 16}
_VARIANTS = {
    "grouped": {},
    "multi-head-untied-scaled": {"n_heads": 2, "n_kv_heads": 2, "tied_classifier": False, "scale_residual": True},
    "qk-norm-and-bias": {"qk_norm": True, "qkv_bias": True, "rope_base": 100.0},
}


def _model(variant):
    """Weights large enough for attention and position to matter, with gains and biases that differ by channel."""
    config = models.Config(**_BASE | _VARIANTS[variant])
    rng = np.random.default_rng(0)

    def draw(leaf):
        values = rng.standard_normal(leaf.shape, np.float32)
        return 1 + 0.3 * values if leaf.ndim == 1 else values * leaf.shape[0] ** -0.5

    return config, jax.tree.map(draw, models.param_shapes(config))


@pytest.fixture(params=_VARIANTS)
def any_model(request):
    return _model(request.param)


@pytest.fixture
def model():
    return _model("grouped")


@pytest.fixture
def tokens():
    return np.random.default_rng(1).integers(_BASE["vocab_size"], size=(3, 18))
