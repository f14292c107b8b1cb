"""Keeps every value inside float16's range by storing it as `real / 2**exponent`.

Exponents are symbolic here: sums of variables that the runtime chooses in each call (cc/runtime/ranges.h). They add
up through products, and a multiplication by a run-time scalar changes them: before a product that could leave the
range, to match the terms of a sum, and back to zero before a nonlinear function. Powers of two change no digits.

The engine turns inf - inf and 0 * inf into zero, so an overflow can vanish. Any value that may have overflowed is
therefore watched before an operation that could hide it: the program reports its peak.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from jax_ane.compiler.ir.exponents import (
    BACKWARD,
    FORWARD,
    NATURAL,
    Exponent,
    RangeValue,
    RangeVariable,
    Rule,
    Scalar,
    Scaled,
    Scaling,
)
from jax_ane.compiler.ir.graph import COMPARISONS, MOVES, Graph, Node, ancestors
from jax_ane.compiler.passes import elementary

# Attention weights are small and many, so they are lifted clear of the subnormals that a product may flush.
_SOFTMAX_LIFT = 4


def scale(
    graph: Graph, outputs: Sequence[Node], num_forward: int, weights: Collection[int], cotangents: Collection[int]
) -> Scaling:
    """Scales the forward outputs, which come first, and then the backward ones. Takes sets of input indices."""
    forward, nodes = ancestors(outputs[:num_forward]), ancestors(outputs)
    linear: set[Node] = set()
    for node in nodes:
        if (node.op == "input" and node.attribute in cotangents) or not linear.isdisjoint(node.operands):
            linear.add(node)
    scaler = _Scaler(graph, _logits(nodes), weights)
    # Cotangents come last, so that their variables are chosen knowing all the others.
    for phase, group in ((FORWARD, forward), (BACKWARD, sorted(nodes, key=linear.__contains__))):
        scaler.phase = phase
        for node in group:
            scaler.visit(node, node in linear)
        scaler.result.ends.append(len(scaler.result.values))
        if phase == FORWARD:
            scaler.leave_forward([scaler.scaled[node] for node in outputs[:num_forward]])
    scaler.result.outputs = [scaler.scaled[node] for node in outputs]
    return scaler.result


def _logits(nodes: Sequence[Node]) -> set[Node]:
    """The sums that an exponential reads. They are formed unscaled, or a mask would set the scale of the scores."""
    found: set[Node] = set()
    for node in reversed(nodes):
        if node.op in ("exp", "softmax") or (node in found and node.op in MOVES | {"add", "select", "sub"}):
            found.update(node.operands)
    return found


class _Scaler:
    def __init__(self, graph: Graph, logits: set[Node], weights: Collection[int]) -> None:
        self.g, self.logits, self.weights = graph, logits, weights
        self.phase = FORWARD
        self.result = Scaling()
        self.scaled: dict[Node, Scaled] = {}
        self.unchecked: dict[int, tuple[int, Node]] = {}  # Values that may have overflowed: their phase and node.
        self.renewed: dict[Node, Scaled] = {}
        self.detached: dict[Node, Scaled] = {}
        self.feeding: set[int] = set()  # The variables of matmuls.
        self.fixed: set[int] = set()  # The values of weights.
        self.divisors: set[Node] = set()

    def visit(self, node: Node, is_cotangent: bool) -> None:
        if node in self.scaled:
            return
        self.is_cotangent = is_cotangent
        operands = [self.scaled[x] for x in node.operands]
        if node.op in MOVES:
            self.scaled[node] = replace(operands[0], node=self.g.like(node, [operands[0].node]))
        else:
            self.scaled[node] = _RULES[node.op](self, node, *operands)

    def leave_forward(self, outputs: list[Scaled]) -> None:
        """The sums become taps. Their peaks spare the backward pass most of its wrong guesses."""
        for value in sorted(set(self.result.sums.values()) - {x.value for x in outputs}):
            self._watch(value)

    def _owner(self, exponent: Exponent) -> int:
        """The last variable to be chosen in this phase, if raising it shrinks the stored value, or else -1."""
        terms = [term for term in exponent.terms if term[0] in self.result.chosen[self.phase]]
        return terms[-1][0] if terms and terms[-1][1] > 0 else -1

    def _is_steered(self, exponent: Exponent) -> bool:
        owner = self._owner(exponent)
        return owner >= 0 and self.result.variables[owner].is_cotangent == self.is_cotangent

    def _variable(self, preferred: Exponent, is_cotangent: bool, is_chosen: bool = True) -> Exponent:
        self.result.variables.append(RangeVariable(preferred, is_cotangent))
        variable = len(self.result.variables) - 1
        if is_chosen:
            self.result.chosen[self.phase].append(variable)
        return Exponent(0, ((variable, 1),))

    def _value(
        self,
        node: Node,
        exponent: Exponent,
        rule: Rule,
        operands: Sequence[Scaled] = (),
        peak: float = 1,
        rms: float = 1,
        may_overflow: bool = False,
    ) -> Scaled:
        value, owner = len(self.result.values), self._owner(exponent)
        for x in operands:
            # An overflow must be seen while the variable that can mend it is still known.
            if self.result.values[x.value].variable != owner:
                self._watch(x.value)
        if may_overflow or any(x.value in self.unchecked for x in operands):
            self.unchecked[value] = (self.phase, node)
        self.result.values.append(RangeValue(rule, peak, rms, [x.value for x in operands], exponent, owner))
        steering = [x for x in operands if owner >= 0 and self.result.values[x.value].variable == owner]
        own_scale = owner >= 0 and rule != Rule.CONTRACTION and all(x.has_own_scale for x in steering)
        is_cotangent = any(x.is_cotangent for x in operands) or (rule == Rule.OBSERVED and self.is_cotangent)
        # A cotangent's variable serves its largest product, and another may lie so low that a matmul would flush it.
        own_scale &= not (is_cotangent and rule == Rule.PRODUCT and may_overflow)
        return Scaled(node, value, exponent, is_cotangent, own_scale)

    def _watch(self, *values: int) -> None:
        for value in values:
            if value in self.unchecked:
                phase, node = self.unchecked.pop(value)
                self.result.watched[phase][value] = node

    def _guard_positive(self, x: Node) -> None:
        """Sends the call to the CPU if an element is negative or has underflowed: the engine would give nonsense."""
        least = self.g.reduce("reduce_min", x, range(len(x.shape)))
        inverse = self.g.apply("real_div", 1, self.g.apply("maximum", least, 0))
        self._watch(self._value(inverse, NATURAL, Rule.FIXED, may_overflow=True).value)

    def _scalar(self, coefficient: float, exponent: Exponent) -> Node:
        if not exponent.terms and 2**-14 <= abs(value := math.ldexp(coefficient, exponent.constant)) <= 2**15:
            return self.g.constant(value)
        return self.g.node("scalar", (), (), Scalar(coefficient, exponent))

    def _rescale(self, x: Scaled, exponent: Exponent, rule: Rule = Rule.RESCALED) -> Scaled:
        if _is_zero(x.node):
            return replace(x, exponent=exponent)
        if x.exponent == exponent:
            return x
        change = x.exponent.plus(exponent, -1)
        if x.node.op == "constant":
            return self._value(self._scalar(x.node.attribute, change), exponent, rule, [x])
        self._watch(x.value)
        return self._value(self.g.apply("mul", x.node, self._scalar(1, change)), exponent, rule, [x])

    def _renew(self, x: Scaled, is_cotangent: bool) -> Scaled:
        """Gives `x` a variable of its own."""
        lift = _SOFTMAX_LIFT if _unmoved(x.node).op == "softmax" else 0
        variable = self._variable(x.exponent.plus(Exponent(lift), -1), is_cotangent)
        return replace(self._rescale(x, variable), has_own_scale=True)

    def _detach(self, x: Scaled) -> Scaled:
        """Rescales a cotangent that has left a matmul, so that its later growth does not hold that matmul down."""
        if not (x.is_cotangent and self._owner(x.exponent) in self.feeding):
            return x
        if x.node not in self.detached:
            self.detached[x.node] = replace(self._renew(x, True), has_own_scale=False)
        return self.detached[x.node]

    def _steer(self, a: Scaled, b: Scaled, sign: int = 1) -> tuple[Scaled, Scaled]:
        """Makes sure that a variable controls the size of `a * b**sign`, by rescaling the cotangent or the smaller."""
        if self._is_steered(a.exponent.plus(b.exponent, sign)):
            return a, b
        if sign > 0 and (b.is_cotangent, -b.node.size) > (a.is_cotangent, -a.node.size):
            return a, self._renew(b, self.is_cotangent)
        return self._renew(a, self.is_cotangent), b

    def _align(self, node: Node, terms: Sequence[Scaled]) -> list[Scaled]:
        """Brings the terms to one exponent."""
        exponents = {x.exponent for x in terms if x.node.op not in ("constant", "zeros")}
        steered = sorted((e for e in exponents if self._is_steered(e)), key=lambda e: (self._owner(e), e))
        if node in self.logits or exponents <= {NATURAL}:
            exponent = NATURAL
        elif steered:
            exponent = steered[-1]
        elif len(exponents) == 1 and not any(x.node.op == "constant" and x.node.attribute for x in terms):
            [exponent] = exponents
        else:
            exponent = self._variable(NATURAL, self.is_cotangent)
        return [self._rescale(x, exponent) for x in terms]

    def _natural(self, x: Scaled, rule: Rule = Rule.RESCALED) -> Scaled:
        self._watch(x.value)
        return self._rescale(x, NATURAL, rule)

    def input(self, node: Node) -> Scaled:
        is_weight = node.attribute in self.weights and self.phase == FORWARD
        x = self._value(node, self._variable(NATURAL, self.is_cotangent, not is_weight), Rule.OBSERVED)
        self.result.inputs[node.attribute] = x.value
        if is_weight:
            self.fixed.add(x.value)
        return x

    def constant(self, node: Node) -> Scaled:
        size = abs(node.attribute or 0)
        if size == 0 or 2**-10 <= size <= 2**15:
            return self._value(node, NATURAL, Rule.FIXED, peak=size, rms=size)
        mantissa, exponent = math.frexp(node.attribute)
        return self._value(self.g.constant(mantissa), Exponent(exponent), Rule.FIXED, peak=size, rms=size)

    def multiply(self, node: Node, a: Scaled, b: Scaled) -> Scaled:
        bounded = [x for x in (a, b) if self._is_bounded(x)]
        shrinks = len(bounded) == 2 or any(x.node.op == "constant" for x in bounded)
        if not bounded:
            a, b = self._detach(a), self._detach(b)
            a, b = self._steer(a, b)
        product = self.g.like(node, [a.node, b.node])
        return self._value(product, a.exponent.plus(b.exponent), Rule.PRODUCT, [a, b], may_overflow=not shrinks)

    def _is_bounded(self, x: Scaled) -> bool:
        """Whether it is unscaled and certainly no larger than one."""
        value = self.result.values[x.value]
        return x.exponent == NATURAL and value.rule == Rule.FIXED and value.peak <= 1

    def divide(self, node: Node, a: Scaled, b: Scaled) -> Scaled:
        self._watch(b.value)
        if b.node.base not in self.divisors:
            self.divisors.add(b.node.base)
            self._guard_positive(self.g.apply("maximum", b.node, self.g.apply("mul", b.node, -1)))
        # A quotient can lie far below the other products of its cotangent, so it does not share their variable.
        a, b = (self._renew(a, True), b) if a.is_cotangent else self._steer(a, b, -1)
        inverse = replace(b, value=self._value(b.node, NATURAL, Rule.POWER, [b], peak=-1).value)
        quotient = self.g.like(node, [a.node, b.node])
        return self._value(quotient, a.exponent.plus(b.exponent, -1), Rule.PRODUCT, [a, inverse], may_overflow=True)

    def matmul(self, node: Node, a: Scaled, b: Scaled) -> Scaled:
        def prepared(x: Scaled) -> Scaled:
            self._watch(x.value)
            if x.has_own_scale or x.value in self.fixed:
                return x
            if x.node not in self.renewed:
                self.renewed[x.node] = self._renew(x, x.is_cotangent)
            return self.renewed[x.node]

        # The engine multiplies in int8 only if nothing comes between the rounding and the product.
        if self.is_cotangent or "to_int8" not in (_unmoved(a.node).op, _unmoved(b.node).op):
            a, b = self._steer(*((prepared(a), prepared(b)) if b.is_cotangent else (prepared(b), prepared(a))[::-1]))
        length = a.node.shape[-2 if node.attribute[0] else -1]
        product = self.g.like(node, [a.node, b.node])
        exponent = a.exponent.plus(b.exponent)
        # Activations and their cotangents are correlated, and peak in the same rows. Weights are neither.
        excess = 4 if self.is_cotangent and self.fixed.isdisjoint((a.value, b.value)) else 1
        result = self._value(product, exponent, Rule.CONTRACTION, [a, b], excess * length**0.5, length**0.5, True)
        self.result.sums[product] = result.value
        self.feeding.add(self._owner(exponent))
        return result

    def add(self, node: Node, *terms: Scaled) -> Scaled:
        a, b = self._align(node, terms)
        if a.value in self.unchecked:
            self._watch(b.value)
        # A sum of bounded values may exceed one, but cannot overflow.
        safe = any(x.node.op == "zeros" for x in terms) or all(map(self._is_bounded, terms))
        return self._value(self.g.like(node, [a.node, b.node]), a.exponent, Rule.SUM, [a, b], may_overflow=not safe)

    def choose(self, node: Node, *operands: Scaled) -> Scaled:
        """Operations whose every result is an element of an operand."""
        if node.op in ("maximum", "minimum"):
            self._watch(*(x.value for x in operands))
        conditions = [x.node for x in operands[:1] if node.op == "select"]
        terms = self._align(node, operands[len(conditions) :])
        chosen = self.g.like(node, conditions + [x.node for x in terms])
        if conditions and _unmoved(conditions[0]).op == "equal" and _is_zero(operands[2].node):
            # Equality seldom holds. Taking a one-hot for dense would set the products behind it far too low.
            return self._value(chosen, terms[0].exponent, Rule.SCALED, terms[:1], rms=1 / 16)
        return self._value(chosen, terms[0].exponent, Rule.SUM, terms)

    def compare(self, node: Node, *terms: Scaled) -> Scaled:
        self._watch(*(x.value for x in terms))
        a, b = self._align(node, terms)
        return self._value(self.g.like(node, [a.node, b.node]), NATURAL, Rule.FIXED, [a, b], rms=0.7)

    def reduce(self, node: Node, x: Scaled) -> Scaled:
        self._watch(x.value)
        if node.op != "reduce_sum":
            return self._value(self.g.like(node, [x.node]), x.exponent, Rule.SCALED, [x])
        if not self._is_steered(x.exponent):
            x = self._renew(x, self.is_cotangent)
        # Cotangents have mixed, if correlated, signs. Forward sums are mostly of squares and exponentials.
        count = x.node.size / node.size
        growth = 3 * count**0.5 if self.is_cotangent else min(count, 32 * count**0.5)
        total = self.g.like(node, [x.node])
        self.result.sums[total] = len(self.result.values)
        return self._value(total, x.exponent, Rule.SCALED, [x], max(1, growth / 4), growth, may_overflow=True)

    def saturating(self, node: Node, x: Scaled) -> Scaled:
        y = elementary.SATURATING[node.op](self.g, self._natural(x, Rule.SATURATED).node)
        return self._value(y, NATURAL, Rule.FIXED, [x], peak=2 if node.op == "erfc" else 1, rms=0.5)

    def exp(self, node: Node, x: Scaled) -> Scaled:
        y = self.g.like(node, [self._natural(x, Rule.SATURATED).node])
        return self._value(y, NATURAL, Rule.FIXED, [x], peak=1.25, rms=0.1, may_overflow=True)

    def softmax(self, node: Node, x: Scaled) -> Scaled:
        x = self._natural(x)
        return self._value(self.g.like(node, [x.node]), NATURAL, Rule.FIXED, [x], rms=0.5 * node.shape[-1] ** -0.5)

    def to_int8(self, node: Node, x: Scaled) -> Scaled:
        y = self.g.like(node, [self._natural(x, Rule.SATURATED).node])
        return self._value(y, NATURAL, Rule.FIXED, [x], peak=128, rms=16)

    def log(self, node: Node, x: Scaled) -> Scaled:
        x = self._natural(x)
        self._guard_positive(x.node)
        return self._value(self.g.like(node, [x.node]), NATURAL, Rule.FIXED, [x], peak=12, rms=3)

    def root(self, node: Node, x: Scaled) -> Scaled:
        half = self._variable(NATURAL, self.is_cotangent)
        x = self._rescale(x, half.plus(half))
        self._guard_positive(x.node)
        if node.op == "rsqrt":
            return self._value(self.g.apply("pow", x.node, -0.5), NATURAL.plus(half, -1), Rule.POWER, [x], peak=-0.5)
        return self._value(self.g.like(node, [x.node]), half, Rule.POWER, [x], peak=0.5)

    def normalize(self, node: Node, x: Scaled) -> Scaled:
        self._watch(x.value)
        axis, eps = node.attribute
        root_eps = self._rescale(self.constant(self.g.constant(math.sqrt(eps))), x.exponent)
        y, r = elementary.normalize(self.g, x.node, axis, root_eps.node)
        if node.op == "normalize":
            return self._value(y, NATURAL, Rule.FIXED, [x], peak=max(2, x.node.shape[axis] ** 0.5))
        return self._value(r, NATURAL.plus(x.exponent, -1), Rule.POWER, [x], peak=-1, may_overflow=True)


def _is_zero(node: Node) -> bool:
    return node.op == "zeros" or (node.op == "constant" and node.attribute == 0)


def _unmoved(node: Node) -> Node:
    return _unmoved(node.operands[0]) if node.op in MOVES else node


_RULES: dict = {
    **dict.fromkeys(("constant", "zeros"), _Scaler.constant),
    **dict.fromkeys(("add", "sub"), _Scaler.add),
    **dict.fromkeys(("concat", "maximum", "minimum", "select"), _Scaler.choose),
    **dict.fromkeys(("reduce_max", "reduce_min", "reduce_sum"), _Scaler.reduce),
    **dict.fromkeys(("rsqrt", "sqrt"), _Scaler.root),
    **dict.fromkeys(("inverse_rms", "normalize"), _Scaler.normalize),
    **dict.fromkeys(COMPARISONS, _Scaler.compare),
    **dict.fromkeys(elementary.SATURATING, _Scaler.saturating),
    "exp": _Scaler.exp,
    "input": _Scaler.input,
    "log": _Scaler.log,
    "matmul": _Scaler.matmul,
    "mul": _Scaler.multiply,
    "real_div": _Scaler.divide,
    "softmax": _Scaler.softmax,
    "to_int8": _Scaler.to_int8,
}
