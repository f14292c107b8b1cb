"""The record of one update, which becomes a line of metrics.jsonl. docs/run-folder.md describes its keys."""

import dataclasses
import time
from collections.abc import Callable, Mapping
from typing import Any

import psutil

import jax_ane as ane
from jax_ane.native import checks
from jax_ane.training.update import State

Record = dict[str, Any]
Sink = Callable[[Record], None]

# Fields of `ane.stats()`. A record has the totals as they stand, and of each timer the part that fell in its update.
_TOTALS = ("compiles", "dispatches", "retries", "fallbacks", "inexact", "mended", "device_faults", "live_surfaces")
_TIMERS = {
    "engine_seconds": "device_seconds",
    "staging_seconds": "staging_seconds",
    "weight_grad_seconds": "weight_grad_seconds",
}


class Meter:
    """Measures each update from `start` to `record`."""

    def __init__(self, plain: bool) -> None:
        self._plain = plain
        self.start()
        self._earlier_faults, self._recorded_misses = self._before["device_faults"], len(self._misses())

    def start(self) -> None:
        self._began, self._before = time.perf_counter(), self._stats()

    def record(self, state: State, figures: Mapping[str, float], seq_len: int, tokens: int, padding: int) -> Record:
        """`state` and `figures` are what the update has returned."""
        seconds, before, after = time.perf_counter() - self._began, self._before, self._stats()
        record = {
            "step": int(state.step),
            **figures,
            "skipped": int(state.skipped),
            "time": time.time(),
            "seconds": seconds,
            **{name: after[timer] - before[timer] for name, timer in _TIMERS.items()},
            "xla_seconds": seconds - (after["busy_seconds"] - before["busy_seconds"]),
            "seq_len": seq_len,
            "tokens": tokens,
            "padding": padding,
            "tokens_per_second": tokens / seconds,
            **{name: after[name] for name in _TOTALS},
            "memory_bytes": psutil.Process().memory_info().rss,
        }
        if misses := self._misses()[self._recorded_misses :]:
            self._recorded_misses += len(misses)
            return record | {"misses": "\n".join(misses)}
        return record

    def device_faults(self, record: Record) -> int:
        """Returns how many of the record's faults of the device happened in this run."""
        return record["device_faults"] - self._earlier_faults

    def _stats(self) -> dict[str, float]:
        if self._plain:  # Whatever `ane.stats()` has counted was other work in this process.
            return dict.fromkeys([*_TOTALS, *_TIMERS.values(), "busy_seconds"], 0)
        return dataclasses.asdict(ane.stats())

    def _misses(self) -> list[str]:
        return [] if self._plain else checks.misses()
