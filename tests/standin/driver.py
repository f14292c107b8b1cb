"""Drives a device directly, without JAX. For scripts that `Mac.run` starts; objects are freed with their last name."""

import ctypes
import functools
import os
import weakref

import numpy as np

from .build import DRIVER


class DeviceError(Exception):
    """Its text starts with the step that failed, and the kind of failure."""


@functools.cache
def _library():
    return ctypes.CDLL(os.path.join(os.environ["JAX_ANE_SYSTEM_ROOT"], DRIVER))


def _call(name, *arguments):
    function = _library()[name]
    function.restype = ctypes.c_char_p
    if failure := function(*(ctypes.c_size_t(a) if isinstance(a, int) else a for a in arguments)):
        raise DeviceError(failure.decode())


class _Handle:
    def __init__(self, create, delete, *arguments):
        self._as_parameter_ = ctypes.c_void_p()
        _call(create, ctypes.byref(self._as_parameter_), *arguments)
        weakref.finalize(self, _library()[delete], self._as_parameter_)


class Surface(_Handle):
    """Holds a float16 tensor with padded rows."""

    def __init__(self, device, shape):
        self.columns = shape[-1]
        self.padded = np.zeros((*shape[:-1], -(-self.columns // 32) * 32), np.float16)
        super().__init__("new_surface", "delete_surface", device, self.padded.nbytes)

    def write(self, values):
        self.padded[..., : self.columns] = values
        _call("write_surface", self, self.padded.ctypes, self.padded.nbytes)
        return self

    def read(self):
        _call("read_surface", self, self.padded.ctypes, self.padded.nbytes)
        return self.padded[..., : self.columns].copy()


class Program(_Handle):
    def __init__(self, device, mil, blobs=b"", route=0):
        super().__init__("load_program", "delete_program", device, mil.encode(), blobs, len(blobs), route)
        self.device = device

    def evaluate(self, inputs, outputs):
        surfaces = (ctypes.c_void_p * (len(inputs) + len(outputs)))(*(s._as_parameter_ for s in (*inputs, *outputs)))
        _call("evaluate", self, surfaces, len(inputs), len(outputs))

    def __call__(self, arrays, output_shapes):
        outputs = [Surface(self.device, shape) for shape in output_shapes]
        self.evaluate([Surface(self.device, array.shape).write(array) for array in arrays], outputs)
        return [output.read() for output in outputs]


def open_apple():
    return _Handle("open_apple", "delete_device", os.fsencode(os.environ["JAX_ANE_SYSTEM_ROOT"]))


def open_emulator(chip):
    return _Handle("open_emulator", "delete_device", chip.encode(), os.fsencode(os.environ["STANDIN_OPENBLAS"]))
