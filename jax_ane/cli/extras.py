"""The optional dependencies, by the names of their extras in pyproject.toml."""

import importlib.util
import shlex
import sys

_MODULES = {"dashboard": ("textual", "plotext"), "tensorboard": ("tensorboardX",), "wandb": ("wandb",)}


def require(extra: str) -> None:
    """Raises RuntimeError, with the command that installs `extra` for this Python, unless it is installed."""
    for module in _MODULES[extra]:
        spec = importlib.util.find_spec(module)
        if spec is None or spec.origin is None:  # A folder of logs called wandb passes for a package with no origin.
            command = shlex.join([sys.executable, "-m", "pip", "install", f"jax-ane[{extra}]"])
            raise RuntimeError(f"This needs {module}, which is optional. Install it with: {command}")
