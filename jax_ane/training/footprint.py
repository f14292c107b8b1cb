"""What takes memory in a run, in bytes. The factors are fitted to the peaks that benchmarks/memory.py measures."""

import math
import statistics

import jax

from jax_ane import models
from jax_ane.models import classifier, frozen, spans
from jax_ane.models.params import TOKEN_TABLES, named_leaves
from jax_ane.models.split_table import LONGEST_PIECE
from jax_ane.training.settings import Settings

_PROCESS_BYTES = 430e6  # Python, JAX, the tokenizer and the runtime.
# What XLA's compiler needs for a layer, and for each block of an attention that is too long for one kernel.
_COMPILE_BYTES_PER_LAYER, _COMPILE_BYTES_PER_BLOCK = 14e6, 2e6
_STORED_BITS = {32: 32, 16: 16, 8: 8.5, 4: 4.5}  # Quantized weights come with a step and an offset for each group.


def of_training(config: models.Config, settings: Settings, recomputed: int) -> int:
    """The peak of a run in which `recomputed` layers save only their input for the backward pass."""
    tokens = settings.batch * settings.seq_len
    layer, classifier_call = _saved_activations(config, settings), _classifier_call(config, settings)
    # Layers below the lowest adapter save nothing, unless the embedding has one.
    without_backward = 0 if settings.adapts_tables else config.n_layers - (settings.lora_layers or config.n_layers)
    saved = (config.n_layers - max(recomputed, without_backward)) * layer + recomputed * tokens * 4 * config.dim
    saved_logits = 0 if recomputed else 2 * config.vocab_size * tokens
    temporary = 3 * layer + classifier_call + saved_logits
    if settings.plain:
        temporary += 8 * tokens * config.vocab_size
    else:  # A spot check holds one call's weights and results in float32.
        temporary += 2 * classifier_call + 4 * 3 * config.dim * config.hidden_dim
    data = 16 * settings.tokens_per_update
    return int(_process(config, settings) + _weights_and_optimizer(config, settings) + saved + temporary + data)


def of_scoring(config: models.Config, settings: Settings) -> int:
    """The peak of `jax-ane eval`, which holds the activations of one layer at a time."""
    temporary = 2 * _saved_activations(config, settings) + 3 * _classifier_call(config, settings)
    if settings.plain:
        temporary += 8 * settings.batch * settings.seq_len * config.vocab_size
    return int(_process(config, settings) + _frozen_weights(config, settings) + temporary)


def _process(config: models.Config, settings: Settings) -> float:
    per_layer = _COMPILE_BYTES_PER_LAYER + _COMPILE_BYTES_PER_BLOCK * _attention_blocks(settings)
    return _PROCESS_BYTES + config.n_layers * per_layer


def _attention_blocks(settings: Settings) -> int:
    """Into how many kernels a layer's attention is cut, or 0 if it fits one."""
    count = math.ceil(settings.seq_len / spans.queries_in_a_span(settings.seq_len))
    return count if count > 1 else 0


def _weights_and_optimizer(config: models.Config, settings: Settings) -> float:
    # The weight, its gradient and Adam's two moments; a float16 copy; and for accumulating, a second gradient.
    per_weight = 16 + 2 * (not settings.plain) + 4 * (settings.accum > 1)
    if settings.lora:
        adapters = jax.tree.leaves(models.lora.shapes(config, settings.lora, settings.lora_targets))
        return _frozen_weights(config, settings) + per_weight * sum(leaf.size for leaf in adapters)
    # The embedding's gradient is the sum of two arrays of its size, one from the lookup and one from the classifier.
    return per_weight * models.param_count(config) + 4 * config.vocab_size * config.dim


def _frozen_weights(config: models.Config, settings: Settings) -> float:
    if (bits := settings.frozen_bits) is None:
        return (4 if settings.plain else 6) * models.param_count(config)
    sizes = {name: leaf.size for name, leaf in named_leaves(models.param_shapes(config)).items()}
    bits_of = lambda name: frozen.table_bits(sizes[name], bits) if name in TOKEN_TABLES else bits
    stored = (n * (config.quantized_bits or _STORED_BITS[bits_of(name)]) for name, n in sizes.items())
    is_quantized = bits < 16 or config.quantized_bits
    layer_in_float16 = 2 * sum(n for name, n in sizes.items() if name.startswith("layers.0.")) if is_quantized else 0
    return sum(stored) / 8 + layer_in_float16


def _saved_activations(config: models.Config, settings: Settings) -> float:
    """What the average layer saves for the backward pass."""
    per_token = statistics.fmean(_saved_per_token(layer, settings) for layer in config.layers)
    return settings.batch * settings.seq_len * per_token


def _saved_per_token(layer: models.Config, settings: Settings) -> float:
    if settings.plain:
        stream_and_feed_forward, value_bytes = 24 * layer.dim + 20 * layer.hidden_dim, 8
        more_for_attention: float = 12 * layer.n_heads * settings.seq_len  # The scores.
    else:
        stream_and_feed_forward, value_bytes = 20 * layer.dim + 6 * layer.hidden_dim, 2
        more_for_attention = _saved_between_spans(layer, settings)
    mixer = {
        "attention": value_bytes * 2 * (layer.n_heads + layer.n_kv_heads) * layer.head_dim + more_for_attention,
        "convolution": value_bytes * 5 * layer.dim,
        "linear_attention": 65 * layer.linear_value_heads * layer.linear_value_dim,  # It is in float32.
    }
    return stream_and_feed_forward + mixer[layer.mixer]


def _saved_between_spans(layer: models.Config, settings: Settings) -> float:
    """For a token. A long attention's spans get their operands through XLA, and each has a copy of its keys."""
    if not (count := _attention_blocks(settings)):
        return 0
    in_window = 1 + math.ceil((layer.sliding_window or settings.seq_len) / spans.queries_in_a_span(settings.seq_len))
    copies = min((count + 1) / 2, in_window)
    return layer.head_dim * (8 * (layer.n_heads + layer.n_kv_heads) + 16 * layer.n_kv_heads * copies)


def _classifier_call(config: models.Config, settings: Settings) -> float:
    tokens = classifier.chunk_tokens(settings.batch * settings.seq_len, config.vocab_size)
    is_in_pieces = settings.lora and settings.frozen_bits
    return 6 * tokens * min(config.vocab_size, LONGEST_PIECE if is_in_pieces else math.inf)
