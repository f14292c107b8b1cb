"""Deals the training data into updates.

A run numbers its sequences from 0, over all processes, and a sequence depends only on the seed and its number. So the
position in the data is one integer, and several processes together draw what one would with their joined batch.

Examples are packed into rows. Either an update fills its rows, so that it has one shape and little padding, or it takes
a fixed number of examples, and is padded to the next of a few sizes. Both take the examples in the same order: they are
shuffled, packed, and then listed row by row. So filling a row just means taking examples for as long as they fit.
"""

import bisect
import dataclasses
import functools
import itertools
import math
import sys
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jax_ane.data import batches, packing
from jax_ane.data.batches import Batch
from jax_ane.data.datasets import Dataset, Examples, Stream
from jax_ane.data.rules import DataRules

_FEWEST_UPDATES = 50  # in an epoch, for which default updates are made smaller
# One more padded shape is compiled if it saves this share of all computed tokens. Runs stored with version 2 of the
# data rules keep their value, since the order of their examples depends on it.
_SMALLEST_SAVING, _SMALLEST_SAVING_IN_VERSION_2 = 0.03, 0.1

_PACKED_AT_ONCE = 2**14  # examples, so that the first update of a large data set need not wait for all of them
_SAMPLED_UPDATES, _SAMPLED_EXAMPLES = 512, 2**15
_MOST_COUNTED_EXAMPLES = 2**20


class Update(NamedTuple):
    """The data of one update, for all processes.

    Attributes:
      batch: [micro-batches, rows, ...] arrays.
      numbers: each sequence's number in the run: [micro-batches, rows], or for packed rows one for each input token.
      sequences: how many it has drawn.
      tokens: how many of the input tokens belong to those. The others are padding.
    """

    batch: Batch
    numbers: np.ndarray
    sequences: int
    tokens: int


class Typical(NamedTuple):
    """The mean sequences and tokens of an update, the share of padding, and the [rows, length] of micro-batches."""

    sequences: float
    tokens: float
    padding: float
    shapes: list[tuple[int, int]]


