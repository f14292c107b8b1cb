"""Turns the flags of `jax-ane train` into a checked plan, before any weight is read or file written."""

import argparse
import dataclasses
from typing import Any

import numpy as np
import psutil

from jax_ane import models
from jax_ane.cli import data_options, model_options
from jax_ane.cli.terminal import notice
from jax_ane.models import Tokenizer, lora, sources, storage
from jax_ane.models.storage import Layout
from jax_ane.training import data, data_files, memory, run_folder
from jax_ane.training.data import Dataset
from jax_ane.training.settings import Settings


@dataclasses.dataclass(frozen=True)
class Corpus:
    """A run's data. `occurs` tells for each token of the vocabulary whether either part has it."""

    source: str
    eval_source: str | None
    train: Dataset
    held_out: Dataset | None
    occurs: np.ndarray
    checksum: int


@dataclasses.dataclass(frozen=True)
class Plan:
    model: str
    is_random: bool
    layout: Layout
    settings: Settings
    tokenizer: Tokenizer | None
    corpus: Corpus
    adapter_source: str | None = None
    adapter: lora.Adapter | None = None  # what a new run starts from


def new(args: argparse.Namespace) -> Plan:
    """Plans a run from its first update."""
    model = "tiny" if args.model is None else args.model
    args = argparse.Namespace(**vars(args) | {"model": model})
    source = data_files.locate(data_files.HELP_TOPICS if args.data is None else args.data)
    eval_source = None if args.eval_data is None else data_files.locate(args.eval_data)
    is_preset = model in models.PRESETS
    is_random = is_preset or args.scratch
    try:
        config = models.preset(model) if is_preset else models.load_config(model)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{error} The presets are {', '.join(models.PRESETS)}.") from error
    if is_random and args.adapter is not None:
        raise ValueError(
            "--adapter needs the trained weights that it belongs to: give them as --model, without --scratch."
        )
    adapter = None if is_random else sources.adapter_for(model, config, args.adapter)
    chosen = _continuing(adapter, args) if adapter else _chosen(args)
    settings = Settings.for_model(config, is_trained=not is_random, **chosen)
    if not settings.compact_vocab:  # Otherwise the size depends on the data.
        _check_memory(config, settings)

    if is_random:
        tokenizer = None if is_preset and args.tokenizer is None else model_options.tokenizer(args, config)
        as_bytes = models.byte_tokenizer()
        if tokenizer is None and (data_files.is_text(source) or config.vocab_size == as_bytes.vocab_size):
            tokenizer = as_bytes
    else:
        tokenizer = data_options.trained_tokenizer(args, config)
    corpus = _corpus(source, eval_source, model, config, tokenizer, settings)

    kept_ids = tuple(np.flatnonzero(corpus.occurs).tolist()) if settings.compact_vocab else None
    layout = Layout(config, settings.lora, kept_ids, settings.lora_alpha, settings.lora_targets)
    if settings.compact_vocab:
        _check_memory(layout.run_config, settings)
    return Plan(model, is_random, layout, settings, tokenizer, corpus, args.adapter, adapter)


def resumed(args: argparse.Namespace) -> Plan:
    """Plans the rest of the run in `args.out`. Flags that were left out keep the values that it had."""
    if args.out is None:
        raise ValueError("--resume needs the run's folder: --out DIR.")
    earlier, layout = run_folder.read_description(args.out), storage.read_layout(args.out)
    if args.model not in (None, earlier.model):
        raise ValueError(f"--model cannot change on --resume, and {args.out} started from {earlier.model}.")
    if args.adapter not in (None, earlier.adapter):
        raise ValueError(f"--adapter cannot change on --resume, and {args.out} had {earlier.adapter or 'none'}.")
    settings = earlier.settings.resumed(**_chosen(args))
    _check_memory(layout.run_config, settings)

    tokenizer = model_options.tokenizer(argparse.Namespace(model=args.out, tokenizer=args.tokenizer), layout.config)
    source, eval_source = data_files.locate(args.data or earlier.data), args.eval_data or earlier.eval_data
    eval_source = eval_source and data_files.locate(eval_source)
    corpus = _corpus(source, eval_source, earlier.model, layout.config, tokenizer, settings)
    if corpus.checksum != earlier.data_checksum:
        raise ValueError(
            f"The tokens of {' and '.join(filter(None, [source, eval_source]))} are not those that the run started "
            f"with. To train its weights on other data, start a new run with --model {args.out}."
        )
    if settings.steps != earlier.settings.steps:
        notice(f"The learning rate now decays over {settings.steps:,} updates, not {earlier.settings.steps:,}.")
    return Plan(earlier.model, False, layout, settings, tokenizer, corpus, earlier.adapter)


def _chosen(args: argparse.Namespace) -> dict[str, Any]:
    flags = {field.name: getattr(args, field.name) for field in dataclasses.fields(Settings)}
    if args.lora_targets is not None:
        flags["lora_targets"] = lora.target_names(args.lora_targets)
    return {name: value for name, value in flags.items() if value is not None}


def _continuing(adapter: lora.Adapter, args: argparse.Namespace) -> dict[str, Any]:
    """Returns the chosen settings of a run that starts from `adapter`, with the adapter's own as the defaults."""
    chosen = _chosen(args)
    rank = chosen.get("lora", adapter.rank if args.adapter else 0)  # One beside the weights is part of the model.
    if not rank:
        return chosen
    own = {"lora_alpha": adapter.scale * rank, "lora_dropout": adapter.dropout, "lora_targets": adapter.targets}
    chosen = own | chosen | {"lora": rank}
    if rank < adapter.rank or set(adapter.targets) - set(chosen["lora_targets"]):
        raise ValueError(
            f"Training this adapter further needs at least --lora {adapter.rank} --lora-targets "
            f"{','.join(adapter.targets)}. To train a smaller one on top of it, merge it first with jax-ane export."
        )
    return chosen


def _check_memory(config: models.Config, settings: Settings) -> None:
    memory.check_fits(config, settings, memory.machine_bytes())
    needed_gb, free_gb = memory.estimate_bytes(config, settings) / 1e9, psutil.virtual_memory().available / 1e9
    if needed_gb > free_gb:
        notice(f"This run needs about {needed_gb:.1f} GB and {free_gb:.1f} GB is free. Close programs, or it may swap.")


def _corpus(
    source: str,
    eval_source: str | None,
    model: str,
    config: models.Config,
    tokenizer: Tokenizer | None,
    settings: Settings,
) -> Corpus:
    whole = data_options.read(source, model, config, tokenizer, settings.seq_len)
    data.require_length(whole, source, settings.seq_len)
    occurs, checksum = data.survey(whole, source, config.vocab_size)
    if not settings.eval_tokens:
        return Corpus(source, None, whole, None, occurs, checksum)
    if eval_source is None:
        train, end = whole.split(settings.eval_tokens, settings.seq_len)
        return Corpus(source, None, train, end, occurs, checksum)
    held_out = data_options.read(eval_source, model, config, tokenizer, settings.seq_len, settings.eval_tokens)
    data.require_length(held_out, eval_source, 1)
    also_occurs, checksum = data.survey(held_out, eval_source, config.vocab_size, checksum)
    return Corpus(source, eval_source, whole, held_out, occurs | also_occurs, checksum)
