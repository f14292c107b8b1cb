"""A graph: the nodes that some outputs are computed from, and what each output is for."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from jax_ane.compiler.ir.node import Node, ancestors
from jax_ane.compiler.ir.ranges import Ranges
from jax_ane.compiler.ir.types import Shape


class UnsupportedError(NotImplementedError):
    """A function that the Neural Engine cannot run."""


class Phase(enum.IntEnum):
    FORWARD = 0
    BACKWARD = 1


class Part(NamedTuple):
    """Where a tile lies in one of the host's arrays."""

    whole: Shape
    origin: Shape
    shape: Shape


@dataclass(frozen=True)
class Result:
    """The phase's result of this index, or a part of it."""

    phase: Phase
    index: int
    range_value: int | None = None
    part: Part | None = None


@dataclass(frozen=True)
class OverflowCheck:
    """A tensor that may have overflowed, whose largest magnitude the host needs to know."""

    phase: Phase
    range_value: int


@dataclass(frozen=True)
class Peaks:
    """The largest magnitudes of these checked values, along the first axis."""

    phase: Phase
    range_values: tuple[int, ...]


@dataclass(frozen=True)
class Port:
    """A program's output surface, by its position."""

    phase: Phase
    position: int


class Output(NamedTuple):
    node: Node
    role: Result | OverflowCheck | Peaks | Port


@dataclass(frozen=True, eq=False)
class Graph:
    """Both phases of a kernel, or after the backend's split one of them. Range control adds the `ranges`."""

    outputs: tuple[Output, ...]
    ranges: Ranges | None = None

    @cached_property
    def nodes(self) -> list[Node]:
        """Operands first."""
        return ancestors(x.node for x in self.outputs)

    @cached_property
    def forward(self) -> set[Node]:
        """The nodes that the forward phase computes."""
        return set(ancestors(x.node for x in self.outputs if x.role.phase == Phase.FORWARD))

    @cached_property
    def users(self) -> dict[Node, list[Node | Output]]:
        users: dict[Node, list[Node | Output]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for x in node.operands:
                users[x].append(node)
        for output in self.outputs:
            users[output.node].append(output)
        return users

    def readers(self, x: Node) -> list[Node | Output]:
        """The users of `x` and of its reshapes, other than those reshapes."""
        found: list[Node | Output] = []
        for user in self.users[x]:
            found += self.readers(user) if isinstance(user, Node) and user.op.keeps_order else [user]
        return found

    def rewrite(self, rule: Callable[..., Node | None]) -> Graph:
        """Builds the graph anew. `rule(node, *new_operands)` gives a node's replacement, or None to keep it."""
        new: dict[Node, Node] = {}
        for node in self.nodes:
            operands = [new[x] for x in node.operands]
            new[node] = rule(node, *operands) or copy(node, *operands)
        return replace(self, outputs=tuple(Output(new[node], role) for node, role in self.outputs))


def copy(node: Node, *operands: Node) -> Node:
    """`node` on other operands that hold the same values, so that its range still applies."""
    result = node.like(*operands)
    is_new = result.op is node.op and result.operands == operands
    return result.described_by(node.range_value) if is_new and node.range_value is not None else result
