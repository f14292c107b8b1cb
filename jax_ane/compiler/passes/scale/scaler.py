"""The bookkeeping of range control: variables, the values that they steer, and which of those need a watch.

A value's slack is the number of binades by which its bound is expected to exceed its peak. It decides only between a
proof and a watch. The runtime checks each proof on the real bound, so a wrong slack cannot hide an overflow.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import singledispatch

from jax_ane.compiler.ir.graph import Graph, Output, Phase, Watch
from jax_ane.compiler.ir.growth import Growth
from jax_ane.compiler.ir.node import Node
from jax_ane.compiler.ir.ranges import NATURAL, Exponent, Multiplier, Ranges
from jax_ane.compiler.ir.types import DType
from jax_ane.compiler.ops.leaves import CONSTANT, SCALAR, constant, is_zero
from jax_ane.compiler.passes.scale.logits import logits, masked_logits, pure_logits
from jax_ane.native import plan

Rule = plan.Rule
NOBODY = -1  # In place of a variable.
NO_BOUND = -1.0
SMALL_FACTOR = 8  # How many times smaller one tensor is than another for its passes not to count.

WATCHED_SLACK = 3  # Exponents are chosen before the peak is known.
_STEERED_BUDGET = 12  # The slack that float16 can afford an elementwise value.
# Without a variable, a bound that does not fit sends the call to the CPU. Logits above 2**7 are beyond float16 anyway.
_LOGIT_BUDGET, _UNSTEERED_BUDGET = 6, 1.5


@dataclass(frozen=True)
class Scaled:
    """A stored tensor, and the index of its entry among the range values."""

    node: Node
    value: int
    exponent: Exponent
    is_cotangent: bool = False
    has_own_scale: bool = False  # Whether no contraction lies between it and the choice of its variable.
    is_as_staged: bool = False  # Whether it is an input, with its elements in their order.
    # For a product with a small operand: forms it anew at an exponent, if rescaling that operand can do that.
    refold: Callable[[Exponent], Scaled | None] | None = None


@singledispatch
def apply(kind: Growth | None, scaler: Scaler, node: Node, *operands: Scaled) -> Scaled:
    """Builds `node` on scaled operands. Each kind of growth registers a rule."""
    raise NotImplementedError(f"{node} has no rule for its range")


def like(node: Node, *operands: Scaled) -> Node:
    return node.like(*(x.node for x in operands))


class Scaler:
    """Grows a `Ranges` as the nodes of one phase, and then of the other, are visited."""

    def __init__(self, graph: Graph, flushes_subnormals: bool) -> None:
        self.graph, self.flushes_subnormals = graph, flushes_subnormals
        self.logits, self.pure_logits, self.masked_logits = logits(graph), pure_logits(graph), masked_logits(graph)
        self.ranges = Ranges()
        self.watches: list[Output] = []
        self.phase = Phase.FORWARD
        self.is_cotangent = False  # Of the node that is being visited.
        self.weights: set[int] = set()  # Values.
        self.guarded: set[Node] = set()  # Divisors.
        self.numerators: dict[Node, Scaled] = {}  # By quotient.
        self.sum_exponents: dict[Node, Exponent] = {}  # Of sums of contractions, as their first terms chose them.
        self._steering: tuple[set[int], set[int]] = set(), set()  # Variables, by phase.
        self._lifts: set[int] = set()  # Variables.
        self._slacks: list[float] = []
        self._unwatched: dict[int, Output] = {}  # Values, with the watch that would tell their peaks.
        self._unchecked: set[int] = set()  # Those that may have overflowed.
        self._renewed: dict[tuple[Node, int], Scaled] = {}

    def variable(self, preferred: Exponent, is_cotangent: bool, is_centered: bool = False) -> Exponent:
        """A new variable, which the runtime chooses in this phase for all that is computed from its value."""
        self.ranges.chosen[self.phase].append(len(self.ranges.variables))
        self._steering[self.phase].add(len(self.ranges.variables))
        return self.given_variable(preferred, is_cotangent, is_centered)

    def lift_variable(self) -> Exponent:
        """One that the runtime chooses before the others, to raise a single value that proves tiny."""
        self._lifts.add(len(self.ranges.variables))
        self.ranges.chosen[self.phase].insert(0, len(self.ranges.variables))
        return self.given_variable(NATURAL, False)

    def given_variable(
        self, preferred: Exponent = NATURAL, is_cotangent: bool = False, is_centered: bool = False
    ) -> Exponent:
        """One that nobody chooses, as for a weight."""
        described = plan.RangeVariable(
            preferred=preferred.for_plan(), is_cotangent=is_cotangent, is_centered=is_centered
        )
        self.ranges.variables.append(described)
        return Exponent(0, ((len(self.ranges.variables) - 1, 1),))

    def owner(self, exponent: Exponent) -> int:
        """The last of its variables to be chosen in this phase, if raising that shrinks the stored value."""
        chosen = [term for term in exponent.terms if term[0] in self._steering[self.phase]]
        variable, factor = chosen[-1] if chosen else (NOBODY, 0)
        return variable if factor > 0 else NOBODY

    def lifts(self, exponent: Exponent) -> set[tuple[int, int]]:
        """Its terms in such variables."""
        return {term for term in exponent.terms if term[0] in self._lifts}

    def is_steered(self, exponent: Exponent) -> bool:
        """Whether a variable of the visited node's own kind, forward or cotangent, controls it."""
        owner = self.owner(exponent)
        return owner != NOBODY and self.ranges.variables[owner].is_cotangent == self.is_cotangent

    def budget(self, exponent: Exponent, is_logit: bool = False) -> float:
        """The most slack with which a bound is still of use at this exponent."""
        return _STEERED_BUDGET if self.owner(exponent) != NOBODY else _LOGIT_BUDGET if is_logit else _UNSTEERED_BUDGET

    def value(
        self,
        node: Node,
        exponent: Exponent,
        rule: Rule,
        operands: Sequence[Scaled] = (),
        *,
        peak: float = 1,
        rms: float = 1,
        bound: float = 1,
        strides: Sequence[int] = (),
        slack: float = 0,
        budget: float | None = None,
        owner: int | None = None,
    ) -> Scaled:
        """Describes `node` to the runtime, with the fields of `plan.RangeValue`.

        Args:
          budget: for a value that could overflow, the most slack with which it is proved rather than watched.
        """
        value, owner = len(self.ranges.values), self.owner(exponent) if owner is None else owner
        steered_alike = [x for x in operands if self.ranges.values[x.value].variable == owner]
        # An overflow must be seen while the variable that can mend it is still known.
        self.check(*(x for x in operands if x not in steered_alike))
        if all(node is not x.node for x in operands):
            node = node.described_by(value)
        if any(map(self.is_unchecked, operands)) or (budget is not None and slack > budget):
            self._unchecked.add(value)
        self._slacks.append(slack)
        self._unwatched[value] = Output(node, Watch(self.phase, value))
        self.ranges.exponents.append(exponent)
        self.ranges.values.append(
            plan.RangeValue(
                rule=rule,
                peak=peak,
                rms=rms,
                bound=bound,
                operands=[x.value for x in operands],
                strides=list(strides),
                exponent=exponent.for_plan(),
                variable=owner,
                is_proven=budget is not None and value not in self._unchecked,
            )
        )
        is_cotangent = any(x.is_cotangent for x in operands) or (rule == Rule.OBSERVED and self.is_cotangent)
        has_own_scale = owner != NOBODY and rule != Rule.CONTRACTION and all(x.has_own_scale for x in steered_alike)
        return Scaled(node, value, exponent, is_cotangent, has_own_scale, rule == Rule.OBSERVED)

    def is_proven_sum(self, x: Scaled) -> bool:
        """Whether it is a contraction that its bound keeps within half of float16's range."""
        value = self.ranges.values[x.value]
        return value.rule == Rule.CONTRACTION and value.is_proven

    def slack(self, x: Scaled) -> float:
        return self._slacks[x.value]

    def is_unchecked(self, x: Scaled) -> bool:
        return x.value in self._unchecked

    def is_bounded(self, x: Scaled) -> bool:
        """Whether it is unscaled and certainly no larger than about one."""
        value = self.ranges.values[x.value]
        is_small = x.exponent == NATURAL and value.rule == Rule.FIXED and 0 <= value.bound < 1.5
        return is_small or x.node.dtype is DType.BOOL

    def watch(self, x: Scaled, through: Node | None = None) -> None:
        """Has the program report its peak, or that of a smaller node whose peak is the same."""
        if output := self._unwatched.pop(x.value, None):
            self.watches.append(output._replace(node=through or output.node))
            self._unchecked.discard(x.value)
            self._slacks[x.value] = WATCHED_SLACK

    def check(self, *values: Scaled) -> None:
        """Watches those that may have overflowed."""
        for x in filter(self.is_unchecked, values):
            self.watch(x)

    def guard(self, x: Node) -> None:
        """Sends the call to the CPU if `x` is infinite."""
        self.watch(self.value(x, NATURAL, Rule.FIXED, bound=NO_BOUND))

    def rescale(self, x: Scaled, exponent: Exponent, rule: Rule = Rule.RESCALED, is_logit: bool = False) -> Scaled:
        if is_zero(x.node):
            return replace(x, exponent=exponent, refold=None)
        if x.exponent == exponent:
            return x
        change, budget = x.exponent - exponent, None if rule == Rule.SATURATED else self.budget(exponent, is_logit)
        if x.node.op is CONSTANT:
            return self.value(multiplier(x.node.attribute, change), exponent, rule, [x], budget=budget)
        self.check(x)
        if budget is not None and self.slack(x) > budget:
            self.watch(x)
        # Once its source is watched, the bound is the peak itself.
        budget = None if budget is None else math.inf
        result = self.value(x.node * multiplier(1, change), exponent, rule, [x], slack=self.slack(x), budget=budget)
        return replace(result, is_as_staged=x.is_as_staged)

    def refoldable(
        self, node: Node, product: Scaled, large: Scaled, small: Scaled, form: Callable[[Scaled], Scaled]
    ) -> Scaled:
        """`product`, which `form` makes from `small` at any exponent, with the means to do that again."""

        def refold(exponent: Exponent) -> Scaled | None:
            own = exponent - large.exponent
            is_steered = self.is_steered(exponent) and self.owner(own) == self.owner(exponent)
            return form(self.rescale(small, own)) if is_steered else None

        is_private = len(self.graph.users[node]) == 1 and product.value in self._unwatched
        return (
            replace(product, refold=refold) if is_private and SMALL_FACTOR * small.node.size <= node.size else product
        )

    def natural(self, x: Scaled, rule: Rule = Rule.RESCALED) -> Scaled:
        """`x` unscaled, for a function that could hide an overflow."""
        self.check(x)
        return self.rescale(x, NATURAL, rule)

    def renew(self, x: Scaled) -> Scaled:
        """Gives `x` a variable of its own, which then steers the visited node."""
        return replace(self.rescale(x, self.variable(x.exponent, self.is_cotangent)), has_own_scale=True)

    def renew_once(self, x: Scaled) -> Scaled:
        """`renew`, with one variable for all who ask."""
        if (key := (x.node, x.value)) not in self._renewed or not self.is_steered(self._renewed[key].exponent):
            self._renewed[key] = self.renew(x)
        return self._renewed[key]


def multiplier(coefficient: float, exponent: Exponent) -> Node:
    """A constant if it is known now and is a normal number, and otherwise a scalar from the host."""
    if not exponent.terms and 2**-14 <= abs(value := math.ldexp(coefficient, exponent.constant)) <= 2**15:
        return constant(value)
    return SCALAR(attribute=Multiplier(coefficient, exponent))
