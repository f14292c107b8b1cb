"""Differentiates a region with JAX, and leaves the ends of the weights' gradients to the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, compress
from typing import Any

from jax_ane.compiler.autodiff import quotients
from jax_ane.compiler.autodiff.find_attention import fuse_attention
from jax_ane.compiler.autodiff.host_gradients import HostGradients
from jax_ane.compiler.ir.graph import UnsupportedError
from jax_ane.compiler.jaxpr.adapters import adapters
from jax_ane.compiler.jaxpr.flatten import trace
from jax_ane.compiler.jaxpr.function import Expr, Function, remember
from jax_ane.compiler.jaxpr.rules import EXACT, apply_rules
from jax_ane.compiler.preferences import DEFAULTS, Preferences
from jax_ane.compiler.rewrite import Rules, op, variable

_TRANSPOSES = Rules(EXACT)
_ENGINE_SHARES: dict[Any, Any] = {"cpu": 0, "auto": 0, "ane": 1}  # Of dW, for the named values of `weight_grads`.


@dataclass(frozen=True)
class Region:
    """A function that is to run on the device, with its rules for differentiation still in it."""

    name: str
    function: Function
    is_weight: tuple[bool, ...]
    weight_grads: str | float  # "cpu", "ane", or the engine's share of the FLOP. balance.py turns "auto" into a share.
    is_optional: bool = False  # Whether XLA runs it if its derivative or its `vmap` does not compile.
    preferences: Preferences = DEFAULTS
    changing_lengths: frozenset[int] = frozenset()  # The sizes to pad before it runs. See transforms/lengths.py.
    is_returned: bool = False  # Whether its results go on to be the function's. See cc/runtime/checks/lines.h.
    carried: frozenset[int] = frozenset()  # Inputs to differentiate even at a zero tangent. See `mark_carried`.


@dataclass(frozen=True)
class Kernel:
    """What the device computes, forward and backward, as one function.

    Its inputs are the region's and then the cotangents. Its outputs are the region's and then the backward results.
    """

    name: str
    function: Function
    is_weight: tuple[bool, ...]
    num_outputs: int
    is_dw_operand: tuple[bool, ...] = ()  # For each backward result. See host_gradients.py.
    preferences: Preferences = DEFAULTS
    is_returned: bool = False

    def forward_only(self) -> Kernel:
        inputs, outputs = self.function.inputs[: len(self.is_weight)], self.function.outputs[: self.num_outputs]
        return replace(self, function=Function(inputs, self.function.calls, outputs), is_dw_operand=())


@remember
def primal(region: Region) -> Kernel:
    """The kernel of a region that is not differentiated."""
    function = _trace_whole(lambda *args: fuse_attention(region.function)(*args), region.function.avals)
    return Kernel(
        region.name, function, region.is_weight, len(function.outputs), (), region.preferences, region.is_returned
    )


@remember
def differentiate(region: Region, perturbed: tuple[bool, ...]) -> tuple[Kernel, HostGradients]:
    """Returns the kernel of both passes, and the host's steps from its results to the `perturbed` inputs' gradients."""
    forward, count = fuse_attention(region.function), len(perturbed)

    def both_passes(*args: Any) -> list[Any]:
        pull_back, outputs = forward.vjp(args[:count], perturbed, quotients.bind)
        return [*outputs, *pull_back(list(args[count:]))]

    joint = _trace_whole(both_passes, forward.avals + [y.aval for y in forward.outputs if y.is_float])
    outputs, gradients = joint.outputs[: len(forward.outputs)], joint.outputs[len(forward.outputs) :]
    share = _ENGINE_SHARES.get(region.weight_grads, region.weight_grads)
    # An adapter's gradient is far smaller than the two arrays that the host would need for it, so the device makes it,
    # unless the engine's share is given as the number 0.
    low_rank = {x for adapter in adapters(forward) for x in adapter.matrices} if region.weight_grads != 0 else set()
    for_host = (is_weight and x not in low_rank for x, is_weight in zip(forward.inputs, region.is_weight))
    on_host = [is_weight and share != 1 for is_weight in compress(for_host, perturbed)]
    host = HostGradients(joint, outputs, gradients, on_host)
    if 0 < share < 1:
        moved = _nearest_to_share([x.flop for x in host.products], share)
        host = HostGradients(joint, outputs, gradients, [x and i not in moved for i, x in enumerate(on_host)])
    function = Function(joint.inputs, joint.calls, outputs + list(host.results))
    is_dw_operand = tuple(host.results.values())
    kernel = Kernel(
        region.name, function, region.is_weight, len(outputs), is_dw_operand, region.preferences, region.is_returned
    )
    return kernel, host


def _nearest_to_share(sizes: list[int], share: float) -> list[int]:
    """The indices of the largest sizes, as many as bring their sum nearest to that share of all."""
    order = sorted(range(len(sizes)), key=lambda i: -sizes[i])
    misses = [abs(part - share * sum(sizes)) for part in accumulate((sizes[i] for i in order), initial=0)]
    return order[: misses.index(min(misses))]


def _trace_whole(fn: Callable[..., Sequence[Any]], avals: Sequence[Any]) -> Function:
    """Traces with everything inlined, derivative rules too."""
    function, captured = trace(fn, avals, kept=())
    if captured:
        raise UnsupportedError("\n  a custom derivative rule closes over arrays; pass them to it as arguments")
    return apply_rules(function, _TRANSPOSES, users=function.users)


@_TRANSPOSES.add(op.transpose(op.dot_general(variable("a"), variable("b")).named("product")))
def _transposed_product(root: Expr, product: Expr, a: Expr, b: Expr, users: dict) -> Expr | None:
    """`(a @ b).T` is `b.T @ a.T`. JAX writes a weight's gradient in the first way, which would cost a transpose."""
    summed, batch = product.params["dimension_numbers"]
    # The product's axes are the batch's, then those left of its first operand, and then those of its second.
    first_start, second_start = len(batch[0]), len(a.shape) - len(summed[0])
    axes = tuple(range(len(root.shape)))
    swapped = axes[:first_start] + axes[second_start:] + axes[first_start:second_start]
    if not product.call or len(users[product]) > 1 or tuple(root.params["permutation"]) != swapped:
        return None
    params = product.params | {"dimension_numbers": (summed[::-1], batch[::-1])}
    turned = product.call.with_operands([b, a], params=params)
    turned.results = [Expr(root.aval, turned)]
    return turned.results[0]
