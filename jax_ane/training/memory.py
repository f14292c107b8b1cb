"""Refuses a run that cannot fit in memory, from shapes alone."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import jax
import psutil

from jax_ane import models
from jax_ane.training.settings import Settings, flag

Estimate = Callable[[models.Config, Settings], int]

_FLOAT32_BYTES = 4
_PROCESS_BYTES = 700_000_000  # Python, JAX and the XLA compiler's peak
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def estimate_bytes(config: models.Config, settings: Settings) -> int:
    """Estimates the peak resident memory of a run."""
    # Weights, gradients and Adam's two moments; accumulation holds a second set of gradients, and float16 weights.
    copies = 4 if settings.accum == 1 else 5.5
    if settings.lora:
        adapters = sum(
            leaf.size for leaf in jax.tree.leaves(models.lora.shapes(config, settings.lora, settings.lora_targets))
        )
        weights = _frozen_floats(config, settings) + copies * adapters
    else:
        # The embedding's gradient is assembled from two of its own size: the lookup's and the classifier's.
        weights = copies * models.param_count(config) + config.vocab_size * config.dim

    # What the backward pass keeps, per token: for each layer, and then for the logits.
    head_channels = (config.n_heads + config.n_kv_heads) * config.head_dim
    layer = 6 * config.dim + 4 * head_channels + 5 * config.hidden_dim + 3 * config.n_heads * settings.seq_len
    activations = settings.batch * settings.seq_len * (config.n_layers * layer + 3 * config.vocab_size)

    batch_indices = 4 * settings.tokens_per_update
    return _PROCESS_BYTES + int(_FLOAT32_BYTES * (weights + activations + batch_indices))


def scoring_bytes(config: models.Config, settings: Settings) -> int:
    """Estimates the peak resident memory of `jax-ane eval`, which holds one layer's values at a time."""
    widest = max(3 * config.n_heads * settings.seq_len + 5 * config.hidden_dim, 3 * config.vocab_size)
    activations = settings.batch * settings.seq_len * widest
    return _PROCESS_BYTES + _FLOAT32_BYTES * (_frozen_floats(config, settings) + activations)


def _frozen_floats(config: models.Config, settings: Settings) -> int:
    """Frozen weights are held once in float32, and once more in float16 surfaces."""
    return int((1 if settings.plain else 1.5) * models.param_count(config))


def machine_bytes() -> int:
    """Returns the memory of this machine, or of the container that we run in if that is less."""
    total = psutil.virtual_memory().total
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    return min(total, int(limit)) if limit.isdigit() else total


def free_bytes() -> int:
    return psutil.virtual_memory().available


CHECK_BYTES_WHEN_SHORT = 128 << 20


def layers_to_recompute(config, settings, free):
    return config.n_layers if settings.recompute == "all" else 0


def describe(config, settings, recomputed):
    return ""


def check_fits(
    config: models.Config, settings: Settings, limit_bytes: int, estimate: Estimate = estimate_bytes
) -> None:
    """Raises MemoryError, saying what to reduce, if the run needs more than `limit_bytes`."""
    needed_bytes = estimate(config, settings)
    if needed_bytes > limit_bytes:
        raise MemoryError(
            f"This run needs about {needed_bytes / 1e9:,.1f} GB of memory and this machine has "
            f"{limit_bytes / 1e9:,.1f} GB. {_advice(config, settings, limit_bytes, estimate)}"
        )


def _advice(config: models.Config, settings: Settings, limit_bytes: int, estimate: Estimate) -> str:
    """Shrinks the run until it fits, giving up first what changes the result least."""
    smaller = settings
    while estimate(config, smaller) > limit_bytes:
        if smaller.batch > 1:
            smaller = dataclasses.replace(smaller, batch=smaller.batch // 2)
        elif smaller.accum > 1:
            smaller = dataclasses.replace(smaller, accum=1)
        elif smaller.seq_len > 1:
            smaller = dataclasses.replace(smaller, seq_len=smaller.seq_len // 2)
        elif not settings.lora and estimate(config, dataclasses.replace(smaller, lora=1)) <= limit_bytes:
            return "The weights and the optimizer's state alone are too large: use --lora, or choose a smaller --model."
        else:
            return "The weights alone are too large: choose a smaller --model."
    flags = [
        f"{flag(name)} {getattr(smaller, name)}"
        for name in ("batch", "accum", "seq_len")
        if getattr(smaller, name) != getattr(settings, name)
    ]
    return f"Reduce it: {' '.join(flags)} needs about {estimate(config, smaller) / 1e9:,.1f} GB."
