"""A Llama-family transformer as pure functions over a pytree of float32 arrays."""

from jax_ane.models.config import PRESETS, Config, preset
from jax_ane.models.params import Params, init, param_count, param_shapes
from jax_ane.models.storage import load, load_config, save_weights
from jax_ane.models.transformer import forward, loss, loss_sum

__all__ = [
    "PRESETS",
    "Config",
    "Params",
    "forward",
    "init",
    "load",
    "load_config",
    "loss",
    "loss_sum",
    "param_count",
    "param_shapes",
    "preset",
    "save_weights",
]
