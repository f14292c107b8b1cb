"""Flax NNX modules update their state in place. A trace sees copies of them, so the updates must be carried back."""

import sys
from typing import Any

import jax


def variables(tree: Any) -> dict[str, Any]:
    """The NNX variables in a pytree, by path."""
    nnx = sys.modules.get("flax.nnx")  # Nobody can hold a variable without having imported it.
    if nnx is None:
        return {}
    is_variable = lambda node: isinstance(node, nnx.Variable)
    nodes = jax.tree.leaves_with_path(tree, is_leaf=is_variable)
    return {jax.tree_util.keystr(path): node for path, node in nodes if is_variable(node)}


class Watch:
    """Remembers the variables among a function's arguments, to find those that it updates."""

    def __init__(self, arguments: Any) -> None:
        self._arguments = arguments
        self._before = {path: (variable, jax.tree.leaves(variable)) for path, variable in variables(arguments).items()}

    def updates(self) -> dict[str, Any]:
        """The new values, by path."""
        after, updates = variables(self._arguments) if self._before else {}, {}
        for path in sorted(after.keys() | self._before.keys()):
            variable, leaves = self._before.get(path, (None, []))
            if after.get(path) is not variable:
                raise _refusal(path, "adds, removes or replaces")
            if list(map(id, jax.tree.leaves(variable))) != list(map(id, leaves)):
                updates[path] = after[path].get_raw_value()
        return updates


def write_back(arguments: Any, updates: dict[str, Any]) -> None:
    if not updates:
        return
    found = variables(arguments)
    for path in updates:
        # The trace had a copy for each path, and the others did not see the update.
        if sum(other is found[path] for other in found.values()) > 1:
            raise _refusal(path, "updates, in one of several places that share it,")
    for path, value in updates.items():
        found[path].set_raw_value(value)


def _refusal(path: str, deed: str) -> ValueError:
    return ValueError(
        f"The function {deed} the Flax NNX variable {path}, and jax_ane cannot carry that back to the module. "
        "Pass the state from nnx.split, use nnx.merge inside the function, and return the new state."
    )
