"""The transformer's blocks in plain `jax.numpy`. Each has the form `block(config, weights, x)` and becomes one kernel.

Legend: B batch, T sequence, D width, V vocabulary, K key/value heads, G query heads per key/value head, E head width.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ane.models.config import Config
from jax_ane.models.params import Params


def attention(config: Config, w: Params, x: jax.Array) -> jax.Array:
    """The causal self-attention branch, from its norm to its output projection: [B, T, D] -> [B, T, D]."""
    length = x.shape[1]
    q, k, v = _heads(config, w, x, *rope_tables(config, length))
    return _mix(config, w, q, k, v, jnp.tri(length, dtype=bool))


def attention_after(
    config: Config, w: Params, x: jax.Array, rope: Sequence[jax.Array], past: Sequence[jax.Array], start: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`attention` for tokens that follow `start` earlier ones.

    Args:
      x: [B, T, D].
      rope: these tokens' rows of `rope_tables`.
      past: keys and values, each [B, S, K, E], of which the first `start` positions count.

    Returns:
      The branch, [B, T, D], and the keys and the values of these tokens, each [B, T, K, E].
    """
    length, capacity = x.shape[1], past[0].shape[1]
    q, k, v = _heads(config, w, x, *rope)
    sees_past = jnp.broadcast_to(jnp.arange(capacity) < start, (length, capacity))
    visible = jnp.concatenate([sees_past, jnp.tri(length, dtype=bool)], axis=1)
    keys, values = (jnp.concatenate(parts, axis=1) for parts in zip(past, (k, v)))
    return _mix(config, w, q, keys, values, visible), k, v


def _heads(config: Config, w: Params, x: jax.Array, cos: ArrayLike, sin: ArrayLike) -> tuple[jax.Array, ...]:
    """Returns the queries, [B, T, K * G, E], and the keys and the values, [B, T, K, E]."""
    h = rms_norm(x, w["norm"], config.norm_eps)
    q, k, v = h @ w["wq"], h @ w["wk"], h @ w["wv"]
    if config.qkv_bias:
        q, k, v = q + w["bq"], k + w["bk"], v + w["bv"]
    q, k, v = (heads.reshape(*x.shape[:2], -1, config.head_dim) for heads in (q, k, v))
    if config.qk_norm:
        q, k = rms_norm(q, w["q_norm"], config.norm_eps), rms_norm(k, w["k_norm"], config.norm_eps)
    return _rope(q, cos, sin), _rope(k, cos, sin), v


def _mix(config: Config, w: Params, q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array) -> jax.Array:
    """Lets each of T queries average the S values that the [T, S] mask shows it, and projects to [B, T, D]."""
    batch, length = q.shape[:2]
    q = q.reshape(batch, length, config.n_kv_heads, -1, config.head_dim) * config.head_dim**-0.5
    # In this order of axes neither product's [T, S] side needs a transpose.
    scores = jnp.einsum("bkgte,bske->bkgts", jnp.moveaxis(q, 1, 3), k)
    probabilities = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf), axis=-1)
    mixed = jnp.moveaxis(jnp.einsum("bkgts,bske->bkgte", probabilities, v), 3, 1)
    return mixed.reshape(batch, length, -1) @ w["wo"]


def feed_forward(config: Config, w: Params, x: jax.Array) -> jax.Array:
    """The SwiGLU branch, from its norm to its output projection: [B, T, D] -> [B, T, D]."""
    h = rms_norm(x, w["norm"], config.norm_eps)
    return (jax.nn.silu(h @ w["w1"]) * (h @ w["w3"])) @ w["w2"]


def classifier(config: Config, w: Params, x: jax.Array) -> jax.Array:
    """The final norm and the product with the [V, D] classifier: [B, T, D] -> [B, T, V]."""
    return jnp.einsum("btd,vd->btv", rms_norm(x, w["norm"], config.norm_eps), w["rows"])


def softmax_terms(config: Config, w: Params, x: jax.Array, high: jax.Array, low: jax.Array) -> tuple[jax.Array, ...]:
    """The classifier and all of the cross-entropy that touches the logits, for the targets `exact_in_half` encoded.

    Returns:
      [B, T] sums of exponentials and [B, T] target logits, both after the largest logit is subtracted.
    """
    logits = classifier(config, w, x)
    logits -= jax.lax.stop_gradient(logits.max(-1, keepdims=True))
    # The engine cannot gather, so each row keeps its target by comparison.
    all_high, all_low = exact_in_half(jnp.arange(logits.shape[-1]))
    picked = jnp.where(all_high == high[..., None], jnp.where(all_low == low[..., None], logits, 0), 0)
    return jnp.exp(logits).sum(-1), picked.sum(-1)


def exact_in_half(ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Token ids below two million, as two digits that float16 holds exactly."""
    return (ids // 1024 / 1024).astype(jnp.float32), (ids % 1024 / 1024).astype(jnp.float32)


def rms_norm(x: jax.Array, gain: jax.Array, eps: float) -> jax.Array:
    """Scales the last axis of `x` to a root mean square of one, then by `gain`."""
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps) * gain


def _rope(x: jax.Array, cos: ArrayLike, sin: ArrayLike) -> jax.Array:
    """Rotates channels (i, i + E/2) of [B, T, heads, E] by an angle that grows with position, as Hugging Face does."""
    return x * cos + (x @ _quarter_turn(x.shape[-1])) * sin


@functools.cache  # Queries and keys then share one operand.
def _quarter_turn(width: int) -> np.ndarray:
    """Turns halves (a, b) into (-b, a), without the last-axis slices and concatenation that some chips refuse."""
    return np.eye(width, k=width // 2, dtype=np.float32) - np.eye(width, k=-width // 2, dtype=np.float32)


@functools.lru_cache(maxsize=8)
def rope_tables(config: Config, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the cosines and the sines, each [T, 1, E]."""
    half = config.head_dim // 2
    frequencies = config.rope_base ** -(np.arange(half) / half)
    if config.rope_stretch != 1:
        ramp = 2 * np.pi / np.array([config.rope_stretch_to, config.rope_stretch_from])
        frequencies *= np.interp(frequencies, ramp, [1 / config.rope_stretch, 1])
    angles = np.outer(np.arange(length), np.tile(frequencies, 2))[:, None]
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
