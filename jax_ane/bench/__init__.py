"""Benchmarks, behind `jax-ane bench`."""
