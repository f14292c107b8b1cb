"""Decides what runs on the device: everything for `kernel`, and what pays for `offload`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from jax_ane.compiler import jax_internals
from jax_ane.compiler.autodiff.kernel import Region, primal
from jax_ane.compiler.build_graph import require_support
from jax_ane.compiler.idioms.recognize import rewrite_idioms
from jax_ane.compiler.idioms.recurrences import Loop, rewrite_loops
from jax_ane.compiler.jaxpr.bodies import as_function, has_products, has_rule, with_nested
from jax_ane.compiler.jaxpr.cost import product_flop, summed_length
from jax_ane.compiler.jaxpr.dependence import Dependence, Dependences, host_only_calls
from jax_ane.compiler.jaxpr.flatten import flatten
from jax_ane.compiler.jaxpr.function import Call, Function, prune
from jax_ane.compiler.jaxpr.lineage import MIN_SUMMED
from jax_ane.compiler.jaxpr.rounding import refuse_rounding_errors, rounding_at_the_ends
from jax_ane.compiler.jaxpr.traits import CONTROL_FLOW, PRODUCTS
from jax_ane.compiler.placement.choice import Choice
from jax_ane.compiler.placement.notices import why_it_fails
from jax_ane.compiler.placement.partition import Dispatch, Opened, Request, extract, stages
from jax_ane.compiler.placement.profit import Profit
from jax_ane.compiler.placement.tolerances import why_too_fine

_LARGE_FLOP = 1e6  # A product this large goes to the device even if neither operand is an activation.
_MANY_LAYERS = 8
_MIXING = PRODUCTS | {"ane_kernel", "ane_normalize", "ane_softmax", "argmax", "argmin"}


@dataclass
class Placement:
    """A function's steps in order, and what else running it needs.

    Attributes:
      reasons: why the calls on activations among the steps stay with XLA.
      bodies: for a loop, a branch or a checkpoint, the placements of its bodies.
      opened: for a call with a derivative rule and regions inside, how to run it.
      captured: the arrays that a body closes over, which are its function's last inputs.
    """

    function: Function
    steps: list[Call | Dispatch]
    reasons: dict[Call, str] = field(default_factory=dict)
    bodies: dict[Call, list[Placement]] = field(default_factory=dict)
    opened: dict[Call, Opened] = field(default_factory=dict)
    captured: list[Any] = field(default_factory=list)


def fuse_whole(function: Function, inputs: Sequence[Dependence], request: Request) -> Placement:
    """One region of all the calls on activations. Raises UnsupportedError if the device cannot run it."""
    function = rewrite_idioms(function)
    dependences, masks = Dependences(function, inputs), host_only_calls(function)
    fused = dict.fromkeys(call for call in function.calls if dependences.is_activation(call) and call not in masks)
    before, after = rounding_at_the_ends(function, fused)
    around = before.union(after)
    fused = dict.fromkeys(call for call in fused if call not in around)
    if not fused or any(0 in x.shape for x in function.inputs):
        return Placement(function, list(function.calls))
    require_support(fused)
    refuse_rounding_errors(fused)
    dispatch = extract(function, list(fused), fused, dependences, request)
    dispatch.region = replace(dispatch.region, is_returned=True)
    request.compile(primal(dispatch.region))
    host = [call for call in function.calls if call not in fused and call not in after]
    return Placement(function, prune([*host, dispatch, *after], function.outputs))


def offload_parts(function: Function, inputs: Sequence[Dependence], request: Request, runs: int = 1) -> Placement:
    """Regions of the calls that `Choice` takes, where they pay and compile. Idioms must have been rewritten.

    `runs` is how often the loops around the function run it.
    """
    dependences = Dependences(function, inputs, partial(_is_large_product, request))
    if (rewritten := rewrite_loops(function, dependences, partial(_count_dispatches, request))) is not function:
        function, dependences = rewritten, Dependences(rewritten, inputs, partial(_is_large_product, request))
    choice = Choice(function, dependences, request)
    profit = Profit(function, request.copies, runs, tolerates_losses=not dependences.is_recurrent)
    steps: list[Call | Dispatch] = []
    reasons = dict(choice.reasons)
    for stage in stages(function, choice.device, choice.flop, dependences.is_recurrent):
        steps += stage.host
        for calls in stage.regions:
            outcome = _try_region(choice, calls, profit)
            if isinstance(outcome, Dispatch):
                steps.append(outcome)
            else:
                steps += calls
                reasons.update(dict.fromkeys(calls, outcome))
    placement = Placement(function, prune(steps, function.outputs), reasons)
    inside_regions = set(function.calls).difference(steps)
    for call in function.calls:
        if (call.op in CONTROL_FLOW or has_rule(call)) and call not in inside_regions and not call.is_pinned:
            _open(placement, call, dependences, request, runs)
    return placement


def mark_returned(placement: Placement) -> None:
    """Sets `is_returned` for the regions whose rows and columns reach the function's results unmixed."""
    reached = set(placement.function.outputs)
    for step in reversed(placement.steps):
        if reached.isdisjoint(step.results):
            continue
        if isinstance(step, Dispatch):
            step.region = replace(step.region, is_returned=True)
        elif step in placement.bodies:
            for body in placement.bodies[step]:
                mark_returned(body)
        elif not _mixes(step):
            reached.update(step.operands)


