"""The Neural Engine's power, from Apple's `powermetrics`, which only root may run."""

import platform
import re
import subprocess
import time
from collections.abc import Iterator

# -n makes sudo fail where it would ask for a password. One sample a call leaves no process of root's behind.
_COMMAND = "sudo -n /usr/bin/powermetrics --samplers cpu_power,gpu_power,ane_power -i 1000 -n 1".split()  # noqa: SIM905
_POWER = re.compile(rb"^ANE Power: *(\d+) mW", re.MULTILINE)
_PAUSE_SECONDS = 2


def readings() -> Iterator[str]:
    """Yields a reading every few seconds on a Mac. A failure is the last, since the system logs every refusal."""
    while platform.system() == "Darwin":
        try:
            done = subprocess.run(_COMMAND, stdin=subprocess.DEVNULL, capture_output=True)
        except OSError:
            yield "unavailable"
            return
        if not (match := _POWER.search(done.stdout)):
            yield "needs sudo -v" if done.stderr.startswith(b"sudo:") else "unavailable"
            return
        yield f"{int(match[1]) / 1e3:.2f} W"
        time.sleep(_PAUSE_SECONDS)
