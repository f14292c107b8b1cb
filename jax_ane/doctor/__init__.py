"""What `jax-ane doctor` finds out about this machine."""
