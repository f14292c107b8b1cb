"""Keeps every value inside float16's range by storing it as `real / 2**exponent`.

Exponents are symbolic here: sums of variables that the runtime chooses in each call (cc/runtime/ranges.h). They add
up through products, and a multiplication by a run-time scalar changes them: before a product that could leave the
range, to match the terms of a sum, and back to zero before a nonlinear function. Powers of two change no digits.

The engine turns inf - inf and 0 * inf into zero, so an overflow can vanish. Any value that may have overflowed is
therefore watched before an operation that could hide it: the program reports its peak.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import singledispatchmethod

from jax_ane.compiler.ir import growth
from jax_ane.compiler.ir.graph import Graph, Output, Phase, Result
from jax_ane.compiler.ir.node import Node
from jax_ane.compiler.ir.ranges import NATURAL, Exponent
from jax_ane.compiler.ir.types import DType
from jax_ane.compiler.ops.arithmetic import MAXIMUM
from jax_ane.compiler.ops.functions import EXP
from jax_ane.compiler.ops.leaves import CONSTANT, INPUT, ZEROS, Kind, constant, is_zero
from jax_ane.compiler.ops.logic import SELECT
from jax_ane.compiler.ops.moves import unmoved
from jax_ane.compiler.ops.products import contraction_length
from jax_ane.compiler.ops.reductions import REDUCE_MIN, SOFTMAX, all_axes
from jax_ane.compiler.passes.scaler import Rule, Scaled, Scaler

# Attention weights are small and many, so they are lifted clear of the subnormals that a product may flush.
_SOFTMAX_LIFT = Exponent(4)


def scale(graph: Graph) -> Graph:
    rules, cotangents = _Rules(_logits(graph)), _cotangents(graph)
    for node in graph.nodes:
        if node in graph.forward:
            rules.visit(node, False)
    rules.leave_forward([node for node, role in graph.outputs if role.phase == Phase.FORWARD])
    # Cotangents come last, so that their variables are chosen knowing all the others.
    for node in sorted(graph.nodes, key=cotangents.__contains__):
        if node not in graph.forward:
            rules.visit(node, node in cotangents)
    rules.ranges.ends.append(len(rules.ranges.values))
    results = [
        Output(rules.scaled[node].node, replace(role, range_value=rules.scaled[node].value))
        for node, role in graph.outputs
        if isinstance(role, Result)
    ]
    return Graph((*results, *rules.watches), rules.ranges)


def _cotangents(graph: Graph) -> set[Node]:
    """All that is computed from a cotangent."""
    found: set[Node] = set()
    for node in graph.nodes:
        if (node.op is INPUT and node.attribute.kind is Kind.COTANGENT) or not found.isdisjoint(node.operands):
            found.add(node)
    return found


def _logits(graph: Graph) -> set[Node]:
    """The sums that an exponential reads. They are formed unscaled, or a mask would set the scale of the scores."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        passes_on = node.op is SELECT or isinstance(node.op.growth, growth.Moved | growth.Sum)
        if node.op in (EXP, SOFTMAX) or (node in found and passes_on):
            found.update(node.operands)
    return found


