"""JAX training on Apple's Neural Engine."""
