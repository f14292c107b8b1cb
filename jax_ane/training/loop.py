"""The training loop."""

import functools
import math
import time
from collections.abc import Callable

import jax

import jax_ane as ane
from jax_ane import models
from jax_ane.training.data import Corpus
from jax_ane.training.settings import Settings
from jax_ane.training.update import init_state, make_update

Record = dict[str, float]

_COUNTERS = ("compiles", "dispatches", "retries", "fallbacks", "device_seconds")


def train(
    config: models.Config,
    params: models.Params,
    corpus: Corpus,
    settings: Settings,
    on_update: Callable[[Record], None],
) -> models.Params:
    """Makes `settings.steps` updates and returns the trained weights. The arrays in `params` are donated.

    After each update, `on_update` gets its `step` (from 1), `loss`, `grad_norm`, `lr`, `seconds` and
    `tokens_per_second`, and the running totals of the device's counters.
    """
    update = make_update(functools.partial(models.loss_sum, config, offload=not settings.plain), settings)
    state = init_state(settings, params)
    for step in range(1, settings.steps + 1):
        start = time.perf_counter()
        state, results = jax.block_until_ready(update(state, corpus.batch(settings, step)))
        seconds = time.perf_counter() - start
        metrics = {name: float(results[name]) for name in ("loss", "grad_norm", "lr")}
        if not all(map(math.isfinite, metrics.values())):
            raise FloatingPointError(
                f"Training diverged at step {step}, with loss {metrics['loss']:.4g} and gradient norm "
                f"{metrics['grad_norm']:.4g}. Try a lower --lr or a longer --warmup."
            )
        timing = {"seconds": seconds, "tokens_per_second": settings.tokens_per_update / seconds}
        on_update({"step": step, **metrics, **timing, **_counters(settings)})
    return state.params


def _counters(settings: Settings) -> Record:
    if settings.plain:  # a plain run must work even where no device can be opened
        return dict.fromkeys(_COUNTERS, 0)
    stats = ane.stats()
    return {name: getattr(stats, name) for name in _COUNTERS}
