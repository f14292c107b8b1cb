"""What the commands that read data share: the choice of a tokenizer, and the notices about data and device."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING

import jax_ane as ane
from jax_ane.cli import model_options
from jax_ane.cli.terminal import notice

if TYPE_CHECKING:
    from jax_ane.models import Config, Tokenizer
    from jax_ane.training.data import Dataset

DATA_HELP = (
    'UTF-8 text; .jsonl with "text", "prompt" and "completion", or "messages"; tokens in a .bin or .npy file, or a '
    "folder of those; or tinystories, which is downloaded"
)

_SMALLEST_TOKENIZER_SHARE = 0.9  # Published models pad their vocabulary by a few percent at most.


def trained_tokenizer(args: argparse.Namespace, config: Config) -> Tokenizer | None:
    """Returns the tokenizer for trained weights, if there is one. One that cannot be theirs is refused."""
    from jax_ane import models

    tokenizer = model_options.tokenizer(args, config)
    # What lies in a model's folder is known to be its own. What lies beside a model's file is not.
    is_file = Path(args.model).is_file()
    if tokenizer is None or (not is_file and (not args.tokenizer or tokenizer == models.load_tokenizer(args.model))):
        return tokenizer
    if tokenizer.vocab_size < _SMALLEST_TOKENIZER_SHARE * config.vocab_size:
        raise ValueError(
            f"The tokenizer has {tokenizer.vocab_size:,} tokens and {args.model} has {config.vocab_size:,}, so they do "
            "not belong together. Name the one that it was trained with: --tokenizer FILE."
        )
    return tokenizer


def read(
    source: str, model: str, config: Config, tokenizer: Tokenizer | None, seq_len: int, max_tokens: int | None = None
) -> Dataset:
    """Opens a located `source` for a model."""
    from jax_ane.training import data, data_files

    if tokenizer is None and data_files.is_text(source):
        raise ValueError(
            f"{model} has no tokenizer, so it cannot read text. Name the one that it was trained with: "
            "--tokenizer FILE."
        )
    if source == data_files.TINYSTORIES and config.vocab_size != data_files.TINYSTORIES_VOCAB_SIZE:
        raise ValueError(
            f"tinystories comes in Llama 2's {data_files.TINYSTORIES_VOCAB_SIZE:,} tokens, and {model} has "
            f"{config.vocab_size:,}. Use --model stories110m, or give the stories as text."
        )
    dataset = data_files.read(source, tokenizer, seq_len, max_tokens)
    if isinstance(dataset, data.Examples) and (dataset.cut or dataset.dropped):
        notice(
            f"In {source}, {dataset.cut:,} examples were cut to {seq_len} tokens, and {dataset.dropped:,} left out "
            "because their replies start later. A larger --seq-len keeps more."
        )
    return dataset


def announce_device(plain: bool) -> str:
    """Opens the device, sees that it is named once, and returns its description."""
    description = "plain JAX on the CPU, in float32" if plain else ane.device().description
    if plain or (os.environ.get("JAX_ANE_DEVICE") or "auto") != "auto":  # An automatic choice announces itself.
        notice(f"jax_ane: using {description}")
    return description
