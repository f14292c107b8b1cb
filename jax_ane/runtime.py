"""Runs MIL that you wrote yourself, on the device that JAX_ANE_DEVICE names. docs/bridge.md is the manual.

    with runtime.compile(text, weights) as program:
        y = program.evaluate({"x": runtime.Surface.from_array(x)})["y"].numpy()

Mistakes raise ValueError or TypeError, and a device's failures RuntimeError. No JAX backend is started.
"""

from jax_ane.native.programs import Program, Surface, TensorType, compile, include_dir, library_path, pack_weights

__all__ = ["Program", "Surface", "TensorType", "compile", "include_dir", "library_path", "pack_weights"]
