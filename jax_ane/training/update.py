"""One update: accumulate gradients, clip them, apply AdamW."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, PartitionSpec

import jax_ane as ane
from jax_ane.models import Params
from jax_ane.training import dpo, optimizer
from jax_ane.training.settings import Settings

# (params, micro-batch, *frozen) -> (summed loss, how many tokens or pairs it covers, *sums of other figures over those)
Loss = Callable[..., tuple[jax.Array, ...]]

_FINAL_LR_SHARE = 0.1


class State(NamedTuple):
    """Everything that an update changes. `step` counts the updates so far, of which `skipped` were not applied.

    `grads` is None, or the last update's summed gradients. They are never read, and only donate their memory to the
    next update's. As a temporary of XLA's, that memory would be mapped and zeroed afresh in every update.
    """

    step: jax.Array
    skipped: jax.Array
    params: Params
    opt_state: optax.OptState
    grads: Params | None = None

    def keeping_grads(self) -> "State":
        return self._replace(grads=jax.tree.map(jnp.zeros_like, self.params))


def lr_schedule(settings: Settings) -> optax.Schedule:
    """Maps the number of updates made to a rate: a linear warm-up, then the settings' course to the last update."""
    peak, warmup = settings.lr, settings.warmup
    first = peak / (warmup + 1)  # not zero, which would waste the first update
    decay_steps = max(settings.steps - 1 - warmup, 1)
    course = {
        "cosine": optax.cosine_decay_schedule(peak, decay_steps, _FINAL_LR_SHARE),
        "linear": optax.linear_schedule(peak, _FINAL_LR_SHARE * peak, decay_steps),
        "constant": optax.constant_schedule(peak),
    }[settings.schedule]
    return optax.join_schedules([optax.linear_schedule(first, peak, warmup), course], [warmup])


def init_state(params: Params) -> State:
    """Returns the state before the first update. It takes over `params`, which that update will donate."""
    step, skipped = jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32)
    return State(step, skipped, params, optimizer.init(params))


def summed_loss_and_grads(
    loss_sum: Loss, params: Params, micro_batches: Any, *frozen: Any, axes: tuple[str, ...] = (), figures: int = 0
) -> tuple[tuple[jax.Array, ...], Params]:
    """Returns the summed loss with its count of tokens, and its gradient, as if all micro-batches were one batch.

    They lie along the first axis of each leaf of `micro_batches` and, under `shard_map`, along the mesh's `axes`.
    `loss_sum` may return so many more `figures`, which are summed too.
    """

    def with_aux(*arguments: Any) -> tuple[jax.Array, list[jax.Array]]:
        total, *others = loss_sum(*arguments)
        return total, others

    @ane.schedule  # stages the weights once for all micro-batches, and runs dW beside the device
    def add_up(params: Params, micro_batches: Any, *frozen: Any) -> Any:
        sums = lambda micro_batch: jax.value_and_grad(with_aux, has_aux=True)(params, micro_batch, *frozen)
        if len(jax.tree.leaves(micro_batches)[0]) == 1:  # an accumulator would cost one more copy of the weights
            return sums(jax.tree.map(lambda leaf: leaf[0], micro_batches))
        zero = jnp.zeros((), jnp.float32)
        zeros = ((zero, [zero] * (1 + figures)), jax.tree.map(jnp.zeros_like, params))
        accumulate = lambda so_far, micro_batch: (jax.tree.map(jnp.add, so_far, sums(micro_batch)), None)
        return jax.lax.scan(accumulate, zeros, micro_batches)[0]

    (total, others), grads = jax.lax.psum(add_up(params, micro_batches, *frozen), axes)
    return (total, *others), grads


class Update:
    """Makes updates that minimize `loss_sum`.

    With a `mesh`, the second axis of the micro-batches is spread over its devices, and all else is replicated.

    Attributes:
      gradients: `(params, state.grads, micro_batches, frozen) -> (sums, grads)`, jitted. All the device's work is here.
    """

    def __init__(self, loss_sum: Loss, settings: Settings, mesh: Mesh | None = None) -> None:
        self._settings, self._schedule = settings, jax.jit(lr_schedule(settings))
        self._figures = dpo.FIGURES if settings.objective == "dpo" else ()
        axes, figures = () if mesh is None else mesh.axis_names, len(self._figures)

        def gradients(params: Params, _donated_grads: Params | None, micro_batches: Any, frozen: Any) -> Any:
            return summed_loss_and_grads(loss_sum, params, micro_batches, *frozen, axes=axes, figures=figures)

        if mesh is not None:
            # With check_vma, JAX would sum the gradients over the mesh in every micro-batch, and not once at the end.
            whole, spread = PartitionSpec(), PartitionSpec(None, axes)
            specs = (whole, whole, spread, whole)
            gradients = jax.shard_map(gradients, mesh=mesh, in_specs=specs, out_specs=whole, check_vma=False)
        self.gradients = jax.jit(gradients, donate_argnums=1, keep_unused=True)

    def __call__(
        self, state: State, micro_batches: Any, *frozen: Any, applies: bool = True
    ) -> tuple[State, dict[str, float]]:
        """Returns the next state, to which it donates `state`, and the update's metrics.

        An update whose loss or gradient is not finite changes only the counts. With `applies=False` it changes nothing,
        which scores the micro-batches without compiling anything new.
        """
        lr = float(self._schedule(state.step))
        sums, grads = self.gradients(state.params, state.grads, micro_batches, frozen)
        state = state._replace(grads=None if state.grads is None else grads)
        norm = optimizer.norm(grads)
        total, count, *others = map(float, sums)
        count = count or math.nan
        metrics = {"loss": total / count, "grad_norm": norm / count, "lr": lr}
        metrics |= {name: x / count for name, x in zip(self._figures, others)}
        if not applies:
            return state, metrics
        if not (math.isfinite(metrics["loss"]) and math.isfinite(metrics["grad_norm"])):
            return state._replace(step=state.step + 1, skipped=state.skipped + 1), metrics

        # Averaging and clipping are one factor, which XLA fuses into Adam. Two divisions would each take a pass.
        clip, decay = self._settings.clip, self._settings.weight_decay
        scale = (clip / max(metrics["grad_norm"], clip) if clip else 1) / count
        params, opt_state = optimizer.step(state.params, state.opt_state, grads, lr, decay, scale)
        return state._replace(step=state.step + 1, params=params, opt_state=opt_state), metrics