def mark_carried(placement: Placement) -> None:
    """Sets `carried` for a region that a deep model repeats: the inputs that each layer gets from the one before.

    Over frozen embeddings, the first layer's input needs no gradient, so that layer would be compiled separately.
    Computing that gradient anyway costs one layer's dx, and lets all layers share their programs.
    """
    alike: dict[Region, list[Dispatch]] = defaultdict(list)
    for step in placement.steps:
        if isinstance(step, Dispatch):
            alike[step.region].append(step)
    for region, layers in alike.items():
        if len(layers) >= _MANY_LAYERS:
            later = placement.function.downstream(layers[0].results, lambda call: call.op != "stop_gradient")
            carried = frozenset(i for i, x in enumerate(layers[-1].operands) if x.is_float and x in later)
            for layer in layers:
                layer.region = replace(region, carried=carried)


def _mixes(call: Call) -> bool:
    """Whether it combines the elements along an axis, so that the faint ones among them cease to matter."""
    reduces = lambda inner: inner.op.startswith("reduce_") and inner.op != "reduce_precision"
    return any(inner.op in _MIXING or reduces(inner) for inner in with_nested(call))


def _open(placement: Placement, call: Call, dependences: Dependences, request: Request, runs: int) -> None:
    """Records how the products inside a call reach the device, or why they cannot."""
    if not has_products(call):
        return
    if reason := why_too_fine(call):
        placement.reasons[call] = reason
        return
    if call.op in CONTROL_FLOW:
        placement.bodies[call] = _place_bodies(call, dependences, request, runs)
    elif request.run_opened and not call.has_effects and _is_worth_opening(call):
        inputs = tuple(dependences[x] for x in call.operands)
        placement.opened[call] = Opened(as_function(call), inputs, request)
    else:
        return
    placement.reasons.pop(call, None)


def _is_worth_opening(call: Call) -> bool:
    """Only for a loop or a solver. A short rule is more likely to be there for its exact arithmetic."""
    return any(inner.op in ("scan", "while") for inner in with_nested(call))


def _is_large_product(request: Request, call: Call) -> bool:
    return summed_length(call) >= MIN_SUMMED and product_flop(call) * request.copies >= _LARGE_FLOP


def _try_region(choice: Choice, calls: list[Call], profit: Profit) -> Dispatch | str:
    """The calls as a region, or the reason why they stay with XLA."""
    request = choice.request
    dispatch = extract(choice.function, calls, choice.device, choice.dependences, request)
    compile_region = lambda: request.compile(primal(dispatch.region))
    return profit.objection(calls, dispatch) or why_it_fails(request.name, compile_region) or dispatch


def _count_dispatches(request: Request, function: Function, inputs: list[Dependence]) -> int:
    return sum(isinstance(step, Dispatch) for step in offload_parts(function, inputs, request).steps)


def _place_bodies(call: Call, dependences: Dependences, request: Request, runs: int) -> list[Placement]:
    """A placement for each body of a loop, a branch or a checkpoint."""
    jaxprs = call.params[CONTROL_FLOW[call.op]]
    placements = []
    for jaxpr in jaxprs if call.op == "cond" else [jaxprs]:
        body, captured = flatten(jaxpr)
        # A branch's index and the constants of a loop's condition come first, and the body does not see them.
        operands = call.operands[len(call.operands) + len(captured) - len(body.inputs) :]
        inputs = [dependences[x] for x in operands] + [Dependence()] * len(captured)
        if (loop := Loop.of(call, dependences)) and loop.is_recurrence:
            consts, carry, xs = loop.by_kind(inputs)
            inputs = [*consts, *loop.as_state(carry), *xs]
        inputs = _settle_carry(call, body, inputs)
        placements.append(offload_parts(rewrite_idioms(body), inputs, request, runs * call.params.get("length", 1)))
        placements[-1].captured = captured
    return placements


def _settle_carry(loop: Call, body: Function, inputs: list[Dependence]) -> list[Dependence]:
    """Iterates to a fixed point, since a loop's carry also depends on whatever its body makes it from."""
    if loop.op == "scan":
        first, count = jax_internals.scan_counts(loop.params)
    elif loop.op == "while":
        first, count = loop.params["body_nconsts"], len(body.outputs)
    else:
        return inputs
    while True:
        dependences, before = Dependences(body, inputs), inputs[first : first + count]
        after = [Dependence.join([x, dependences[y]]) for x, y in zip(before, body.outputs)]
        if after == before:
            return inputs
        inputs = [*inputs[:first], *after, *inputs[first + count :]]
