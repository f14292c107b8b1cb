"""The whole model: embedding, layers, classifier and loss.

The blocks run on the device in float16. The embedding lookup, the residual stream with its norms, and the loss stay
with XLA in float32, because the residual stream of a trained model outgrows what the device can add up.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import jax_ane as ane
from jax_ane.models import blocks, classifier, spans
from jax_ane.models.config import Config
from jax_ane.models.params import Params, check_params
from jax_ane.models.rows import look_up, pieces

WeightGrads = Literal["cpu", "ane", "auto"] | float
Block = Callable[..., Any]
Place = Callable[..., Block]


def forward(
    config: Config, params: Params, tokens: ArrayLike, offload: bool = True, *, weight_grads: WeightGrads = "cpu"
) -> jax.Array:
    """Computes the logits of the token that follows each position.

    Args:
      config: the architecture.
      params: weights, from `init` or `load`.
      tokens: [B, T] integer ids. An id outside the vocabulary raises ValueError, or, where `jit` hides the values,
        makes its sequence's logits NaN.
      offload: False runs the same functions in plain float32 JAX.
      weight_grads: where the products that give weight gradients run, as for `jax_ane.kernel`.

    Returns:
      [B, T, V] float32 logits.
    """
    ids = _token_ids(config, tokens, min_length=1)
    check_params(config, params)
    place = placer(offload, weight_grads)

    def logits(params: Params, ids: jax.Array) -> jax.Array:
        return classify(config, place, head_params(config, params), _hidden(config, params, ids, place))

    return (ane.schedule(logits) if offload else logits)(params, ids)


def loss(
    config: Config,
    params: Params,
    tokens: ArrayLike,
    offload: bool = True,
    *,
    weight_grads: WeightGrads = "cpu",
    recompute: bool | int = False,
) -> jax.Array:
    """Returns the mean cross-entropy, in nats, of each token of [B, T + 1] `tokens` given those before it.

    With `recompute`, the gradient keeps only each layer's input, and makes the rest again in the backward pass. A
    number does that for so many of the first layers. The other arguments are those of `forward`.
    """
    total, count = loss_sum(config, params, tokens, offload=offload, weight_grads=weight_grads, recompute=recompute)
    return total / count


def loss_sum(
    config: Config,
    params: Params,
    tokens: ArrayLike,
    token_weights: ArrayLike | None = None,
    *,
    offload: bool = True,
    weight_grads: WeightGrads = "cpu",
    recompute: bool | int = False,
) -> tuple[jax.Array, jax.Array]:
    """Like `loss`, but weighted and not yet divided, so that batches of unequal weight can be added up.

    Args:
      tokens: [B, T + 1] integer ids.
      token_weights: [B, T], how much each of `tokens[:, 1:]` counts. By default each counts once.

    Returns:
      The weighted sum of the cross-entropies and the sum of the weights, as float32 scalars.
    """
    ids = _token_ids(config, tokens, min_length=2)
    inputs, targets = ids[:, :-1], ids[:, 1:]
    weights = jnp.ones(targets.shape, jnp.float32) if token_weights is None else jnp.asarray(token_weights, jnp.float32)
    if weights.shape != targets.shape:
        raise ValueError(f"token_weights must have one weight per target, {targets.shape}; got {weights.shape}.")

    check_params(config, params)
    place, recomputed = placer(offload, weight_grads), config.n_layers if recompute is True else int(recompute)

    def cross_entropies(params: Params, inputs: jax.Array, targets: jax.Array) -> jax.Array:
        head, x = head_params(config, params), _hidden(config, params, inputs, place, recomputed)
        if offload:
            terms, h = place(blocks.softmax_terms, config), blocks.final_norm(config, head, x)
            terms = jax.checkpoint(terms) if recomputed else terms
            losses = classifier.cross_entropies(config, terms, head["rows"], h, targets)
        else:
            logits = classify(config, place, head, x)
            losses = jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, targets[..., None], -1)[..., 0]
        return losses * jnp.where((targets >= 0) & (targets < config.vocab_size), 1, np.nan)

    losses = (ane.schedule(cross_entropies) if offload else cross_entropies)(params, inputs, targets)
    return jnp.sum(weights * losses), jnp.sum(weights)


def head_params(config: Config, params: Params) -> Params:
    """The weights of `blocks.classifier`."""
    return {"norm": params["final_norm"], "rows": params["embedding" if config.tied_classifier else "classifier"]}


def classify(config: Config, place: Place, head: Params, x: jax.Array) -> jax.Array:
    """The logits, from the residual stream after the last layer: [B, T, D] -> [B, T, V]."""

    def logits(config: Config, parts: list[Any], h: jax.Array) -> list[jax.Array]:
        return [blocks.logits(config, {"rows": rows}, h) for rows in parts]

    parts = [rows for _, rows in pieces(head["rows"])]
    return jnp.concatenate(place(logits, config)(parts, blocks.final_norm(config, head, x)), axis=-1)


def placer(offload: bool, weight_grads: WeightGrads = "cpu") -> Place:
    """Returns a function that binds a block to its settings, as a kernel or in plain JAX.

    Arrays that it binds by keyword count as weights, so they can stay on the device between calls.
    """

    def place(block: Block, config: Config, **held: Any) -> Block:
        bound = functools.partial(block, config, **held)
        return ane.kernel(bound, weight_grads=weight_grads) if offload else bound

    return place


def layer(
    config: Config,
    place: Place,
    weights: Params,
    x: jax.Array,
    positions: blocks.Positions | None = None,
    past: blocks.Past | None = None,
    turn: jax.Array | None = None,
) -> tuple[jax.Array, list[jax.Array]]:
    """One layer, for training and decoding alike, with its own `config`. `self_attention` takes what follows `x`.

    Returns:
      The [B, T, D] residual stream, and the keys and the values to add to `past`, if there is one.
    """
    w, attend = weights["attention"], place(blocks.self_attention, config, past=past, turn=turn)
    if positions is None and past is None and x.shape[1] > spans.LONGEST_IN_ONE_KERNEL:
        attend = functools.partial(_attend_block_by_block, config, place)
    attended = attend(blocks.inner_weights(w), blocks.entering(config, w, x), positions)
    branch, *rows = [attended] if past is None else attended
    x = x + config.residual_scale * blocks.leaving(config, w, branch)

    w = weights["feed_forward"]
    branch = place(blocks.mlp, config)(blocks.inner_weights(w), blocks.entering(config, w, x))
    x = x + config.residual_scale * blocks.leaving(config, w, branch)
    return x, rows


def _attend_block_by_block(config: Config, place: Place, w: Params, h: jax.Array, _: None) -> jax.Array:
    """`self_attention` in calls that keep no scores, so that memory grows only with the length."""

    def projection(_: Config, w: Params, mixed: jax.Array) -> jax.Array:
        return blocks.joined_heads(w, mixed)

    heads, mix = place(blocks.opening_heads, config)(w, h), place(blocks.mix, config)
    steps = [functools.partial(blocks.mix_span, mix, span) for span in spans.spans(config, h.shape[1])]
    return place(projection, config)(w, jnp.concatenate([jax.checkpoint(step)(*heads) for step in steps], axis=3))


def embed(config: Config, embedding: jax.Array, ids: jax.Array) -> jax.Array:
    """The residual stream before the first layer: [B, T] -> [B, T, D]."""
    x = look_up(embedding, ids)
    return x if config.embedding_scale == 1 else x * config.embedding_scale


def _hidden(config: Config, params: Params, ids: jax.Array, place: Place, recomputed: int = 0) -> jax.Array:
    """The residual stream after the last layer: [B, T] -> [B, T, D]."""

    @functools.cache  # JAX then traces a checkpoint once for all the layers that are alike.
    def step(settings: Config, is_recomputed: bool) -> Block:
        run = lambda weights, x: layer(settings, place, weights, x)[0]
        return jax.checkpoint(run) if is_recomputed else run

    x = embed(config, params["embedding"], ids)
    for index, weights in enumerate(params["layers"]):
        x = step(config.of_layer(index), index < recomputed)(weights, x)
    return x


def _token_ids(config: Config, tokens: ArrayLike, min_length: int) -> jax.Array:
    """Returns `tokens` as int32, having checked their shape, their type and, unless they are traced, their values."""
    ids = tokens if isinstance(tokens, jax.Array) else np.asarray(tokens)
    if ids.ndim != 2 or ids.shape[0] < 1 or ids.shape[1] < min_length:
        raise ValueError(
            f"tokens must have shape [batch, length], with at least one sequence and a length of at least "
            f"{min_length}; got {ids.shape}."
        )
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"tokens must be integers; got {ids.dtype}.")
    try:
        values = np.asarray(ids)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(ids, jnp.int32)
    if (outside := values[(values < 0) | (values >= config.vocab_size)]).size:
        raise ValueError(
            f"Token {outside[0]} is outside the vocabulary, whose ids run from 0 to {config.vocab_size - 1}."
        )
    return jnp.asarray(ids, jnp.int32)
