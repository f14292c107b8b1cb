"""Write a model as a Hugging Face folder or a llama2.c file."""

import argparse
from pathlib import Path

from jax_ane.cli import model_options
from jax_ane.cli.terminal import notice, result

EXAMPLE = "jax-ane export --model runs/book --format hf --out book-model"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_options.add_arguments(parser)
    add = parser.add_argument
    add("--format", choices=("hf", "llama2c"), default="hf", help="what to write (default: hf)")
    add("--out", type=Path, required=True, metavar="PATH", help="a new folder for hf, a new file for llama2c")


def run(args: argparse.Namespace) -> None:
    from jax_ane import models
    from jax_ane.models import sources

    config = models.load_config(args.model)
    tokenizer = model_options.tokenizer(args, config)
    sources.check_save(args.out, config, tokenizer, format=args.format)
    models.save(args.out, *models.load(args.model), tokenizer, format=args.format)

    if tokenizer is None:
        notice(f"{args.model} has no tokenizer, so the export has none. --tokenizer FILE includes one.")
    elif args.format == "llama2c" and tokenizer.llama2c_bytes is None:
        notice("The tokenizer is not one of llama2.c's, so it was left out: llama2.c cannot read this model's text.")
    elif args.format == "llama2c":
        result(f"Wrote {sources.companion(args.out)}")
    result(f"Wrote {args.out}")
