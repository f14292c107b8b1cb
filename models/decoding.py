"""The model run a few tokens at a time: `prefill` reads a prompt into a cache, and `decode` adds one token to it.

Each layer is one jitted call, so all layers share one executable and the first token does not wait for XLA to compile
the whole depth.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

import jax_ane as ane
from jax_ane.models import blocks
from jax_ane.models import cache as caches
from jax_ane.models.cache import Cache, LayerCache
from jax_ane.models.config import Config
from jax_ane.models.params import Params

CHUNK = 64  # Prompts are read this many tokens at a time. It divides every capacity.


def prefill(config: Config, params: Params, tokens: Sequence[int], offload: bool = True) -> tuple[jax.Array, Cache]:
    """Returns the [V] logits of the token after `tokens`, and their cache. `params` are arrays on one device."""
    cache = caches.empty(config, len(tokens), params["embedding"].device)
    for start in range(0, len(tokens), CHUNK):
        chunk = tokens[start : start + CHUNK]
        # Repeating a real token keeps the padding's activations in the range of the others.
        x, layers = _run_layers(config, offload, params, np.pad(chunk, (0, CHUNK - len(chunk)), "edge"), cache)
        cache = Cache(layers, start + len(chunk))
    return _logits(config, offload, params, x[:, len(chunk) - 1][:, None]), cache


def decode(config: Config, params: Params, token: int, cache: Cache, offload: bool = True) -> tuple[jax.Array, Cache]:
    """Returns the [V] logits of the token after `token`, and the cache with `token` in it. Consumes `cache`."""
    cache = caches.with_room(cache, cache.length + 1)
    x, layers = _run_layers(config, offload, params, np.array([token]), cache)
    return _logits(config, offload, params, x), Cache(layers, cache.length + 1)


def _run_layers(
    config: Config, offload: bool, params: Params, tokens: np.ndarray, cache: Cache
) -> tuple[jax.Array, list[LayerCache]]:
    x, start, layers = _embed(params["embedding"], tokens.astype(np.int32)), np.int32(cache.length), []
    for weights, past in zip(params["layers"], cache.layers):
        x, present = _layer(config, offload, weights, x, past, start)
        layers.append(present)
    return x, layers


def _logits(config: Config, offload: bool, params: Params, x: jax.Array) -> jax.Array:
    rows = params["embedding" if config.tied_classifier else "classifier"]
    return _classify(config, offload, {"norm": params["final_norm"], "rows": rows}, x)


@jax.jit
def _embed(embedding: jax.Array, tokens: jax.Array) -> jax.Array:
    return embedding[tokens][None]


@functools.partial(jax.jit, static_argnames=("config", "offload"), donate_argnames="past")
def _layer(
    config: Config, offload: bool, weights: Params, x: jax.Array, past: LayerCache, start: jax.Array
) -> tuple[jax.Array, LayerCache]:
    tables = blocks.rope_tables(config, past.keys.shape[1])
    rope = [jax.lax.dynamic_slice_in_dim(table, start, x.shape[1]) for table in tables]
    branch, keys, values = _place(blocks.attention_after, config, offload)(weights["attention"], x, rope, past, start)
    x = x + config.residual_scale * branch
    x = x + config.residual_scale * _place(blocks.feed_forward, config, offload)(weights["feed_forward"], x)
    return x, past.write(keys, values, start)


@functools.partial(jax.jit, static_argnames=("config", "offload"))
def _classify(config: Config, offload: bool, weights: Params, x: jax.Array) -> jax.Array:
    return _place(blocks.classifier, config, offload)(weights, x)[0, 0]


def _place(block: Callable[..., Any], config: Config, offload: bool) -> Callable[..., Any]:
    bound = functools.partial(block, config)
    return ane.kernel(bound) if offload else bound
