"""Cuts the graph into a forward and a backward program, and numbers the surfaces that they use."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from jax_ane.compiler.backend.column_blocks import in_column_blocks
from jax_ane.compiler.backend.residuals import choose_residuals, stack_small_residuals
from jax_ane.compiler.backend.row_blocks import in_row_blocks
from jax_ane.compiler.backend.windows import window
from jax_ane.compiler.ir.graph import Graph, Output, Peaks, Phase, Port, Result, copy
from jax_ane.compiler.ir.node import Node, ancestors
from jax_ane.compiler.ir.rates import REFERENCE_CHIP, rates_of
from jax_ane.compiler.ir.types import DType, Shape, Type
from jax_ane.compiler.ir.work import ELEMENT_BYTES, ON_CHIP_BYTES, work_of
from jax_ane.compiler.ops.leaves import ENTRY, INPUT, SCALAR, SURFACE, ZEROS, Binding, Entry, Kind
from jax_ane.compiler.ops.moves import CONCAT, IN_MEMORY, reshape
from jax_ane.compiler.passes.pad import slot_shape
from jax_ane.native import ROW_MULTIPLE, mil, plan

NO_SLOT = -1
_LEAST_GAIN = 0.03  # Blocks of rows lengthen a program, so they must save this share of its projected time.

Content = tuple[Node, Shape]  # What a slot holds: a node's elements, as channels, rows and columns.


@dataclass(frozen=True)
class Piece:
    """One program. `weights` and `operands` are indices among the kernel's inputs, in the order of the call."""

    graph: Graph
    weights: tuple[int, ...]
    operands: tuple[int, ...]
    describe: Callable[..., plan.Phase]  # Takes the `conv_mil`.


def split(graph: Graph, chip: mil.Chip) -> tuple[list[Piece], list[Shape]]:
    """Returns the forward program, the backward one if there are backward results, and the shapes of their slots."""
    splitter, residuals = _Splitter(graph, chip), choose_residuals(graph)
    slices = stack_small_residuals(graph, residuals, chip.max_extent)
    residuals = list(dict.fromkeys(slices[x].operands[0] if x in slices else x for x in residuals))
    pieces = [splitter.piece(Phase.FORWARD, kept=residuals, given=[], slices={})]
    if any(role.phase == Phase.BACKWARD for _, role in graph.outputs):
        pieces.append(splitter.piece(Phase.BACKWARD, kept=[], given=residuals, slices=slices))
    return pieces, splitter.slots


class _Splitter:
    def __init__(self, graph: Graph, chip: mil.Chip) -> None:
        assert graph.ranges, "the graph must be scaled"
        self.graph, self.ranges, self.chip = graph, graph.ranges, chip
        self.slots: list[Shape] = []
        self.held: dict[Content, int] = {}

    def _content(self, node: Node) -> Content:
        return node.base, node.shape if node.op is INPUT else slot_shape(node.shape, self.chip)

    def _new_slot(self, shape: Shape) -> int:
        self.slots.append(shape)
        return len(self.slots) - 1

    def piece(self, phase: Phase, kept: list[Node], given: list[Node], slices: dict[Node, Node]) -> Piece:
        """The phase's program also writes the residuals that are `kept`, and reads those that are `given`.

        The values in `slices` are not computed, but cut out of a given residual.
        """
        outputs = [x for x in self.graph.outputs if x.role.phase == phase]
        wanted = dict.fromkeys(map(self._content, [x.node for x in outputs] + kept))
        written = [content for content in wanted if content not in self.held]
        residuals = set(given)
        nodes = ancestors((node for node, _ in written), residuals | slices.keys())
        nodes += dict.fromkeys(slices[x].operands[0] for x in nodes if x in slices)
        read = [self._content(x) for x in nodes if x in residuals or x.op in (INPUT, ZEROS)]
        scalars = [x for x in nodes if x.op is SCALAR]

        staged = [(x, shape) for x, shape in read if x.op is INPUT and (x, shape) not in self.held]
        self.held |= {content: self._new_slot(content[1]) for content in staged}
        zeros = {content: self._new_slot(content[1]) for content in read if content[0].op is ZEROS}
        inputs = [zeros[content] if content in zeros else self.held[content] for content in read]
        scalar_slot = self._new_slot((len(scalars), 1, ROW_MULTIPLE)) if scalars else NO_SLOT
        output_slots = {content: self._new_slot(content[1]) for content in written}
        self.held = output_slots | self.held  # An input that is passed through stays in its own slot.
        slot_of = lambda node: (self.held | output_slots)[self._content(node)]

        program = Graph(_program(phase, nodes, read, scalars, written, slices), self.ranges)
        program = _faster_form(program, phase, self.chip)
        scratch = [self._new_slot(x.shape) for x, _ in program.outputs[len(written) :]]

        sources = [x for x, _ in staged]
        is_weight = lambda x: phase == Phase.FORWARD and x.attribute.kind is Kind.WEIGHT
        weights, operands = (self._staging([x for x in sources if is_weight(x) == flag]) for flag in (True, False))
        results: dict[int, list[tuple[int, Result]]] = {}
        for node, role in outputs:
            if isinstance(role, Result):
                results.setdefault(role.index, []).append((slot_of(node), role))
        peaks = [(slot_of(node), role.range_values) for node, role in outputs if isinstance(role, Peaks)]
        peak_slot, checked = peaks[0] if peaks else (NO_SLOT, ())

        description = partial(
            plan.Phase,
            inputs=inputs + [scalar_slot] * bool(scalars),
            outputs=[*output_slots.values(), *scratch],
            weights=list(weights.values()),
            operands=list(operands.values()),
            results=[self._draining(index, tiles) for index, tiles in results.items()],
            zeros=list(zeros.values()),
            scalar_slot=scalar_slot,
            scalars=[x.attribute.for_plan() for x in scalars],
            peak_slot=peak_slot,
            checked=checked,
            variables=self.ranges.chosen[phase],
            end_value=self.ranges.ends[phase],
        )
        return Piece(program, tuple(weights), tuple(operands), description)

    def _staging(self, sources: list[Node]) -> dict[int, plan.Transfer]:
        """By the index of the kernel's input that they are tiles of."""
        tiles: dict[int, list[Node]] = {}
        for x in sources:
            tiles.setdefault(x.attribute.index, []).append(x)
        return {
            index: plan.Transfer(
                buffer=buffer,
                value=parts[0].range_value,
                windows=[window(self.held[self._content(x)], x.attribute.part, self.chip) for x in parts],
            )
            for buffer, (index, parts) in enumerate(tiles.items())
        }

    def _draining(self, index: int, tiles: list[tuple[int, Result]]) -> plan.Transfer:
        windows = [window(slot, role.part, self.chip) for slot, role in tiles if role.part]
        return plan.Transfer(buffer=index, value=tiles[0][1].range_value, windows=windows)


