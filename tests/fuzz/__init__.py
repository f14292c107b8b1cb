"""A differential fuzzer of whole functions through `offload` and `kernel`. See docs/development.md."""
