"""Show what `train` would make of a data set, without loading any weights."""

from __future__ import annotations

import argparse
import itertools
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

from jax_ane.cli import data_options, model_options
from jax_ane.cli.terminal import notice, result

if TYPE_CHECKING:
    from jax_ane.models import Tokenizer
    from jax_ane.training.data import Dataset, Row

EXAMPLE = "jax-ane preview --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl"

_OPENS, _CLOSES = "⟦", "⟧"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", default="tiny", metavar="NAME|SOURCE", help="as for train (default: tiny)")
    add("--adapter", metavar="DIR", help=f"{model_options.ADAPTER_HELP}, for its tokenizer")
    add("--tokenizer", metavar="FILE", help="as for train (default: the model's own)")
    add("--data", required=True, metavar="FILE", help=data_options.DATA_HELP)
    data_options.add_arguments(parser)
    add("--eval-data", metavar="FILE", help="as for train")
    add("--eval-tokens", type=int, metavar="N", help="as for train")
    add("--show", type=int, default=3, metavar="N", help="how many sequences to spell out (default: 3)")
    add("--json", action="store_true", help='print a line for each example, with its "ids" and which are "counted"')


def run(args: argparse.Namespace) -> None:
    from jax_ane import models
    from jax_ane.cli import corpus, data_summary, train_plan
    from jax_ane.training import data, data_files
    from jax_ane.training.run_folder import DataRules
    from jax_ane.training.settings import Settings, longest_default_example

    if args.show < 0:
        raise ValueError(f"--show must be 0 or more; got {args.show}.")
    source, eval_source = data_files.locate(args.data), args.eval_data and data_files.locate(args.eval_data)
    config = train_plan.architecture(args.model)
    chosen = {name: value for name in ("seq_len", "eval_tokens") if (value := getattr(args, name)) is not None}
    settings = Settings.for_model(config, **chosen)
    tokenizer = train_plan.choose_tokenizer(args, config, args.model in models.PRESETS, source)
    longest = None if args.seq_len else longest_default_example(config)
    found = corpus.read(source, eval_source, args.model, config, tokenizer, settings, DataRules.now(), longest)
    assert found.whole is not None
    try:
        data.require_length(found.whole, source, found.seq_len)
    except ValueError as error:
        notice(f"train would refuse this. {error}")

    summary = data_summary.summary(found, tokenizer, settings)
    if args.json:
        for ids, counted in _examples(found.whole, found.seq_len):
            result(json.dumps({"ids": ids.tolist(), "counted": [0, *map(int, counted[1:])]}))
        notice(summary)
        return
    for number, row in zip(range(1, args.show + 1), found.whole.in_order(found.seq_len)):
        size = f"{len(row[0]):,} tokens, of which the {row[1][1:].sum():,} in {_OPENS} {_CLOSES} count"
        result(f"--- Sequence {number}: {size}\n{_marked(row, tokenizer).removesuffix(chr(10))}\n")
    if isinstance(found.whole, data.Examples) and found.whole.census:
        result(
            "\n".join(
                ["--- Examples by their length in tokens", *data_summary.histogram(found.whole.census.lengths), ""]
            )
        )
    result(summary)


def _examples(whole: Dataset, seq_len: int) -> Iterator[Row]:
    """Yields examples, or else documents, or else the consecutive windows of one long text."""
    import numpy as np

    from jax_ane.training.data import Stream

    if not isinstance(whole, Stream) or len(whole.starts) < 2:
        return whole.in_order(seq_len)
    return ((ids, np.ones(len(ids), bool)) for ids in np.split(whole.shards[0], whole.starts[1:]) if len(ids))


def _marked(row: Row, tokenizer: Tokenizer | None) -> str:
    ids, counted = row[0].tolist(), [False, *row[1][1:]]
    parts, start = [], 0
    for counts, run in itertools.groupby(counted):
        end = start + len(list(run))
        if tokenizer is None:
            text = "".join(f" {token}" for token in ids[start:end])
        else:
            text = "".join(tokenizer.stream(ids[start:end], after=ids[:start]))
        parts.append(f"{_OPENS}{text}{_CLOSES}" if counts else text)
        start = end
    return "".join(parts)
