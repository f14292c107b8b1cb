"""The transformer's blocks in plain `jax.numpy`. Each has the form `block(config, weights, x)` and becomes one kernel.

Legend: B batch, T sequence, D width, V vocabulary, K key/value heads, G query heads per key/value head, E head width.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ane.models.config import Config
from jax_ane.models.params import Params

HIDDEN = -16384.0  # A score whose exponential vanishes, and that float16 holds.


class Past(NamedTuple):
    """What one layer remembers of up to S earlier tokens."""

    keys: jax.Array  # [B, K, S, E], rotated. The last axis may be padded with zeros.
    values: jax.Array
    bias: jax.Array  # [S]: 0 where there is a token, and elsewhere `HIDDEN` or less.


def attention(config: Config, w: Params, x: jax.Array) -> jax.Array:
    """The causal self-attention branch, from its norm to its output projection: [B, T, D] -> [B, T, D]."""
    length = x.shape[1]
    q, k, v = _heads(config, w, x, *rope_tables(config, length), quarter_turn(config.head_dim))
    return _mix(config, w, q, k, v, jnp.tri(length, dtype=bool))


def attention_after(
    config: Config, state: tuple[Params, jax.Array, Past], x: jax.Array, rope: Sequence[jax.Array], causal: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`attention` for tokens that follow earlier ones.

    Args:
      state: all that can stay on the device between calls: the weights, `quarter_turn` and the earlier tokens.
      x: [B, T, D].
      rope: these tokens' rows of `rope_tables`.
      causal: [T, T], which of these tokens each one sees.

    Returns:
      The branch, [B, T, D], and the keys and the values of these tokens, each [B, K, T, E].
    """
    w, turn, past = state
    (batch, length, _), (capacity, width) = x.shape, past.keys.shape[2:]
    q, k, v = (jnp.moveaxis(heads, 1, 2) for heads in _heads(config, w, x, rope[0], rope[1], turn))
    q = q.reshape(batch, config.n_kv_heads, -1, length, config.head_dim) * config.head_dim**-0.5
    # The past goes straight into products of its own: joining it to the new rows, or cutting it, would copy it.
    padded = jnp.pad(q, [(0, 0)] * 4 + [(0, width - config.head_dim)])
    padded = padded.ravel().reshape(padded.shape)  # Row-major queries give rows of scores, which is how the bias lies.
    old = jnp.einsum("bkgte,bkse->bkgts", padded, past.keys) + past.bias
    new = jnp.where(causal, jnp.einsum("bkgte,bkse->bkgts", q, k), HIDDEN)
    old, new = jnp.split(jax.nn.softmax(jnp.concatenate([old, new], axis=-1), axis=-1), [capacity], axis=-1)
    mixed = jnp.einsum("bkgts,bkse->bkgte", old, past.values)[..., : config.head_dim]
    mixed += jnp.einsum("bkgts,bkse->bkgte", new, v)
    return jnp.moveaxis(mixed, 3, 1).reshape(batch, length, -1) @ w["wo"], k, v


def _heads(
    config: Config, w: Params, x: jax.Array, cos: ArrayLike, sin: ArrayLike, turn: ArrayLike
) -> tuple[jax.Array, ...]:
    """Returns the queries, [B, T, K * G, E], and the keys and the values, [B, T, K, E]."""
    h = rms_norm(x, w["norm"], config.norm_eps)
    q, k, v = h @ w["wq"], h @ w["wk"], h @ w["wv"]
    if config.qkv_bias:
        q, k, v = q + w["bq"], k + w["bk"], v + w["bv"]
    q, k, v = (heads.reshape(*x.shape[:2], -1, config.head_dim) for heads in (q, k, v))
    if config.qk_norm:
        q, k = rms_norm(q, w["q_norm"], config.norm_eps), rms_norm(k, w["k_norm"], config.norm_eps)
    return _rope(q, cos, sin, turn), _rope(k, cos, sin, turn), v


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


def _rope(x: jax.Array, cos: ArrayLike, sin: ArrayLike, turn: ArrayLike) -> jax.Array:
    """Rotates channels (i, i + E/2) of [B, T, heads, E] by an angle that grows with position, as Hugging Face does."""
    return x * cos + (x @ turn) * sin


@functools.cache  # Layers then share one constant.
def quarter_turn(width: int) -> np.ndarray:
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
