"""What every command owes its user. The commands come from the parser, so a new one is covered at once."""

import argparse
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from jax_ane import cli
from jax_ane.cli import extras

_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def walk(parser, path=()):
    """Yields the words of each command that has help, and whether it can run without another word."""
    groups = [action for action in parser._actions if isinstance(action, argparse._SubParsersAction)]
    yield " ".join(path), not groups
    for group in groups:
        for name, child in group.choices.items():
            yield from walk(child, (*path, name))


_COMMANDS = dict(walk(cli._parser()))

# The smallest real use of each command.
_USES = {
    "train": "--model {model} --data {book} --steps 2 --batch 1 --eval-tokens 0 --sample-tokens 0 --plain",
    "dashboard": "{model}",
    "eval": "--model {model} --data {book} --max-tokens 16 --batch 1 --plain",
    "tokenize": "--tokenizer {model} --data {book} --out book.bin",
    "generate": "--model {model} --prompt a --max-tokens 4 --plain",
    "export": "--model {model} --out exported",
    "bench step": "--model tiny --seq-len 8 --runs 1 --no-plain",
    **{f"bench {probe}": "--runs 1" for probe in ("peak", "dispatch", "sram", "int8")},
    "doctor": "",
}


@pytest.mark.parametrize("command", _COMMANDS)
def test_help_has_an_example_that_parses(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([*command.split(), "--help"])
    text = capsys.readouterr().out
    example = text.partition("example:\n  ")[2].strip()
    assert example.startswith(f"jax-ane {command}") and not _CONTROL_CODES.search(text)
    cli._parser().parse_args(shlex.split(example)[1:])


def test_no_help_imports_jax():
    program = """import contextlib, sys
from jax_ane import cli
for command in sys.argv[1:]:
    with contextlib.suppress(SystemExit):
        cli.main([*command.split(), "--help"])
print(*sys.modules, file=sys.stderr)"""
    done = subprocess.run([sys.executable, "-c", program, *_COMMANDS], capture_output=True, text=True, check=True)
    assert done.stdout.count("usage:") == len(_COMMANDS)
    assert not {"jax", "numpy", "textual", "wandb", "jax_ane._native"} & set(done.stderr.split())


def test_every_command_has_a_use_here():
    assert _USES.keys() == {command for command, runs in _COMMANDS.items() if runs}


@pytest.mark.slow
@pytest.mark.parametrize("command", _USES)
def test_piped_output_has_no_colour_or_cursor_codes(command, small_model, book, capfd, monkeypatch):
    monkeypatch.setenv("TERM", "xterm-256color")
    flags = [word.format(model=small_model, book=book) for word in _USES[command].split()]
    assert cli.main([*command.split(), *flags]) == 0
    out, err = capfd.readouterr()
    assert out and not _CONTROL_CODES.search(out + err)


@pytest.mark.parametrize(
    "extra, command", [("dashboard", "dashboard ."), ("tensorboard", "train --tensorboard"), ("wandb", "train --wandb")]
)
def test_a_missing_extra_names_its_install_command(extra, command, refusal, monkeypatch):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    packages = [re.match(r"\w+", requirement)[0] for requirement in project["optional-dependencies"][extra]]
    assert sorted(packages) == sorted(extras._MODULES[extra])
    monkeypatch.setitem(sys.modules, packages[0], None)
    monkeypatch.setenv("TERM", "xterm")
    for stream in (sys.stdin, sys.stdout):
        monkeypatch.setattr(stream, "isatty", lambda: True)
    assert f"-m pip install 'jax-ane[{extra}]'" in refusal(command.split())
    assert not list(Path().iterdir())
