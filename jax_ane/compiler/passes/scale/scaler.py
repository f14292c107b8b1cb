"""The bookkeeping of range control: the variables, the values that each controls, and which values need a check.

A variable *controls* a value if the runtime takes that value into account when it chooses the variable.

A value's *slack* is the expected log2 of its bound over its true peak. With much slack, fitting the bound into float16
would push the value itself into underflow, so it gets an overflow check in place of a proof. Slack decides nothing
else. The runtime tests each proof on the real bound, so a wrong slack cannot hide an overflow.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import singledispatch
from typing import Any

from jax_ane.compiler.ir.graph import Graph, Output, OverflowCheck, Phase
from jax_ane.compiler.ir.growth import Growth
from jax_ane.compiler.ir.node import Node
from jax_ane.compiler.ir.ranges import NATURAL, Exponent, Multiplier, Ranges
from jax_ane.compiler.ir.types import DType
from jax_ane.compiler.ops.leaves import CONSTANT, SCALAR, constant, is_zero
from jax_ane.compiler.ops.moves import reshape
from jax_ane.compiler.passes.scale.logits import logits, masked_logits, pure_logits
from jax_ane.native import plan

NO_VARIABLE = -1
SMALL_FACTOR = 8  # A pass over a tensor is negligible beside one over a tensor this many times larger.
THIN_FACTOR = 5  # An adapter's inner value is this many times narrower than its result, and an MLP's input is not.

CHECKED_SLACK = 3  # Of a value with an overflow check. It is not zero, since exponents are chosen before the check.

# The most slack with which a proof is still useful. If no variable controls the value, a bound that does not fit sends
# the call to the CPU, so little slack is allowed. Logits get more, since float16 cannot hold useful ones above 2**7.
_MAX_SLACK_CONTROLLED, _MAX_SLACK_LOGITS, _MAX_SLACK_UNCONTROLLED = 12, 6, 1.5


@dataclass(frozen=True)
class Scaled:
    """A tensor as the device stores it.

    Attributes:
      value: the index of its description in `Ranges.values`.
      has_own_variable: whether a variable controls it, and no contraction lies between it and that variable's origin.
        Such a variable is still free to serve a contraction.
      is_as_staged: whether it is an input with its elements in their order, so that its measured row norms apply.
      rebuild_at: for a product with a small operand. Given an exponent, it returns the same product at that exponent,
        with only the small operand rescaled, or None if that is not possible.
    """

    node: Node
    value: int
    exponent: Exponent
    is_cotangent: bool = False
    has_own_variable: bool = False
    is_as_staged: bool = False
    rebuild_at: Callable[[Exponent], Scaled | None] | None = None


@singledispatch
def apply(kind: Growth | None, scaler: Scaler, node: Node, *operands: Scaled) -> Scaled:
    """Builds `node` on scaled operands. Each kind of growth registers a rule."""
    raise NotImplementedError(f"{node} has no rule for its range")


def like(node: Node, *operands: Scaled) -> Node:
    return node.like(*(x.node for x in operands))


def no_larger(factor: float = 1, density: float = 1) -> plan.Scaled:
    """The rule of a value whose elements are at most `factor` times its operand's largest."""
    return plan.Scaled(factor=factor, density=density)


