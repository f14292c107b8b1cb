"""`ane.train`."""

import dataclasses
import inspect
from pathlib import Path
from typing import Any

from jax_ane.interpreter import run_tuned
from jax_ane.training import run_folder, session
from jax_ane.training.metrics import Record
from jax_ane.training.request import OPTIONS, Request


@dataclasses.dataclass(frozen=True)
class Run:
    """A run as `train` has left it.

    Attributes:
      folder: a model for `models.load` and every command. Of several processes, only the first has one.
      metrics: the lines of its metrics.jsonl: a record for each update, including those before a resume.
    """

    folder: Path | None
    metrics: list[Record] = dataclasses.field(repr=False)


def train(**options: Any) -> Run:
    """Trains or fine-tunes a transformer as `jax-ane train` does, with the same losses.

        run = ane.train(model="HuggingFaceTB/SmolLM2-135M", data="book.txt", lora=8, out="runs/book")
        print(run.folder, run.metrics[-1]["eval_loss"])

    There is a keyword for each flag that `jax-ane train --help` lists, with _ for -. One that is left out or None has
    the flag's default, or with `resume=True` the run's own value. Give True for a flag that takes no value, and a list
    for `lora_targets` or for several `data`. Notices and progress go to standard error.

    Raises:
      ValueError, OSError, MemoryError: A mistake in the options or the files, or a run that cannot fit.
      FloatingPointError: Training diverged.
      RuntimeError: The device failed. Or, with `weights="baked"`, the process may compile no more: the run is then
        saved, and a new process can resume it.
      KeyboardInterrupt: Ctrl-C or SIGTERM stopped the run. It is saved, and `resume=True` continues it.
    """
    outcome = run_tuned(lambda: session.run(Request.of(**options)))
    if outcome.interrupted:
        raise KeyboardInterrupt
    return Run(outcome.folder, run_folder.read_metrics(outcome.folder) if outcome.folder else [])


# `help` and a notebook's completion then list the keywords.
train.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in OPTIONS], return_annotation=Run
)
