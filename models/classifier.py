"""The cross-entropy, for a chunk of tokens and a piece of the vocabulary at a time. No logit leaves the device."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_ane.models import blocks
from jax_ane.models.rows import pieces

_SHORTEST_CHUNK, _LOGITS_IN_A_CHUNK = 1024, 2**25


def chunk_tokens(tokens: int, vocab_size: int) -> int:
    """How many tokens one call of the kernel takes."""
    chunks = math.ceil(tokens / max(_SHORTEST_CHUNK, _LOGITS_IN_A_CHUNK // vocab_size))
    return math.ceil(tokens / chunks)


def cross_entropies(softmax_terms: Callable[..., Any], rows: Any, h: jax.Array, targets: jax.Array) -> jax.Array:
    """[B, T] losses, from `blocks.softmax_terms` as a kernel, the [V, D] classifier and its [B, T, D] input."""
    size = chunk_tokens(targets.size, rows.shape[0])
    if size == targets.size:
        return _of_chunk(softmax_terms, rows, h, targets)

    def in_chunks(x: jax.Array) -> jax.Array:
        by_token = x.reshape(targets.size, *x.shape[2:])
        padding = by_token[: -targets.size % size]
        return jnp.concatenate([by_token, padding]).reshape(-1, 1, size, *x.shape[2:])

    losses = jax.lax.map(lambda chunk: _of_chunk(softmax_terms, rows, *chunk), (in_chunks(h), in_chunks(targets)))
    return losses.ravel()[: targets.size].reshape(targets.shape)


def _of_chunk(softmax_terms: Callable[..., Any], rows: Any, h: jax.Array, targets: jax.Array) -> jax.Array:
    tops, totals, picked = [], [], []
    for start, piece in pieces(rows):
        is_here = (targets >= start) & (targets < start + len(piece))
        top, total, below_top = softmax_terms({"rows": piece}, h, *blocks.exact_in_half(targets - start))
        tops.append(top)
        totals.append(total)
        picked.append(jnp.where(is_here, below_top + top, 0))
    largest = jnp.stack(tops).max(0)
    return jnp.log(sum(total * jnp.exp(top - largest) for top, total in zip(tops, totals))) + largest - sum(picked)
