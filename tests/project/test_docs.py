"""The examples in the README and the docs. cli/test_documented_commands.py runs their command lines."""

import dataclasses
import importlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support.manual import COMMAND, PAGES, ROOT, blocks, fences, run_scripts

import jax_ane
from jax_ane.models import hub
from jax_ane.training import run_folder

# Every other block is Python, or a shell block of jax-ane commands alone.
_OTHER_BLOCKS = {
    ("index.md", "sh"): "an install, as .ci/install makes them",
    ("tutorial-chat.md", "dockerfile"): "run below",
    ("tutorial-chat.md", "sh"): "run below",
    ("architecture.md", "text"): "a diagram",
    ("architecture.md", "ir"): "compared with a dump in compiler/test_ir.py",
    ("projection.md", "text"): "a formula",
    ("development.md", "sh"): "what .ci/run does, this test included",
    ("bridge.md", "text"): "the MIL that the page's Python and C run",
    ("bridge.md", "c"): "run below",
    ("bridge.md", "sh"): "run below",
    ("run-folder.md", "json"): "read below",
}


def example(path):
    marks = [pytest.mark.hub if "HuggingFaceTB" in blocks(path, "python") else pytest.mark.slow]
    return pytest.param(path, id=path.name, marks=marks * (path.name != "README.md"))


# By test_bridge.py with a file of MIL, by test_recipes.py, and below.
_RUN_ELSEWHERE = "bridge.md", "recipes.md", "tutorial-chat.md", "tutorial-model.md"


@pytest.mark.parametrize("path", [example(p) for p in PAGES if blocks(p, "python") and p.name not in _RUN_ELSEWHERE])
def test_python_examples_run(path, tmp_path, monkeypatch, request, capsys):
    if request.node.get_closest_marker("hub"):
        request.getfixturevalue("smollm2")
    monkeypatch.chdir(tmp_path)
    exec(blocks(path, "python"), {})
    assert capsys.readouterr().out


@pytest.mark.slow
def test_the_tutorial_on_your_own_model_ends_as_it_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    out = run_scripts(ROOT / "docs/tutorial-model.md")
    assert "offload is within 0.01 of plain JAX" in out and "1 passed" in out
    losses = [float(loss) for loss in re.findall(r": loss (\S+)", out)]
    assert losses[0] > 1 and losses[-1] < 0.05
    assert int(re.search(r"accuracy on new points: (\d+)%", out)[1]) > 95


@pytest.fixture
def ollama(tmp_path, monkeypatch):
    """A server of this test's own, which `ollama` commands then talk to."""
    if not (shutil.which("ollama") or os.environ.get("CI")):
        pytest.skip("ollama is not on the PATH")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{unused.getsockname()[1]}")
    env = os.environ | {"HOME": str(tmp_path), "OLLAMA_NO_CLOUD": "1"}
    with subprocess.Popen(["ollama", "serve"], env=env) as server:
        yield
        server.terminate()


@pytest.mark.hub
def test_the_chat_tutorial_ends_with_the_tuned_reply_from_ollama(from_hub, ollama, tmp_path, monkeypatch):
    from_hub(hub.locate, "HuggingFaceTB/SmolLM2-135M-Instruct", ["*.json", "*.safetensors"])
    page = ROOT / "docs/tutorial-chat.md"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    Path("make_orders.py").write_text(blocks(page, "python"))
    Path("Modelfile").write_text(blocks(page, "dockerfile"))
    out = subprocess.check_output(["sh", "-ec", blocks(page, "sh")], stdin=subprocess.DEVNULL, encoding="utf-8")
    assert "none cut, none dropped" in out
    assert out.count('{"item": "donut", "count": 3}') == 2  # From `generate`, and from Ollama.


