"""The rotary embedding, in the variants that published models use. They differ only in their tables."""

import functools

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_ane.models.config import Config


def rotate(x: jax.Array, cos: ArrayLike, sin: ArrayLike, turn: ArrayLike) -> jax.Array:
    """Rotates channels (i, i + R/2) of the first R of [B, T, heads, E] by an angle that grows with position."""
    return x * cos + (x @ turn) * sin


@functools.cache  # Layers then share one constant.
def quarter_turn(rotated: int, width: int) -> np.ndarray:
    """Turns halves (a, b) into (-b, a), without the last-axis slices and concatenation that some chips refuse."""
    turn = np.eye(rotated, k=rotated // 2, dtype=np.float32) - np.eye(rotated, k=-rotated // 2, dtype=np.float32)
    return np.pad(turn, (0, width - rotated))


@functools.lru_cache(maxsize=8)
def tables(config: Config, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the cosines and the sines for a sequence of `length` tokens, each [T, 1, E]."""
    angles = np.outer(np.arange(length), np.tile(_frequencies(config.at_length(length)), 2))[:, None]
    unrotated = [(0, 0), (0, 0), (0, config.head_dim - config.rotated_dim)]
    cos = np.pad(config.rope_gain * np.cos(angles), unrotated, constant_values=1)
    sin = np.pad(config.rope_gain * np.sin(angles), unrotated)
    return cos.astype(np.float32), sin.astype(np.float32)


def _frequencies(config: Config) -> np.ndarray:
    """Radians per token, for each pair of channels."""
    frequencies = config.rope_base ** -np.linspace(0, 1, config.rotated_dim // 2, endpoint=False)
    if config.rope_stretch != 1:
        stretched = _stretched_share(config, frequencies)
        frequencies *= 1 - stretched + stretched / config.rope_stretch
    return frequencies / np.array(config.rope_factors or 1)


def _stretched_share(config: Config, frequencies: np.ndarray) -> np.ndarray:
    """How much of the stretch each pair of channels gets, from 0 to 1."""
    if config.rope_ramp == "linear":
        return np.ones_like(frequencies)
    highest, lowest = 2 * np.pi / np.array([config.rope_stretch_from, config.rope_stretch_to])
    if config.rope_ramp == "llama3":
        return np.interp(frequencies, [lowest, highest], [1, 0])
    first, last = -np.log([highest, lowest]) / np.log(config.rope_base) * len(frequencies)
    first, last = max(np.floor(first), 0), min(np.ceil(last), config.rotated_dim - 1)
    return np.clip((np.arange(len(frequencies)) - first) / (last - first or 1e-3), 0, 1)