class Scaler:
    """Builds up a `Ranges` as the nodes of the forward phase, and then of the backward one, are visited."""

    def __init__(self, graph: Graph, flushes_subnormals: bool) -> None:
        self.graph, self.flushes_subnormals = graph, flushes_subnormals
        self.logits, self.pure_logits, self.masked_logits = logits(graph), pure_logits(graph), masked_logits(graph)
        self.ranges = Ranges()
        self.checks: list[Output] = []
        self.phase = Phase.FORWARD
        self.is_cotangent = False  # Of the node that is being visited.
        self.weights: set[int] = set()  # The values that are weights, or parts of them.
        self.distributed: set[Node] = set()  # Softmaxes times a total for each row, which bounds the row's sum too.
        self.guarded_divisors: set[Node] = set()
        self.numerators: dict[Node, Scaled] = {}  # By quotient.
        self.sum_exponents: dict[Node, Exponent] = {}  # Of sums of contractions, as their first terms chose them.
        self.score_operands: dict[tuple[Node, ...], tuple[Scaled, Scaled]] = {}  # By attention's queries and keys.
        self.attention_parts: dict[tuple, dict[str, Scaled]] = {}  # By its settings and operands.
        self._controlling: tuple[set[int], set[int]] = set(), set()  # Variables, by phase.
        self._scale_ups: set[int] = set()  # Variables.
        self._slacks: list[float] = []  # By value.
        self._unchecked: dict[int, Output] = {}  # Values without an overflow check, and the check that each would get.
        self._unproven: set[int] = set()  # Those of them that may have overflowed.
        self._accumulating: set[int] = set()  # Values.
        self._shared: dict[tuple[Node, int], Scaled] = {}  # By a tensor's base and value.
        self.rescalings: dict[Node, tuple[Scaled, Scaled]] = {}  # Each tensor before and after, by the multiplication.

    # Variables.

    def variable(self, preferred: Exponent, is_cotangent: bool, is_centered: bool = False) -> Exponent:
        """A new variable, which the runtime chooses in this phase to suit the values that it controls."""
        self.ranges.chosen[self.phase].append(len(self.ranges.variables))
        self._controlling[self.phase].add(len(self.ranges.variables))
        return self.given_variable(preferred, is_cotangent, is_centered)

    def scale_up_variable(self) -> Exponent:
        """A variable that is zero unless one value turns out tiny. It is chosen before the others."""
        self._scale_ups.add(len(self.ranges.variables))
        self.ranges.chosen[self.phase].insert(0, len(self.ranges.variables))
        return self.given_variable(NATURAL, False)

    def given_variable(
        self, preferred: Exponent = NATURAL, is_cotangent: bool = False, is_centered: bool = False
    ) -> Exponent:
        """A variable that is set from outside, as a weight's is when the weight is staged."""
        described = plan.RangeVariable(
            preferred=preferred.for_plan(), is_cotangent=is_cotangent, is_centered=is_centered
        )
        self.ranges.variables.append(described)
        return Exponent(0, ((len(self.ranges.variables) - 1, 1),))

    def controller(self, exponent: Exponent) -> int:
        """The variable that controls a value of this exponent: the last one chosen, if its factor is positive."""
        chosen = [term for term in exponent.terms if term[0] in self._controlling[self.phase]]
        variable, factor = chosen[-1] if chosen else (NO_VARIABLE, 0)
        return variable if factor > 0 else NO_VARIABLE

    def is_controlled(self, exponent: Exponent) -> bool:
        """Whether it has a controller of the visited node's own kind: for cotangents, or for forward values."""
        variable = self.controller(exponent)
        return variable != NO_VARIABLE and self.ranges.variables[variable].is_cotangent == self.is_cotangent

    def scale_ups(self, exponent: Exponent) -> set[tuple[int, int]]:
        """The exponent's terms that come from `scale_up_variable`."""
        return {term for term in exponent.terms if term[0] in self._scale_ups}

    # Values.

    def value(
        self,
        node: Node,
        exponent: Exponent,
        rule: Any,
        operands: Sequence[Scaled] = (),
        *,
        slack: float = 0,
        max_slack: float | None = None,
        controller: int | None = None,
    ) -> Scaled:
        """Describes `node` to the runtime.

        Args:
          rule: one of cc/runtime/ranges/rules.h, which says how its size follows from the operands'.
          max_slack: the most slack with which it is proved rather than checked. None if it cannot overflow.
          controller: by default, that of the exponent.
        """
        value = len(self.ranges.values)
        controller = self.controller(exponent) if controller is None else controller
        controlled_alike = [x for x in operands if self.ranges.values[x.value].variable == controller]
        # An operand under another variable is checked now. If its overflow showed only in this value, the runtime
        # would correct the wrong variable.
        self.check_unproven(*(x for x in operands if x not in controlled_alike))
        if all(node is not x.node for x in operands):
            node = node.described_by(value)
        if any(map(self.is_unproven, operands)) or (max_slack is not None and slack > max_slack):
            self._unproven.add(value)
        if isinstance(rule, plan.Contraction) or (isinstance(rule, plan.Sum) and any(map(self.accumulates, operands))):
            self._accumulating.add(value)
        self._slacks.append(slack)
        self._unchecked[value] = Output(node, OverflowCheck(self.phase, value))
        self.ranges.exponents.append(exponent)
        self.ranges.values.append(
            plan.RangeValue(
                rule=rule,
                operands=[x.value for x in operands],
                exponent=exponent.for_plan(),
                variable=controller,
                needs_proof=max_slack is not None and value not in self._unproven,
            )
        )
        is_input = isinstance(rule, plan.Observed)
        is_cotangent = any(x.is_cotangent for x in operands) or (is_input and self.is_cotangent)
        has_own_variable = (
            controller != NO_VARIABLE
            and not isinstance(rule, plan.Contraction)
            and all(x.has_own_variable for x in controlled_alike)
        )
        return Scaled(node, value, exponent, is_cotangent, has_own_variable, is_input)

    def slack(self, x: Scaled) -> float:
        return self._slacks[x.value]

    def max_slack(self, exponent: Exponent, is_logit: bool = False) -> float:
        """The most slack with which an elementwise value of this exponent is proved rather than checked."""
        if self.controller(exponent) != NO_VARIABLE:
            return _MAX_SLACK_CONTROLLED
        return _MAX_SLACK_LOGITS if is_logit else _MAX_SLACK_UNCONTROLLED

    def is_unproven(self, x: Scaled) -> bool:
        """Whether it may have overflowed, with neither a proof nor a check to tell."""
        return x.value in self._unproven

    def is_proven_contraction(self, x: Scaled) -> bool:
        """If so, it lies within the accumulator's range, which is half of float16's."""
        value = self.ranges.values[x.value]
        return isinstance(value.rule, plan.Contraction) and value.needs_proof

    def accumulates(self, x: Scaled) -> bool:
        """Whether it is a contraction, or a sum with one among its terms."""
        return x.value in self._accumulating

    def fixed_bound(self, x: Scaled) -> float:
        """A bound on its stored elements that holds in every call, or infinity."""
        rule = self.ranges.values[x.value].rule
        if x.node.dtype is DType.BOOL:
            return 1
        is_fixed = x.exponent == NATURAL and isinstance(rule, plan.Fixed) and rule.bound is not None
        return rule.bound if is_fixed else math.inf

    def is_bounded(self, x: Scaled) -> bool:
        """Whether it is unscaled and never much above one, as a gate or a probability is."""
        return self.fixed_bound(x) < 1.5

    # Overflow checks.

    def check(self, x: Scaled, through: Node | None = None) -> None:
        """Has the program report the peak of `x`, or that of a smaller node whose peak is the same."""
        if output := self._unchecked.pop(x.value, None):
            self.checks.append(output._replace(node=through or output.node))
            self._unproven.discard(x.value)
            self._slacks[x.value] = CHECKED_SLACK

    def check_unproven(self, *values: Scaled) -> None:
        for x in filter(self.is_unproven, values):
            self.check(x)

    def require_finite(self, x: Node) -> None:
        """Sends the call to the CPU if `x` is infinite."""
        self.check(self.value(x, NATURAL, plan.Fixed(peak=1, rms=1, bound=None)))

    # Changes of exponent.

    def rescale(self, x: Scaled, exponent: Exponent, may_overflow: bool = False, is_logit: bool = False) -> Scaled:
        """`x` at another exponent. With `may_overflow`, its reader takes an infinity to the right limit."""
        if is_zero(x.node):
            return replace(x, exponent=exponent, rebuild_at=None)
        if x.exponent == exponent:
            return x
        change, rule = x.exponent - exponent, plan.Rescaled(may_overflow=may_overflow)
        max_slack = None if may_overflow else self.max_slack(exponent, is_logit)
        if x.node.op is CONSTANT:
            return self.value(multiplier(x.node.attribute, change), exponent, rule, [x], max_slack=max_slack)
        self.check_unproven(x)
        if max_slack is not None and self.slack(x) > max_slack:
            self.check(x)
        # The result needs no check of its own: its peak is that of `x`, which by now has a useful bound or a check.
        max_slack = None if may_overflow else math.inf
        rescaled = x.node * multiplier(1, change)
        result = self.value(rescaled, exponent, rule, [x], slack=self.slack(x), max_slack=max_slack)
        if not may_overflow:
            self.rescalings[result.node] = x, result
        return replace(result, is_as_staged=x.is_as_staged)

    def unscaled(self, x: Scaled, may_overflow: bool = False, is_logit: bool = False) -> Scaled:
        """`x` in real units, for a nonlinear function. That could hide an overflow, so `x` is proved or checked."""
        self.check_unproven(x)
        return self.rescale(x, NATURAL, may_overflow, is_logit)

    def with_new_variable(self, x: Scaled) -> Scaled:
        """`x`, rescaled by a variable of its own, which then controls the visited node too."""
        return replace(self.rescale(x, self.variable(x.exponent, self.is_cotangent)), has_own_variable=True)

    def with_shared_variable(self, x: Scaled) -> Scaled:
        """Like `with_new_variable`, but all readers of `x` share one variable and one multiplication."""
        if (shared := self.shared_copy(x)) is x or not self.is_controlled(shared.exponent):
            shared = self._shared[x.node.base, x.value] = self.with_new_variable(x)
        return shared

    def shared_copy(self, x: Scaled) -> Scaled:
        """What `with_shared_variable` has last made of `x`, or else `x` itself."""
        shared = self._shared.get((x.node.base, x.value))
        return replace(shared, node=reshape(shared.node, x.node.shape)) if shared else x

    def rebuildable(
        self, node: Node, product: Scaled, large: Scaled, small: Scaled, multiply: Callable[[Scaled], Scaled]
    ) -> Scaled:
        """`product` with its `rebuild_at`. `multiply` makes the product from `small` at any exponent."""

        def rebuild_at(exponent: Exponent) -> Scaled | None:
            of_small = exponent - large.exponent
            is_controlled = self.is_controlled(exponent) and self.controller(of_small) == self.controller(exponent)
            return multiply(self.rescale(small, of_small)) if is_controlled else None

        has_one_reader = len(self.graph.users[node]) == 1 and product.value in self._unchecked
        is_cheap = THIN_FACTOR * small.node.size <= node.size
        return replace(product, rebuild_at=rebuild_at) if has_one_reader and is_cheap else product


def multiplier(coefficient: float, exponent: Exponent) -> Node:
    """`coefficient * 2**exponent`: a constant if that is known now and is normal, or else a scalar from the host."""
    if not exponent.terms and 2**-14 <= abs(value := math.ldexp(coefficient, exponent.constant)) <= 2**15:
        return constant(value)
    return SCALAR(attribute=Multiplier(coefficient, exponent))
