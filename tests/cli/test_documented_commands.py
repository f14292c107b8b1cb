"""Runs the command lines of the README and the docs, each page in order, in a folder with the files that they name.

A line runs as written, but for two tables that make it small: `_STAND_INS` and `_SIZE_FLAGS`.
"""

import contextlib
import io
import json
import math
import re
import shutil
import socket
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest
from support import manual
from support.other_tools import oracle

import jax_ane as ane
from jax_ane import cli, models

pytestmark = pytest.mark.slow

# What replaces each word that would need a download, minutes of work or another machine.
_STAND_INS = {
    "HuggingFaceTB/SmolLM2-135M": "{model}",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "{model}",
    "stories110m": "tiny",
    "qwen3-0.6b": "tiny",
    "tinystories": "tokens.bin",
    "192.168.1.20:7777": "127.0.0.1:{port}",
}
# What is appended to the lines that start so. The last value of a flag counts.
_SIZE_FLAGS = {
    "train": "--steps 2 --batch 1 --seq-len 16 --eval-tokens 16 --sample-tokens 2",
    "train --resume": "--steps 3",
    "eval": "--max-tokens 32 --batch 1 --seq-len 16",
    "generate": "--max-tokens 4",
    "chat": "--max-tokens 4",
    "bench": "--runs 1",
    "bench step": "--batch 1 --seq-len 16",
}
_PATIENCE_SECONDS = 300


def shrink(words, **places):
    flags = " ".join(flags for start, flags in _SIZE_FLAGS.items() if " ".join(words).startswith(start))
    if "--epochs" in words:
        flags = flags.replace("--steps 2", "--epochs 0.2").replace("--seq-len 16", "--seq-len 32")
    return [_STAND_INS[word].format(**places) if word in _STAND_INS else word for word in words] + flags.split()


def check_result(args, out, err, earlier_fallbacks):
    """Looks at what a command that succeeded has printed and written."""
    figures = json.loads(out) if getattr(args, "json", False) else None
    match args.command:
        case "train":
            folder = Path(re.search(r"^Saved in (.*)", out, re.MULTILINE)[1])
            records = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
            assert [record["step"] for record in records] == list(range(1, (args.steps or 2) + 1))
            last = records[-1]
            assert math.isfinite(last["loss"]) and last["fallbacks"] in (0, earlier_fallbacks) and "\nSample:\n" in out
            assert args.plain or last["dispatches"]
            assert ("weights from the checkpoint" in err) == bool(args.resume)
            models.load(folder)
        case "dashboard":
            last = json.loads((args.folder / "metrics.jsonl").read_text().splitlines()[-1])
            assert f"{last['loss']:.4f}" in out
        case "eval":
            loss = figures["loss"] if figures else float(re.match(r"Loss (\S+),", out)[1])
            assert loss == pytest.approx(math.log(256), rel=0.1)  # The models here have hardly been trained.
        case "tokenize":
            assert bytes(np.fromfile(args.out, "<u2").tolist()) == Path(*args.data).read_bytes()
        case "preview":
            assert "User: 0?\n\nAssistant:⟦ No.\n\n⟧" in out and "All fit" in out
        case "chat" | "generate" if getattr(args, "chat", True):
            assert out.strip()
        case "generate":
            assert out.startswith(args.prompt) and len(out) > len(args.prompt) + 1
        case "export" if args.format == "gguf":
            tensors = {tensor.name: tensor.data for tensor in oracle("gguf").GGUFReader(args.out).tensors}
            embedding = models.load(args.model)[1]["embedding"]
            np.testing.assert_array_equal(tensors["token_embd.weight"], embedding.astype(args.dtype))
        case "export":
            source = [args.out]
            if args.format == "peft":
                source.insert(0, json.loads((args.out / "adapter_config.json").read_text())["base_model_name_or_path"])
            rounded = jax.tree.map(lambda w: w.astype(args.dtype), models.load(args.model)[1])
            jax.tree.map(np.testing.assert_array_equal, models.load(*source)[1], rounded)
        case "bench" if getattr(args, "project_only", False):
            assert re.search(r"Times MLX +[\d.]+ +projected", out)
        case "bench":
            assert figures["update_ms"] > 0 if figures else re.search(r"Update +[\d,.]+ ms|TFLOPS", out)
            assert not getattr(args, "trace", None) or json.loads(args.trace.read_text())["traceEvents"]
        case "tune":
            assert out.startswith("Fastest: --batch") and "Kept in" in err
        case "doctor":
            assert "attention" in out
        case _:
            pytest.fail(f"Nothing checks what {args.command} does.")


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    """A folder with a run and its export. They are of the tiny preset, so that all lines share what is compiled."""
    folder = tmp_path_factory.mktemp("earlier")
    assert cli.main(shrink(["train", "--chat-template", "plain", "--out", f"{folder}/run"])) == 0
    assert cli.main(["export", "--model", f"{folder}/run", "--out", f"{folder}/model"]) == 0
    return folder


# project/test_docs.py runs the chat tutorial at its full size.
_PAGES = [page for page in manual.PAGES if manual.commands(page) and page.name != "tutorial-chat.md"]


@pytest.mark.parametrize("page", _PAGES, ids=lambda page: page.name)
def test_command_lines_run(page, book, earlier, program, control_codes, capfd, monkeypatch):
    monkeypatch.setenv("TERM", "xterm-256color")
    text = book.read_bytes()
    Path("book.txt").write_bytes(text)
    Path("sequel.txt").write_text("Once upon a time there was a sequel. " * 9)
    chats = ([{"role": "user", "content": f"{i}?"}, {"role": "assistant", "content": "No."}] for i in range(10))
    Path("chats.jsonl").write_text("\n".join(json.dumps({"messages": messages}) for messages in chats))
    pairs = ({"chosen": f"{i}: a", "rejected": f"{i}: b"} for i in range(10))
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
    np.frombuffer(text, np.uint8).astype("<u2").tofile("tokens.bin")
    if not any(words[0] == "train" for words in manual.commands(page)):
        shutil.copytree(earlier / "run", "runs/book")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]

    earlier_fallbacks = ane.stats().fallbacks  # A run's records hold the totals of its process.

    def finish(args, status, out, err):
        assert status == 0, err
        assert not control_codes.search(out + err)
        if not getattr(args, "process_id", 0):  # Only the first process of a run reports.
            check_result(args, out, err, earlier_fallbacks)

    with contextlib.ExitStack() as stack:
        started = []
        for line in manual.commands(page):
            words = shrink(line, model=earlier / "model", port=port)
            args = cli._parser().parse_args(words)
            if getattr(args, "compile_for", None):
                continue  # It needs macOS. tests/doctor runs it on the stand-in.
            if address := getattr(args, "coordinator", None):
                assert address == f"127.0.0.1:{port}", "The address needs an entry in _STAND_INS."
                pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
                process = stack.enter_context(subprocess.Popen([*program, *words], **pipes))
                stack.callback(process.kill)
                started.append((args, process))
            else:
                capfd.readouterr()
                finish(args, cli.main(words), *capfd.readouterr())
        for args, process in started:
            output = process.communicate(timeout=_PATIENCE_SECONDS)
            finish(args, process.returncode, *output)
