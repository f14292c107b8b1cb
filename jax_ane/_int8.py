"""Rounds linear layers to int8, and chooses from calibration data whose inputs can bear it too.

A few channels of a transformer's activations are far larger than the rest. Dividing each channel by a factor and
multiplying the weights by it moves those outliers into the weights, which have a scale for each output (SmoothQuant,
Xiao et al. 2022). Inputs that still lose too much stay in float16.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_STRENGTHS = (0.5, 0.65, 0.8)  # How much of each channel's peak moves into the weights.
_SAMPLE_ROWS = 128


class Choice(NamedTuple):
    steps: np.ndarray  # [K]: the value of one int8 step in each input channel.
    error: float  # Of the outputs: the root mean square over rows of the relative L2 error.


def round_weights(w: np.ndarray) -> np.ndarray:
    """[K, N] weights on an int8 grid, with a scale for each of the N outputs."""
    scale = np.maximum(np.abs(w).max(0), np.finfo(np.float32).tiny * 127) / np.float32(127)
    return np.asarray(np.rint(w / scale) * scale)


def calibrate(x: np.ndarray, weights: Sequence[np.ndarray]) -> Choice:
    """The best steps for the [rows, K] input that these [K, N] weights share."""
    if not np.isfinite(x).all():
        raise ValueError("freeze: the calibration data gives activations that are not finite.")
    w = np.concatenate(weights, 1)
    floored = lambda peaks: np.maximum(peaks, max(1e-4 * peaks.max(), 1e-20))
    x_peaks, w_peaks = floored(np.abs(x).max(0)), floored(np.abs(w).max(1))
    sample = x[np.random.default_rng(0).permutation(len(x))[:_SAMPLE_ROWS]]
    exact = sample @ w
    choices = []
    for strength in _STRENGTHS:
        factors = x_peaks**strength / w_peaks ** (1 - strength)
        steps = factors * (x_peaks / factors).max() / 127
        errors = np.rint(sample / steps) @ round_weights(w * steps[:, None]) - exact
        relative = np.square(errors).sum(1) / np.maximum(np.square(exact).sum(1), 1e-30)
        choices.append(Choice(steps, float(np.sqrt(relative.mean()))))
    return min(choices, key=lambda choice: choice.error)
