"""The examples in the README and the docs. tests/test_bridge.py runs those of the bridge, C included."""

import re
import shlex
from pathlib import Path

import pytest

from jax_ane import cli

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(path, language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", PAGES[path], re.DOTALL))


def example(path):
    marks = [pytest.mark.hub if "HuggingFaceTB" in blocks(path, "python") else pytest.mark.slow]
    return pytest.param(path, id=path.name, marks=marks * (path.name != "README.md"))


@pytest.mark.parametrize("path", [example(p) for p in PAGES if blocks(p, "python") and p.name != "bridge.md"])
def test_python_examples_run(path, tmp_path, monkeypatch, request, capsys):
    if request.node.get_closest_marker("hub"):
        request.getfixturevalue("smollm2")
    monkeypatch.chdir(tmp_path)
    exec(blocks(path, "python"), {})
    assert capsys.readouterr().out


def test_every_command_line_is_accepted():
    lines = [line for path in PAGES for line in blocks(path, "sh").splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if re.match(r"jax-ane |\./run (?!test)", line)]
    used = {cli._parser().parse_args(command).command for command in commands}
    assert used == set(cli._COMMANDS)


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    for path, text in PAGES.items():
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", text):
            assert (path.parent / target).exists(), f"{path.name} links to {target}"
        assert path.name == "README.md" or f"docs/{path.name}" in PAGES[ROOT / "README.md"]