@pytest.mark.slow
def test_the_c_example_builds_and_runs_as_the_page_says(tmp_path):
    page = ROOT / "docs/bridge.md"
    (tmp_path / "scale.c").write_text(blocks(page, "c"))
    (tmp_path / "scale.mil").write_text(blocks(page, "text"))
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    if sys.platform != "darwin":  # In a layered environment it does not lie beside the library.
        folder = importlib.import_module("scipy_openblas32").get_lib_dir()
        env["JAX_ANE_OPENBLAS"] = str(next(Path(folder).glob("libscipy_openblas*")))
    out = subprocess.check_output(["sh", "-ec", blocks(page, "sh")], cwd=tmp_path, env=env, text=True)
    assert out.split() == ["1", "2", "4", "2", "4", "8"]


def test_the_example_of_run_json_is_read(tmp_path):
    text = blocks(ROOT / "docs/run-folder.md", "json")
    (tmp_path / "run.json").write_text(text)
    assert dataclasses.asdict(run_folder.read_description(tmp_path).settings) == json.loads(text)["settings"]


def test_no_block_is_left_unrun_without_a_reason():
    def runs(language, text):
        # CI's step `tests` is the first, and `run_scripts` runs the second.
        lines = [line for line in text.splitlines() if not line.startswith(("./run test", "python "))]
        return language == "python" or (language == "sh" and all(map(COMMAND.match, lines)))

    others = {(path.name, language) for path in PAGES for language, text in fences(path) if not runs(language, text)}
    assert others == set(_OTHER_BLOCKS)


def test_links_lead_somewhere_and_the_readme_and_the_site_list_every_page():
    for path, text in PAGES.items():
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", text):
            assert (path.parent / target).exists(), f"{path.name} links to {target}"
        assert path.name == "README.md" or f"docs/{path.name}" in PAGES[ROOT / "README.md"]
        assert path.name == "README.md" or f" {path.name}\n" in (ROOT / "mkdocs.yml").read_text()


def row(page, *first_cells):
    """The cells of the table's row that starts so."""
    start = re.escape(" | ".join(first_cells))
    return re.search(rf"^\| ({start} \|.*) \|$", PAGES[ROOT / "docs" / page], re.MULTILINE)[1].split(" | ")


def test_the_readme_repeats_the_figures_of_the_manual():
    readme = PAGES[ROOT / "README.md"]
    for job, name in {"llama-1b": "Llama 1B", "llama-8b": "Llama 8B", "smollm2-135m": "SmolLM2-135M"}.items():
        assert f"{float(row('performance.md', f'`{job}`')[-1]):.1f}\N{MULTIPLICATION SIGN} for {name}" in readme
    assert f"{float(row('memory.md', 'Llama 3.2 1B', '1,024', '4')[3]):.1f} GB of memory" in readme
    errors = re.findall(r"[\d.]+", " ".join(row("accuracy.md", "`portable`, `fast`")[1:]))
    logits, median, worst = (f"{100 * float(error):g}%" for error in errors)
    assert f"logits within {logits}; gradients within {median} for the median weight matrix, {worst} for the" in readme


@pytest.fixture(scope="module")
def source():
    """The product's source, with strings joined that go on in the next line."""
    patterns = "run", "jax_ane/**/*.py", "models/**/*.py", "cc/**/*.cc", "cc/**/*.h"
    text = "".join(path.read_text(encoding="utf-8") for pattern in patterns for path in ROOT.glob(pattern))
    return re.sub(r'"\s*\n\s*f?"', "", text)


def test_troubleshooting_quotes_real_messages(source):
    cells = re.findall(r"^\| (`.*?`) \|", PAGES[ROOT / "docs/troubleshooting.md"], re.MULTILINE)
    pieces = [piece.strip() for quote in re.findall("`(.*?)`", "".join(cells)) for piece in quote.split("…")]
    assert pieces and [piece for piece in pieces if piece not in source] == []


def test_one_table_has_every_environment_variable(source):
    listed = re.findall(r"^\| `(JAX_ANE_\w+)` \|", PAGES[ROOT / "docs/environment.md"], re.MULTILINE)
    assert set(listed) == set(re.findall(r'"(JAX_ANE_\w+)"', source))


def test_the_reference_has_every_public_name():
    assert set(jax_ane.__all__) <= set(re.findall(r"\w+", PAGES[ROOT / "docs/reference.md"]))
