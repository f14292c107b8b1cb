"""The transformer's blocks in plain `jax.numpy`.

`self_attention`, `mlp`, `logits` and `softmax_terms` have the form `block(config, weights, h)` and become one kernel
each. The norms on the residual stream, which give `h`, stay outside in float32. `attention`, `feed_forward` and
`classifier` are the same blocks with their norms.

Legend: B batch, T sequence, D width, V vocabulary, K key/value heads, G query heads per key/value head, E head width.

A layer's blocks take that layer's settings, `config.of_layer(index)`. A setting that is not used adds no operation.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ane.models import rope
from jax_ane.models.config import Config
from jax_ane.models.params import Params
from jax_ane.models.spans import Span, spans

HIDDEN = -16384.0  # A score whose exponential vanishes, and that float16 holds.


class Past(NamedTuple):
    """What one layer remembers of up to S earlier tokens."""

    keys: jax.Array  # [B, K, S, E], rotated. The last axis may be padded with zeros.
    values: jax.Array
    bias: jax.Array  # [S]: 0 where there is a token, and elsewhere `HIDDEN` or less.


class Positions(NamedTuple):
    """Where T tokens stand in their sequence."""

    cos: ArrayLike  # [T, 1, E], their rows of `rope.tables`.
    sin: ArrayLike
    visible: ArrayLike  # [T, T], which of them each one sees.
    visible_past: ArrayLike | None = None  # [T, S], which earlier tokens lie in each one's window. None means all.


def attention(config: Config, w: Params, x: jax.Array, *args: Any, **kwargs: Any) -> Any:
    """`self_attention`, with its further arguments, between its norms."""
    attended = self_attention(config, w, entering(config, w, x), *args, **kwargs)
    if isinstance(attended, tuple):
        return leaving(config, w, attended[0]), *attended[1:]
    return leaving(config, w, attended)


def feed_forward(config: Config, w: Params, x: jax.Array) -> jax.Array:
    """`mlp` between its norms."""
    return leaving(config, w, mlp(config, w, entering(config, w, x)))


def classifier(config: Config, w: Params, x: jax.Array) -> jax.Array:
    """`logits` after the final norm."""
    return logits(config, w, final_norm(config, w, x))


def entering(config: Config, w: Params, x: jax.Array) -> jax.Array:
    """What a branch reads of the residual stream."""
    return rms_norm(x, w["norm"], config.norm_eps) if config.pre_norm else x


def leaving(config: Config, w: Params, branch: jax.Array) -> jax.Array:
    """What a branch gives to the residual stream, before `config.residual_scale`."""
    return rms_norm(branch, w["post_norm"], config.norm_eps) if config.post_norm else branch


def final_norm(config: Config, w: Params, x: jax.Array) -> jax.Array:
    """What the classifier reads of the residual stream. The logits' divisor is in it."""
    return rms_norm(x, w["norm"] if config.logit_divisor == 1 else w["norm"] / config.logit_divisor, config.norm_eps)


def inner_weights(w: Params) -> Params:
    """A block's weights without the gains of the three functions above."""
    return {name: weight for name, weight in w.items() if name not in ("norm", "post_norm")}


def self_attention(
    config: Config,
    w: Params,
    h: jax.Array,
    positions: Positions | None = None,
    past: Past | None = None,
    turn: ArrayLike | None = None,
) -> Any:
    """Causal self-attention, from the projections of its input to that of its output.

    Args:
      h: [B, T, D].
      positions: where these tokens stand. By default they start the sequence.
      past: earlier tokens.
      turn: a copy of `rope.quarter_turn` that stays on the device between calls.

    Returns:
      The branch, [B, T, D]. With a `past`, also the keys and the values to add to it, each [B, K, T, E].
    """
    length = h.shape[1]
    if positions is None and past is None:
        q, k, v = opening_heads(config, w, h, turn)
        by_block = [mix_span(functools.partial(mix, config), span, q, k, v) for span in spans(config, length)]
        return joined_heads(w, jnp.concatenate(by_block, axis=3))
    positions = positions or Positions(*rope.tables(config, length), causal_mask(config, length))
    q, k, v = heads(config, w, h, positions.cos, positions.sin, turn)

    # The past goes straight into products of its own: joining it to the new rows, or cutting it, would copy it.
    scores = capped(jnp.einsum("bkgte,bske->bkgts", q, k), config.attention_cap)
    scores = jnp.where(positions.visible, scores, -jnp.inf if past is None else HIDDEN)
    if past is not None:
        scores = jnp.concatenate([_past_scores(config, q, past, positions.visible_past), scores], axis=-1)
    probabilities = jax.nn.softmax(scores, axis=-1)
    mixed = jnp.einsum("bkgts,bske->bkgte", probabilities[..., -length:], v)
    if past is not None:
        mixed += jnp.einsum("bkgts,bkse->bkgte", probabilities[..., :-length], past.values)[..., : config.head_dim]

    branch = joined_heads(w, mixed)
    return branch if past is None else (branch, jnp.moveaxis(k, 1, 2), jnp.moveaxis(v, 1, 2))


