"""The `jax-ane` command.

Each command is a module with a one-line docstring, `EXAMPLE`, `add_arguments(parser)` and `run(args)`. It imports JAX
inside `run`, so that help is instant.
"""

import argparse
import importlib.metadata
import os
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from jax_ane import transformers_client
from jax_ane.cli import bench, chat, dashboard, doctor, evaluate, export, generate, preview, tokenize, train, tune
from jax_ane.interpreter import run_tuned
from jax_ane.terminal import heartbeat, notice
from jax_ane.training import mlx_options

_COMMANDS = {
    "preview": preview,
    "train": train,
    "dashboard": dashboard,
    "eval": evaluate,
    "tokenize": tokenize,
    "generate": generate,
    "chat": chat,
    "export": export,
    "bench": bench,
    "tune": tune,
    "doctor": doctor,
}

# Bad input, a file that cannot be read or written, a device that fails, too little memory, and divergence.
_EXPECTED_ERRORS = (ValueError, OSError, RuntimeError, MemoryError, FloatingPointError)
_INTERRUPTED_STATUS = 130  # 128 + SIGINT, as shells report it


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns the process's exit status."""
    args = _parser().parse_args(argv)
    if argv is None and not args.traceback:  # Run as a program. Where a warning came from is of no use to the user.
        warnings.showwarning = lambda message, *_, **__: notice(str(message))
    # A hub id or a path needs transformers for its tokenizer. Start that process now, so that it overlaps JAX's import.
    if (model := getattr(args, "model", None)) and ("/" in model or os.path.exists(model)):
        transformers_client.prepare()
    try:
        with heartbeat("working"):
            run_tuned(lambda: _COMMANDS[args.command].run(args))
    except KeyboardInterrupt:
        notice("Interrupted.")
        return _INTERRUPTED_STATUS
    except _EXPECTED_ERRORS as error:
        if args.traceback:
            raise
        notice(f"jax-ane {args.command}: error: {str(error) or type(error).__name__}")
        return 1
    return 0


class _Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, with control characters spelled out, and with a hint for an unknown flag."""

    _words: Sequence[str] = ()

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self._words = args or ()
        parsed, unknown = super().parse_known_args(args, namespace)
        if unknown:  # A command's own parser knows which flags to hint at, so it may not pass unknown ones up.
            self.error(f"unrecognized arguments: {' '.join(unknown)}")
        return parsed, unknown

    def error(self, message: str) -> NoReturn:
        """The hints also follow a missing flag, which an unknown one may have been meant for."""
        known, names = self._option_string_actions, {action.dest for action in self._actions}
        given = [word.partition("=")[0] for word in self._words if word.startswith("-")]
        unknown = [word.lstrip("-").replace("-", "_") for word in given if word not in known]
        hints = [] if self._subparsers else [mlx_options.hint(name, names) for name in unknown]
        notice(" ".join([f"{self.prog}: error: {message}.", *filter(None, hints), f"(see {self.prog} --help)"]))
        self.exit(2)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="jax-ane",
        description="Train transformers with JAX on Apple's Neural Engine.",
        epilog="example:\n  jax-ane train",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"jax-ane {importlib.metadata.version('jax-ane')}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=module.__doc__,
            description=module.__doc__,
            epilog=f"example:\n  {module.EXAMPLE}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.add_arguments(command)
        command.add_argument("--traceback", action="store_true", help="show where an error came from")
    return parser
