"""Connects the native runtime to XLA and to the environment, and reports on it.

cc/bridge/environment.cc reads the same variables for a process without Python.
"""

import atexit
import contextlib
import dataclasses
import importlib.util
import os
import re
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

import jax
import jaxlib

from jax_ane import _native
from jax_ane.tables import Report, Table

_MAX_BACKOFF_SECONDS = 3600

_lock = threading.Lock()
_registered = False


def _check_jaxlib(installed: str, built_with: str) -> None:
    """A handler built with newer headers than jaxlib's own would stop JAX's whole CPU backend from starting."""
    release = lambda version: [int(number) for number in re.findall(r"\d+", version)[:3]]
    if release(installed) < release(built_with):
        raise ImportError(
            f"This jax_ane needs jaxlib {built_with} or later, but jaxlib {installed} is installed. "
            f"Run: pip install 'jax>={built_with}'"
        )


_check_jaxlib(jaxlib.__version__, _native.jaxlib_version)


@dataclasses.dataclass(frozen=True)
class Device:
    """What runs the kernels.

    Attributes:
      name: "ane" or "emulator".
      chip: The chip that the device is or imitates: "m1" to "m5", or "portable".
      description: One line for people.
    """

    name: str
    chip: str
    description: str


@dataclasses.dataclass(frozen=True)
class Stats(Report):
    """Running totals for this process. Subtract two to see what happened in between.

    Attributes:
      compiles: Programs compiled and loaded on the device.
      dispatches: Evaluations on the device, retries included.
      probes: Trial runs by which new programs proved themselves. They are not among the dispatches.
      retries: Passes repeated at another scale because values had left float16's range.
      recomputes: Backward calls that ran their forward pass again because its taps were gone.
      weight_bytes_staged: Bytes of weights written to surfaces, padding included.
      weight_bytes_baked: Bytes of the blob files of programs with baked weights.
      activation_bytes_moved: Bytes of all else written to or read from surfaces, padding included.
      weight_grad_calls: dW products on the CPU.
      device_seconds: Time in evaluations on the device.
      staging_seconds: Time spent measuring, converting and copying to and from surfaces.
      weight_grad_seconds: Time in dW products, which may overlap the other two.
      busy_seconds: Time in which at least one of those three was under way.
      fallbacks: Calls that ran on the CPU because the device could not run them.
      nonfinite_calls: Calls that ran on the CPU in float32 because they received NaN or infinity.
      live_surfaces: Surfaces that exist now, the pool's idle ones included.
    """

    compiles: int
    dispatches: int
    probes: int
    retries: int
    recomputes: int
    weight_bytes_staged: int
    weight_bytes_baked: int
    activation_bytes_moved: int
    weight_grad_calls: int
    device_seconds: float
    staging_seconds: float
    weight_grad_seconds: float
    busy_seconds: float
    fallbacks: int
    nonfinite_calls: int
    live_surfaces: int

    def _tables(self) -> list[Table]:
        return [Table("jax_ane totals", (), list(dataclasses.asdict(self).items()))]

    def __sub__(self, other: "Stats") -> "Stats":
        return Stats(*(a - b for a, b in zip(dataclasses.astuple(self), dataclasses.astuple(other))))


def _setting(variable: str, choices: Sequence[str], default: str) -> str:
    value = os.environ.get(variable) or default
    if value not in choices:
        raise ValueError(f"{variable} must be one of {', '.join(choices)}; got {value!r}.")
    return value


def system_root() -> str:
    """The prefix of Apple's libraries, which is empty on a Mac."""
    root = os.environ.get("JAX_ANE_SYSTEM_ROOT", "")
    if root and not os.path.isdir(root):
        raise ValueError(f"JAX_ANE_SYSTEM_ROOT must be a directory, or unset; got {root!r}.")
    return root and os.path.abspath(root)


def openblas_path() -> str:
    """Finds OpenBLAS without importing its package, which would load it and start its threads."""
    if sys.platform == "darwin":
        return ""
    spec = importlib.util.find_spec("scipy_openblas32")
    libraries = sorted(Path(spec.origin).parent.glob("lib/libscipy_openblas*.so")) if spec and spec.origin else []
    if not libraries:
        raise ImportError("jax_ane needs OpenBLAS on this system: pip install scipy-openblas32")
    return str(libraries[0])


def _cache_dir() -> str:
    if folder := os.environ.get("JAX_ANE_CACHE_DIR"):
        return os.path.abspath(os.path.expanduser(folder))
    usual = "~/Library/Caches" if sys.platform == "darwin" else os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return os.path.abspath(os.path.join(os.path.expanduser(usual), "jax_ane"))


def backoff_seconds() -> float:
    """The pause after a failed compile."""
    value = os.environ.get("JAX_ANE_BACKOFF_SECONDS") or "15"
    with contextlib.suppress(ValueError):
        if 0 <= float(value) <= _MAX_BACKOFF_SECONDS:
            return float(value)
    raise ValueError(f"JAX_ANE_BACKOFF_SECONDS must be a number from 0 to {_MAX_BACKOFF_SECONDS}; got {value!r}.")


def _compile_helper() -> list[str]:
    if not sys.executable:  # An application that embeds Python may have no interpreter to start.
        return []
    script = str(Path(__file__).with_name("compile_helper.py"))
    return [sys.executable, "-I", "-S", script, _native.__file__, system_root()]


def needs_restart(error: BaseException) -> bool:
    """Whether the system allows this process no more compiles, so that only a new one can go on."""
    return _native.RESTART_ADVICE in str(error)


def register() -> None:
    """Reads the environment and registers the custom calls, once. Opens no device and starts no thread."""
    global _registered
    with _lock:
        if _registered:
            return
        _setting("JAX_ANE_ROUTE", ["auto", "in-memory", "e5rt"], "auto")  # The driver reads it.
        _native.configure(
            device=_native.DeviceChoice[_setting("JAX_ANE_DEVICE", list(_native.DeviceChoice.__members__), "auto")],
            chip=_setting("JAX_ANE_CHIP", _native.chip_names(), "portable"),
            system_root=os.fsencode(system_root()),
            openblas_path=os.fsencode(openblas_path()),
            cache_dir=os.fsencode(_cache_dir()),
            backoff_seconds=backoff_seconds(),
            compile_helper=[os.fsencode(word) for word in _compile_helper()],
        )
        for name, handler in _native.handlers().items():
            jax.ffi.register_ffi_target(name, handler, platform="cpu")
        # Exit functions run in reverse, so this one runs before JAX's own takes XLA apart.
        atexit.register(_native.drain)
        _registered = True


def device() -> Device:
    """Opens the device that JAX_ANE_DEVICE asks for, if it is not open yet, and describes it.

    Raises:
      ValueError: An environment variable has a bad value.
      RuntimeError: The device cannot be opened.
    """
    register()
    return Device(*_native.open_device())


def stats() -> Stats:
    """Returns the running totals. JAX computes asynchronously, so wait for results before reading them."""
    return Stats(**_native.stats())
