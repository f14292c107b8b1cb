"""Attention in blocks of heads and queries, whose scores fit in the engine's memory. ops/attention.py has the layouts.

No scores are saved: the backward pass computes them again, from each row's maximum. A block has only the keys that
the mask's band lets its queries see. Nodes are made in the order in which they should run, one block after another.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial, reduce
from typing import NamedTuple

from jax_ane.compiler.ir.bands import Band
from jax_ane.compiler.ir.graph import Phase
from jax_ane.compiler.ir.node import Node, Op
from jax_ane.compiler.ir.types import Shape
from jax_ane.compiler.ops.arithmetic import MINIMUM, MUL
from jax_ane.compiler.ops.functions import EXP, TANH
from jax_ane.compiler.ops.leaves import highest, zeros
from jax_ane.compiler.ops.moves import BROADCAST, concat, in_memory, join, narrow, reshape, transpose
from jax_ane.compiler.ops.products import MATMUL, PartialSums, Transposed
from jax_ane.compiler.ops.reductions import REDUCE_MAX, REDUCE_SUM
from jax_ane.compiler.ops.tiling import round_up
from jax_ane.native import ROW_MULTIPLE

# The elements that a block may keep in the 2 MiB on chip. The rest is left to small tensors from elsewhere.
ROOM = 896 * 1024
_MOST_QUERIES = 256  # Of a block under a band. With more, too many of its scores would lie outside the band.
# Each block reads all its keys from DRAM, and adds a term to dk and dv for each. With many keys, and so few queries,
# that costs more than its scores. Beyond this many keys, the backward pass therefore takes them a tile at a time.
_MOST_UNTILED_KEYS, _KEYS_IN_A_TILE = 1024, 512
_MOST_BLOCKS, _MOST_STRIPS = 1024, 256  # Beyond these, blocks grow instead, so that the program does not.
_MOST_DOUBLINGS = 12  # Of their room. Under a band, more room may never make them few enough.


class Attention(NamedTuple):
    """The settings of one attention.

    Attributes:
      hidden_rows: what a row that the mask hides whole gives, as for `markers.hide`.
      factor: the scores are `q @ k.T` times this, a number near one. The engine applies it along with other operations.
      cap: if there is one, they then become `cap * tanh(scores)`. The gradients of q and k lack the factor `cap`.
      gain: the factor by which the probabilities, and so the output, are scaled up. Range control sets it.
    """

    band: Band | None = None
    hidden_rows: str = "undefined"
    factor: float = 1
    cap: float | None = None
    gain: float = 1


class Strip(NamedTuple):
    queries: range
    keys: range


class Heads(NamedTuple):
    """The examples and the key/value heads that share a block."""

    examples: range
    heads: range

    @property
    def size(self) -> int:
        return len(self.examples) * len(self.heads)


def strips(queries: int, keys: int, group: int, band: Band | None, size: Callable[..., int], room: int) -> list[Strip]:
    """Cuts the queries into strips that are as long as they can be, with `size(strip, next strip)` within `room`."""
    step = ROW_MULTIPLE // math.gcd(group, ROW_MULTIPLE)  # A block's rows are summed over, and would be padded (C14).
    granule = ROW_MULTIPLE if keys <= 1024 else 256  # Strips with the same keys add their gradients in fewer steps.

    def strip(start: int, stop: int) -> Strip:
        first = start + band.lowest if band and start else 0
        last = stop + band.highest if band and stop < queries else keys
        first = min(max(first, 0), keys - 1) // granule * granule
        return Strip(range(start, stop), range(first, min(round_up(max(last, first + 1), granule), keys)))

    # Under a causal mask the last strip has the most keys, so this starts there. The first strip takes what is left.
    found, stop = list[Strip](), queries
    while stop:
        starts = range(0, stop, step)
        if band and stop > 1.25 * _MOST_QUERIES:
            starts = starts[round_up(stop - _MOST_QUERIES, step) // step :]
        candidates = [strip(start, stop) for start in starts]
        found.insert(0, next((x for x in candidates if size(x, *found[:1]) <= room), candidates[-1]))
        stop = found[0].queries.start
    return found


class _Blocks:
    """The blocks of one attention, and how arrays are cut into them and joined again.

    A block of queries is [heads, rows, E], where `heads` runs over `Heads`, and `rows` over queries and then G.
    """

    def __init__(self, attention: Attention, q: Node, k: Node, visible: Node | None, phase: Phase) -> None:
        self.attention, self.phase = attention, phase
        self.batch, self.queries, self.heads, self.group, _ = q.shape
        is_tiled = phase == Phase.BACKWARD and k.shape[1] > _MOST_UNTILED_KEYS
        self._tile_keys = _KEYS_IN_A_TILE if is_tiled else k.shape[1]

        def size(strip: Strip, following: Strip | None = None) -> int:
            """For one key/value head. Two arrays of scores are alive at a time, and two of the size of the queries.

            Where the keys change, so are the sums for dk and dv, which are then cut in two.
            """
            keys, width = min(len(strip.keys), self._tile_keys), k.shape[3]
            has_sums = phase == Phase.BACKWARD and following is not None and following.keys != strip.keys
            return 2 * self.group * len(strip.queries) * (keys + width) + 2 * has_sums * keys * width

        for room in (ROOM << doublings for doublings in range(_MOST_DOUBLINGS + 1)):
            self.strips = strips(self.queries, k.shape[1], self.group, attention.band, size, room)
            heads = room // max(itertools.starmap(size, itertools.zip_longest(self.strips, self.strips[1:])))
            self.together = _largest_divisor(self.batch, heads // self.heads), _largest_divisor(self.heads, heads)
            count = sum(len(self.tiles(x)) for x in self.strips) * self.batch * self.heads // math.prod(self.together)
            if count <= _MOST_BLOCKS and len(self.strips) <= _MOST_STRIPS:
                break
        self._visible = visible and in_memory(visible, phase)
        self._any_visible = visible and REDUCE_MAX(visible, attribute=(4,))

    def __iter__(self) -> Iterator[Heads]:
        examples, heads = self.together
        for i, j in itertools.product(range(0, self.batch, examples), range(0, self.heads, heads)):
            yield Heads(range(i, i + examples), range(j, j + heads))

    def tiles(self, strip: Strip) -> dict[int, Strip]:
        """Cuts its keys on a grid that all strips share. Returns the parts by their places in that grid."""
        first, stop, step = strip.keys.start, strip.keys.stop, self._tile_keys
        starts = range(first // step * step, stop, step)
        return {x // step: strip._replace(keys=range(max(x, first), min(x + step, stop))) for x in starts}

    def of_queries(self, x: Node, heads: Heads, strip: Strip) -> Node:
        """[B, T, K, G, E] -> [heads, rows, E]."""
        part = transpose(_part(x, heads.examples, strip.queries, heads.heads), (0, 2, 1, 3, 4))
        return reshape(part, (heads.size, len(strip.queries) * self.group, x.shape[-1]))

    def keys_by_head(self, x: Node, is_transposed: bool = False) -> Node:
        """[B, S, K, E] -> [B, K, S, E], or [B, K, E, S]."""
        return in_memory(transpose(x, (0, 2, 3, 1) if is_transposed else (0, 2, 1, 3)), self.phase)

    def of_rows(self, x: Node, heads: Heads, strip: Strip) -> Node:
        """[B * K, T * G] -> [heads, rows, 1]."""
        first = heads.examples.start * self.heads + heads.heads.start
        column = reshape(narrow(x, 0, first, heads.size), (heads.size, x.shape[1], 1))
        return narrow(column, 1, strip.queries.start * self.group, len(strip.queries) * self.group)

    def scores(self, q: Node, keys_last: Node, heads: Heads, strip: Strip) -> tuple[Node, Node | None]:
        """The [heads, rows, keys] scores before the mask, and with a cap the tanh that they are a multiple of."""
        scores = _product(q, _of_keys(keys_last, -1, heads, strip))
        if self.attention.cap and TANH.expand:
            capped = TANH.expand(None, scores)
            return capped * self.attention.cap, capped
        return scores, None

    def masked(self, scores: Node, heads: Heads, strip: Strip) -> Node:
        """Takes the minimum with a ceiling that lies far below the hidden scores, and far above the others."""
        if not self._visible:
            return scores
        ceiling = (self._mask_block(self._visible, heads, strip) - 0.5) * highest()
        return self._with_mask(MINIMUM, scores, ceiling, heads, strip)

    def weights(self, scores: Node, maximum: Node, heads: Heads, strip: Strip) -> Node:
        """`exp(masked(scores) - maximum)`. No visible weight exceeds one, so the mask itself can serve as a ceiling."""
        if not self._visible or self.attention.hidden_rows != "undefined":
            return EXP(self.masked(scores, heads, strip) - maximum)
        mask = self._mask_block(self._visible, heads, strip)
        return self._with_mask(MINIMUM, EXP(scores - maximum), mask, heads, strip)

    def zero_if_hidden(self, x: Node, heads: Heads, strip: Strip) -> Node:
        """Zeroes the rows of a block in which the mask hides every score."""
        assert self._any_visible
        return self._with_mask(MUL, x, self._mask_block(self._any_visible, heads, strip), heads, strip)

    def _with_mask(self, op: Op, x: Node, mask_block: Node, heads: Heads, strip: Strip) -> Node:
        spread = reshape(x, (len(heads.examples), len(heads.heads), len(strip.queries), self.group, x.shape[-1]))
        return reshape(op(spread, mask_block), x.shape)

    def _mask_block(self, mask: Node, heads: Heads, strip: Strip) -> Node:
        """[B, T, K, G, S] -> [examples, heads, queries, G, keys]. An axis of size one stays so."""
        ranges = (heads.examples, strip.queries, heads.heads, range(self.group), strip.keys)
        part = transpose(_part(mask, *(r if n > 1 else range(1) for r, n in zip(ranges, mask.shape))), (0, 2, 1, 3, 4))
        if heads.size > 1 and part.shape[2] > 1 and part.shape[3] < self.group:
            # Otherwise heads, queries and G would need an axis each, and MIL's first axis would have to broadcast.
            return BROADCAST(part, zeros((1, 1, 1, self.group, 1)))
        return part

    def joined_tokens(self, parts: Sequence[Node], shape: Shape) -> Node:
        """Joins one [tokens, heads, ...] array for each `Heads` into an array of `shape`, [B, tokens, K, ...]."""
        (examples, heads), whole = self.together, concat(parts)
        width = math.prod(shape[3:])
        grid = (self.batch // examples, self.heads // heads, shape[1], examples, heads * width)
        return reshape(transpose(reshape(whole, grid), (0, 3, 2, 1, 4)), shape)

    def joined_queries(self, blocks: Sequence[Node], shape: Shape) -> Node:
        """Joins blocks from `tokens_first`, in the order of heads and then of strips, into [B, T, K, G, E]."""
        return self.joined_tokens(list(map(concat, _runs(blocks, len(self.strips)))), shape)

    def tokens_first(self, block: Node) -> Node:
        """[heads, rows, E] -> [queries, heads, G, E]."""
        heads, rows, width = block.shape
        return transpose(reshape(block, (heads, rows // self.group, self.group, width)), (1, 0, 2, 3))

    def joined_rows(self, blocks: Sequence[Node]) -> Node:
        """Joins [heads, rows, 1] blocks, in the order of heads and then of strips, into [B * K, T * G]."""
        columns = (join(run, 1) for run in _runs(blocks, len(self.strips)))
        return concat([reshape(x, x.shape[:2]) for x in columns])


def _largest_divisor(n: int, limit: int) -> int:
    return max(d for d in range(1, max(min(n, limit), 1) + 1) if n % d == 0)


def _runs(items: Sequence[Node], length: int) -> list[Sequence[Node]]:
    return [items[start : start + length] for start in range(0, len(items), length)]


def _part(x: Node, *ranges: range) -> Node:
    for axis, kept in enumerate(ranges):
        x = narrow(x, axis, kept.start, len(kept))
    return x


def _of_keys(x: Node, axis: int, heads: Heads, strip: Strip) -> Node:
    """The block's part of an array from `keys_by_head`, whose keys lie along `axis`."""
    part = reshape(_part(x, heads.examples, heads.heads), (heads.size, *x.shape[2:]))
    return narrow(part, axis, strip.keys.start, len(strip.keys))


