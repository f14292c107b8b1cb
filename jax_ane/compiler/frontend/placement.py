"""Decides what runs on the device: everything for `kernel`, and what pays for `offload`."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import permutations

from jax_ane.compiler import jax_internals
from jax_ane.compiler.frontend.function import DERIVATIVE_RULES, LAYOUT, Call, Expr, Function, flatten, prune
from jax_ane.compiler.frontend.idioms import rewrite_idioms
from jax_ane.compiler.frontend.kernel import Kernel, differentiate, primal
from jax_ane.compiler.frontend.lowering import obstacle, require_support
from jax_ane.compiler.frontend.partition import Dependence, Dependences, Dispatch, extract, mask_calls
from jax_ane.compiler.ir.graph import UnsupportedError

# A region this small never repays a dispatch. Nor does one that is both small and a tiny part of the function.
_LEAST_FLOP = 4096
_SMALL_FLOP, _SMALL_SHARE = 1e7, 1e-3
# Regions end here, so that a deep network reuses a few programs of moderate size (C22).
_MAX_PRODUCTS_DEEP, _MAX_CALLS = 8, 300

_BODIES = {"cond": "branches", "remat2": "jaxpr", "scan": "jaxpr", "while": "body_jaxpr"}


@dataclass
class Placement:
    """A function's steps in order, why its activations' calls stayed with XLA, and the bodies of its loops."""

    function: Function
    steps: list[Call | Dispatch]
    reasons: dict[Call, str] = field(default_factory=dict)
    bodies: dict[Call, tuple[str, list[Placement]]] = field(default_factory=dict)  # By the parameter that holds them.

    @property
    def uses_device(self) -> bool:
        return bool(self.bodies) or any(isinstance(step, Dispatch) for step in self.steps)


@dataclass(frozen=True)
class Request:
    name: str
    weight_grads: str
    compile: Callable[[Kernel], object]  # Raises UnsupportedError if the chip cannot run it.


def product_flop(call: Call) -> int:
    """The FLOP of the call's matrix products and convolutions."""
    if call.op in DERIVATIVE_RULES:
        return sum(map(product_flop, flatten(call.params[DERIVATIVE_RULES[call.op]])[0].calls))
    if call.op == "dot_general":
        length = math.prod(call.operands[0].shape[axis] for axis in call.params["dimension_numbers"][0][0])
    elif call.op == "conv_general_dilated":
        filters = call.operands[1].shape
        length = math.prod(filters[axis] for axis in call.params["dimension_numbers"].rhs_spec[1:])
    else:
        return 0
    return 2 * length * math.prod(call.results[0].shape)


def fuse_whole(function: Function, inputs: Sequence[Dependence], request: Request) -> Placement:
    function = rewrite_idioms(function)
    dependences, masks = Dependences(function, inputs), mask_calls(function)
    fused = {call: None for call in function.calls if dependences.is_activation(call) and call not in masks}
    if not fused or any(0 in x.shape for x in function.inputs):
        return Placement(function, list(function.calls))
    require_support(fused)
    dispatch = extract(function, list(fused), fused, dependences, request.name, request.weight_grads)
    request.compile(primal(dispatch.region))
    return Placement(function, prune([*(c for c in function.calls if c not in fused), dispatch], function.outputs))


def offload_parts(function: Function, inputs: Sequence[Dependence], request: Request) -> Placement:
    """The device takes the products and what lies between them, short of the residual stream."""
    function = rewrite_idioms(function)
    placer = _Placer(function, Dependences(function, inputs), request)
    placer.choose()
    steps = [step for host, device in placer.stages() for step in (*host, *placer.dispatches(device))]
    bodies = {call: found for call in function.calls if call.op in _BODIES and (found := placer.place_bodies(call))}
    reasons = {call: reason for call, reason in placer.reasons.items() if call not in bodies}
    return Placement(function, prune(steps, function.outputs), reasons, bodies)


