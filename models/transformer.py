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
from jax_ane.models import blocks
from jax_ane.models.config import Config
from jax_ane.models.params import Params, check_params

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
    config: Config, params: Params, tokens: ArrayLike, offload: bool = True, *, weight_grads: WeightGrads = "cpu"
) -> jax.Array:
    """Returns the mean cross-entropy, in nats, of each token of [B, T + 1] `tokens` given those before it.

    The other arguments are those of `forward`.
    """
    total, count = loss_sum(config, params, tokens, offload=offload, weight_grads=weight_grads)
    return total / count


def loss_sum(
    config: Config,
    params: Params,
    tokens: ArrayLike,
    token_weights: ArrayLike | None = None,
    *,
    offload: bool = True,
    weight_grads: WeightGrads = "cpu",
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
    place = placer(offload, weight_grads)

    def cross_entropies(params: Params, inputs: jax.Array, targets: jax.Array) -> jax.Array:
        head, x = head_params(config, params), _hidden(config, params, inputs, place)
        if offload:
            # The logits stay on the device, in float16 tiles of the vocabulary.
            rows, h = blocks.inner_weights(head), blocks.final_norm(config, head, x)
            total, picked = place(blocks.softmax_terms, config)(rows, h, *blocks.exact_in_half(targets))
            log_total = jnp.log(total)
        else:
            logits = blocks.classifier(config, head, x)
            log_total = jax.nn.logsumexp(logits, -1)
            picked = jnp.take_along_axis(logits, targets[..., None], -1)[..., 0]
        return (log_total - picked) * jnp.where((targets >= 0) & (targets < config.vocab_size), 1, np.nan)

    losses = (ane.schedule(cross_entropies) if offload else cross_entropies)(params, inputs, targets)
    return jnp.sum(weights * losses), jnp.sum(weights)


def head_params(config: Config, params: Params) -> Params:
    """The weights of `blocks.classifier`."""
    return {"norm": params["final_norm"], "rows": params["embedding" if config.tied_classifier else "classifier"]}


def classify(config: Config, place: Place, head: Params, x: jax.Array) -> jax.Array:
    """The logits, from the residual stream after the last layer: [B, T, D] -> [B, T, V]."""
    return place(blocks.logits, config)(blocks.inner_weights(head), blocks.final_norm(config, head, x))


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
    attended = attend(blocks.inner_weights(w), blocks.entering(config, w, x), positions)
    branch, *rows = [attended] if past is None else attended
    x = x + config.residual_scale * blocks.leaving(config, w, branch)

    w = weights["feed_forward"]
    branch = place(blocks.mlp, config)(blocks.inner_weights(w), blocks.entering(config, w, x))
    x = x + config.residual_scale * blocks.leaving(config, w, branch)
    return x, rows


def embed(config: Config, embedding: jax.Array, ids: jax.Array) -> jax.Array:
    """The residual stream before the first layer: [B, T] -> [B, T, D]."""
    x = jnp.asarray(embedding).at[ids].get(mode="fill", fill_value=np.nan, wrap_negative_indices=False)
    return x if config.embedding_scale == 1 else x * config.embedding_scale


def _hidden(config: Config, params: Params, ids: jax.Array, place: Place) -> jax.Array:
    """The residual stream after the last layer: [B, T] -> [B, T, D]."""
    x = embed(config, params["embedding"], ids)
    for index, weights in enumerate(params["layers"]):
        x, _ = layer(config.of_layer(index), place, weights, x)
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
