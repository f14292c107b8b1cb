"""AdamW and the gradient's norm, a layer at a time.

Layers of one shape share a compiled program. XLA takes seconds to compile one for all of a model's hundreds of arrays.
"""

import functools
import math
from collections.abc import Sequence

import jax
import optax
from jax.typing import ArrayLike

from jax_ane.models import Params

_B1, _B2, _EPS = 0.9, 0.95, 1e-8


def _adamw(lr: ArrayLike = 1, weight_decay: ArrayLike = 0, scale: ArrayLike = 1) -> optax.GradientTransformation:
    # AdamW is spelled out, since the names in a checkpoint follow the structure of this chain.
    matrices = functools.partial(jax.tree.map, lambda leaf: leaf.ndim > 1)  # gains and biases do not decay
    return optax.chain(
        optax.scale(scale),
        optax.scale_by_adam(_B1, _B2, _EPS),
        optax.add_decayed_weights(weight_decay, matrices),
        optax.scale_by_learning_rate(lr),
    )


def init(params: Params) -> optax.OptState:
    return _adamw().init(params)


def norm(grads: Params) -> float:
    squares = list(map(_squared_norm, _parts(grads)))  # All are under way before we wait for the first.
    return math.sqrt(sum(map(float, squares)))


_squared_norm = jax.jit(functools.partial(optax.tree.norm, squared=True))


def step(
    params: Params, opt_state: optax.OptState, grads: Params, lr: float, weight_decay: float, scale: float
) -> tuple[Params, optax.OptState]:
    """Takes one step along `scale * grads`. It donates `params` and `opt_state`."""
    before, adam, *after = opt_state
    parts = zip(*map(_parts, (params, adam.mu, adam.nu, grads)))
    *new_parts, counts = zip(*(_step_of_part(*part, adam.count, lr, weight_decay, scale) for part in parts))
    params, mu, nu = (_joined(new, like=params) for new in new_parts)
    return params, (before, optax.ScaleByAdamState(counts[0], mu, nu), *after)


@functools.partial(jax.jit, donate_argnames=("params", "mu", "nu"))
def _step_of_part(
    params: Params, mu: Params, nu: Params, grads: Params, count: jax.Array, lr: float, decay: float, scale: float
) -> tuple[Params, Params, Params, jax.Array]:
    before, _, *after = init(params)
    opt_state = (before, optax.ScaleByAdamState(count, mu, nu), *after)
    updates, (_, adam, *_) = _adamw(lr, decay, scale).update(grads, opt_state, params)
    return optax.apply_updates(params, updates), adam.mu, adam.nu, adam.count


def _parts(tree: Params) -> list[Params]:
    """One pytree for each layer, and a last one for the weights outside the layers."""
    return [*tree.get("layers", ()), {name: value for name, value in tree.items() if name != "layers"}]


def _joined(parts: Sequence[Params], like: Params) -> Params:
    return parts[-1] | ({"layers": list(parts[:-1])} if "layers" in like else {})
