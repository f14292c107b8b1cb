"""Low-rank adaptation: each projection `h @ w` becomes `h @ w + (h @ a) @ b`, and only `a` and `b` are trained.

adapters = lora.init(config, params, rank=8, key=key)
grads = jax.grad(lambda adapters: models.loss(config, lora.attach(params, adapters), tokens))(adapters)
models.save(folder, config, lora.merge(params, adapters))
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ane.models.config import Config
from jax_ane.models.params import Params, check_params, param_shapes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Adapted:
    """Stands in for the matrix `w + a @ b` without forming it, so `w` reaches the device as it is and needs no dW."""

    w: jax.Array
    a: jax.Array
    b: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.w.shape

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(np.asarray(self.w, np.float32) + np.asarray(self.a) @ np.asarray(self.b), dtype)

    def __rmatmul__(self, h: jax.Array) -> jax.Array:
        return h @ self.w + (h @ self.a) @ self.b


def shapes(config: Config, rank: int) -> Params:
    """Returns the pytree of adapters with a `jax.ShapeDtypeStruct` for each leaf, allocating nothing.

    Every [in, out] matrix of every layer has an `a` of [in, rank] and a `b` of [rank, out], under the same keys.
    """
    if isinstance(rank, bool) or not isinstance(rank, int) or not 1 <= rank <= config.dim:
        raise ValueError(f"The LoRA rank must be an integer from 1 to the model's width, {config.dim}; got {rank!r}.")

    def pair(rows: int, columns: int) -> Params:
        return {
            "a": jax.ShapeDtypeStruct((rows, rank), jnp.float32),
            "b": jax.ShapeDtypeStruct((rank, columns), jnp.float32),
        }

    def pairs(weights: Params) -> Params:
        return {name: pair(*w.shape) for name, w in weights.items() if w.ndim == 2}

    return {"layers": [{block: pairs(w) for block, w in layer.items()} for layer in param_shapes(config)["layers"]]}


def init(config: Config, params: Params, rank: int, key: jax.Array) -> Params:
    """Returns adapters for `params` that change nothing yet: `a` is normal with variance 1/in, and `b` is zero."""
    check_params(config, params)
    leaves, structure = jax.tree.flatten_with_path(shapes(config, rank))

    @jax.jit  # One draw in one executable: each shape drawn by itself would be compiled by itself.
    def draw(key: jax.Array) -> list[jax.Array]:
        rows = [x.shape[0] for path, x in leaves if path[-1].key == "a"]
        normals = iter(jnp.split(jax.random.normal(key, (sum(rows), rank), jnp.float32), np.cumsum(rows[:-1])))
        return [next(normals) * x.shape[0] ** -0.5 if path[-1].key == "a" else jnp.zeros_like(x) for path, x in leaves]

    return jax.tree.unflatten(structure, draw(key))


def attach(params: Params, adapters: Params) -> Params:
    """Returns weights for `forward`, `loss`, `loss_sum`, `generate` and `save` that apply the adapters."""
    return _combine(params, adapters, _Adapted)


def merge(params: Params, adapters: Params) -> Params:
    """Returns ordinary weights with the adapters added in."""
    return _combine(params, adapters, _merged)


def _merged(w: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    return w + jnp.matmul(a, b, precision="highest")


def _combine(params: Params, adapters: Params, join: Callable[..., Any]) -> Params:
    if len(adapters["layers"]) != len(params["layers"]):
        raise ValueError(f"Adapters for {len(adapters['layers'])} layers do not fit {len(params['layers'])} layers.")

    def adapt(weights: Params, pairs: Params) -> Params:
        return weights | {name: join(weights[name], pair["a"], pair["b"]) for name, pair in pairs.items()}

    layers = [
        layer | {block: adapt(layer[block], pairs) for block, pairs in additions.items()}
        for layer, additions in zip(params["layers"], adapters["layers"])
    ]
    return params | {"layers": layers}
