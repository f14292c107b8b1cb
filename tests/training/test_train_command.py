"""`jax-ane train` as a user runs it."""

import json
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jax_ane as ane
from jax_ane import cli, models
from jax_ane.cli import terminal

SMALL = ["--batch", "4", "--seq-len", "16"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def metrics(folder, name):
    return [json.loads(line)[name] for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def test_a_plain_run_learns_saves_and_can_be_trained_further(capsys):
    assert cli.main(["train", "--plain", "--steps", "30", "--accum", "2", *SMALL]) == 0
    out, err = capsys.readouterr()
    assert "plain JAX" in err and "random weights" in err and "step 30/30, loss" in err and "tokens/s" in err
    assert "Sample:" in out and "\x1b" not in out + err and "\r" not in out + err
    assert metrics("runs/001", "step") == list(range(1, 31))
    first_losses = metrics("runs/001", "loss")
    assert first_losses[-1] < first_losses[0] - 1.5
    assert models.load("runs/001")[0] == models.preset("tiny")

    np.frombuffer(b"the name of the class " * 9, np.uint8).astype("<u2").tofile("tokens.bin")
    assert cli.main(["train", "--plain", "--model", "runs/001", "--data", "tokens.bin", "--steps", "1", *SMALL]) == 0
    out, err = capsys.readouterr()
    assert "trained weights" in err and "(token ids):\n116 104 101 " in out
    assert metrics("runs/002", "loss")[0] < first_losses[0] - 1.5

    assert cli.main(["train", "--plain", "--out", "runs/001"]) == 1
    assert "already holds a run" in capsys.readouterr().err
    assert metrics("runs/001", "loss") == first_losses


def test_divergence_stops_the_run_with_advice(capsys):
    assert cli.main(["train", "--plain", "--lr", "1e30", "--steps", "9", "--out", "run", *SMALL]) == 1
    assert "lower --lr" in capsys.readouterr().err
    assert np.all(np.isfinite(metrics("run", "loss")))
    assert not Path("run/weights.safetensors").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data missing.txt", "missing.txt does not exist"),
        ("--data .", "not a regular file"),
        ("--data empty.txt", "empty.txt is empty"),
        ("--data odd.bin", "odd size, 1001 bytes"),
        ("--data short.txt", "needs 65 tokens and it has 64"),
        ("--data wide.bin", "token 256 at position 100, outside the model's vocabulary of 256"),
        ("--model tinny", "neither a preset"),
        ("--model .", "not the folder of a finished run"),
        ("--out short.txt", "is a file"),
        ("--steps 0", "--steps must be"),
        ("--seq-len -1", "--seq-len must be"),
        ("--seed -1", "--seed must be"),
        ("--lr nan", "--lr must be"),
        ("--model stories110m --batch 100000", "GB of memory"),
    ],
)
def test_a_mistake_gets_one_message_before_any_work(capsys, flags, message):
    files = {"empty.txt": b"", "odd.bin": bytes(1001), "short.txt": b"a" * 64, "wide.bin": bytes(201) + b"\1"}
    for name, content in files.items():
        Path(name).write_bytes(content)
    assert cli.main(["train", "--plain", *flags.split()]) == 1
    out, err = capsys.readouterr()
    assert message in err and err.count("\n") == 1 and not out
    assert {path.name for path in Path().iterdir()} == set(files)


def test_control_characters_are_spelled_out(capsys):
    terminal.result("é\t\x1b[2J\r\x9b\n")
    assert capsys.readouterr().out == "é\t\\x1b[2J\\x0d\\x9b\n\n"


@pytest.mark.parametrize("command", [[], *([name] for name in cli._COMMANDS)], ids=str)
def test_help_has_an_example_and_does_not_import_jax(command):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "jax_ane.cli", *command, "--help"], capture_output=True, text=True
    )
    assert done.returncode == 0 and "example:\n  jax-ane " in done.stdout
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported and "jax" not in imported


def test_a_run_on_the_device_tracks_plain_jax(capsys):
    flags = ["train", "--steps", "6", "--accum", "2", "--sample-tokens", "0", *SMALL]
    assert cli.main([*flags, "--out", "device"]) == 0
    assert ane.device().description in capsys.readouterr().err
    assert cli.main([*flags, "--out", "plain", "--plain"]) == 0
    np.testing.assert_allclose(metrics("device", "loss"), metrics("plain", "loss"), rtol=1e-2)
    assert np.all(np.diff(metrics("device", "dispatches")) > 0)
    assert np.all(np.diff(metrics("device", "compiles")) == 0)


@pytest.mark.slow
def test_tiny_learns_shakespeare_on_the_device_as_well_as_in_plain_jax(shared_data):
    flags = ["train", "--model", "tiny", "--data", str(shared_data("tinyshakespeare.txt")), "--steps", "300"]
    for more in (["--out", "device"], ["--out", "plain", "--plain"]):
        subprocess.run([sys.executable, "-m", "jax_ane.cli", *flags, *more], check=True)
    device, plain = (statistics.fmean(metrics(folder, "loss")[-20:]) for folder in ("device", "plain"))
    assert device < 2.3
    assert device == pytest.approx(plain, rel=0.03)
    compiles = metrics("device", "compiles")
    assert compiles[0] == compiles[-1] > 0
    assert metrics("device", "fallbacks")[-1] == 0
