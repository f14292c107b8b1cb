"""The trainer's own update, on random weights and tokens."""

import math
import zlib
from typing import Any

import jax
import numpy as np

import jax_ane as ane
from jax_ane import models
from jax_ane.bench.timeline import Timeline, record
from jax_ane.data.batches import Batch
from jax_ane.inspection.explanation import Explanation
from jax_ane.models.formats.storage import Layout
from jax_ane.models.frozen import as_frozen, table_bits
from jax_ane.models.lazy import LazyWeight
from jax_ane.models.params import TOKEN_TABLES, Params, map_weights
from jax_ane.models.split_table import LONGEST_PIECE, SplitTable
from jax_ane.training.objective import Objective
from jax_ane.training.settings import Settings
from jax_ane.training.update import State, Update, init_state

_RANDOM_BLOCK, _WEIGHT_STD = 1_000_003, 0.02  # The length is a prime, so that no two rows are equal.


class Trainer:
    """The state that every timed update advances. With `shapes_only` it takes no memory, and can only be explained."""

    def __init__(self, config: models.Config, settings: Settings, shapes_only: bool = False) -> None:
        self.config, self.rng = config, np.random.default_rng(settings.seed)
        key, shapes = jax.random.key(settings.seed), models.param_shapes(config)

        def first_state() -> State:
            rank = settings.lora
            trained = models.lora.init(config, shapes, rank, key) if rank else models.init(config, key)
            return init_state(trained).keeping_grads()

        # An update's results are committed to their device. If the first state were not, it would compile twice.
        self.state = jax.eval_shape(first_state) if shapes_only else jax.device_put(first_state(), jax.devices()[0])
        self.base: Params = {}
        if settings.lora and shapes_only:
            self.base = map_weights(_in_pieces, shapes)
        elif settings.lora:
            self.base = as_frozen(map_weights(_lazily_random, shapes), settings.base_bits)


def _in_pieces(name: str, w: jax.ShapeDtypeStruct) -> Any:
    """`as_frozen` for a shape. It only splits large token tables, since nothing else that it does changes a program."""
    if name not in TOKEN_TABLES or table_bits(w.size, 16) == 32:
        return w
    lengths = (min(LONGEST_PIECE, len(w) - start) for start in range(0, len(w), LONGEST_PIECE))
    return SplitTable(tuple(w.update(shape=(length, w.shape[1])) for length in lengths))


def _lazily_random(name: str, w: jax.ShapeDtypeStruct) -> LazyWeight:
    """A weight that is made when it is read, so that the whole model is never in float32. It repeats a random block."""

    def values() -> np.ndarray:
        if w.ndim == 1:
            return np.ones(w.shape, np.float32)
        block = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(_RANDOM_BLOCK, np.float32)
        return np.resize(_WEIGHT_STD * block, w.shape)

    return LazyWeight(w.shape, values)


class Step:
    """An update of the trainer's state, compiled for one choice of settings."""

    def __init__(self, trainer: Trainer, settings: Settings) -> None:
        objective = Objective(Layout(trainer.config, settings.lora), settings)
        self.trainer, self.settings = trainer, settings
        self.update = Update(objective.training_loss, settings)

    def explain(self) -> Explanation:
        params, base = self.trainer.state.params, self.trainer.base
        return ane.explain(self.update.gradients, params, None, self._micro_batches(), (base,))

    def _micro_batches(self) -> tuple[Batch, np.ndarray]:
        sequences, seq_len = (self.settings.accum, self.settings.batch), self.settings.seq_len
        tokens = self.trainer.rng.integers(0, self.trainer.config.vocab_size, (*sequences, seq_len + 1), np.int32)
        return Batch(tokens, None), np.zeros(sequences, np.uint32)

    def run(self) -> Timeline:
        trainer, micro_batches = self.trainer, self._micro_batches()

        def update() -> None:
            trainer.state, metrics = jax.block_until_ready(self.update(trainer.state, micro_batches, trainer.base))
            if not all(math.isfinite(metrics[name]) for name in ("loss", "grad_norm")):
                raise FloatingPointError("An update was not finite, so its time would mean nothing.")

        return record(update)