def _faster_form(program: Graph, phase: Phase, chip: mil.Chip) -> Graph:
    """The program whole, or in blocks of rows, with its scratch outputs."""
    whole, in_blocks = _with_scratch_outputs(program, phase, chip), in_row_blocks(in_column_blocks(program))
    if in_blocks is None:
        return whole
    in_blocks = _with_scratch_outputs(in_blocks, phase, chip)
    engine_ms = lambda x: rates_of(REFERENCE_CHIP).engine_ms(work_of(x))
    return in_blocks if engine_ms(in_blocks) < (1 - _LEAST_GAIN) * engine_ms(whole) else whole


def _with_scratch_outputs(program: Graph, phase: Phase, chip: mil.Chip) -> Graph:
    """Makes outputs of the tensors that are marked `in_memory`, and that would otherwise crowd the chip."""
    in_surfaces = {x.base for x, _ in program.outputs}
    marked = dict.fromkeys(x.operands[0].base for x in program.nodes if x.op is IN_MEMORY)
    crowds = lambda x: x.op is not SURFACE and ON_CHIP_BYTES // 8 < ELEMENT_BYTES * x.size < ON_CHIP_BYTES
    scratch = [reshape(x, slot_shape(x.shape, chip)) for x in marked if x not in in_surfaces and crowds(x)]
    ports = (Output(x, Port(phase, position)) for position, x in enumerate(scratch, len(program.outputs)))
    return replace(program, outputs=(*program.outputs, *ports))


def _last_part(x: Node) -> tuple[int, int]:
    return (max(map(_last_part, x.operands))[0] if x.op is CONCAT else x.number), x.number


def _program(
    phase: Phase,
    nodes: list[Node],
    read: list[Content],
    scalars: list[Node],
    written: list[Content],
    slices: dict[Node, Node],
) -> tuple[Output, ...]:
    """Builds `nodes` anew on surfaces. The scalars share one, which comes last."""
    new: dict[Node, Node] = {}
    for position, (x, shape) in enumerate(read):
        content = str(x.attribute) if x.op is INPUT else "zeros" if x.op is ZEROS else f"residual of {x.op.name}"
        surface = SURFACE(attribute=Binding(position, Type(x.dtype, shape), content))
        new[x] = reshape(surface.described_by(x.range_value), x.shape)
    if scalars:
        table = SURFACE(attribute=Binding(len(read), Type(DType.F16, (len(scalars), 1, ROW_MULTIPLE)), "scalars"))
        new |= {x: ENTRY(table, attribute=Entry(channel, str(x.attribute))) for channel, x in enumerate(scalars)}
    # A concatenation runs as soon as it can, which frees the room that its parts hold on chip.
    for x in sorted(nodes, key=_last_part):
        if x not in new:
            source = slices.get(x, x)
            new[x] = copy(source, *(new[operand] for operand in source.operands))
    return tuple(Output(reshape(new[x], shape), Port(phase, position)) for position, (x, shape) in enumerate(written))
