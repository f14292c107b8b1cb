"""The transformer's blocks in plain `jax.numpy`. Each has the form `block(config, weights, x)` and becomes one kernel.

Legend: B batch, T sequence, D width, V vocabulary, K key/value heads, G query heads per key/value head, E head width.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jax_ane.models.config import Config
from jax_ane.models.params import Params


def attention(config: Config, w: Params, x: jax.Array) -> jax.Array:
    """The causal self-attention branch, from its norm to its output projection: [B, T, D] -> [B, T, D]."""
    batch, length, _ = x.shape
    h = rms_norm(x, w["norm"], config.norm_eps)
    q, k, v = h @ w["wq"], h @ w["wk"], h @ w["wv"]
    if config.qkv_bias:
        q, k, v = q + w["bq"], k + w["bk"], v + w["bv"]
    q, k, v = (heads.reshape(batch, length, -1, config.head_dim) for heads in (q, k, v))
    if config.qk_norm:
        q, k = rms_norm(q, w["q_norm"], config.norm_eps), rms_norm(k, w["k_norm"], config.norm_eps)
    q, k = rope(config, q), rope(config, k)

    q = q.reshape(batch, length, config.n_kv_heads, -1, config.head_dim) * config.head_dim**-0.5
    scores = jnp.einsum("btkge,bske->bkgts", q, k)
    probabilities = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -jnp.inf), axis=-1)
    mixed = jnp.einsum("bkgts,bske->btkge", probabilities, v)
    return mixed.reshape(batch, length, -1) @ w["wo"]


def feed_forward(config: Config, w: Params, x: jax.Array) -> jax.Array:
    """The SwiGLU branch, from its norm to its output projection: [B, T, D] -> [B, T, D]."""
    h = rms_norm(x, w["norm"], config.norm_eps)
    return (jax.nn.silu(h @ w["w1"]) * (h @ w["w3"])) @ w["w2"]


def classifier(config: Config, w: Params, x: jax.Array) -> jax.Array:
    """The final norm and the product with the [V, D] classifier: [B, T, D] -> [B, T, V]."""
    return jnp.einsum("btd,vd->btv", rms_norm(x, w["norm"], config.norm_eps), w["rows"])


def rms_norm(x: jax.Array, gain: jax.Array, eps: float) -> jax.Array:
    """Scales the last axis of `x` to a root mean square of one, then by `gain`."""
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps) * gain


def rope(config: Config, x: jax.Array) -> jax.Array:
    """Rotates channels (i, i + E/2) of [B, T, heads, E] by an angle that grows with position, as Hugging Face does."""
    cos, sin, quarter_turn = _rope_tables(config, x.shape[1])
    return x * cos + (x @ quarter_turn) * sin


@functools.lru_cache(maxsize=8)
def _rope_tables(config: Config, length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the [T, 1, E] cosines and sines, and the [E, E] matrix that turns halves (a, b) into (-b, a)."""
    half = config.head_dim // 2
    frequencies = config.rope_base ** -(np.arange(half) / half)
    if config.rope_stretch != 1:
        ramp = 2 * np.pi / np.array([config.rope_stretch_to, config.rope_stretch_from])
        frequencies *= np.interp(frequencies, ramp, [1 / config.rope_stretch, 1])
    angles = np.outer(np.arange(length), np.tile(frequencies, 2))[:, None]
    # A product in place of slices and a concatenation along the last axis, which some chips cannot compile.
    quarter_turn = np.eye(2 * half, k=half, dtype=np.float32) - np.eye(2 * half, k=-half, dtype=np.float32)
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32), quarter_turn
