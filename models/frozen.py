"""Reads a model's weights into the form in which each exists only once."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ane as ane
from jax_ane.models.params import PER_TOKEN, Params, map_weights
from jax_ane.models.rows import LONGEST_PIECE, Rows
from jax_ane.models.unread import Unread, copied

BITS = (16, 8, 4)
# Both limits concern the embedding and the classifier, whose errors no later layer averages out.
_LEAST_TABLE_BITS, _LARGEST_EXACT_TABLE = 8, 2**22


def table_bits(size: int, bits: int) -> int:
    """What an embedding or a classifier of `size` weights gets, in a model of `bits`."""
    return 32 if size <= _LARGEST_EXACT_TABLE else max(bits, _LEAST_TABLE_BITS)


def held_once(params: Params, bits: int) -> Params:
    """Returns the weights as `ane.resident` keeps them in so many bits. Those that it holds already stay so."""

    def hold(name: str, w: Any) -> Any:
        if any(isinstance(part, jax.Array) and part.dtype in (jnp.uint8, jnp.float16) for part in jax.tree.leaves(w)):
            return w
        if name in PER_TOKEN:
            return _table(w, table_bits(w.shape[0] * w.shape[1], bits))
        return ane.resident(w if isinstance(w, Unread) else np.asarray(w), bits=bits).params

    return map_weights(hold, params)


def _table(w: Any, bits: int) -> Any:
    if bits == 32:
        return jax.device_put(np.array(w, np.float32), jax.local_devices(backend="cpu")[0])
    whole = w.view() if isinstance(w, Unread) else np.asarray(w)
    parts = np.split(whole, range(LONGEST_PIECE, len(whole), LONGEST_PIECE))
    return Rows(tuple(ane.resident(copied(part), bits=bits).params for part in parts))
