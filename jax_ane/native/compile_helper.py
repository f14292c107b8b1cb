"""Compiles one program into the system's cache, for a process that may compile no more (cc/proof/helper.h).

It runs as a script and loads only the extension: importing the package would import JAX, which takes seconds.
"""

import importlib.util
import os
import sys


def main(extension: str, system_root: str, route: str, mil_bytes: str) -> int:
    spec = importlib.util.spec_from_file_location("_native", extension)
    assert spec and spec.loader
    native = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(native)
    mil = sys.stdin.buffer.read(int(mil_bytes))
    status: int = native.compile_for_parent(os.fsencode(system_root), route, mil, sys.stdin.buffer.read())
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
