"""Train a transformer, save its weights and print a sample."""

from __future__ import annotations

import argparse
import collections
import dataclasses
import statistics
from pathlib import Path
from typing import TYPE_CHECKING

import jax_ane as ane
from jax_ane.cli.terminal import notice, progress, result

if TYPE_CHECKING:
    from jax_ane.models import Config, Params
    from jax_ane.training.data import Corpus
    from jax_ane.training.settings import Settings

EXAMPLE = "jax-ane train --model tiny --data book.txt --steps 1000 --out runs/book"

_SUMMARY_STEPS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--model",
        default="tiny",
        metavar="NAME|SOURCE",
        help="tiny (default), stories110m or qwen3-0.6b, with random weights; or the folder of an earlier run",
    )
    add("--scratch", action="store_true", help="take only the architecture from SOURCE, and use random weights")
    add(
        "--data",
        type=Path,
        metavar="FILE",
        help="UTF-8 text of up to 1 GiB, read as bytes, or a .bin file of llama2.c's uint16 tokens "
        "(default: the text of Python's help)",
    )
    add("--out", type=Path, metavar="DIR", help="where to write the run (default: a new folder under runs/)")
    add("--plain", action="store_true", help="run the same model in plain float32 JAX, without the device")

    add = parser.add_argument_group(
        "training", "Where two defaults are given, the first is for models below 5 million weights."
    ).add_argument
    add("--steps", type=int, metavar="N", help="optimizer updates (default: 300 or 1000)")
    add("--batch", type=int, metavar="N", help="sequences per micro-batch (default: 16 or 1)")
    add("--seq-len", type=int, metavar="N", help="tokens per sequence (default: the model's context, up to 256)")
    add("--accum", type=int, metavar="N", help="micro-batches per update (default: 1)")
    add("--lr", type=float, metavar="X", help="peak learning rate, which decays to a tenth (default: 2e-3 or 3e-4)")
    add("--warmup", type=int, metavar="N", help="updates of warm-up (default: a third of --steps, up to 100)")
    add("--clip", type=float, metavar="X", help="largest global gradient norm, or 0 for no limit (default: 1)")
    add("--weight-decay", type=float, metavar="X", help="AdamW's decay of the matrices (default: 0.1)")
    add("--seed", type=int, metavar="N", help="seeds the weights, the batches and the sample (default: 0)")
    add("--sample-tokens", type=int, metavar="N", help="length of the closing sample (default: 240 or 32)")


def run(args: argparse.Namespace) -> None:
    import jax

    from jax_ane import models
    from jax_ane.training import run_folder
    from jax_ane.training.sample import sample

    # Every refusal comes before the first weight is allocated or file written.
    config = _config(args.model)
    settings = _settings(config, args)
    corpus = _corpus(config, settings, args.data)
    device = "plain JAX on the CPU, in float32" if settings.plain else ane.device().description
    folder = run_folder.create(args.out, settings, model=args.model, data=corpus.name, device=device)

    is_random = args.scratch or args.model in models.PRESETS
    notice(f"Device: {device}")
    notice(f"Model:  {args.model}, {models.param_count(config):,} {'random' if is_random else 'trained'} weights")
    notice(f"Data:   {corpus.name}, {len(corpus.tokens):,} {'bytes' if corpus.is_text else 'tokens'}")
    notice(f"Run:    {folder}, {settings.steps:,} updates of {settings.tokens_per_update:,} tokens")

    # Our custom calls exist on XLA's CPU backend only, and a plug-in such as jax-mps may have made itself the default.
    with jax.default_device(jax.devices("cpu")[0]):
        params = models.init(config, jax.random.key(settings.seed)) if is_random else models.load(args.model)[1]
        params, losses = _train(config, params, corpus, settings, folder)
        models.save_weights(folder, config, params)
        result(f"Loss {statistics.fmean(losses):.4f} over the last {len(losses)} updates. Saved in {folder}")
        if settings.sample_tokens:
            result(f"\nSample{'' if corpus.is_text else ' (token ids)'}:\n{sample(config, params, corpus, settings)}")


def _config(model: str) -> Config:
    from jax_ane import models

    if model in models.PRESETS:
        return models.preset(model)
    if not Path(model).exists():
        raise ValueError(f"--model {model} is neither a preset ({', '.join(models.PRESETS)}) nor a run folder.")
    return models.load_config(model)


def _settings(config: Config, args: argparse.Namespace) -> Settings:
    import psutil

    from jax_ane.training import memory
    from jax_ane.training.settings import Settings

    flags = {field.name: getattr(args, field.name) for field in dataclasses.fields(Settings)}
    settings = Settings.for_model(config, **{name: value for name, value in flags.items() if value is not None})
    memory.check_fits(config, settings, memory.machine_bytes())
    needed_gb, free_gb = memory.estimate_bytes(config, settings) / 1e9, psutil.virtual_memory().available / 1e9
    if needed_gb > free_gb:
        notice(f"This run needs about {needed_gb:.1f} GB and {free_gb:.1f} GB is free. Close programs, or it may swap.")
    return settings


def _corpus(config: Config, settings: Settings, path: Path | None) -> Corpus:
    from jax_ane.training import data

    corpus = data.builtin_corpus() if path is None else data.read_corpus(path)
    corpus.check(config.vocab_size, settings.seq_len)
    return corpus


def _train(
    config: Config, params: Params, corpus: Corpus, settings: Settings, folder: Path
) -> tuple[Params, list[float]]:
    """Trains with a progress bar and a metrics file. Returns the weights and the last few losses."""
    from jax_ane.training import loop, run_folder

    losses: collections.deque[float] = collections.deque(maxlen=_SUMMARY_STEPS)
    with progress(settings.steps) as show:

        def on_update(record: loop.Record) -> None:
            run_folder.append_metrics(folder, record)
            losses.append(record["loss"])
            show(int(record["step"]), f"loss {record['loss']:.3f}, {record['tokens_per_second']:,.0f} tokens/s")

        return loop.train(config, params, corpus, settings, on_update), list(losses)
