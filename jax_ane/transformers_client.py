"""Calls Hugging Face's transformers in helper processes. The functions are those of `transformers_server`.

In this process, transformers would spend seconds on importing PyTorch wherever that is installed, and hiding PyTorch
would break the user's own use of it. A helper can also be stopped when a chat template runs away. Each calling thread
takes a helper to itself, so threads run in parallel.
"""

import atexit
import collections
import contextlib
import json
import math
import os
import select
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

_POLL_SECONDS = 0.02
_MOST_IDLE_BYTES = 256 << 20  # A helper that has grown beyond this, as from reading a large tokenizer, is not kept.


class Failed(ValueError):
    """The function has raised an error, whose message this has."""


class TooMuchMemory(MemoryError):
    """The helper has grown beyond the call's limit, and was stopped."""


class _Helper:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("transformers_server.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is not for it. It ends when its input does.
        )

    def size_bytes(self) -> int:
        try:
            return psutil.Process(self._process.pid).memory_info().rss
        except psutil.NoSuchProcess:
            return 0

    def ask(self, request: str, most_bytes: float) -> dict[str, Any]:
        process = self._process
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(request.encode() + b"\n")
            process.stdin.flush()
        # macOS enforces no limit on a process's memory, so we watch it.
        while not select.select([process.stdout], [], [], _POLL_SECONDS)[0]:
            if self.size_bytes() > most_bytes:
                raise TooMuchMemory
        if line := process.stdout.readline():
            return json.loads(line)
        if process.wait() == -signal.SIGPROF:
            raise TimeoutError
        raise RuntimeError(
            f"The process that runs transformers has ended with status {process.returncode}. "
            "Check that `import transformers` works."
        )

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._process:
            self._process.kill()


_idle: collections.deque[_Helper] = collections.deque()


def prepare() -> None:
    """Starts a helper ahead of its first use, unless there is one. It takes a second to import transformers."""
    if not _idle:
        _idle.append(_Helper())


def release(keep: int = 0) -> None:
    """Ends all idle helpers but `keep`."""
    with contextlib.suppress(IndexError):  # Another thread has taken the last one.
        while len(_idle) > keep:
            _idle.pop().close()


atexit.register(release)
os.register_at_fork(after_in_child=_idle.clear)  # Two processes that shared a helper would get each other's answers.


def as_json(value: Any) -> str:
    """Mappings of any type become objects, and whatever else JSON lacks becomes text."""
    return json.dumps(value, default=lambda x: dict(x) if isinstance(x, Mapping) else str(x))


def call(function: str, most_bytes: float = math.inf, **arguments: Any) -> Any:
    """Returns what the server's `function` does.

    Raises:
      Failed: The function has raised an error.
      TooMuchMemory: The helper has grown beyond `most_bytes`.
      MemoryError, TimeoutError: The function has passed a limit of its own.
    """
    request = as_json([function, arguments])
    try:
        helper = _idle.pop()
    except IndexError:
        helper = _Helper()
    try:
        answer = helper.ask(request, most_bytes)
    except BaseException:
        helper.close()
        raise
    if helper.size_bytes() > _MOST_IDLE_BYTES:
        helper.close()
    else:
        _idle.append(helper)
    if "too_large" in answer:
        raise MemoryError
    if "error" in answer:
        raise Failed(answer["error"])
    return answer["result"]