def _product(a: Node, b: Node, transposes_left: bool = False) -> Node:
    return MATMUL(a, b, attribute=Transposed(left=transposes_left))


def _times(x: Node, factor: float) -> Node:
    return x if factor == 1 else x * factor


@lru_cache(maxsize=1)  # Each part asks for the same blocks.
def forward(attention: Attention, q: Node, k: Node, v: Node, visible: Node | None = None) -> dict[str, Node]:
    """The `output`; each row's `maximum` score and `total` of exponentials; and `checked`, the maxima that count."""
    blocks, q = _Blocks(attention, q, k, visible, Phase.FORWARD), in_memory(q, Phase.FORWARD)
    keys_last, values = blocks.keys_by_head(_times(k, attention.factor), is_transposed=True), blocks.keys_by_head(v)

    def block(heads: Heads, strip: Strip) -> tuple[Node, Node, Node, Node]:
        scores, _ = blocks.scores(blocks.of_queries(q, heads, strip), keys_last, heads, strip)
        scores = blocks.masked(scores, heads, strip)
        maximum = REDUCE_MAX(scores, attribute=(2,))
        weights = EXP(scores - maximum)
        total = REDUCE_SUM(weights, attribute=(2,))
        output = _product(weights * (attention.gain / total), _of_keys(values, -2, heads, strip))
        checked = maximum if attention.hidden_rows == "undefined" else blocks.zero_if_hidden(maximum, heads, strip)
        return blocks.tokens_first(output), maximum, total, checked

    # All heads of a strip run in turn, so that its part of the mask is prepared once and stays on chip.
    done = {(heads, strip): block(heads, strip) for strip in blocks.strips for heads in blocks}
    outputs, *statistics = zip(*(done[key] for key in itertools.product(blocks, blocks.strips)))
    rows = dict(zip(("maximum", "total", "checked"), map(blocks.joined_rows, statistics)))
    return {"output": blocks.joined_queries(outputs, (*q.shape[:-1], v.shape[-1])), **rows}


