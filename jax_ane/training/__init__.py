"""The parts of `jax-ane train`: settings, data, the update, the memory check and the run folder."""
