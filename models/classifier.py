"""The cross-entropy, for a chunk of tokens and a piece of the vocabulary at a time. No logit leaves the device."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_ane.models import blocks
from jax_ane.models.config import Config
from jax_ane.models.rows import look_up, pieces

_SHORTEST_CHUNK, _LOGITS_IN_A_CHUNK = 1024, 2**25
_ROUNDING = 2**-9  # A few steps of float16.


def chunk_tokens(tokens: int, vocab_size: int) -> int:
    """How many tokens one call of the kernel takes."""
    chunks = math.ceil(tokens / max(_SHORTEST_CHUNK, _LOGITS_IN_A_CHUNK // vocab_size))
    return math.ceil(tokens / chunks)


def cross_entropies(
    config: Config, softmax_terms: Callable[..., Any], rows: Any, h: jax.Array, targets: jax.Array
) -> jax.Array:
    """[B, T] losses, from `blocks.softmax_terms` as a kernel, the [V, D] classifier and its [B, T, D] input."""
    top, total = _chunk_by_chunk(functools.partial(_of_all_pieces, softmax_terms, rows), h, config.vocab_size)
    gap = top - blocks.capped(jnp.sum(look_up(rows, targets) * h, -1), config.logit_cap)
    # Where the target is the likeliest token, `top` is its logit too, as the device has rounded it.
    gap -= jax.lax.stop_gradient(jnp.where(abs(gap) < _ROUNDING * abs(top), gap, 0))
    return jnp.log(total) + gap


def _chunk_by_chunk(terms: Callable[[jax.Array], Any], h: jax.Array, vocab_size: int) -> Any:
    by_token = h.reshape(-1, h.shape[-1])
    tokens, size = len(by_token), chunk_tokens(len(by_token), vocab_size)
    if size == tokens:
        return terms(h)
    chunks = jnp.concatenate([by_token, by_token[: -tokens % size]]).reshape(-1, 1, size, h.shape[-1])
    return [x.ravel()[:tokens].reshape(h.shape[:-1]) for x in jax.lax.map(terms, chunks)]


def _of_all_pieces(softmax_terms: Callable[..., Any], rows: Any, h: jax.Array) -> tuple[jax.Array, jax.Array]:
    tops, totals, ones = map(jnp.stack, zip(*(softmax_terms({"rows": piece}, h) for _, piece in pieces(rows))))
    return tops.max(0), jnp.sum(totals * ones * jnp.exp(tops - tops.max(0)), 0)
