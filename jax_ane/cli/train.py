"""Train or fine-tune a transformer, save it and print a sample."""

import argparse
from pathlib import Path

from jax_ane.cli import data_options, extras, model_options, speed_options
from jax_ane.cli.data_options import DATA_HELP

EXAMPLE = "jax-ane train --model HuggingFaceTB/SmolLM2-135M --data book.txt --lora 8 --out runs/book"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # A flag that is left out is None, so that --resume can tell it from one that was given.
    add = parser.add_argument
    add(
        "--model",
        metavar="NAME|SOURCE",
        help="tiny (default), stories110m or qwen3-0.6b, with random weights; or a Hugging Face hub id or folder, a "
        "llama2.c model, a maderix/ANE checkpoint or the folder of an earlier run",
    )
    add("--scratch", action="store_true", help="take only the architecture from SOURCE, and use random weights")
    add("--data", metavar="FILE", help=f"{DATA_HELP} (default: the text of Python's help)")
    data_options.add_arguments(parser)
    add(
        "--tokenizer",
        metavar="FILE",
        help="a tokenizer.json, a llama2.c tokenizer.bin, or a SOURCE that has one (default: the model's own; for "
        "random weights without one, bytes)",
    )
    add("--out", type=Path, metavar="DIR", help="where to write the run (default: a new folder under runs/)")
    add("--resume", action="store_true", help="continue the run in --out from its checkpoint, with its settings")
    add(
        "--compact-vocab",
        action="store_true",
        default=None,
        help="compute only the tokens that occur in the data: faster, but the loss is on another scale",
    )
    add("--plain", action=argparse.BooleanOptionalAction, help="run in plain float32 JAX, without the device")
    speed_options.add_weight_grads(parser)
    speed_options.add_layout(parser)
    add(
        "--weights",
        choices=("streamed", "baked"),
        help="baked compiles the weights into the programs: with --lora the frozen ones, once, and otherwise all of "
        "them again after each update, which is slow (default: streamed)",
    )

    add = parser.add_argument_group("adapters", "With --adapter, each default is the adapter's own.").add_argument
    add("--lora", type=int, metavar="RANK", help="freeze the weights, and train adapters of this rank")
    add("--lora-alpha", type=float, metavar="X", help="multiply what they add by X / RANK (default: RANK)")
    add("--lora-dropout", type=float, metavar="X", help="the share of their inputs that training hides (default: 0)")
    add(
        "--lora-targets",
        type=lambda names: tuple(names.replace(",", " ").split()),
        metavar="NAME,...",
        help="the matrices to adapt (default: q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj)",
    )
    add("--adapter", metavar="DIR", help=f"{model_options.ADAPTER_HELP}, to train further; --lora 0 merges it first")

    add = parser.add_argument_group("memory").add_argument
    add("--base-bits", type=int, choices=(16, 8, 4), help="with --lora, the bits of a frozen weight (default: 16)")
    add(
        "--recompute",
        choices=("auto", "all", "none"),
        help="which layers run forward twice, in place of keeping their values; the results are the same (default: "
        "auto, as few as the free memory allows)",
    )

    add = parser.add_argument_group(
        "training", "Where two defaults are given, the first is for models below 5 million weights."
    ).add_argument
    add("--steps", type=int, metavar="N", help="optimizer updates in the whole run (default: 300 or 1000)")
    add("--epochs", type=float, metavar="X", help="passes over the data in the whole run, in place of --steps")
    add("--batch", type=int, metavar="N", help="sequences per micro-batch and process (default: 16 or 1)")
    add("--accum", type=int, metavar="N", help="micro-batches per update (default: 1)")
    add(
        "--lr",
        type=float,
        metavar="X",
        help="peak learning rate, which decays to a tenth (default: 2e-3 or 3e-4 for random weights, 3e-4 or 5e-5 for "
        "trained ones, 5e-4 for their adapters)",
    )
    add("--warmup", type=int, metavar="N", help="updates of warm-up (default: a third of --steps, up to 100)")
    add("--clip", type=float, metavar="X", help="largest global gradient norm, or 0 for no limit (default: 1)")
    add("--weight-decay", type=float, metavar="X", help="AdamW's decay of the matrices (default: 0.1)")
    add("--seed", type=int, metavar="N", help="seeds the weights, the batches and the samples (default: 0)")

    add = parser.add_argument_group("saving and watching", "A period of 0 means only at the end.").add_argument
    add("--save-every", type=int, metavar="N", help="updates between checkpoints (default: 100)")
    add("--stop-after", type=int, metavar="N", help="save and stop after update N, for --resume to go on from")
    add("--eval-every", type=int, metavar="N", help="updates between held-out losses and samples (default: 100)")
    add("--eval-data", metavar="FILE", help="held-out data (default: the valid files of --data, or else its end)")
    add("--eval-tokens", type=int, metavar="N", help="held-out tokens to score, or 0 for none (default: 2048)")
    add("--sample-tokens", type=int, metavar="N", help="length of a sample, or 0 for none (default: 240 or 32)")
    add("--tensorboard", action="store_true", help="also write TensorBoard events, into DIR/tensorboard")
    add("--wandb", nargs="?", const="jax-ane", metavar="PROJECT", help="also log to Weights & Biases")

    add = parser.add_argument_group(
        "more than one machine", "Run the same command on each, with its own --process-id. Process 0 writes the run."
    ).add_argument
    add("--coordinator", metavar="HOST:PORT", help="the address of process 0, and a free port there")
    add("--num-processes", type=int, metavar="N", help="how many processes train together")
    add("--process-id", type=int, metavar="N", help="which of them this is, from 0")


def run(args: argparse.Namespace) -> None:
    for tracker in ("tensorboard", "wandb"):
        if getattr(args, tracker):
            extras.require(tracker)
    from jax_ane.cli import train_session

    train_session.run(args)