def mix(config: Config, _: Params, q: jax.Array, k: jax.Array, v: jax.Array, lead: int) -> jax.Array:
    """[B, K, G, T, E] queries attend to [B, S, K, E] keys and values, of which `lead` come before the first query."""
    scores = capped(jnp.einsum("bkgte,bske->bkgts", q, k), config.attention_cap)
    visible = causal_mask(config, q.shape[3], k.shape[1], lead)
    return jnp.einsum("bkgts,bske->bkgte", jax.nn.softmax(jnp.where(visible, scores, -jnp.inf), axis=-1), v)


def mix_span(mix: Callable[..., jax.Array], span: Span, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """One block of a whole sequence's attention, by `mix` with its settings bound."""
    return mix({}, q[..., span.queries, :], k[:, span.keys], v[:, span.keys], span.lead)


def causal_mask(config: Config, queries: int, keys: int | None = None, lead: int = 0) -> jax.Array:
    """[T, S]: each token sees itself and those before it, as far as the window reaches."""
    visible = jnp.tri(queries, keys, lead, dtype=bool)
    if config.sliding_window and config.sliding_window < lead + queries:
        visible &= ~jnp.tri(queries, keys, lead - config.sliding_window, dtype=bool)
    return visible


def opening_heads(config: Config, w: Params, h: jax.Array, turn: ArrayLike | None = None) -> tuple[jax.Array, ...]:
    """`heads` for tokens that start the sequence."""
    return heads(config, w, h, *rope.tables(config, h.shape[1]), turn)


def heads(
    config: Config, w: Params, h: jax.Array, cos: ArrayLike, sin: ArrayLike, turn: ArrayLike | None = None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the scaled queries, [B, K, G, T, E], and the keys and the values, [B, T, K, E]."""
    q, k, v = h @ w["wq"], h @ w["wk"], h @ w["wv"]
    if config.qkv_bias:
        q, k, v = q + w["bq"], k + w["bk"], v + w["bv"]
    split = lambda channels: channels.reshape(*h.shape[:2], -1, config.head_dim)
    if not config.qk_norm_across_heads:
        q, k = split(q), split(k)
    if config.qk_norm:
        q, k = rms_norm(q, w["q_norm"], config.norm_eps), rms_norm(k, w["k_norm"], config.norm_eps)
    q, k, v = split(q), split(k), split(v)
    if config.rotated_dim:
        turn = rope.quarter_turn(config.rotated_dim, config.head_dim) if turn is None else turn
        q, k = rope.rotate(q, cos, sin, turn), rope.rotate(k, cos, sin, turn)
    scale = config.attention_scale or config.head_dim**-0.5
    q = q.reshape(*h.shape[:2], config.n_kv_heads, -1, config.head_dim) * scale
    return jnp.moveaxis(q, 1, 3), k, v  # In this order of axes neither product's [T, S] side needs a transpose.


def joined_heads(w: Params, mixed: jax.Array) -> jax.Array:
    """The output projection: [B, K, G, T, E] -> [B, T, D]."""
    by_token = jnp.moveaxis(mixed, 3, 1)
    return by_token.reshape(*by_token.shape[:2], -1) @ w["wo"]


def _past_scores(config: Config, q: jax.Array, past: Past, visible: ArrayLike | None) -> jax.Array:
    """How much each of the [B, K, G, T, E] queries attends to each earlier token: [B, K, G, T, S]."""
    padded = jnp.pad(q, [(0, 0)] * 4 + [(0, past.keys.shape[-1] - q.shape[-1])])
    padded = padded.ravel().reshape(padded.shape)  # Row-major queries give rows of scores, which is how the bias lies.
    scores = capped(jnp.einsum("bkgte,bkse->bkgts", padded, past.keys), config.attention_cap) + past.bias
    return scores if visible is None else jnp.where(visible, scores, HIDDEN)


def mlp(config: Config, w: Params, h: jax.Array) -> jax.Array:
    """The gated feed-forward network: [B, T, D] -> [B, T, D]."""
    gate = jax.nn.silu if config.activation == "silu" else jax.nn.gelu
    return (gate(h @ w["w1"]) * (h @ w["w3"])) @ w["w2"]


def logits(config: Config, w: Params, h: jax.Array) -> jax.Array:
    """The product with the [V, D] classifier: [B, T, D] -> [B, T, V]."""
    return capped(jnp.einsum("btd,vd->btv", h, jnp.asarray(w["rows"])), config.logit_cap)


def softmax_terms(config: Config, w: Params, h: jax.Array) -> tuple[jax.Array, ...]:
    """Each token's largest logit, the sum of exponentials after that is subtracted, and that sum over itself.

    All are [B, T]. Only the last has a gradient, and the device sees each row of the logits' add up to it.
    """
    scores = logits(config, w, h)
    top = jax.lax.stop_gradient(scores.max(-1, keepdims=True))
    total = jnp.exp(scores - top).sum(-1)
    return top[..., 0], jax.lax.stop_gradient(total), total / jax.lax.stop_gradient(total)


def rms_norm(x: jax.Array, gain: jax.Array, eps: float) -> jax.Array:
    """Scales the last axis of `x` to a root mean square of one, then by `gain`."""
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps) * gain


def capped(x: jax.Array, cap: float | None) -> jax.Array:
    """Gemma's soft limit on scores and logits."""
    return x if cap is None else cap * jnp.tanh(x / cap)