class _Rules(Scaler):
    """One rule for each kind of growth."""

    def __init__(self, logits: set[Node]) -> None:
        super().__init__()
        self.scaled: dict[Node, Scaled] = {}
        self._logits = logits
        self._sums: list[Scaled] = []
        self._renewed: dict[Node, Scaled] = {}
        self._detached: dict[Node, Scaled] = {}
        self._feeding: set[int] = set()  # The variables of matmuls.
        self._weights: set[int] = set()  # Their values.
        self._divisors: set[Node] = set()

    def visit(self, node: Node, is_cotangent: bool) -> None:
        self.is_cotangent = is_cotangent
        operands = [self.scaled[x] for x in node.operands]
        is_logic = node.dtype is DType.BOOL and bool(operands) and all(x.dtype is DType.BOOL for x in node.operands)
        if is_logic and not isinstance(node.op.growth, growth.Moved | growth.Comparison):
            self.scaled[node] = self.value(_like(node, *operands), NATURAL, Rule.FIXED, operands, rms=0.7)
        else:
            self.scaled[node] = self._apply(node.op.growth, node, *operands)

    def leave_forward(self, results: list[Node]) -> None:
        """The sums become taps. Their peaks spare the backward pass most of its wrong guesses."""
        self.ranges.ends.append(len(self.ranges.values))
        seen_by_host = {self.scaled[node].value for node in results}
        self.watch(*(x for x in self._sums if x.value not in seen_by_host))
        self.phase = Phase.BACKWARD

    def _guard_positive(self, x: Node) -> None:
        """Sends the call to the CPU if an element is negative or has underflowed: the engine would give nonsense."""
        least = REDUCE_MIN(x, attribute=all_axes(x))
        self.watch(self.value(1 / MAXIMUM(least, 0), NATURAL, Rule.FIXED, may_overflow=True))

    def _renew(self, x: Scaled, is_cotangent: bool) -> Scaled:
        """Gives `x` a variable of its own."""
        preferred = x.exponent - _SOFTMAX_LIFT if unmoved(x.node).op is SOFTMAX else x.exponent
        return replace(self.rescale(x, self.variable(preferred, is_cotangent)), has_own_scale=True)

    def _detach(self, x: Scaled) -> Scaled:
        """Rescales a cotangent that has left a matmul, so that its later growth does not hold that matmul down."""
        if not (x.is_cotangent and self.owner(x.exponent) in self._feeding):
            return x
        if x.node not in self._detached:
            self._detached[x.node] = replace(self._renew(x, True), has_own_scale=False)
        return self._detached[x.node]

    def _steer(self, a: Scaled, b: Scaled) -> tuple[Scaled, Scaled]:
        """Makes sure that a variable controls the size of `a * b`, by rescaling the cotangent, or else the smaller."""
        if self.is_steered(a.exponent + b.exponent):
            return a, b
        rescales_b = b.is_cotangent if a.is_cotangent != b.is_cotangent else b.node.size < a.node.size
        return (a, self._renew(b, self.is_cotangent)) if rescales_b else (self._renew(a, self.is_cotangent), b)

    def _align(self, node: Node, terms: Sequence[Scaled]) -> list[Scaled]:
        """Brings the terms to one exponent."""
        exponents = {x.exponent for x in terms if x.node.op not in (CONSTANT, ZEROS)}
        steered = [exponent for exponent in exponents if self.is_steered(exponent)]
        has_offset = any(x.node.op is CONSTANT and x.node.attribute for x in terms)
        if node in self._logits or exponents <= {NATURAL}:
            exponent = NATURAL
        elif steered:
            exponent = max(steered, key=lambda exponent: (self.owner(exponent), exponent))
        elif len(exponents) == 1 and not has_offset:
            [exponent] = exponents
        else:
            exponent = self.variable(NATURAL, self.is_cotangent)
        return [self.rescale(x, exponent) for x in terms]

    def _is_bounded(self, x: Scaled) -> bool:
        """Whether it is unscaled and certainly no larger than one."""
        value = self.ranges.values[x.value]
        return x.node.dtype is DType.BOOL or (x.exponent == NATURAL and value.rule == Rule.FIXED and value.peak <= 1)

    @singledispatchmethod
    def _apply(self, kind: growth.Growth, node: Node, *operands: Scaled) -> Scaled:
        raise NotImplementedError(f"{node} has no rule for its range")

    @_apply.register
    def _moved(self, _: growth.Moved, node: Node, *operands: Scaled) -> Scaled:
        return replace(operands[0], node=_like(node, *operands))

    @_apply.register
    def _input(self, _: growth.Measured, node: Node) -> Scaled:
        is_weight = node.attribute.kind is Kind.WEIGHT and self.phase == Phase.FORWARD
        if node.dtype is DType.BOOL:
            return self.value(node.like(), NATURAL, Rule.OBSERVED)
        x = self.value(node.like(), self.variable(NATURAL, self.is_cotangent, not is_weight), Rule.OBSERVED)
        if is_weight:
            self._weights.add(x.value)
        return x

    @_apply.register
    def _constant(self, _: growth.Known, node: Node) -> Scaled:
        size = 0 if is_zero(node) else abs(node.attribute)
        if size == 0 or 2**-10 <= size <= 2**15:
            return self.value(node.like(), NATURAL, Rule.FIXED, peak=size, rms=size)
        mantissa, exponent = math.frexp(node.attribute)
        return self.value(constant(mantissa), Exponent(exponent), Rule.FIXED, peak=size, rms=size)

    @_apply.register
    def _product(self, _: growth.Product, node: Node, a: Scaled, b: Scaled) -> Scaled:
        bounded = [x for x in (a, b) if self._is_bounded(x)]
        shrinks = len(bounded) == 2 or any(x.node.op is CONSTANT for x in bounded)
        if not bounded:
            a, b = self._steer(self._detach(a), self._detach(b))
        return self.value(_like(node, a, b), a.exponent + b.exponent, Rule.PRODUCT, [a, b], may_overflow=not shrinks)

    @_apply.register
    def _quotient(self, _: growth.Quotient, node: Node, a: Scaled, b: Scaled) -> Scaled:
        self.watch(b)
        if b.node.base not in self._divisors:
            self._divisors.add(b.node.base)
            self._guard_positive(abs(b.node))
        # A quotient can lie far below the other products of its cotangent, so it does not share their variable.
        if a.is_cotangent or not self.is_steered(a.exponent - b.exponent):
            a = self._renew(a, a.is_cotangent or self.is_cotangent)
        inverse = replace(b, value=self.value(b.node, NATURAL, Rule.POWER, [b], peak=-1).value)
        return self.value(_like(node, a, b), a.exponent - b.exponent, Rule.PRODUCT, [a, inverse], may_overflow=True)

    def _as_factor(self, x: Scaled) -> Scaled:
        self.watch(x)
        if x.has_own_scale or x.value in self._weights:
            return x
        if x.node not in self._renewed:
            self._renewed[x.node] = self._renew(x, x.is_cotangent)
        return self._renewed[x.node]

    @_apply.register
    def _contraction(self, _: growth.Contraction, node: Node, a: Scaled, b: Scaled) -> Scaled:
        # The engine multiplies in int8 only if nothing comes between the rounding and the product.
        if self.is_cotangent or DType.I8 not in (a.node.dtype, b.node.dtype):
            # The variable that is made last steers the product, and that should be the cotangent's.
            if b.is_cotangent:
                a, b = self._as_factor(a), self._as_factor(b)
            else:
                b, a = self._as_factor(b), self._as_factor(a)
            a, b = self._steer(a, b)
        # Activations and their cotangents are correlated, and peak in the same rows. Weights are neither.
        excess = 4 if self.is_cotangent and self._weights.isdisjoint((a.value, b.value)) else 1
        rms, exponent = math.sqrt(contraction_length(node)), a.exponent + b.exponent
        result = self.value(_like(node, a, b), exponent, Rule.CONTRACTION, [a, b], excess * rms, rms, may_overflow=True)
        self._sums.append(result)
        self._feeding.add(self.owner(exponent))
        return result

    @_apply.register
    def _sum(self, _: growth.Sum, node: Node, *terms: Scaled) -> Scaled:
        a, b = self._align(node, terms)
        if self.is_unchecked(a):  # Opposite infinities would cancel.
            self.watch(b)
        # A sum of bounded values may exceed one, but cannot overflow.
        is_safe = any(x.node.op is ZEROS for x in terms) or all(map(self._is_bounded, terms))
        return self.value(_like(node, a, b), a.exponent, Rule.SUM, [a, b], may_overflow=not is_safe)

    @_apply.register
    def _choice(self, kind: growth.Choice, node: Node, *operands: Scaled) -> Scaled:
        if kind.compares:
            self.watch(*operands)
        conditions, terms = operands[: kind.conditions], self._align(node, operands[kind.conditions :])
        chosen = _like(node, *conditions, *terms)
        is_sparse = conditions and unmoved(conditions[0].node).op.growth == growth.Comparison(seldom_holds=True)
        if is_sparse and is_zero(terms[-1].node):
            # Taking a one-hot for dense would set the products behind it far too low.
            return self.value(chosen, terms[0].exponent, Rule.SCALED, terms[:1], rms=1 / 16)
        return self.value(chosen, terms[0].exponent, Rule.SUM, terms)

    @_apply.register
    def _comparison(self, _: growth.Comparison, node: Node, *terms: Scaled) -> Scaled:
        self.watch(*terms)
        a, b = self._align(node, terms)
        return self.value(_like(node, a, b), NATURAL, Rule.FIXED, [a, b], rms=0.7)

    @_apply.register
    def _extremum(self, _: growth.Extremum, node: Node, x: Scaled) -> Scaled:
        self.watch(x)
        return self.value(_like(node, x), x.exponent, Rule.SCALED, [x])

    @_apply.register
    def _total(self, _: growth.Total, node: Node, x: Scaled) -> Scaled:
        self.watch(x)
        if not self.is_steered(x.exponent):
            x = self._renew(x, self.is_cotangent)
        # Cotangents have mixed, if correlated, signs. Forward sums are mostly of squares and exponentials.
        count = x.node.size / node.size
        factor = 3 * math.sqrt(count) if self.is_cotangent else min(count, 32 * math.sqrt(count))
        total = self.value(_like(node, x), x.exponent, Rule.SCALED, [x], max(1, factor / 4), factor, may_overflow=True)
        self._sums.append(total)
        return total

    @_apply.register
    def _nonlinear(self, kind: growth.Nonlinear, node: Node, x: Scaled) -> Scaled:
        unscaled = self.natural(x, Rule.SATURATED if kind.saturates else Rule.RESCALED)
        if kind.pole is not None:
            self._guard_positive(unscaled.node - kind.pole if kind.pole else unscaled.node)
        source = x if kind.saturates else unscaled
        return self.value(_like(node, unscaled), NATURAL, Rule.FIXED, [source], kind.peak, kind.rms, kind.may_overflow)

    @_apply.register
    def _distribution(self, _: growth.Distribution, node: Node, x: Scaled) -> Scaled:
        x = self.natural(x)
        return self.value(_like(node, x), NATURAL, Rule.FIXED, [x], rms=0.5 / math.sqrt(node.shape[-1]))

    @_apply.register
    def _root(self, kind: growth.Root, node: Node, x: Scaled) -> Scaled:
        half = self.variable(NATURAL, self.is_cotangent)
        x = self.rescale(x, half + half)
        self._guard_positive(x.node)
        return self.value(_like(node, x), half if kind.power > 0 else -half, Rule.POWER, [x], peak=kind.power)

    @_apply.register
    def _normalization(self, kind: growth.Normalization, node: Node, x: Scaled, root_eps: Scaled) -> Scaled:
        self.watch(x)
        result = _like(node, x, self.rescale(root_eps, x.exponent))
        if kind.gives_factor:
            return self.value(result, -x.exponent, Rule.POWER, [x], peak=-1, may_overflow=True)
        count = math.prod(x.node.shape[axis] for axis in node.attribute)
        return self.value(result, NATURAL, Rule.FIXED, [x], peak=max(2, math.sqrt(count)))


def _like(node: Node, *operands: Scaled) -> Node:
    return node.like(*(x.node for x in operands))