class _Placer:
    def __init__(self, function: Function, dependences: Dependences, request: Request) -> None:
        self.function, self.dependences, self.request = function, dependences, request
        self.flop = {call: product_flop(call) for call in function.calls}
        self.least_flop = max(_LEAST_FLOP, min(_SMALL_FLOP, _SMALL_SHARE * sum(self.flop.values())))
        self.device: set[Call] = set()
        self.reasons: dict[Call, str] = {}
        self.depth: dict[Call | None, int] = {None: 0}  # The most products on any path to each call.

    def choose(self) -> None:
        masks = mask_calls(self.function)
        for call in self.function.calls:
            self.depth[call] = max((self.depth[x.call] for x in call.operands), default=0) + bool(self.flop[call])
            if not self.dependences.is_activation(call) or call in masks:
                if self.flop[call]:
                    self.reasons[call] = "it multiplies only weights, constants or masks"
            elif reason := obstacle(call) or self._objection(call):
                self.reasons[call] = reason
            else:
                self.device.add(call)
        for call in reversed(self.function.calls):
            users = (user for y in call.results for user in self.function.users.get(y, ()))
            if call in self.device and not self.flop[call] and self.device.isdisjoint(users):
                self.device.remove(call)
                self.reasons[call] = "no product follows it, so it keeps float32"

    def _objection(self, call: Call) -> str | None:
        if not self.flop[call] and call.op != "ane_to_int8" and self.device.isdisjoint(x.call for x in call.operands):
            return "no product precedes it, so it keeps float32"
        if call.op in ("add", "sub") and any(self._is_stream(a, b, call) for a, b in permutations(call.operands)):
            return "the residual stream keeps float32"
        if call.op in DERIVATIVE_RULES:
            region = extract(self.function, [call], {call}, self.dependences, self.request.name, "ane").region
            try:
                kernel, _ = differentiate(region, tuple(x.is_float for x in region.function.inputs))
                require_support(kernel.function.calls)
            except UnsupportedError:
                return "the engine cannot run its derivative rule"
        return None

    def _is_stream(self, x: Expr, branch: Expr, add: Call) -> bool:
        """Whether `x` is a whole activation that the host holds, or one that `branch` was computed from."""
        source = x
        while source.op in LAYOUT:
            [source] = source.operands
        is_whole = math.prod(source.shape) == math.prod(add.results[0].shape)
        if not (is_whole and self.dependences[x].is_activation) or source.op == "ane_floor_mask":
            return False
        if x.call not in self.device:
            return True
        if self.depth[branch.call] <= self.depth[x.call]:
            return False
        seen, pending = set(), [branch]
        while pending and x not in seen:
            if (y := pending.pop()) not in seen and self.depth[y.call] >= self.depth[x.call]:
                seen.add(y)
                pending += y.operands
        return x in seen

    def stages(self) -> list[tuple[list[Call], list[Call]]]:
        """The calls for XLA and then those for the device, stage after stage, each as early as it can run."""
        stages: dict[int, tuple[list[Call], list[Call]]] = defaultdict(lambda: ([], []))
        reached: dict[Call | None, tuple[int, int]] = {None: (0, 0)}  # The stage, and the products deep in it.
        last_effect = 0
        for call in self.function.calls:
            if call in self.device:
                stage, deep = max(reached[x.call] for x in call.operands)
                deep += bool(self.flop[call])
                stage, deep = (stage + 1, 1) if deep > _MAX_PRODUCTS_DEEP else (stage, deep)
            else:
                stage, deep = max((reached[x.call][0] + (x.call in self.device) for x in call.operands), default=0), 0
                if call.has_effects:
                    stage = last_effect = max(stage, last_effect)
            reached[call] = stage, deep
            stages[stage][call in self.device].append(call)
        return [stages[stage] for stage in sorted(stages)]

    def dispatches(self, calls: list[Call]) -> list[Call | Dispatch]:
        if len(calls) > _MAX_CALLS:
            return self.dispatches(calls[:_MAX_CALLS]) + self.dispatches(calls[_MAX_CALLS:])
        reason = "its region is too small to repay a dispatch"
        if sum(self.flop[call] for call in calls) >= self.least_flop:
            dispatch = extract(
                self.function, calls, self.device, self.dependences, self.request.name, self.request.weight_grads
            )
            try:
                self.request.compile(primal(dispatch.region))
                return [dispatch]
            except UnsupportedError as error:
                reason = f"its region has {str(error).strip()}"
        self.reasons.update(dict.fromkeys(calls, reason))
        return list(calls)

    def place_bodies(self, call: Call) -> tuple[str, list[Placement]] | None:
        parameter = _BODIES[call.op]
        jaxprs = call.params[parameter]
        placements = []
        for jaxpr in jaxprs if call.op == "cond" else [jaxprs]:
            body, captured = flatten(jaxpr)
            if captured:
                return None
            inputs = [self.dependences[x] for x in call.operands[len(call.operands) - len(body.inputs) :]]
            placements.append(offload_parts(body, _settle_carry(call, body, inputs), self.request))
        return (parameter, placements) if any(p.uses_device for p in placements) else None


def _settle_carry(loop: Call, body: Function, inputs: list[Dependence]) -> list[Dependence]:
    """A loop's carry also depends on whatever its body makes it from."""
    if loop.op not in ("scan", "while"):
        return inputs
    first, count = (
        jax_internals.scan_counts(loop.params)
        if loop.op == "scan"
        else (loop.params["body_nconsts"], len(body.outputs))
    )
    while True:
        dependences = Dependences(body, inputs)
        carry = [Dependence(*map(max, x, dependences[y])) for x, y in zip(inputs[first:], body.outputs[:count])]
        if carry == inputs[first : first + count]:
            return inputs
        inputs = [*inputs[:first], *carry, *inputs[first + count :]]