@lru_cache(maxsize=1)
def backward(
    attention: Attention,
    q: Node,
    k_for_scores: Node,
    v: Node,
    k: Node,
    maximum: Node,
    total: Node,
    output: Node,
    dy: Node,
    visible: Node | None = None,
) -> dict[str, Node]:
    """`dq`, `dk` and `dv`. `output` is in the units of `v`.

    The probabilities are `weights / total`. The division is applied to the rows of `dy`, which are shorter. The
    softmax's gradient needs each row's weighted mean of `d_weights`, and that equals the row's sum of `dy * output`.
    """
    blocks = _Blocks(attention, q, k, visible, Phase.BACKWARD)
    q, dy, inverse_total = in_memory(q, Phase.BACKWARD), in_memory(dy, Phase.BACKWARD), 1 / total
    keys_last = blocks.keys_by_head(_times(k_for_scores, attention.factor), is_transposed=True)
    keys, values_last = blocks.keys_by_head(k), blocks.keys_by_head(v, is_transposed=True)
    means = reshape(transpose(REDUCE_SUM(dy * output, attribute=(4,)), (0, 2, 1, 3, 4)), total.shape) * inverse_total

    def gradients_of_strip(heads: Heads, strip: Strip, key_sums: _Sums, value_sums: _Sums) -> Node:
        """Adds its terms to the sums for dk and dv, and returns its part of dq."""
        queries = blocks.of_queries(q, heads, strip)
        inverse, row_maximum, mean = (blocks.of_rows(x, heads, strip) for x in (inverse_total, maximum, means))
        d_output = through_scores = blocks.of_queries(dy, heads, strip) * inverse
        if attention.hidden_rows == "constant":
            through_scores, mean = (blocks.zero_if_hidden(x, heads, strip) for x in (d_output, mean))
        tiles, terms = blocks.tiles(strip), []
        sums = PartialSums(len(tiles))
        for place, tile in tiles.items():
            scores, capped = blocks.scores(queries, keys_last, heads, tile)
            weights = blocks.weights(scores, row_maximum, heads, tile)
            value_sums[place].add(_product(d_output, weights, transposes_left=True), tile.keys)
            d_weights = _product(through_scores, _of_keys(values_last, -1, heads, tile))
            d_scores = (d_weights - mean) * weights
            if capped:
                d_scores *= (1 - capped) * (capped + 1)
            terms.append(sums.term(_product(d_scores, _of_keys(keys, -2, heads, tile))))
            key_sums[place].add(_product(queries, d_scores, transposes_left=True), tile.keys)
        return blocks.tokens_first(_times(sums.restored(reduce(Node.__add__, terms)), attention.factor))

    dq, dk, dv = {}, [], []
    for heads in blocks:
        key_sums, value_sums = (_Sums(partial(_SumOverStrips, len(blocks.strips))) for _ in range(2))
        for strip in reversed(blocks.strips):
            dq[heads, strip] = gradients_of_strip(heads, strip, key_sums, value_sums)
        dk.append(concat([key_sums[place].total() for place in sorted(key_sums)]))
        dv.append(concat([value_sums[place].total() for place in sorted(value_sums)]))
    return {
        "dq": blocks.joined_queries([dq[key] for key in itertools.product(blocks, blocks.strips)], q.shape),
        "dk": _times(blocks.joined_tokens(dk, k.shape), attention.factor),
        "dv": blocks.joined_tokens(dv, v.shape),
    }


