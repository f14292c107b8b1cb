"""Measure a model's loss on a data file."""

import argparse
import dataclasses
import functools
import json
import math
from collections.abc import Iterator

import jax_ane as ane
from jax_ane.cli import data_options, model_options
from jax_ane.cli.terminal import notice, result

EXAMPLE = "jax-ane eval --model runs/book --data sequel.txt --max-tokens 4096"

_CALIBRATION_TOKENS = 1024
_LARGEST_EXPONENT = 700  # math.exp overflows soon after


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_options.add_arguments(parser)
    add = parser.add_argument
    add("--data", required=True, metavar="FILE", help=data_options.DATA_HELP)
    add("--max-tokens", type=int, metavar="N", help="stop once this many tokens are scored (default: all)")
    data_options.add_arguments(parser)
    add("--batch", type=int, metavar="N", help="sequences per call (default: 16 below 5 million weights, else 1)")
    add("--plain", action="store_true", help="run the same model in plain float32 JAX, without the device")
    add("--weights", choices=("streamed", "baked"), help="baked compiles them into the programs (default: streamed)")
    add("--int8", choices=("weights", "all"), help="bake the weights in int8; all also rounds the layers' inputs")
    add("--calibration", metavar="FILE", help="typical data, for --int8 all (default: the text of Python's help)")
    add("--json", action="store_true", help='print one JSON object, with "loss", "perplexity", "tokens" and "device"')


def run(args: argparse.Namespace) -> None:
    import jax

    from jax_ane import models
    from jax_ane.cli import data_summary
    from jax_ane.training import data, data_files, data_sources, evaluate, memory, padding
    from jax_ane.training.settings import Settings, longest_default_example

    if args.max_tokens is not None and args.max_tokens < 1:
        raise ValueError(f"--max-tokens must be at least 1; got {args.max_tokens}.")
    if args.plain and (args.int8 or args.weights == "baked"):
        raise ValueError("--plain runs without the device, so it cannot go with --int8 or --weights baked.")
    if args.int8 and args.weights == "streamed":
        raise ValueError("Only baked weights can be in int8. Leave out --weights streamed.")
    if args.calibration and args.int8 != "all":
        raise ValueError("--calibration serves --int8 all only.")
    source, config = data_files.locate(args.data), models.load_config(args.model)
    chosen = {name: value for name in ("batch", "seq_len", "plain") if (value := getattr(args, name)) is not None}
    settings = Settings.for_model(config, weights="baked" if args.int8 else args.weights or "streamed", **chosen)
    memory.check_fits(config, settings, memory.machine_bytes(), memory.scoring_bytes)
    tokenizer = data_options.with_chat_template(args, data_options.trained_tokenizer(args, config))
    longest = args.seq_len or longest_default_example(config)
    # Frozen and baked weights need programs for each length and layer.
    most_lengths = 1 if args.int8 or args.weights == "baked" else padding.MOST_LENGTHS

    def read(source: str, max_tokens: int | None) -> Iterator[data.Batch]:
        if valid := data_sources.files(source).valid:
            notice(f"Reading the held-out part of {source}: {', '.join(path.name for path in valid)}.")
        dataset = data_options.read(source, args.model, config, tokenizer, longest, max_tokens, held_out=True)
        data.survey(dataset, source, config.vocab_size)
        data.require_length(dataset, source, 1)
        if isinstance(dataset, data.Examples):
            if dataset.census and dataset.cut + dataset.dropped:
                notice(f"{data_summary.losses(dataset, dataset.census, longest)}.")
            dataset = dataset.with_padding(longest, most_lengths)
            padded = dataclasses.replace(settings, seq_len=dataset.padded[-1])
            memory.check_fits(config, padded, memory.machine_bytes(), memory.scoring_bytes)
        return data.scoring_batches(dataset, settings.batch, settings.seq_len, max_tokens)

    batches, calibration = read(source, args.max_tokens), []
    if args.int8 == "all":
        calibration = list(read(data_files.locate(args.calibration or data_files.HELP_TOPICS), _CALIBRATION_TOKENS))

    # Our custom calls exist on XLA's CPU backend only, and a plug-in such as jax-mps may have made itself the default.
    with jax.default_device(jax.devices("cpu")[0]):
        params = models.load(args.model, args.adapter, bits=settings.frozen_bits)[1]
        device = data_options.announce_device(args.plain)
        details = {}
        if args.int8:
            plain = functools.partial(models.loss_sum, config, offload=False)
            frozen = ane.freeze(plain, params, int8=args.int8, calibration=calibration)
            notice(str(frozen))
            loss, tokens = evaluate.mean_loss(lambda batch: frozen(*batch), batches)
            details = {"int8_flop_share": frozen.int8_flop_share}
        else:
            loss_sum = jax.jit(functools.partial(models.loss_sum, config, offload=not args.plain))
            with evaluate.resident(params, args.plain, bake=args.weights == "baked"):
                loss, tokens = evaluate.mean_loss(lambda batch: loss_sum(params, *batch), batches)
        if not args.plain:
            details |= {"weight_bytes_baked": ane.stats().weight_bytes_baked, "fallbacks": ane.stats().fallbacks}

    if not math.isfinite(loss):
        raise FloatingPointError(f"The loss is {loss}, so the weights of {args.model} are damaged or have diverged.")
    perplexity = math.exp(min(loss, _LARGEST_EXPONENT))
    if args.json:
        result(json.dumps({"loss": loss, "perplexity": perplexity, "tokens": tokens, "device": device} | details))
    else:
        result(f"Loss {loss:.4f}, perplexity {perplexity:.4g}, over {tokens:,} tokens")
