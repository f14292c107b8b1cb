"""Our own format for a model: float32 weights in safetensors, beside a versioned JSON description."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from jax_ane.models.config import Config
from jax_ane.models.params import Params, check_params, named_leaves, param_shapes

CONFIG_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"
_VERSION = 1


def save_weights(folder: str | os.PathLike[str], config: Config, params: Params) -> None:
    """Writes a model into `folder` for `load` to read. Each file appears whole or not at all."""
    check_params(config, params)
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: np.ascontiguousarray(leaf, np.float32) for name, leaf in named_leaves(params).items()}
    description = {"version": _VERSION, "config": dataclasses.asdict(config)}
    # The description lands last, so a folder that has one has its weights too.
    with _replacing(folder / CONFIG_FILE) as config_path, _replacing(folder / WEIGHTS_FILE) as weights_path:
        config_path.write_text(json.dumps(description, indent=2) + "\n", encoding="utf-8")
        try:
            safetensors.numpy.save_file(tensors, weights_path)
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot write {folder / WEIGHTS_FILE}: {error}") from error
        weights_path.chmod(config_path.stat().st_mode)  # safetensors ignores the umask


def load_config(source: str | os.PathLike[str]) -> Config:
    """Returns the architecture of the model in the run folder `source`, without reading its weights."""
    path = Path(source) / CONFIG_FILE
    if not path.is_file():
        raise FileNotFoundError(f"{source} is not the folder of a finished run: it has no {CONFIG_FILE}.")
    try:
        description = json.loads(path.read_bytes())
        if description["version"] != _VERSION:
            raise ValueError(
                f"its format version is {description['version']!r} and this release reads {_VERSION}; upgrade jax-ane."
            )
        return Config(**description["config"])
    except KeyError as error:
        raise ValueError(f"Cannot read {path}: it has no {error} entry.") from error
    except (TypeError, ValueError) as error:
        raise ValueError(f"Cannot read {path}: {error}") from error


def load(source: str | os.PathLike[str]) -> tuple[Config, Params]:
    """Returns the architecture and weights that `jax-ane train` saved in the run folder `source`."""
    config = load_config(source)
    path = Path(source) / WEIGHTS_FILE
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            return config, _read_params(config, file)
    except (safetensors.SafetensorError, TypeError, ValueError) as error:
        raise ValueError(f"Cannot read {path}: {error}") from error


def _read_params(config: Config, file: safetensors.safe_open) -> Params:
    names = file.keys()
    if config.n_layers > len(names):
        raise ValueError(f"its {len(names)} weights are too few for {config.n_layers} layers.")
    # Shapes come from the header, so a mismatch is found before any weight is read.
    check_params(config, {name: jax.ShapeDtypeStruct(file.get_slice(name).get_shape(), np.float32) for name in names})
    shapes = param_shapes(config)
    leaves = [jnp.asarray(file.get_tensor(name), jnp.float32) for name in named_leaves(shapes)]
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` once it is complete and on disk."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