class _SumOverStrips:
    """Adds up the strips' [heads, E, keys] terms of dk or dv, whose ranges of keys overlap and move downward."""

    def __init__(self, count: int) -> None:
        self._sums = PartialSums(count)
        self._done: list[Node] = []  # [keys, heads, E], for the keys that no later strip sees.
        self._open: list[tuple[Node, range]] = []  # The sums for the other keys, in pieces.

    def add(self, term: Node, keys: range) -> None:
        self._finish(keys.stop)
        term = self._sums.term(term)
        part = lambda kept: narrow(term, 2, kept.start - keys.start, len(kept))
        new = range(keys.start, self._open[0][1].start if self._open else keys.stop)
        self._open = [(x + part(kept), kept) for x, kept in self._open]
        if new:
            self._open.insert(0, (part(new), new))

    def _finish(self, start: int) -> None:
        """Sets the keys from `start` on aside."""
        while self._open and self._open[-1][1].stop > start:
            x, keys = self._open.pop()
            if kept := range(keys.start, start):
                self._open.append((narrow(x, 2, 0, len(kept)), kept))
            self._done.insert(0, transpose(narrow(x, 2, len(kept), len(keys) - len(kept)), (2, 0, 1)))

    def total(self) -> Node:
        self._finish(0)
        return self._sums.restored(concat(self._done))


_Sums = defaultdict[int, _SumOverStrips]  # For each tile of keys, by its place.
