"""Compiles a kernel: two programs, the taps between them, and the plan that cc/runtime/plan.h describes."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from jax_ane.compiler.backend.emit import emit
from jax_ane.compiler.frontend.kernel import Kernel
from jax_ane.compiler.frontend.lowering import lower
from jax_ane.compiler.ir.exponents import BACKWARD, FORWARD, Exponent, Scalar, Scaled, Scaling
from jax_ane.compiler.ir.graph import REDUCTIONS, Graph, Node, Shape, ancestors
from jax_ane.compiler.passes import elementary
from jax_ane.compiler.passes.legalize import ROW_MULTIPLE, Legalizer, Window, round_up, slot_shape, window
from jax_ane.compiler.passes.scaling import scale
from jax_ane.native import mil

_EXPENSIVE = REDUCTIONS | {"matmul", "softmax"}
_PER_PROGRAM = frozenset({"constant", "scalar", "zeros"})


class Transfer(NamedTuple):
    buffer: int
    value: int
    windows: list[tuple[int, Window]]  # With their slots.


class Phase(NamedTuple):
    inputs: list[int]
    outputs: list[int]
    weights: list[Transfer]
    operands: list[Transfer]
    results: list[Transfer]
    zeros: list[int]
    scalar_slot: int
    scalars: list[Scalar]
    peak_slot: int
    watched: list[int]
    variables: list[int]
    end_value: int


@dataclass(frozen=True)
class Program:
    """One MIL program. `weights` and `operands` are indices among the kernel's inputs, in the order of the call."""

    mil: str
    weights: tuple[int, ...]
    operands: tuple[int, ...]
    phase: Phase


@dataclass(frozen=True)
class Compiled:
    key: str
    plan: str
    slots: tuple[Shape, ...]
    programs: tuple[Program, ...]  # Forward, and then backward if the kernel has one.

    def layout(self, weight: Transfer) -> list[int]:
        """How to stage a weight, as `jax_ane_stage` takes it."""
        return [n for slot, place in weight.windows for n in (*self.slots[slot], *place)]


@lru_cache(maxsize=512)
def compile_kernel(kernel: Kernel, chip_name: str) -> Compiled:
    chip, graph = mil.chip(chip_name), Graph()
    weights = {i for i, is_weight in enumerate(kernel.is_weight) if is_weight}
    cotangents = range(len(kernel.is_weight), len(kernel.function.inputs))
    scaling = scale(graph, lower(kernel.function, graph, chip.max_extent), kernel.num_outputs, weights, cotangents)
    planner = _Planner(graph, scaling, kernel.num_outputs, weights, chip)
    programs = planner.programs()
    plan = " ".join(_tokens((planner.slots, scaling.values, scaling.variables, [p.phase for p in programs])))
    key = hashlib.sha256("".join([plan, *(p.mil for p in programs)]).encode()).hexdigest()
    return Compiled(key, plan, tuple(planner.slots), programs)


def _tokens(item: Any) -> Iterator[str]:
    """Tuples are records and lists are vectors, but an exponent's terms are a tuple that stands for a vector."""
    if isinstance(item, list):
        yield str(len(item))
    if isinstance(item, Exponent):
        item = (item.constant, list(item.terms))
    if isinstance(item, list | tuple):
        for part in item:
            yield from _tokens(part)
    else:
        yield repr(float(item) if isinstance(item, float) else int(item))


def choose_taps(forward: set[Node], backward_roots: Sequence[Node]) -> list[Node]:
    """The forward values to keep for the backward program, which recomputes cheap ones where that moves less."""
    behind = ancestors(backward_roots, forward)
    needed = {x.base for x in behind if x in forward and x.op not in _PER_PROGRAM}
    anchors = {x for x in forward if x.op in _EXPENSIVE or x.op == "staged"}
    groups: list[tuple[set[Node], set[Node]]] = []  # Values, and the expensive ones that they all come from.
    for x in sorted(needed, key=lambda x: x.number):
        values, sources = {x}, {y for y in ancestors([x], anchors) if y.op in _EXPENSIVE}
        for group in [group for group in groups if not sources.isdisjoint(group[1])]:
            groups.remove(group)
            values, sources = values | group[0], sources | group[1]
        groups.append((values, sources))
    size = lambda nodes: sum(math.prod(x.shape[:-1]) * round_up((1, *x.shape)[-1], ROW_MULTIPLE) for x in nodes)
    return sorted((x for group in groups for x in min(group, key=size)), key=lambda x: x.number)


