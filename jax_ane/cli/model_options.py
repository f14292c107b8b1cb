"""--model, --adapter and --tokenizer, for the commands that take a trained model."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jax_ane.models import Config, Tokenizer

ADAPTER_HELP = "a LoRA adapter: a folder or hub id from PEFT or mlx-lm, or a run's folder"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        required=True,
        metavar="SOURCE",
        help="a run's folder, a Hugging Face hub id or folder, a llama2.c model or a maderix/ANE checkpoint",
    )
    parser.add_argument("--adapter", metavar="DIR", help=f"{ADAPTER_HELP}, to apply to the model")
    parser.add_argument(
        "--tokenizer",
        metavar="FILE",
        help="a tokenizer.json, a llama2.c tokenizer.bin, or a SOURCE that has one (default: the model's own)",
    )


def tokenizer(args: argparse.Namespace, config: Config) -> Tokenizer | None:
    """Returns the tokenizer that was asked for, or else the adapter's or the model's own, if there is one."""
    from jax_ane import models

    if args.tokenizer is not None:
        found = models.load_tokenizer(args.tokenizer)
    else:  # An adapter may have been trained with a chat template that its model lacks.
        adapter = getattr(args, "adapter", None)
        found = (adapter and models.load_tokenizer(adapter)) or models.load_tokenizer(args.model)
    if found is not None:
        found.check_fits(config.vocab_size)
    elif args.tokenizer is not None:
        raise FileNotFoundError(f"--tokenizer {args.tokenizer} has neither a tokenizer.json nor a tokenizer.bin.")
    return found
