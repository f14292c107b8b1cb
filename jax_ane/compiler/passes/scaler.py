"""The bookkeeping of range control: variables, the values that they steer, and which of those need a watch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jax_ane.compiler.ir.graph import Output, Phase, Watch
from jax_ane.compiler.ir.node import Node
from jax_ane.compiler.ir.ranges import NATURAL, Exponent, Multiplier, Ranges
from jax_ane.compiler.ops.leaves import CONSTANT, SCALAR, constant, is_zero
from jax_ane.native import plan

Rule = plan.Rule
NOBODY = -1  # In place of a variable.


@dataclass(frozen=True)
class Scaled:
    """A stored tensor, and the index of its entry among the range values."""

    node: Node
    value: int
    exponent: Exponent
    is_cotangent: bool = False
    has_own_scale: bool = False  # Whether no matmul lies between it and the choice of its variable.


class Scaler:
    """Grows a `Ranges` as the nodes of one phase, and then of the other, are visited."""

    def __init__(self) -> None:
        self.ranges = Ranges()
        self.watches: list[Output] = []
        self.phase = Phase.FORWARD
        self.is_cotangent = False  # Of the node that is being visited.
        self._unchecked: dict[int, Output] = {}  # The values that may have overflowed, with the watch that would tell.

    def variable(self, preferred: Exponent, is_cotangent: bool, is_chosen: bool = True) -> Exponent:
        """A new variable, which the runtime chooses in this phase, unless it belongs to a weight."""
        variable = len(self.ranges.variables)
        self.ranges.variables.append(plan.RangeVariable(preferred=preferred.for_plan(), is_cotangent=is_cotangent))
        if is_chosen:
            self.ranges.chosen[self.phase].append(variable)
        return Exponent(0, ((variable, 1),))

    def owner(self, exponent: Exponent) -> int:
        """The last of its variables to be chosen in this phase, if raising that shrinks the stored value."""
        chosen = [
            (variable, factor) for variable, factor in exponent.terms if variable in self.ranges.chosen[self.phase]
        ]
        variable, factor = chosen[-1] if chosen else (NOBODY, 0)
        return variable if factor > 0 else NOBODY

    def is_steered(self, exponent: Exponent) -> bool:
        """Whether a variable of the visited node's own kind, forward or cotangent, controls it."""
        owner = self.owner(exponent)
        return owner != NOBODY and self.ranges.variables[owner].is_cotangent == self.is_cotangent

    def value(
        self,
        node: Node,
        exponent: Exponent,
        rule: Rule,
        operands: Sequence[Scaled] = (),
        peak: float = 1,
        rms: float = 1,
        may_overflow: bool = False,
    ) -> Scaled:
        """Describes `node` to the runtime. `rule`, `peak` and `rms` are those of `plan.RangeValue`."""
        value, owner = len(self.ranges.values), self.owner(exponent)
        steered_alike = [x for x in operands if self.ranges.values[x.value].variable == owner]
        # An overflow must be seen while the variable that can mend it is still known.
        self.watch(*(x for x in operands if x not in steered_alike))
        if all(node is not x.node for x in operands):
            node = node.described_by(value)
        if may_overflow or any(map(self.is_unchecked, operands)):
            self._unchecked[value] = Output(node, Watch(self.phase, value))
        sources = [x.value for x in operands]
        self.ranges.exponents.append(exponent)
        self.ranges.values.append(
            plan.RangeValue(
                rule=rule, peak=peak, rms=rms, operands=sources, exponent=exponent.for_plan(), variable=owner
            )
        )
        is_cotangent = any(x.is_cotangent for x in operands) or (rule == Rule.OBSERVED and self.is_cotangent)
        # A cotangent's variable serves its largest product, and another may lie so low that a matmul would flush it.
        is_lesser_product = is_cotangent and rule == Rule.PRODUCT and may_overflow
        follows_its_variable = owner != NOBODY and all(x.has_own_scale for x in steered_alike)
        has_own_scale = follows_its_variable and rule != Rule.CONTRACTION and not is_lesser_product
        return Scaled(node, value, exponent, is_cotangent, has_own_scale)

    def is_unchecked(self, x: Scaled) -> bool:
        return x.value in self._unchecked

    def watch(self, *values: Scaled) -> None:
        """Has the program report the peaks of those that may have overflowed."""
        self.watches += [self._unchecked.pop(x.value) for x in values if self.is_unchecked(x)]

    def rescale(self, x: Scaled, exponent: Exponent, rule: Rule = Rule.RESCALED) -> Scaled:
        if is_zero(x.node):
            return replace(x, exponent=exponent)
        if x.exponent == exponent:
            return x
        change = x.exponent - exponent
        if x.node.op is CONSTANT:
            return self.value(_multiplier(x.node.attribute, change), exponent, rule, [x])
        self.watch(x)
        return self.value(x.node * _multiplier(1, change), exponent, rule, [x])

    def natural(self, x: Scaled, rule: Rule = Rule.RESCALED) -> Scaled:
        """`x` unscaled, for a function that could hide an overflow."""
        self.watch(x)
        return self.rescale(x, NATURAL, rule)


def _multiplier(coefficient: float, exponent: Exponent) -> Node:
    """A constant if it is known now and is a normal number, and otherwise a scalar from the host."""
    if not exponent.terms and 2**-14 <= abs(value := math.ldexp(coefficient, exponent.constant)) <= 2**15:
        return constant(value)
    return SCALAR(attribute=Multiplier(coefficient, exponent))