class _Planner:
    def __init__(self, graph: Graph, scaling: Scaling, num_forward: int, weights: set[int], chip: Any) -> None:
        self.g, self.scaling, self.weights, self.chip = graph, scaling, weights, chip
        self.results = scaling.outputs[:num_forward], scaling.outputs[num_forward:]
        roots = [
            [x.node.base for x in self.results[p]] + list(scaling.watched[p].values()) for p in (FORWARD, BACKWARD)
        ]
        self.legal = Legalizer(graph, roots[FORWARD] + roots[BACKWARD], chip)
        self.untiled = ancestors(roots[FORWARD]), ancestors(roots[BACKWARD], ancestors(roots[FORWARD]))
        self.slots: list[Shape] = []
        self.held: dict[tuple[Node, Shape], int] = {}  # The slot that holds a node in a shape.

    def _place(self, node: Node) -> tuple[Node, Shape]:
        return node.base, node.shape if node.op == "staged" else slot_shape(node.shape, self.chip)

    def _new_slot(self, shape: Shape) -> int:
        self.slots.append(shape)
        return len(self.slots) - 1

    def _watches(self, phase: int) -> list[tuple[int, Node]]:
        """Each watched value with a tile of it. The host watches the results itself."""
        results = {x.node.base for x in self.results[phase]}
        watched = self.scaling.watched[phase].items()
        tiles = [(v, tile) for v, x in watched if x.base not in results for tile in self.legal.tiles[x].values()]
        own = [x for x in self.untiled[phase] if phase == FORWARD or x not in self.untiled[FORWARD]]
        return tiles + [(self.scaling.sums[x], part) for x in own for part in self.legal.partial_sums.get(x, ())]

    def _roots(self, phase: int) -> list[Node]:
        """The tiles of the results, and then the peaks if there are any."""
        tiles = [tile for x in self.results[phase] for tile in self.legal.tiles[x.node.base].values()]
        peaks = [elementary.magnitude(self.g, x, list(range(len(x.shape)))) for _, x in self._watches(phase)]
        return tiles + ([self.g.concat([self.g.reshape(x, (1, 1, 1)) for x in peaks])] if peaks else [])

    def programs(self) -> tuple[Program, ...]:
        forward, backward = self._roots(FORWARD), self._roots(BACKWARD)
        taps = choose_taps(set(ancestors(forward)), backward)
        first = self._program(FORWARD, forward, taps, [])
        return (first, self._program(BACKWARD, backward, [], taps)) if backward else (first,)

    def _program(self, phase: int, roots: list[Node], taps_out: list[Node], taps_in: list[Node]) -> Program:
        outputs = [place for place in dict.fromkeys(map(self._place, roots + taps_out)) if place not in self.held]
        nodes = ancestors((node for node, _ in outputs), taps_in)
        inputs = {x: self._place(x)[1] for x in nodes if x in taps_in or x.op in ("staged", "zeros")}
        scalars = [x for x in nodes if x.op == "scalar"]
        text = emit(inputs, scalars, outputs, self.chip.max_extent) if outputs else ""

        staged: dict[int, list[tuple[int, Window]]] = {}
        input_slots = []
        for x, shape in inputs.items():
            slot = None if x.op == "zeros" else self.held.get((x, shape))
            input_slots.append(self._new_slot(shape) if slot is None else slot)
            if slot is None and x.op == "staged":
                self.held[x, shape] = input_slots[-1]
                staged.setdefault(x.attribute[0], []).append((input_slots[-1], x.attribute[1]))
        scalar_slot = self._new_slot((len(scalars), 1, ROW_MULTIPLE)) if scalars else -1
        written = {place: self._new_slot(place[1]) for place in outputs}
        self.held |= {place: slot for place, slot in written.items() if place not in self.held}
        slot_of = self.held | written

        def result(buffer: int, x: Scaled) -> Transfer:
            whole = x.node.base
            places = [
                (tile, window(whole.shape, at, tile.shape, self.chip)) for at, tile in self.legal.tiles[whole].items()
            ]
            return Transfer(buffer, x.value, [(slot_of[self._place(tile)], place) for tile, place in places])

        weights = tuple(i for i in staged if phase == FORWARD and i in self.weights)
        operands = tuple(i for i in staged if i not in weights)
        transfers = lambda indices: [Transfer(n, self.scaling.inputs[i], staged[i]) for n, i in enumerate(indices)]
        watched = [value for value, _ in self._watches(phase)]
        description = Phase(
            inputs=input_slots + [scalar_slot] * bool(scalars),
            outputs=list(written.values()),
            weights=transfers(weights),
            operands=transfers(operands),
            results=[result(i, x) for i, x in enumerate(self.results[phase])],
            zeros=[slot for x, slot in zip(inputs, input_slots) if x.op == "zeros"],
            scalar_slot=scalar_slot,
            scalars=[x.attribute for x in scalars],
            peak_slot=slot_of[self._place(roots[-1])] if watched else -1,
            watched=watched,
            variables=self.scaling.chosen[phase],
            end_value=self.scaling.ends[phase],
        )
        return Program(text, weights, operands, description)
