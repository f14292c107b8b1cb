"""What scaling hands to the runtime: symbolic exponents, and how to estimate each value (cc/runtime/ranges.h)."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from jax_ane.compiler.ir.graph import Node

FORWARD, BACKWARD = 0, 1


class Exponent(NamedTuple):
    """`constant + sum(factor * variable)`, with terms (variable, factor) in the order of choice."""

    constant: int = 0
    terms: tuple[tuple[int, int], ...] = ()

    def plus(self, other: Exponent, sign: int = 1) -> Exponent:
        factors = Counter(dict(self.terms))
        factors.update({variable: sign * factor for variable, factor in other.terms})
        return Exponent(self.constant + sign * other.constant, tuple(sorted(t for t in factors.items() if t[1])))


NATURAL = Exponent()
Rule = IntEnum("Rule", "OBSERVED FIXED SCALED SUM PRODUCT CONTRACTION POWER RESCALED SATURATED", start=0)


class RangeValue(NamedTuple):
    rule: Rule
    peak: float
    rms: float
    operands: list[int]
    exponent: Exponent
    variable: int


class RangeVariable(NamedTuple):
    preferred: Exponent
    is_cotangent: bool


class Scalar(NamedTuple):
    coefficient: float
    exponent: Exponent


@dataclass(frozen=True)
class Scaled:
    """A stored tensor, and the index of its entry among the range values."""

    node: Node
    value: int
    exponent: Exponent
    is_cotangent: bool = False
    has_own_scale: bool = False  # Whether no matmul lies between it and the choice of its variable.


@dataclass
class Scaling:
    """The scaled graph's outputs, and the description from which the runtime chooses its exponents."""

    outputs: list[Scaled] = field(default_factory=list)
    inputs: dict[int, int] = field(default_factory=dict)  # Input index to range value.
    ends: list[int] = field(default_factory=list)  # The number of values at the end of each phase.
    sums: dict[Node, int] = field(default_factory=dict)  # The range value of each matmul and reduce_sum.
    values: list[RangeValue] = field(default_factory=list)
    variables: list[RangeVariable] = field(default_factory=list)
    chosen: tuple[list[int], list[int]] = field(default_factory=lambda: ([], []))  # Variables, by phase.
    watched: tuple[dict[int, Node], dict[int, Node]] = field(default_factory=lambda: ({}, {}))
