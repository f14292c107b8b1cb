"""How far a result is from its reference."""

from collections.abc import Mapping
from typing import Any

import numpy as np

# A leaf this far below the whole gradient is rounding noise in float32 too: its true gradient is zero.
_NEGLIGIBLE = 1e-6

Leaves = Mapping[str, Any]


def relative_errors(values: Leaves, grads: Leaves, true_values: Leaves, true_grads: Leaves) -> dict[str, float]:
    """Each leaf's relative L2 error. A leaf whose true gradient is zero is judged against the whole gradient."""
    whole = float(np.linalg.norm([_size(grad) for grad in true_grads.values()]))
    errors = {name: _error(y, true_values[name], 0) for name, y in values.items()}
    return errors | {name: _error(grad, true_grads[name], whole) for name, grad in grads.items()}


def _size(x: Any) -> float:
    """Of the finite elements."""
    x = np.asarray(x, np.float64).ravel()
    return float(np.linalg.norm(x[np.isfinite(x)]))


def _error(actual: Any, expected: Any, whole: float) -> float:
    actual, expected = np.asarray(actual, np.float64).ravel(), np.asarray(expected, np.float64).ravel()
    differs = actual != expected  # Equal infinities, as in masked logits, agree.
    difference, size = float(np.linalg.norm(actual[differs] - expected[differs])), _size(expected)
    size = size if size > _NEGLIGIBLE * whole else whole
    return difference / size if size else (0.0 if difference == 0 else float("inf"))
