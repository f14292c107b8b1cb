"""Differentiates a region with JAX, and splits off the weight gradients, which the host computes from taps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp

from jax_ane.compiler.frontend import quotients
from jax_ane.compiler.frontend.function import LAYOUT, Expr, Function, Values, prune, trace
from jax_ane.compiler.ir.graph import UnsupportedError


@dataclass(frozen=True)
class Region:
    """A function that is to run on the device, with its rules for differentiation still in it."""

    name: str
    function: Function
    is_weight: tuple[bool, ...]
    weight_grads: str


@dataclass(frozen=True)
class Kernel:
    """What the device computes, forward and backward, as one function.

    Its inputs are the region's and then the cotangents. Its outputs are the region's and then the backward results.
    """

    name: str
    function: Function
    is_weight: tuple[bool, ...]
    num_outputs: int
    is_tap: tuple[bool, ...] = ()  # For each backward result: whether it stays in float16, with a factor.

    def forward_only(self) -> Kernel:
        inputs, outputs = self.function.inputs[: len(self.is_weight)], self.function.outputs[: self.num_outputs]
        return replace(self, function=Function(inputs, self.function.calls, outputs), is_tap=())


@lru_cache(maxsize=512)
def map_function(function: Function, mapped: tuple[bool, ...], size: int) -> Function:
    """`vmap` over a new first axis of the mapped inputs and of all the outputs."""
    avals = [x.update(shape=(size, *x.shape)) if m else x for x, m in zip(function.avals, mapped)]
    batched = jax.vmap(lambda *args: function(*args), tuple(0 if m else None for m in mapped), axis_size=size)
    return trace(batched, avals)[0]


@lru_cache(maxsize=512)
def primal(region: Region) -> Kernel:
    function = _trace_whole(lambda *args: region.function(*args), region.function.avals)
    return Kernel(region.name, function, region.is_weight, len(function.outputs))


@lru_cache(maxsize=512)
def differentiate(region: Region, perturbed: tuple[bool, ...]) -> tuple[Kernel, HostGradients]:
    """Cotangents belong to the region's floating outputs, and gradients to its perturbed inputs."""
    forward, count = region.function, len(perturbed)

    def both_passes(*args: Any) -> list[Any]:
        pull_back, outputs = forward.vjp(args[:count], perturbed, quotients.bind)
        return [*outputs, *pull_back(list(args[count:]))]

    joint = _trace_whole(both_passes, forward.avals + [y.aval for y in forward.outputs if y.is_float])
    outputs, gradients = joint.outputs[: len(forward.outputs)], joint.outputs[len(forward.outputs) :]
    on_host = [w and region.weight_grads == "cpu" for w, p in zip(region.is_weight, perturbed) if p]
    host = HostGradients(joint, outputs, gradients, on_host)
    function = Function(joint.inputs, joint.calls, outputs + list(host.results))
    return Kernel(region.name, function, region.is_weight, len(outputs), tuple(host.results.values())), host


def _trace_whole(fn: Callable[..., Sequence[Any]], avals: Sequence[Any]) -> Function:
    """Traces with everything inlined, and turns each transposed product into the product the other way round."""
    function, captured = trace(fn, avals, kept=())
    if captured:
        raise UnsupportedError("\n  a custom derivative rule closes over arrays; pass them to it as arguments")
    for call in function.calls:
        product = call.operands[0].call if call.op == "transpose" else None
        if product and product.op == "dot_general" and len(function.users[product.results[0]]) == 1:
            summed, batch = product.params["dimension_numbers"]
            first, split = len(batch[0]), len(product.operands[0].shape) - len(summed[0])
            swapped = (*range(first), *range(split, len(call.results[0].shape)), *range(first, split))
            if tuple(call.params["permutation"]) == swapped:
                call.primitive, call.operands, call.eqn = product.primitive, product.operands[::-1], product.eqn
                call.params = product.params | {"dimension_numbers": (summed[::-1], batch[::-1])}
    return Function(function.inputs, function.calls, function.outputs)


class HostGradients:
    """The end of the backward pass that the host computes in float32: the products and sums over the tokens.

    Attributes:
      results: what it needs from the device, and whether each is a tap rather than a finished gradient.
    """

    def __init__(self, joint: Function, outputs: list[Expr], gradients: list[Expr], on_host: list[bool]) -> None:
        self._inputs, self._gradients = joint.inputs, gradients
        wanted = outputs + [x for x, hosted in zip(gradients, on_host) if not hosted]
        self._on_device = set(prune(joint.calls, wanted))
        self.results: dict[Expr, bool] = {}
        for x, hosted in zip(gradients, on_host):
            self._claim(x, _WEIGHT_GRADIENT if hosted else frozenset())
        self.results.update({x: False for x in gradients if x in self.results})

    def _claim(self, x: Expr, allowed: frozenset[str]) -> None:
        if _is_at_hand(x):
            return
        if x.op not in allowed or x.call in self._on_device:
            self.results[x] = True
            return
        for operand in x.operands:
            self._claim(operand, _BEHIND.get(x.op or "", allowed))

    def __call__(self, inputs: Sequence[Any], results: Sequence[tuple[Any, Any]], product: Callable) -> list[Any]:
        """Takes each result with its factor. `product(a, b, factor, dimension_numbers)` computes a dW."""
        known = dict(zip(self._inputs, ((x, None) for x in inputs))) | dict(zip(self.results, results))

        def stored(x: Expr) -> tuple[Any, Any]:
            if x not in known:
                known[x] = compute(x), None
            return known[x]

        def real(x: Expr) -> Any:
            array, factor = stored(x)
            return array.astype(jnp.float32) if factor is None else array.astype(jnp.float32) * factor

        def compute(x: Expr) -> Any:
            if x.call is None:
                return jnp.asarray(Values()[x])
            if x.op == "convert_element_type":
                return real(x.operands[0])
            if x.op != "dot_general":
                return x.call.bind(*map(real, x.operands))[0]
            (a, f), (b, g) = map(stored, x.operands)
            factor = jnp.float32(1) if f is None else f
            return product(a, b, factor if g is None else factor * g, x.params["dimension_numbers"])

        return [(stored(x)[0] if stored(x)[1] is None else real(x)).astype(x.aval.dtype) for x in self._gradients]


# What the host may take over on the way back from a weight's gradient, and from there on behind each of these.
_WEIGHT_GRADIENT = LAYOUT | {"add_any", "dot_general", "neg", "reduce_sum"}
_BEHIND = {"dot_general": frozenset[str](), "mul": frozenset[str](), "reduce_sum": LAYOUT | {"mul", "reduce_sum"}}


def _is_at_hand(x: Expr) -> bool:
    """Whether the host has these elements already."""
    return x.call is None or (x.op in LAYOUT and _is_at_hand(x.operands[0]))
