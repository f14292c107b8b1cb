"""The ways to put work on the device, as JAX primitives and their rules."""
