"""The loss of a model on given data."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import jax

import jax_ane as ane
from jax_ane.training.data import Batch


def resident(params: Any, plain: bool, bake: bool = False) -> contextlib.AbstractContextManager[Any]:
    """Keeps `params` staged on the device, unless the model runs in plain JAX."""
    return contextlib.nullcontext() if plain else ane.resident(params, bake=bake)


def mean_loss(loss_sum: Callable[[Batch], tuple[jax.Array, jax.Array]], batches: Iterable[Batch]) -> tuple[float, int]:
    """Returns the mean cross-entropy over the counted tokens of all `batches`, and how many those are."""
    total, count = 0.0, 0
    for batch in batches:
        batch_total, batch_count = loss_sum(batch)
        total, count = total + float(batch_total), count + int(batch_count)
    return total / count, count
