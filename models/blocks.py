"""The transformer's blocks in plain `jax.numpy`. Each has the form `block(config, weights, x)` and becomes one kernel.

Legend: B batch, T sequence, D width, V vocabulary, K key/value heads, G query heads per key/value head, E head width.
"""

import functools
from typing import Any, NamedTuple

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


class Positions(NamedTuple):
    """Where T tokens stand in their sequence."""

    cos: ArrayLike  # [T, 1, E], their rows of `rope_tables`.
    sin: ArrayLike
    visible: ArrayLike  # [T, T], which of them each one sees.


def attention(
    config: Config,
    w: Params,
    x: jax.Array,
    positions: Positions | None = None,
    past: Past | None = None,
    turn: ArrayLike | None = None,
) -> Any:
    """The causal self-attention branch, from its norm to its output projection.

    Args:
      x: [B, T, D].
      positions: where these tokens stand. By default they start the sequence.
      past: earlier tokens, which all of these see.
      turn: a copy of `quarter_turn` that stays on the device between calls.

    Returns:
      The branch, [B, T, D]. With a `past`, also the keys and the values to add to it, each [B, K, T, E].
    """
    batch, length = x.shape[:2]
    cos, sin, visible = positions or Positions(*rope_tables(config, length), jnp.tri(length, dtype=bool))
    q, k, v = _heads(config, w, x, cos, sin, quarter_turn(config.head_dim) if turn is None else turn)
    q = q.reshape(batch, length, config.n_kv_heads, -1, config.head_dim) * config.head_dim**-0.5
    q = jnp.moveaxis(q, 1, 3)  # In this order of axes neither product's [T, S] side needs a transpose.

    # The past goes straight into products of its own: joining it to the new rows, or cutting it, would copy it.
    scores = jnp.where(visible, jnp.einsum("bkgte,bske->bkgts", q, k), -jnp.inf if past is None else HIDDEN)
    if past is not None:
        scores = jnp.concatenate([_past_scores(q, past), scores], axis=-1)
    probabilities = jax.nn.softmax(scores, axis=-1)
    mixed = jnp.einsum("bkgts,bske->bkgte", probabilities[..., -length:], v)
    if past is not None:
        mixed += jnp.einsum("bkgts,bkse->bkgte", probabilities[..., :-length], past.values)[..., : config.head_dim]

    branch = jnp.moveaxis(mixed, 3, 1).reshape(batch, length, -1) @ w["wo"]
    return branch if past is None else (branch, jnp.moveaxis(k, 1, 2), jnp.moveaxis(v, 1, 2))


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


def _past_scores(q: jax.Array, past: Past) -> jax.Array:
    """How much each of the [B, K, G, T, E] queries attends to each earlier token: [B, K, G, T, S]."""
    padded = jnp.pad(q, [(0, 0)] * 4 + [(0, past.keys.shape[-1] - q.shape[-1])])
    padded = padded.ravel().reshape(padded.shape)  # Row-major queries give rows of scores, which is how the bias lies.
    return jnp.einsum("bkgte,bkse->bkgts", padded, past.keys) + past.bias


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
