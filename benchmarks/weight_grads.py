"""Compares the places for dW on a device that only sleeps, for an M4's projected times.

They are stretched by as much as this CPU's sgemm is slower than an M4's. No figure comes from an engine.
"""

import argparse
import dataclasses
import os

os.environ |= {"JAX_ANE_DEVICE": "emulator", "JAX_ANE_CHIP": "m4"}

from jax_ane import models
from jax_ane.bench import sleeping
from jax_ane.bench.timeline import median
from jax_ane.bench.trainer import Step, Trainer
from jax_ane.compiler.ir.rates import RATES
from jax_ane.training.settings import Settings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("places", nargs="*", default=["cpu", "ane", "auto"])
    parser.add_argument("--model", default="stories110m")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--accum", type=int, default=8)
    parser.add_argument("--runs", type=int, default=1)
    args = parser.parse_args()
    config = models.preset(args.model)
    settings = Settings.for_model(config, batch=args.batch, accum=args.accum)
    trainer, stretch = Trainer(config, settings), RATES["m4"].sgemm_tflops / sleeping.sgemm_tflops()
    print(f"Stretched {stretch:.1f} times")
    for place in args.places:
        step = Step(trainer, dataclasses.replace(settings, weight_grads=place))
        report = step.explain()
        with sleeping.null_device():
            step.run()
        with sleeping.null_device(sleeping.modelled_seconds(report, RATES["m4"], stretch)):
            run = median([step.run() for _ in range(args.runs)])
        print(
            f"{place:5} {1e3 * run.seconds:7,.0f} ms an update, device busy for {run.busy_share():.1%} of the time "
            f"before the optimizer, {report.weight_grad_flop / 1e9:,.0f} GFLOP of dW on the CPU, "
            f"{1e3 * run.cpu_seconds:,.0f} ms of CPU time"
        )


if __name__ == "__main__":
    main()
