"""`jax-ane dashboard`: `history` reads a run's folder, `figures` words it, `screen` draws it. None imports JAX."""
