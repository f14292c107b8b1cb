"""A process's peak resident memory. It imports nothing heavy, which would add to that."""

import resource
import sys


def peak_gb(usage: resource.struct_rusage | None = None) -> float:
    """Of this process, or of the one that had this `usage`."""
    usage = usage or resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
