"""Holds a run's state while it trains, and runs the compiled update on it."""

import contextlib
import math
from typing import Any

import jax

import jax_ane as ane
from jax_ane.models import Params
from jax_ane.native import checks
from jax_ane.training.checkpoints import Checkpoint
from jax_ane.training.feed import Drawn
from jax_ane.training.job import Job
from jax_ane.training.update import State, Update


class Stepper:
    """Takes over the arrays of `start`, which the first update donates."""

    def __init__(self, job: Job, start: Checkpoint) -> None:
        self._settings, self._cluster = job.settings, job.cluster
        self._update = Update(job.objective.training_loss, job.settings, job.cluster.mesh)
        self._state = job.cluster.replicate(start.state if job.settings.recompiles else start.state.keeping_grads())
        self._base = job.cluster.replicate(job.base)
        self.position = start.position
        self.restore_checks("")  # Earlier work in this process should not decide which calls are checked.

    @property
    def state(self) -> State:
        return self._cluster.local(self._state)

    @property
    def params(self) -> Params:
        return self._cluster.local(self._state.params)

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.state, self.position, self._check_schedule())

    def advance(self, drawn: Drawn) -> dict[str, float]:
        """Makes one update, and returns its loss and other figures."""
        figures = self._run(drawn.micro_batches, applies=True)
        self.position += drawn.sequences
        return figures

    def score(self, micro_batches: Any) -> float:
        """Returns the loss, or NaN if its gradient is not finite. Later updates are the same with or without it."""
        schedule = self._check_schedule()
        figures = self._run(micro_batches, applies=False)
        self.restore_checks(schedule)
        return figures["loss"] if math.isfinite(figures["grad_norm"]) else math.nan

    def restore_checks(self, schedule: str) -> None:
        if not self._settings.plain:
            checks.restore(schedule)

    def _check_schedule(self) -> str:
        return "" if self._settings.plain else checks.save()

    def _run(self, micro_batches: Any, applies: bool) -> dict[str, float]:
        inputs = self._cluster.spread(micro_batches), self._base
        with ane.resident(self._state.params, bake=True) if self._settings.recompiles else contextlib.nullcontext():
            self._state, figures = self._update(self._state, *inputs, applies=applies)
        jax.block_until_ready(self._state)
        return figures
