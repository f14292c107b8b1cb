"""One optimizer update as a pure, jitted function: accumulate gradients, clip them, apply AdamW."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jax_ane.models import Params
from jax_ane.training.settings import Settings

# (params, micro-batch) -> (summed loss, how many tokens it covers)
Objective = Callable[[Params, jax.Array], tuple[jax.Array, jax.Array]]

_ADAM_B1, _ADAM_B2, _ADAM_EPS = 0.9, 0.95, 1e-8
_FINAL_LR_SHARE = 0.1


class State(NamedTuple):
    """Everything that an update changes. `step` counts the updates made so far."""

    step: jax.Array
    params: Params
    opt_state: optax.OptState


def lr_schedule(settings: Settings) -> optax.Schedule:
    """Maps the number of updates made to a rate: a linear warm-up, then a cosine that ends at a tenth of the peak."""
    return optax.warmup_cosine_decay_schedule(
        init_value=settings.lr / (settings.warmup + 1),  # not zero, which would waste the first update
        peak_value=settings.lr,
        warmup_steps=settings.warmup,
        decay_steps=max(settings.steps - 1, settings.warmup + 1),
        end_value=_FINAL_LR_SHARE * settings.lr,
    )


def _optimizer(settings: Settings) -> optax.GradientTransformation:
    clip = optax.clip_by_global_norm(settings.clip) if settings.clip else optax.identity()
    adamw = optax.adamw(
        lr_schedule(settings),
        b1=_ADAM_B1,
        b2=_ADAM_B2,
        eps=_ADAM_EPS,
        weight_decay=settings.weight_decay,
        mask=functools.partial(jax.tree.map, lambda leaf: leaf.ndim > 1),  # gains and biases do not decay
    )
    return optax.chain(clip, adamw)


def init_state(settings: Settings, params: Params) -> State:
    """Returns the state before the first update. It takes over `params`, which that update will donate."""
    return State(jnp.zeros((), jnp.int32), params, _optimizer(settings).init(params))


def mean_loss_and_grads(objective: Objective, params: Params, micro_batches: jax.Array) -> tuple[jax.Array, Params]:
    """Returns the loss per token and its gradient, as if the micro-batches along the first axis were one batch."""
    sums = functools.partial(jax.value_and_grad(objective, has_aux=True), params)
    first = jax.tree.map(lambda leaf: leaf[0], micro_batches)
    if len(jax.tree.leaves(micro_batches)[0]) == 1:
        (total, count), grads = sums(first)  # an accumulator would cost one more copy of the weights
    else:
        zeros = ((jnp.zeros((), jnp.float32),) * 2, jax.tree.map(jnp.zeros_like, params))
        accumulate = lambda so_far, micro_batch: (jax.tree.map(jnp.add, so_far, sums(micro_batch)), None)
        ((total, count), grads), _ = jax.lax.scan(accumulate, zeros, micro_batches)
    return total / count, jax.tree.map(lambda grad: grad / count, grads)


def make_update(
    objective: Objective, settings: Settings
) -> Callable[[State, jax.typing.ArrayLike], tuple[State, dict[str, jax.Array]]]:
    """Returns `update(state, micro_batches) -> (state, metrics)`, which donates the state that it is given."""
    optimizer, schedule = _optimizer(settings), lr_schedule(settings)

    @functools.partial(jax.jit, donate_argnums=0)
    def update(state: State, micro_batches: jax.Array) -> tuple[State, dict[str, jax.Array]]:
        loss, grads = mean_loss_and_grads(objective, state.params, micro_batches)
        updates, opt_state = optimizer.update(grads, state.opt_state, state.params)
        metrics = {"loss": loss, "grad_norm": optax.tree.norm(grads), "lr": schedule(state.step)}
        return State(state.step + 1, optax.apply_updates(state.params, updates), opt_state), metrics

    return update
