"""Turns a request into a checked plan for a new run, before any weight is read or file written."""

import dataclasses
from typing import Any

import numpy as np

from jax_ane import models, transformers_client
from jax_ane.data import tokenizer_choice
from jax_ane.data.corpus import Corpus, Reader, Sources, require_length
from jax_ane.data.sources import HELP_TOPICS
from jax_ane.data.updates import Updates
from jax_ane.models import Tokenizer, lora
from jax_ane.models.formats import sources
from jax_ane.models.formats.storage import Layout
from jax_ane.terminal import notice
from jax_ane.training import data_plan, memory, tuned
from jax_ane.training.options import flags
from jax_ane.training.request import DEFAULT_MODEL, Request
from jax_ane.training.settings import Settings, longest_default_example


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """What a run will train, on what and how.

    Attributes:
      model, adapter_source: what the run first started from, as the user named them.
      is_random: whether it starts now from random weights.
      adapter: the adapter that it starts now from.
      start_may_be_best: whether the checkpoint that it resumes from competes for `best`, even if it was not scored.
    """

    model: str
    adapter_source: str | None
    layout: Layout
    settings: Settings
    tokenizer: Tokenizer | None
    corpus: Corpus
    updates: Updates
    is_random: bool = False
    adapter: lora.Adapter | None = None
    start_may_be_best: bool = False


def plan_new_run(request: Request) -> Plan:
    model, given = _model(request), _locate_data(request)
    if model not in models.PRESETS:
        transformers_client.prepare()  # For the tokenizer. It starts while the model is looked up.
    config, is_random = architecture(model), model in models.PRESETS or request.scratch
    if is_random and request.adapter is not None:
        raise ValueError(
            "--adapter needs the trained weights that it belongs to: give them as --model, without --scratch."
        )
    adapter = None if is_random else sources.adapter_for(model, config, request.adapter)
    if adapter and adapter.whole:
        adapter = lora.without_copies(adapter, sources.open_base(model)[1])
    config = lora.config_for(config, adapter.weights) if adapter else config
    chosen = _with_defaults_of(adapter, request, config) if adapter else dict(request.chosen)
    settings = Settings.for_model(config, is_trained=not is_random, **chosen)
    if not settings.compact_vocab:  # The data may take long to read, so refuse now what cannot fit at any length.
        memory.check_fits(config, dataclasses.replace(settings, seq_len=chosen.get("seq_len", 1)))

    reader = _reader(request, config, is_random, given)
    corpus = data_plan.read_for_new_run(request, reader, settings, memory.longest_that_fits(config, settings))
    require_length(corpus.whole, corpus.name, corpus.seq_len)
    chosen |= data_plan.sizes(request, settings, corpus)  # Other defaults depend on these.
    settings = Settings.for_model(config, is_trained=not is_random, **chosen)
    # Several processes must run the same program, and their machines may have been tuned differently.
    if not settings.plain and request.processes == 1:
        settings = _as_tuned(config, settings, chosen)

    kept_ids = tuple(np.flatnonzero(corpus.occurs).tolist()) if settings.compact_vocab else None
    layout = _layout(config, settings, kept_ids, adapter, request)
    memory.check_fits_and_is_free(layout.run_config, settings)
    return Plan(
        model=model,
        adapter_source=request.adapter,
        layout=layout,
        settings=settings,
        tokenizer=data_plan.tuned_tokenizer(reader.tokenizer, corpus),
        corpus=corpus,
        updates=data_plan.deal(corpus, settings, request.processes),
        is_random=is_random,
        adapter=adapter,
    )


