"""What takes memory in a run, in bytes. The factors are fitted to the peaks that benchmarks/memory.py measures."""

import math

import jax

from jax_ane import models
from jax_ane.models import classifier, frozen, spans
from jax_ane.models.params import PER_TOKEN, named_leaves
from jax_ane.models.rows import LONGEST_PIECE
from jax_ane.training.settings import Settings

CHECK_BYTES_WHEN_SHORT = 128 << 20  # What a spot check may take in a run that recomputes.

_PROCESS = 430e6  # Python, JAX, the tokenizer and the runtime.
_PER_LAYER, _PER_BLOCK = 14e6, 2e6  # What XLA's compiler needs for a layer, and for each block of a long attention.
_BITS_STORED = {32: 32, 16: 16, 8: 8.5, 4: 4.5}


def of_training(config: models.Config, settings: Settings, recomputed: int) -> int:
    tokens = settings.batch * settings.seq_len
    tape = _tape(config, settings)
    kept = (config.n_layers - recomputed) * tape + recomputed * tokens * 4 * config.dim
    logits = config.vocab_size * (classifier.chunk_tokens(tokens, config.vocab_size) if recomputed else tokens)
    work = 3 * tape + _classifying(config, settings) + (0 if recomputed else 2 * logits)
    if settings.plain:
        work += 8 * tokens * config.vocab_size
    else:
        work += CHECK_BYTES_WHEN_SHORT if recomputed else 2 * _classifying(config, settings)
    return int(_compiled(config, settings) + _weights(config, settings) + kept + work + 16 * settings.tokens_per_update)


def of_scoring(config: models.Config, settings: Settings) -> int:
    work = 2 * _tape(config, settings) + 3 * _classifying(config, settings)
    if settings.plain:
        work += 8 * settings.batch * settings.seq_len * config.vocab_size
    return int(_compiled(config, settings) + _frozen(config, settings) + work)


def _compiled(config: models.Config, settings: Settings) -> float:
    return _PROCESS + config.n_layers * (_PER_LAYER + _PER_BLOCK * _separate_blocks(settings))


def _separate_blocks(settings: Settings) -> int:
    return math.ceil(settings.seq_len / 512) if settings.seq_len > spans.LONGEST_IN_ONE_KERNEL else 0


def _weights(config: models.Config, settings: Settings) -> float:
    # The weight, its gradient and Adam's two moments, a float16 copy, and for accumulating a second gradient.
    each = 16 + 2 * (not settings.plain) + 4 * (settings.accum > 1)
    if settings.lora:
        adapters = jax.tree.leaves(models.lora.shapes(config, settings.lora, settings.lora_targets))
        return _frozen(config, settings) + each * sum(leaf.size for leaf in adapters)
    # The embedding's gradient is assembled from two of its own size: the lookup's and the classifier's.
    return each * models.param_count(config) + 4 * config.vocab_size * config.dim


def _frozen(config: models.Config, settings: Settings) -> float:
    if (bits := settings.frozen_bits) is None:
        return (4 if settings.plain else 6) * models.param_count(config)
    sizes = {name: leaf.size for name, leaf in named_leaves(models.param_shapes(config)).items()}
    held = (n * _BITS_STORED[frozen.table_bits(n, bits) if name in PER_TOKEN else bits] for name, n in sizes.items())
    widened = 0 if bits == 16 else 2 * sum(n for name, n in sizes.items() if name.startswith("layers.0."))
    return sum(held) / 8 + widened


def _tape(config: models.Config, settings: Settings) -> float:
    """What one layer keeps for the backward pass."""
    heads = (2 * config.n_heads + 2 * config.n_kv_heads) * config.head_dim
    keys = min(settings.seq_len, 512) if _separate_blocks(settings) else (settings.seq_len + 256) / 2
    if settings.plain:
        each: float = 4 * (6 * config.dim + 2 * heads + 5 * config.hidden_dim + 3 * config.n_heads * settings.seq_len)
    else:
        each = 20 * config.dim + 2 * (heads + 3 * config.hidden_dim + config.n_heads * min(keys, settings.seq_len))
    return settings.batch * settings.seq_len * each


def _classifying(config: models.Config, settings: Settings) -> float:
    """One call of the classifier's kernel."""
    tokens = classifier.chunk_tokens(settings.batch * settings.seq_len, config.vocab_size)
    in_pieces = settings.lora and settings.frozen_bits
    return 6 * tokens * min(config.vocab_size, LONGEST_PIECE if in_pieces else math.inf)
