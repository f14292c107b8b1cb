"""The flags that choose how work is divided and laid out. `jax-ane tune` times them."""

import argparse
import contextlib

_PLACES = ("cpu", "ane", "auto")


def add_weight_grads(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    parser.add_argument(
        "--weight-grads",
        type=_place,
        default=default,
        metavar="cpu|ane|auto|SHARE",
        help="where the weights' gradients are computed: auto splits them so that the CPU is done when the "
        "backward pass is, and a number from 0 to 1 is the engine's share "
        f"(default: {default or 'as tuned, or else cpu'})",
    )


def add_layout(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tile",
        type=int,
        metavar="N",
        help="cut longer axes into tiles where a kernel allows it (default: as tuned, or else 0 for the chip's limit)",
    )
    parser.add_argument(
        "--product-rows",
        choices=("tokens", "channels"),
        help="what the rows are in a product with a weight (default: as tuned, or else tokens)",
    )


def _place(text: str) -> str | float:
    if text in _PLACES:
        return text
    with contextlib.suppress(ValueError):
        if 0 <= (share := float(text)) <= 1:
            return share
    raise argparse.ArgumentTypeError(f"invalid choice: {text!r} (choose {', '.join(_PLACES)} or a share from 0 to 1)")