class _Packed(NamedTuple):
    """The numbers of the examples in each row of an update, and how many tokens each micro-batch has room for."""

    rows: list[list[int]]
    size: int

    @property
    def sequences(self) -> int:
        return sum(map(len, self.rows))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Updates:
    """The updates of one run.

    Attributes:
      micro_batches: in an update, over all processes.
      batch: the sequences in a micro-batch, or if `fills_rows` its rows.
      has_one_shape: whether a fixed number of examples must always be padded to the same size.
    """

    data: Dataset
    rules: DataRules
    seed: int
    seq_len: int
    micro_batches: int
    batch: int
    fills_rows: bool = False
    has_one_shape: bool = False

    @property
    def sequences_per_epoch(self) -> int:
        """The number of examples' rows, or of windows that hold as many tokens as the running text."""
        return self.data.count if isinstance(self.data, Examples) else -(-len(self.data) // self.seq_len)

    def at(self, position: int) -> Update:
        """Returns the update that starts with sequence number `position`."""
        if isinstance(data := self.data, Stream):
            numbers = position + np.arange(self._per_update).reshape(self.micro_batches, self.batch)
            windows = np.array([data.window(self.seed, int(n), self.seq_len) for n in numbers.flat], np.int32)
            return Update(
                Batch(windows.reshape(*numbers.shape, -1)), numbers, numbers.size, numbers.size * self.seq_len
            )

        packed = self._padded(self._pack(position))
        count, length = self._shape(packed.size)
        # Dealing the rows out in turn gives each process about as many.
        rows = [*packed.rows, *[[]] * (self.micro_batches * count - len(packed.rows))]
        rows = [row for first in range(self.micro_batches) for row in rows[first :: self.micro_batches]]
        flat = batches.stack(([data.row(self.index(n)) for n in row] for row in rows), len(rows), length)
        assert flat.segment_ids is not None
        inputs = flat.segment_ids[:, :-1]
        numbers = np.array([np.array([0, *row])[segments] for row, segments in zip(rows, inputs)])
        split = lambda array: array.reshape(self.micro_batches, count, -1)
        return Update(Batch(*map(split, flat)), split(numbers), packed.sequences, int(np.count_nonzero(inputs)))

    def count(self, position: int, end: int, most: int = sys.maxsize) -> int:
        """Returns how many updates it takes from sequence number `position` to reach `end`, up to `most`."""
        updates, reached = 0, position
        while self.fills_rows and updates < most and reached < min(end, position + _MOST_COUNTED_EXAMPLES):
            updates, reached = updates + 1, reached + self._pack(reached).sequences
        # For a very long run, the rest is estimated.
        per_update = (reached - position) / updates if updates else self._per_update
        return min(updates + max(math.ceil((end - reached) / per_update), 0), most)

    @functools.cached_property
    def typical(self) -> Typical:
        if isinstance(self.data, Stream):
            return Typical(self._per_update, self._per_update * self.seq_len, 0, [(self.batch, self.seq_len)])
        sample = [self._padded(packed) for packed in self._sample]
        tokens = sum(min(self._lengths(row).sum(), update.size) for update in sample for row in update.rows)
        padding = max(1 - tokens / sum(self.micro_batches * update.size for update in sample), 0)
        shapes = [self._shape(size) for size in sorted({update.size for update in sample})]
        return Typical(sum(update.sequences for update in sample) / len(sample), tokens / len(sample), padding, shapes)

    @property
    def _per_update(self) -> int:
        return self.micro_batches * self.batch

    def _shape(self, size: int) -> tuple[int, int]:
        return -(-size // self.seq_len), min(size, self.seq_len)

    def _pack(self, position: int) -> _Packed:
        if not self.fills_rows:
            numbers = range(position, position + self._per_update)
            rows, size = packing.pack_into(self._lengths(numbers), self.seq_len, self.micro_batches)
            return _Packed([[position + index for index in row] for row in rows], size)
        rows = []
        for _ in range(self._per_update):
            _, ends, place = self._order_around(position)
            fitting = bisect.bisect_right(ends, ends[place] + self.seq_len + 1, place) - place - 1
            rows.append(list(range(position, position := position + fitting)))
        return _Packed(rows, self.batch * self.seq_len)

    def _padded(self, packed: _Packed) -> _Packed:
        """Rounds an update's size up to one of the few that the run uses. Rarely, it is larger than all of them."""
        in_whole_rows = -(-packed.size // self.seq_len) * self.seq_len
        return packed._replace(size=next((size for size in self._sizes if size >= packed.size), in_whole_rows))

    @functools.cached_property
    def _sizes(self) -> tuple[int, ...]:
        if self.fills_rows or self.has_one_shape:
            return (self.batch * self.seq_len,)
        smallest_saving = _SMALLEST_SAVING_IN_VERSION_2 if self.rules.is_version_2 else _SMALLEST_SAVING
        return packing.choose_sizes([packed.size for packed in self._sample], smallest_saving)

    @functools.cached_property
    def _sample(self) -> list[_Packed]:
        """The run's first updates. They do not depend on where it resumes, so neither do the sizes."""

        def first() -> Iterator[_Packed]:
            position = 0
            while position < _SAMPLED_EXAMPLES:
                yield (packed := self._pack(position))
                position += packed.sequences

        return list(itertools.islice(first(), _SAMPLED_UPDATES))

    def _lengths(self, numbers: range | list[int]) -> np.ndarray:
        assert isinstance(self.data, Examples)
        return self.data.lengths[[self.index(number) for number in numbers]]

    def index(self, number: int) -> int:
        """Returns which row of the examples is the run's sequence with this `number`."""
        order, _, place = self._order_around(number)
        return order[place]

    def _order_around(self, number: int) -> tuple[list[int], list[int], int]:
        """Returns the examples that were packed together with this one, their running length, and its place there."""
        epoch, place = divmod(number, self.sequences_per_epoch)
        group, place = divmod(place, _PACKED_AT_ONCE)
        return *_order(self, epoch, group), place


@functools.lru_cache(maxsize=2)
def _order(updates: Updates, epoch: int, group: int) -> tuple[list[int], list[int]]:
    assert isinstance(updates.data, Examples)
    order, lengths = _shuffled(updates, epoch)[group * _PACKED_AT_ONCE :][:_PACKED_AT_ONCE], updates.data.lengths
    if not updates.rules.is_version_2:
        rows = packing.pack(lengths[order], updates.seq_len)
        shuffled = np.random.default_rng([updates.seed, epoch, group, 1]).permutation(len(rows))
        order = order[[index for row in shuffled for index in rows[row]]]
    return order.tolist(), [0, *np.cumsum(lengths[order]).tolist()]


@functools.lru_cache(maxsize=2)
def _shuffled(updates: Updates, epoch: int) -> np.ndarray:
    examples = updates.data
    assert isinstance(examples, Examples)
    rng, size = np.random.default_rng([updates.seed, epoch]), updates.rules.group_size
    order = rng.permutation(examples.count)
    if size <= 1:
        return order
    needed = packing.round_up(examples.lengths - 1, updates.seq_len)
    if len(sizes := packing.choose_sizes(needed, _SMALLEST_SAVING_IN_VERSION_2)) > 1:
        # Under rules of version 2, examples are sorted by those sizes and cut into groups, which are then shuffled.
        # Those of a group that straddles two epochs stay where they are.
        inner = order[-epoch * examples.count % size :]
        inner = inner[: len(inner) // size * size]
        by_length = np.argsort(np.searchsorted(sizes, examples.lengths[inner] - 1), kind="stable")
        inner[:] = rng.permutation(inner[by_length].reshape(-1, size)).ravel()
    return order


class Size(NamedTuple):
    """As the fields of `Updates`."""

    seq_len: int
    batch: int
    fills_rows: bool


def default_size(data: Examples, shortest: int, longest: int, micro_batches: int, most_rows: int) -> Size:
    """Returns how large a micro-batch is when the user has not said, with rows of `shortest` to `longest` tokens.

    It fills `packing.ROW_TOKENS`, or less where an epoch would otherwise have too few updates. If even one of the
    shortest rows is too much, it takes a number of examples.
    """
    updates = _FEWEST_UPDATES * micro_batches
    if (share := len(data) // updates) < shortest:
        return Size(shortest, max(data.count // updates, 1), fills_rows=False)
    tokens = min(share, packing.ROW_TOKENS)
    seq_len = max(int(packing.round_up(tokens, longest)), shortest)
    return Size(seq_len, max(min(tokens // seq_len, most_rows), 1), fills_rows=True)
