"""Continue a prompt with a trained model."""

from __future__ import annotations

import argparse
import contextlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import jax_ane as ane
from jax_ane.cli import model_options
from jax_ane.cli.terminal import notice, result

if TYPE_CHECKING:
    import jax

    from jax_ane.models import Tokenizer

EXAMPLE = 'jax-ane generate --model HuggingFaceTB/SmolLM2-135M --prompt "The capital of France is"'


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_options.add_arguments(parser)
    add = parser.add_argument
    add("--prompt", default="", metavar="TEXT", help="the text to continue (default: the start of a document)")
    add("--chat", action="store_true", help="put the prompt into the model's chat template, and generate the reply")
    add("--max-tokens", type=int, default=256, metavar="N", help="the most tokens to generate (default: 256)")
    add("--temperature", type=float, default=0.8, metavar="X", help="0 takes the likeliest token (default: 0.8)")
    add("--top-p", type=float, default=0.9, metavar="X", help="probability mass to sample from (default: 0.9)")
    add("--seed", type=int, default=0, metavar="N", help="seeds the sampling (default: 0)")
    add("--prefill-device", metavar="NAME", help="read the prompt in plain JAX on this device, such as mps or cpu:1")
    add(
        "--weights",
        choices=("streamed", "baked"),
        default="streamed",
        help="baked compiles them into the programs, so each layer needs its own (default: streamed)",
    )
    add("--plain", action="store_true", help="run the same model in plain float32 JAX, without the device")


def run(args: argparse.Namespace) -> None:
    import jax

    from jax_ane import models
    from jax_ane.models import generation

    if args.plain and (args.prefill_device is not None or args.weights == "baked"):
        raise ValueError("--plain leaves the device out, so it cannot go with --prefill-device or --weights baked.")
    prefill_device = None if args.prefill_device is None else _jax_device(args.prefill_device)
    config = models.load_config(args.model)
    tokenizer = model_options.tokenizer(args, config)
    if tokenizer is None:
        raise ValueError(f"{args.model} has no tokenizer. Name the one that it was trained with: --tokenizer FILE.")
    prompt = _prompt_ids(tokenizer, args.prompt, args.chat)
    window = generation.longest_window(config)
    options = {"temperature": args.temperature, "top_p": args.top_p, "seed": args.seed, "window": window}
    generation.check_request(config, prompt, args.max_tokens, **options)

    config, params = models.load(args.model, args.adapter)
    params = jax.device_put(params, jax.devices("cpu")[0])
    tokens = models.generate(
        config,
        params,
        prompt,
        args.max_tokens,
        stop_ids=tokenizer.stop_ids,
        vocab_size=tokenizer.vocab_size,
        offload=not args.plain,
        prefill_device=prefill_device,
        **options,
    )
    if not args.plain:
        ane.device()  # It announces itself, which should not happen in the middle of the text.

    arrivals: list[float] = []
    result(args.prompt, end="\n" if args.chat else "")
    try:
        with ane.resident(params, bake=True) if args.weights == "baked" else contextlib.nullcontext():
            for text in tokenizer.stream(_timed(tokens, arrivals), after=prompt):
                result(text, end="")
    finally:
        result("")
    if len(prompt) + len(arrivals) > window + 1:
        notice(f"The text outgrew the {window:,} tokens that the model sees, so it forgot the beginning.")
    if len(arrivals) > 1:
        rate = (len(arrivals) - 1) / (arrivals[-1] - arrivals[0])
        notice(f"{len(arrivals):,} tokens, {rate:,.1f} per second after the first, compiling included.")


def _jax_device(name: str) -> jax.Device:
    import jax

    platform, _, number = name.partition(":")
    try:
        devices = {str(i): device for i, device in enumerate(jax.devices(platform))}
    except RuntimeError:
        raise ValueError(f"--prefill-device {name}: JAX has no such backend. Is its plugin installed?") from None
    if (number or "0") not in devices:
        raise ValueError(f"--prefill-device {name}: the last of these devices is {platform}:{len(devices) - 1}.")
    return devices[number or "0"]


def _prompt_ids(tokenizer: Tokenizer, text: str, is_chat: bool) -> list[int]:
    if is_chat:
        return tokenizer.encode(tokenizer.render_chat([{"role": "user", "content": text}], add_generation_prompt=True))
    ids = tokenizer.encode(text)
    if tokenizer.bos_id is not None and ids[:1] != [tokenizer.bos_id]:
        return [tokenizer.bos_id, *ids]
    # Without a token for it, a document starts where another ends.
    return ids or (tokenizer.encode("\n") if tokenizer.eos_id is None else [tokenizer.eos_id])


def _timed(tokens: Iterator[int], arrivals: list[float]) -> Iterator[int]:
    for token in tokens:
        arrivals.append(time.perf_counter())
        yield token