def preview_data(request: Request) -> tuple[Corpus, Updates, Tokenizer | None, Settings]:
    """Reads the data as a new run would, whether or not that run would fit this machine."""
    model, given = _model(request), _locate_data(request)
    config = architecture(model)
    settings = Settings.for_model(config, **request.chosen)
    reader = _reader(request, config, model in models.PRESETS, given)
    corpus = data_plan.read_for_new_run(request, reader, settings, longest_default_example(config))
    settings = dataclasses.replace(settings, **data_plan.sizes(request, settings, corpus))
    return corpus, data_plan.deal(corpus, settings, 1), data_plan.tuned_tokenizer(reader.tokenizer, corpus), settings


def architecture(model: str) -> models.Config:
    try:
        return models.preset(model) if model in models.PRESETS else models.load_config(model)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{error} The presets are {', '.join(models.PRESETS)}.") from error


def _model(request: Request) -> str:
    return DEFAULT_MODEL if request.model is None else request.model


def _locate_data(request: Request) -> Sources:
    """Returns the training data. A file that is missing, also a held-out one, is refused before a model is fetched."""
    data_plan.located(request.eval_data)
    return data_plan.located(request.data or HELP_TOPICS)


def _reader(request: Request, config: models.Config, is_random: bool, given: Sources) -> Reader:
    model = _model(request)
    if is_random:
        tokenizer = tokenizer_choice.for_random_weights(model, config, request.tokenizer, given)
    else:
        tokenizer = tokenizer_choice.for_trained_weights(model, config, request.tokenizer, request.adapter)
    return data_plan.new_reader(request, model, config, tokenizer)


def _with_defaults_of(adapter: lora.Adapter, request: Request, config: models.Config) -> dict[str, Any]:
    """Returns the chosen settings of a run that starts from `adapter`, with the adapter's own as the defaults."""
    # An adapter that merely lies beside the model's weights counts as part of them, and is merged by default.
    rank = request.chosen.get("lora", adapter.rank if request.adapter else 0)
    if not rank:
        return dict(request.chosen)
    depth = config.n_layers - min(adapter.layers, default=0)
    least: dict[str, Any] = {"lora_targets": adapter.targets, "lora_layers": depth, "dora": adapter.is_dora}
    own: dict[str, Any] = least | {"lora_alpha": adapter.scale * rank, "lora_dropout": adapter.dropout}
    chosen = own | request.chosen
    chosen |= {"lora": rank, "dora": chosen["dora"] or adapter.is_dora}
    if rank < adapter.rank or set(adapter.targets) - set(chosen["lora_targets"]) or chosen["lora_layers"] < depth:
        raise ValueError(
            f"Training this adapter further needs at least --lora {adapter.rank} --lora-targets "
            f"{','.join(adapter.targets)} --lora-layers {depth}. To train a smaller one on top of it, merge it first "
            "with jax-ane export."
        )
    if chosen.get("compact_vocab") and adapter.weights.keys() & lora.TABLES:
        raise ValueError("--compact-vocab cannot go with an adapter that changes embed_tokens or lm_head.")
    return chosen


def _layout(
    config: models.Config,
    settings: Settings,
    kept_ids: tuple[int, ...] | None,
    adapter: lora.Adapter | None,
    request: Request,
) -> Layout:
    layers = tuple(range(config.n_layers)[-settings.lora_layers :]) if settings.lora_layers else None
    continued = adapter if settings.lora else None
    if continued and continued.layers and "lora_layers" not in request.chosen:
        layers = continued.layers  # PEFT's need not be the last ones.
    return Layout(
        config,
        settings.lora,
        kept_ids,
        settings.lora_alpha,
        settings.lora_targets,
        settings.base_bits,
        lora_layers=layers,
        dora=settings.dora,
        lora_whole=continued.whole if continued else (),
    )


def _as_tuned(config: models.Config, settings: Settings, chosen: dict[str, Any]) -> Settings:
    found = tuned.find(config, settings)
    fields = found.applied_to(settings, chosen) if found else {}
    if changes := {name: value for name, value in fields.items() if value != getattr(settings, name)}:
        notice(f"As tuned for this device: {flags(changes)}")
    return dataclasses.replace(settings, **changes)
