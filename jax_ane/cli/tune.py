"""Time the ways to divide and lay out a model's work on this device, and keep the fastest for `train`."""

import argparse
import json
from typing import Any

from jax_ane.cli.terminal import notice, result

EXAMPLE = "jax-ane tune --model stories110m"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, metavar="NAME|SOURCE", help="as for train; only its shape matters")
    add("--lora", type=int, default=0, metavar="RANK", help="tune for training adapters, and not the weights")
    add("--batch", type=int, default=8, metavar="N", help="sequences in an update (default: 8)")
    add("--seq-len", type=int, metavar="N", help="tokens per sequence (default: the model's context, up to 256)")
    add("--runs", type=int, default=3, metavar="N", help="timed updates behind each median (default: 3)")
    add("--json", action="store_true", help="print the winners as one JSON object")


def run(args: argparse.Namespace) -> None:
    import jax

    import jax_ane as ane
    from jax_ane.bench import tuning
    from jax_ane.cli import train_plan
    from jax_ane.training import memory, tuned
    from jax_ane.training.settings import Settings, flags

    if args.runs < 1 or args.batch < 1:
        raise ValueError("--runs and --batch must be at least 1.")
    config, length = train_plan.architecture(args.model), {} if args.seq_len is None else {"seq_len": args.seq_len}
    settings = Settings.for_model(config, batch=1, accum=args.batch, lora=args.lora, recompute="none", **length)
    memory.check_fits(config, settings, memory.machine_bytes())

    def report(change: dict[str, Any], outcome: float | str) -> None:
        figure = outcome if isinstance(outcome, str) else f"{1e3 * outcome:,.1f} ms an update"
        notice(f"{flags(change or {'batch': 1, 'accum': args.batch}):<26} {figure}")

    with jax.default_device(jax.devices("cpu")[0]):
        if ane.device().name != "ane":
            notice("This times the emulator. Its winners say nothing of an engine's, and serve only the emulator.")
        best = tuning.fastest(config, settings, args.runs, report)
    winners = {name: getattr(best, name) for name in ("batch", "accum", "product_rows", "tile", "weight_grads")}
    notice(f"Kept in {tuned.keep(config, best)}")
    result(json.dumps(winners) if args.json else f"Fastest: {flags(winners)}")
