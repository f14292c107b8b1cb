"""Times the trainer's own update: forward, backward, clip and AdamW, over the full vocabulary."""

import contextlib
import dataclasses
import functools
import math
import resource
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import jax_ane as ane
from jax_ane import models
from jax_ane.bench.timeline import Timeline, record
from jax_ane.models.transformer import WeightGrads
from jax_ane.native import Stats, extension
from jax_ane.training.settings import Settings
from jax_ane.training.update import Update, init_state, make_update

_RSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


@dataclasses.dataclass(frozen=True)
class Report:
    """The figures that docs/performance.md defines, and the median run on each device."""

    figures: dict[str, Any]
    timelines: dict[str, Timeline]


class _Trainer:
    """Random weights and tokens, and the state that every timed update advances."""

    def __init__(self, config: models.Config, settings: Settings, runs: int) -> None:
        self.state = init_state(settings, models.init(config, jax.random.key(settings.seed))).keeping_grads()
        shape = (settings.accum, settings.batch, settings.seq_len + 1)
        rng = np.random.default_rng(settings.seed)
        self.draw = lambda: rng.integers(config.vocab_size, size=shape, dtype=np.int32)
        self.runs = runs

    def step(self, update: Update) -> None:
        self.state, metrics = jax.block_until_ready(update(self.state, self.draw()))
        if not all(math.isfinite(metrics[name]) for name in ("loss", "grad_norm")):
            raise FloatingPointError("An update was not finite, so its time would mean nothing.")

    def time(self, update: Update) -> tuple[Timeline, Stats]:
        """Returns the median run after one to warm up, and the counts of all the timed runs together."""
        self.step(update)
        before = ane.stats()
        return _median([record(lambda: self.step(update)) for _ in range(self.runs)]), ane.stats() - before


def _median(timelines: list[Timeline], key: Callable[[Timeline], float] = lambda t: t.seconds) -> Timeline:
    return sorted(timelines, key=key)[len(timelines) // 2]


@contextlib.contextmanager
def _null_device(backward_seconds: float = 0) -> Iterator[None]:
    """Every kernel in the process gives meaningless results meanwhile, and sleeps in each backward dispatch."""
    extension.enable_null_device(True, backward_seconds)
    try:
        yield
    finally:
        extension.enable_null_device(False)


def _time_host(trainer: _Trainer, update: Update) -> tuple[list[Timeline], list[Timeline]]:
    """Returns the runs on a null device, and on one that sleeps for as long as dW took in the run just before.

    They alternate, since a machine's speed drifts. Without dW on the CPU there are none of the second kind.
    """

    def run(backward_seconds: float = 0) -> Timeline:
        with _null_device(backward_seconds):
            return record(lambda: trainer.step(update))

    before, hosts, sleepers = ane.stats(), [], []
    run()
    for _ in range(trainer.runs):
        hosts.append(host := run())
        if dw_seconds := host.busy_seconds("dW"):
            backward_calls = sum(span.kind == "call" and span.name.startswith("backward") for span in host.spans)
            sleepers.append(run(dw_seconds / backward_calls))
    counts = ane.stats() - before
    if counts.fallbacks or counts.nonfinite_calls:
        raise RuntimeError("Some kernels ran on the CPU, so the host's share cannot be timed apart from theirs.")
    return hosts, sleepers


def measure(
    config: models.Config,
    settings: Settings,
    *,
    weight_grads: WeightGrads = "cpu",
    runs: int = 5,
    plain: bool = True,
    announce: Callable[[str], None] = lambda _: None,
) -> Report:
    """Times updates on the device, in plain JAX unless `plain` is false, on a null device and on one that sleeps."""
    device, start = ane.device(), ane.stats()
    trainer = _Trainer(config, settings, runs)
    objective = functools.partial(models.loss_sum, config, weight_grads=weight_grads)
    update = make_update(objective, settings)

    announce(f"Timing updates on {device.description}")
    real, counts = trainer.time(update)
    timelines = {f"update_ms: {device.name}": real}
    figures: dict[str, Any] = {
        "device": device.name,
        "chip": device.chip,
        "jax": jax.__version__,
        "update_ms": 1e3 * real.seconds,
        "update_cpu_ms": 1e3 * real.cpu_seconds,
        "update_split_ms": real.split_ms(),
        "dispatches": (counts.dispatches - counts.retries) / runs,
        "retries": counts.retries / runs,
        "probes": (ane.stats() - start).probes,
        "fallbacks": (counts.fallbacks + counts.nonfinite_calls) / runs,
        "weight_bytes_per_param": counts.weight_bytes_staged / runs / models.param_count(config),
        "activation_mb": counts.activation_bytes_moved / runs / 1e6,
        "device_flop_share": ane.explain(update, trainer.state, trainer.draw()).device_flop_share,
        # Read now, since plain JAX and the null device's surfaces would raise it.
        "peak_memory_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT_BYTES / 1e9,
        "plain_ms": None,
        "dw_hidden_share": None,
    }

    if plain:
        announce("Timing plain JAX on the CPU")
        figures["plain_ms"] = (
            1e3 * trainer.time(make_update(functools.partial(objective, offload=False), settings))[0].seconds
        )

    announce("Timing the host alone with a null device, and dW behind one that sleeps")
    hosts, sleepers = _time_host(trainer, update)
    host = timelines["host_ms: null device"] = _median(hosts)
    figures |= {
        "host_ms": 1e3 * host.seconds,
        "host_cpu_ms": 1e3 * host.cpu_seconds,
        "host_split_ms": host.split_ms(),
        "dw_ms": 1e3 * host.busy_seconds("dW"),
    }
    if sleepers:
        slept = timelines["dw_hidden_share: sleeping device"] = _median(sleepers, lambda t: t.hidden_share("dW"))
        figures |= {"dw_hidden_share": slept.hidden_share("dW"), "sleeping_ms": 1e3 * slept.seconds}
    return Report(figures, timelines)
