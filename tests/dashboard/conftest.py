import json
import math
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time

import pytest

_PATIENCE_SECONDS = 120


class Folder:
    """A run's folder, written as docs/run-folder.md describes it."""

    def __init__(self, path):
        self.path, self.metrics = path, path / "metrics.jsonl"
        path.mkdir()

    def describe(self, steps, **fields):
        description = {"version": 1, "model": "tiny", "device": "the emulator", "settings": {"steps": steps}}
        (self.path / "new.json").write_text(json.dumps(description | fields))
        (self.path / "new.json").replace(self.path / "run.json")

    def line(self, step, **fields):
        record = {"step": step, "loss": 1 + 4 / math.sqrt(step), "grad_norm": 0.75, "lr": 0.002, "skipped": 0}
        record |= {"time": time.time(), "seconds": 2.0, "tokens_per_second": 1234.0, "memory_bytes": 1_500_000_000}
        record |= {"engine_seconds": 1.0, "staging_seconds": 0.1, "weight_grad_seconds": 0.3, "xla_seconds": 0.8}
        record |= {"compiles": 9, "dispatches": 7 * step, "retries": 0, "fallbacks": 3, "live_surfaces": 12}
        return json.dumps(record | fields).encode() + b"\n"

    def write(self, data):
        with self.metrics.open("ab") as file:
            file.write(data)

    def train(self, first, last, **fields):
        self.write(b"".join(self.line(step, **fields) for step in range(first, last + 1)))

    def rewind(self, step):
        os.truncate(self.metrics, sum(map(len, self.metrics.read_bytes().splitlines(keepends=True)[:step])))


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "run")


class Terminal:
    """A tmux server of its own, with one window."""

    def __init__(self, socket):
        self._tmux = ["tmux", "-u", "-f", os.devnull, "-S", socket]

    def tmux(self, *arguments):
        environment = os.environ | {"LC_ALL": "en_US.UTF-8" if sys.platform == "darwin" else "C.UTF-8"}
        done = subprocess.run([*self._tmux, *arguments], capture_output=True, check=True, env=environment)
        return done.stdout.decode()

    def open(self, folder, width, height, prelude=""):
        program = f"{prelude}\nimport sys\nfrom jax_ane import cli\nstatus = cli.main()\n"
        program += "print('status', status, 'with JAX' if 'jax' in sys.modules else 'without JAX'); input()"
        stale_size = ["env", "COLUMNS=60", "LINES=20"]  # as a parent that uses readline exports it
        command = shlex.join([*stale_size, sys.executable, "-c", program, "dashboard", folder.path.name])
        self.tmux("new-session", "-d", "-x", str(width), "-y", str(height), "-c", str(folder.path.parent), command)

    def shows(self, *texts, when=lambda screen: True):
        """Waits for a screen that holds all the texts, and returns it."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            screen = self.tmux("capture-pane", "-p", "-J")
            if all(text in " ".join(screen.split()) for text in texts) and when(screen):
                return screen
            assert time.monotonic() < deadline, f"{texts} did not appear in\n{screen}"
            time.sleep(0.2)


@pytest.fixture
def fake_sudo(tmp_path, monkeypatch):
    """Returns a function that puts a script called sudo first on PATH, and gives the file where it logs its calls."""

    def install(script):
        (tmp_path / "bin").mkdir()
        path, calls = tmp_path / "bin" / "sudo", tmp_path / "calls"
        path.write_text(f'#!/bin/sh\necho sudo "$@" >>{shlex.quote(str(calls))}\n{script}\n')
        path.chmod(0o755)
        monkeypatch.setenv("PATH", str(path.parent), prepend=os.pathsep)
        return calls

    return install


@pytest.fixture
def terminal(fake_sudo):
    if not shutil.which("tmux"):
        pytest.skip("needs tmux")
    with tempfile.TemporaryDirectory() as short_path:  # A socket's path has about 100 characters.
        terminal = Terminal(f"{short_path}/tmux")
        terminal.sudo_calls = fake_sudo("echo 'ANE Power: 2750 mW'")
        yield terminal
        terminal.tmux("kill-server")
