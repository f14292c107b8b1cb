"""The ways to put a computation on the Neural Engine."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from jax_ane import _calls
from jax_ane._region import run_region
from jax_ane.compiler.function import Call, Function, Values, flatten, prune
from jax_ane.compiler.graph import UnsupportedError
from jax_ane.compiler.idioms import rewrite_idioms
from jax_ane.compiler.lowering import require_support
from jax_ane.compiler.partition import Dependence, Dependences, Dispatch, extract, mask_calls

F = TypeVar("F", bound=Callable[..., Any])
WeightGrads = Literal["cpu", "ane"]


def matmul(x: Any, w: Any) -> jax.Array:
    """`x @ w` on the Neural Engine, with dx there too and dW on the CPU in float32.

    Args:
      x: [..., K] activations, rounded to float16 on entry.
      w: [K, N] weights, likewise rounded.

    Returns:
      [..., N], rounded to float16, with the shape and dtype that `jnp.matmul` gives.
    """
    x, w = jnp.asarray(x), jnp.asarray(w)
    dtype = jnp.result_type(x, w)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"matmul: the Neural Engine multiplies real floating-point arrays, not {x.dtype} by {w.dtype}.")
    x, w = (a if jnp.issubdtype(a.dtype, jnp.floating) else a.astype(dtype) for a in (x, w))
    return _matmul(w, x)


def kernel(fn: F, weight_grads: WeightGrads = "cpu") -> F:
    """Fuses `fn(params, *inputs)` into one forward and one backward program for the Neural Engine.

    Every operation on the inputs is rounded to float16, scaled to stay in range. What depends only on weights,
    constants and integer inputs, such as masks and position tables, is computed by XLA and passed in.

    Args:
      fn: a pure function of pytrees. The arrays in its first argument, and those that it closes over, are its weights.
      weight_grads: "cpu" computes the weights' gradients in float32 with BLAS, "ane" on the device.

    Returns:
      A function with the same arguments and results, for use under `jit`, `grad` and `vmap`. Calling it raises
      NotImplementedError, with source lines, if the engine cannot run some operation of `fn`.
    """
    return _transform(fn, weight_grads, _fuse_whole)


Steps = tuple[Function, list[Call | Dispatch]]


@functools.lru_cache(maxsize=512)
def _fuse_whole(function: Function, inputs: tuple[Dependence, ...], name: str, weight_grads: str) -> Steps:
    function = rewrite_idioms(function)
    if not any(x.on_inputs for x in inputs):
        inputs = tuple(Dependence(False, True, x.is_float) for x in function.inputs)  # Something has to move.
    dependences, masks = Dependences(function, inputs), mask_calls(function)
    fused = {call: None for call in function.calls if dependences.is_activation(call) and call not in masks}
    if not fused or any(0 in x.shape for x in function.inputs):
        return function, list(function.calls)
    try:
        require_support(fused)
    except UnsupportedError as error:
        raise _calls.unsupported(name, error) from None
    outside = [call for call in function.calls if call not in fused]
    return function, prune(
        [*outside, extract(function, list(fused), dependences, name, weight_grads)], function.outputs
    )


def _transform(fn: F, weight_grads: str, place: Callable[..., Steps]) -> F:
    if not callable(fn):
        raise TypeError(f"Expected a function of (params, *inputs), not {type(fn).__name__}.")
    if weight_grads not in ("cpu", "ane"):
        raise ValueError(f'weight_grads must be "cpu" or "ane", not {weight_grads!r}.')
    named = fn.func if isinstance(fn, functools.partial) else fn
    name = ascii(getattr(named, "__name__", type(named).__name__))[1:-1]

    @functools.wraps(fn, updated=())
    def placed(params: Any, /, *args: Any, **kwargs: Any) -> Any:
        function, arrays, dependences, rebuild = _trace(fn, params, args, kwargs)
        function, steps = place(function, dependences, name, weight_grads)
        return rebuild(_run(function, steps, arrays))

    return cast(F, placed)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.number | np.bool_)


def _separate(tree: Any, is_dynamic: Callable[[int, Any], bool]) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """Returns a pytree's dynamic leaves, and a function that rebuilds it around others."""
    leaves, structure = jax.tree.flatten(tree)
    dynamic = [is_dynamic(i, leaf) for i, leaf in enumerate(leaves)]

    def rebuild(arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        return jax.tree.unflatten(structure, [next(remaining) if d else leaf for leaf, d in zip(leaves, dynamic)])

    return [leaf for leaf, d in zip(leaves, dynamic) if d], rebuild


def _trace(fn: Callable[..., Any], params: Any, args: tuple, kwargs: dict) -> tuple[Function, list, tuple, Callable]:
    """Returns the function, its arguments, what each of them is, and how to rebuild its result.

    Leaves that are no arrays are static, except Python floats among the inputs, which would compile once per value.
    """
    weights = jax.tree.leaves(params)
    is_dynamic = lambda i, leaf: _is_array(leaf) or (i >= len(weights) and isinstance(leaf, float))
    arrays, rebuild_arguments = _separate((params, args, kwargs), is_dynamic)
    rebuilders = []

    def flat(*arrays: Any) -> list[Any]:
        params, args, kwargs = rebuild_arguments(arrays)
        results, rebuild = _separate(fn(params, *args, **kwargs), lambda _, leaf: _is_array(leaf))
        rebuilders.append(rebuild)
        return results

    function, captured = flatten(jax.make_jaxpr(flat)(*arrays))
    inputs = range(sum(map(_is_array, weights)), len(arrays))
    dependences = tuple(
        Dependence(i not in inputs, i in inputs, i in inputs and x.is_float) for i, x in enumerate(function.inputs)
    )
    return function, arrays + captured, dependences, rebuilders[0]


def _run(function: Function, steps: Sequence[Call | Dispatch], arrays: Sequence[Any]) -> list[Any]:
    values = Values(zip(function.inputs, arrays))
    for step in steps:
        if isinstance(step, Dispatch):
            values.update(zip(step.results, run_region(step.region, [values[x] for x in step.operands])))
        else:
            values.run(step)
    return [jnp.asarray(values[y]) for y in function.outputs]


def _product(w: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.matmul(x, w)


_product.__name__ = "matmul"
_matmul = kernel(_product)
