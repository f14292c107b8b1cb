"""Traces users' functions, whose arguments and results are pytrees with leaves of any kind."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ane.compiler.frontend.function import DERIVATIVE_RULES, RULE_CALLS, Function, flatten
from jax_ane.compiler.frontend.partition import Dependence


class Traced(NamedTuple):
    function: Function
    arrays: list[Any]  # The function's arguments: the dynamic leaves, and then what it closes over.
    dependences: tuple[Dependence, ...]
    rebuild: Callable[[Sequence[Any]], Any]  # From the function's outputs to the user's result.
    num_captured: int


def trace_call(fn: Callable[..., Any], args: tuple, kwargs: dict, keep_checkpoints: bool = True) -> Traced:
    """The first argument holds the weights.

    Leaves that are no arrays are static, except Python floats in the other arguments, which would compile once a value.
    """
    first = jax.tree.leaves(args[:1])
    arrays, rebuild_arguments = _separate(
        (args, kwargs), lambda i, leaf: is_array(leaf) or (i >= len(first) and isinstance(leaf, float))
    )
    rebuilders = []

    def flat(*arrays: Any) -> list[Any]:
        args, kwargs = rebuild_arguments(arrays)
        results, rebuild = _separate(fn(*args, **kwargs), lambda _, leaf: is_array(leaf))
        rebuilders.append(rebuild)
        return results

    function, captured = flatten(jax.make_jaxpr(flat)(*arrays), RULE_CALLS if keep_checkpoints else DERIVATIVE_RULES)
    count, total = sum(map(is_array, first)), len(function.inputs)
    # A function of its weights alone must have closed over its data, or else have it among them.
    inputs = range(count, len(arrays)) or range(count, total) or range(total)
    dependences = tuple(
        Dependence(i not in inputs, i in inputs, i in inputs and x.is_float) for i, x in enumerate(function.inputs)
    )
    rebuild = lambda outputs: rebuilders[0](list(map(jnp.asarray, outputs)))
    return Traced(function, arrays + captured, dependences, rebuild, len(captured))


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.number | np.bool_)


def _separate(tree: Any, is_dynamic: Callable[[int, Any], bool]) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """Returns a pytree's dynamic leaves, and a function that rebuilds it around others."""
    leaves, structure = jax.tree.flatten(tree)
    dynamic = [is_dynamic(i, leaf) for i, leaf in enumerate(leaves)]

    def rebuild(arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        return jax.tree.unflatten(structure, [next(remaining) if d else leaf for leaf, d in zip(leaves, dynamic)])

    return [leaf for leaf, d in zip(leaves, dynamic) if d], rebuild
