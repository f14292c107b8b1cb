"""`rule`, with which a program teaches the compiler a primitive of its own. docs/architecture.md has an example."""

from jax_ane.compiler.ops.rules import rule

__all__ = ["rule"]
