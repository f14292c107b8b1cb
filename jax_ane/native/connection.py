"""Connects the native runtime to XLA, and opens the device."""

import atexit
import dataclasses
import os
import re
import threading

import jax
import jaxlib

from jax_ane import _native
from jax_ane.native import settings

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
      chip: The chip that the device is or imitates: "m1" to "m6", or "portable".
      description: One line for people.
    """

    name: str
    chip: str
    description: str


def needs_restart(error: BaseException) -> bool:
    """Whether the system allows this process no more compiles, so that only a new one can go on."""
    return _native.RESTART_ADVICE in str(error)


def register() -> None:
    """Reads the environment and registers the custom calls, once. Opens no device and starts no thread."""
    global _registered
    with _lock:
        if _registered:
            return
        _native.configure(
            _native.read_options(),
            openblas_path=os.fsencode(settings.openblas_path()),
            compile_helper=[os.fsencode(word) for word in settings.compile_helper()],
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
