"""The key/value cache: its layout, its sizes, and how it is written and grown."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_ane.models.config import Config

# Each capacity needs attention programs of its own, so there are few. The last stays well inside every chip's largest
# extent (C3), with a chunk of new tokens appended.
CAPACITIES = (128, 512, 2048, 8192)


class LayerCache(NamedTuple):
    """One layer's rotated keys and its values, each [1, capacity, K, E] in float32.

    Positions past the sequence's length hold finite leftovers, which attention masks.
    """

    keys: jax.Array
    values: jax.Array

    def write(self, keys: jax.Array, values: jax.Array, start: jax.Array) -> "LayerCache":
        """Stores [1, T, K, E] keys and values from position `start` on."""
        return LayerCache(*(jax.lax.dynamic_update_slice_in_dim(*pair, start, 1) for pair in zip(self, (keys, values))))


class Cache(NamedTuple):
    """What the model remembers of the first `length` tokens of a sequence."""

    layers: list[LayerCache]
    length: int


def empty(config: Config, room: int, device: jax.Device) -> Cache:
    """Returns a cache of no tokens, with the smallest capacity that holds `room` of them."""
    shape = (1, _capacity(room), config.n_kv_heads, config.head_dim)
    zeros = lambda: jnp.zeros(shape, jnp.float32, device=device)
    return Cache([LayerCache(zeros(), zeros()) for _ in range(config.n_layers)], 0)


def with_room(cache: Cache, room: int) -> Cache:
    """Returns `cache`, grown if it cannot hold `room` tokens."""
    capacity = cache.layers[0].keys.shape[1]
    if room <= capacity:
        return cache
    padding = [(0, 0), (0, _capacity(room) - capacity), (0, 0), (0, 0)]
    return cache._replace(layers=jax.tree.map(lambda x: jnp.pad(x, padding), cache.layers))


def _capacity(room: int) -> int:
    if room > CAPACITIES[-1]:
        raise ValueError(f"The key/value cache holds up to {CAPACITIES[-1]:,} tokens, not {room:,}.")
    return min(capacity for capacity in CAPACITIES if capacity >= room)
