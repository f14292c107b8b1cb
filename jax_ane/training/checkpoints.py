"""The weights that a run keeps: the last good checkpoint, earlier ones, and those with the lowest held-out loss.

Every file appears whole or not at all, and none depends on another having been written. So wherever a process is
killed, the run resumes.
"""

import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_ane.models import Params, Tokenizer, files
from jax_ane.models.formats import storage
from jax_ane.models.formats.storage import CHECKPOINT_FILE, Layout
from jax_ane.terminal import doing
from jax_ane.training.update import State, init_state

# The trained weights before the first update. It is the first file of a new run, and the first checkpoint replaces it.
START_FILE = "start.safetensors"
BEST, DIVERGED, EARLIER = "best", "diverged", "step-"  # Folders within the run's, each of which is a model.
# For DPO: the trained weights before the first update, and what they make of each pair.
REFERENCE_WEIGHTS_FILE, REFERENCE_SCORES_FILE = "reference.safetensors", "reference-scores.safetensors"
# The check schedule after so many updates. It counts calls, which --recompute and --eval-every change, so it is kept
# out of the checkpoint, whose bytes they do not change.
CHECKS_FILE = "checks-{}.txt"

_COUNT, _LOSS = jax.ShapeDtypeStruct((), np.uint32), jax.ShapeDtypeStruct((), np.float32)


class Checkpoint(NamedTuple):
    """Where a run stands.

    Attributes:
      position: how many sequences it has drawn from the data.
      check_schedule: from `checks.save`. A spot check may replace a call's result, so an exact resume needs it.
    """

    state: State
    position: int
    check_schedule: str = ""


class Best(NamedTuple):
    step: int
    eval_loss: float


def has_not_saved(folder: Path) -> bool:
    """Whether `folder` holds a run that stopped before its first checkpoint."""
    return (folder / START_FILE).exists() and not (folder / CHECKPOINT_FILE).exists()


def read(folder: Path, layout: Layout) -> Checkpoint:
    if has_not_saved(folder):
        params = storage.read_arrays(folder / START_FILE, {"params": layout.trained_shapes()}, layout.run_id)["params"]
        return Checkpoint(init_state(params), position=0)
    state = jax.eval_shape(init_state, layout.trained_shapes())
    saved = storage.read_checkpoint(folder, layout, state._asdict() | {"position": _COUNT})
    position = int(saved.pop("position"))
    checks_file = folder / CHECKS_FILE.format(int(saved["step"]))
    return Checkpoint(State(**saved), position, checks_file.read_text() if checks_file.exists() else "")


def read_progress(folder: Path, layout: Layout) -> tuple[int, int]:
    """Returns how many updates the checkpoint has made, and how many sequences they drew."""
    if has_not_saved(folder):
        return 0, 0
    saved = storage.read_checkpoint(folder, layout, {"step": _COUNT, "position": _COUNT})
    return int(saved["step"]), int(saved["position"])


class Keeper:
    """Writes the weights of the run in `folder`, whose lock the caller holds.

    Attributes:
      saved_step: the updates in the checkpoint that a resume would start from.
      best: what the folder `BEST` holds, if it exists.
    """

    def __init__(self, folder: Path, layout: Layout, tokenizer: Tokenizer | None, saved_step: int, keep: int) -> None:
        self.folder, self.saved_step = folder, saved_step
        self._layout, self._tokenizer, self._keep = layout, tokenizer, keep
        self.best: Best | None = None
        if (folder / BEST).exists():
            saved = storage.read_checkpoint(folder / BEST, layout, {"step": _COUNT, "eval_loss": _LOSS})
            self.best = Best(int(saved["step"]), float(saved["eval_loss"]))

    def save(self, checkpoint: Checkpoint) -> None:
        """Replaces the checkpoint, after moving the old one aside if the run keeps several."""
        step, latest = int(checkpoint.state.step), self.folder / CHECKPOINT_FILE
        doing(f"saving update {step:,}")
        if self._keep > 1 and latest.exists():
            self._write_model(f"{EARLIER}{self.saved_step}", functools.partial(_copy, latest))
            for folder in self._earlier()[: -(self._keep - 1)]:
                files.remove(folder)
        arrays = checkpoint.state._replace(grads=None)._asdict() | {"position": np.uint32(checkpoint.position)}
        outdated = {self.folder / START_FILE, *self.folder.glob(CHECKS_FILE.format("[0-9]*"))}
        if checkpoint.check_schedule:
            with files.creating(path := self.folder / CHECKS_FILE.format(step), overwrite=True) as partial:
                partial.write_text(checkpoint.check_schedule)
            outdated.discard(path)
        storage.write_arrays(latest, arrays, self._layout.run_id)
        for path in outdated:
            path.unlink(missing_ok=True)
        self.saved_step = step

    def save_if_best(self, params: Params, step: int, eval_loss: float) -> None:
        stored = np.float32(eval_loss)  # Compared as it is stored, so that a resumed run decides the same.
        if stored < (self.best.eval_loss if self.best else math.inf):
            doing(f"saving update {step:,} as the best")
            self._write_weights(BEST, {"params": params, "step": np.int32(step), "eval_loss": stored})
            self.best = Best(step, float(stored))

    def save_diverged(self, params: Params, step: int) -> None:
        self._write_weights(DIVERGED, {"params": params, "step": np.int32(step)})

    def _write_weights(self, name: str, arrays: dict[str, Any]) -> None:
        self._write_model(name, lambda path: storage.write_arrays(path, arrays, self._layout.run_id))

    def _write_model(self, name: str, write_checkpoint: Callable[[Path], None]) -> None:
        """Makes or updates a folder that loads as a model. Any frozen weights stay in the run's own folder."""
        if (self.folder / name / storage.LAYOUT_FILE).exists():
            write_checkpoint(self.folder / name / CHECKPOINT_FILE)
            return
        with files.creating(self.folder / name) as partial:
            partial.mkdir()
            storage.write_layout(partial, self._layout)
            if self._tokenizer is not None:
                self._tokenizer.save(partial)
            write_checkpoint(partial / CHECKPOINT_FILE)

    def _earlier(self) -> list[Path]:
        """Returns the folders of the checkpoints that led to the last one, oldest first."""
        paths = self.folder.glob(f"*/{CHECKPOINT_FILE}")
        names = (re.fullmatch(rf"{EARLIER}(\d+)", path.parent.name) for path in paths)
        steps = sorted((int(name[1]), name[0]) for name in names if name)
        return [self.folder / name for step, name in steps if step <= self.saved_step]


def _copy(original: Path, target: Path) -> None:
    with files.creating(target, overwrite=True) as partial:
        files.clone_or_copy(original, partial)
