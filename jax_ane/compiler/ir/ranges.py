"""Symbolic exponents, and the description from which the runtime gives them numbers (cc/runtime/ranges/ranges.h)."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from jax_ane.native import plan


@dataclass(frozen=True, order=True)
class Exponent:
    """`constant + sum(factor * variable)`, with terms (variable, factor) in the order of the variables."""

    constant: int = 0
    terms: tuple[tuple[int, int], ...] = ()

    def __add__(self, other: Exponent) -> Exponent:
        factors = Counter(dict(self.terms))
        factors.update(dict(other.terms))
        terms = sorted((variable, factor) for variable, factor in factors.items() if factor)
        return Exponent(self.constant + other.constant, tuple(terms))

    def __neg__(self) -> Exponent:
        return Exponent(-self.constant, tuple((variable, -factor) for variable, factor in self.terms))

    def __sub__(self, other: Exponent) -> Exponent:
        return self + -other

    def __str__(self) -> str:
        multiple = {1: "+", -1: "-"}
        text = "".join(f"{multiple.get(factor, f'{factor:+}')}e{variable}" for variable, factor in self.terms)
        return (text + (f"{self.constant:+}" if self.constant else "")).removeprefix("+") or "0"

    def for_plan(self) -> plan.Exponent:
        return plan.Exponent(constant=self.constant, terms=[plan.Term(variable=v, factor=f) for v, f in self.terms])


NATURAL = Exponent()  # Of a value that is stored unscaled.


class Multiplier(NamedTuple):
    """`coefficient * 2**exponent`, or `coefficient * exponent`, which the host works out in each call."""

    coefficient: float
    exponent: Exponent
    is_linear: bool = False

    def __str__(self) -> str:
        return f"{self.coefficient:g} * {'' if self.is_linear else '2^'}({self.exponent})"

    def for_plan(self) -> plan.Scalar:
        return plan.Scalar(coefficient=self.coefficient, exponent=self.exponent.for_plan(), is_linear=self.is_linear)


@dataclass
class Ranges:
    """A tensor that `values[i]` describes is stored as `real / 2**exponents[i]`."""

    values: list[plan.RangeValue] = field(default_factory=list)
    exponents: list[Exponent] = field(default_factory=list)
    variables: list[plan.RangeVariable] = field(default_factory=list)
    chosen: tuple[list[int], list[int]] = field(default_factory=lambda: ([], []))  # The variables of each phase.
    ends: list[int] = field(default_factory=list)  # The number of values at the end of each phase.

    def bounds_partial_sums(self, value: int | None) -> bool:
        """Whether no two pieces of this contraction can overflow with opposite signs, which would hide both."""
        if value is None:
            return False
        rule = self.values[value].rule
        return self.values[value].needs_proof or (isinstance(rule, plan.Contraction) and rule.left.sum_is_bounded)

    def needs_checked_terms(self, value: int | None) -> bool:
        """Whether the pieces of this sum, if it is cut up, need overflow checks. A proof would cover them too."""
        return value is not None and not self.values[value].needs_proof
