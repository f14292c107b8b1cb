"""Tokenized data, and how it becomes batches.

A sequence is a pure function of the seed and of its number in the run, so the position in the data is one integer.
"""

import bisect
import dataclasses
import functools
import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jax_ane.training import padding

# A sequence's ids, and for each whether predicting it counts toward the loss.
Row = tuple[np.ndarray, np.ndarray]

_CHUNK = 2**22
LARGEST_HELD_OUT_SHARE = 0.1


class Batch(NamedTuple):
    """[..., T + 1] int32 ids, and the [..., T] float32 weight of each id after the first, which is zero for padding."""

    tokens: np.ndarray
    weights: np.ndarray


@dataclasses.dataclass(frozen=True)
class Stream:
    """Running text, in one or more shards. Training draws windows at random; none spans two shards.

    `starts` tells where each document of the first shard starts, if it was read from text.
    """

    shards: tuple[np.ndarray, ...]
    starts: Sequence[int] = ()

    def __len__(self) -> int:
        return sum(map(len, self.shards))

    def chunks(self) -> Iterator[np.ndarray]:
        return (shard[start : start + _CHUNK] for shard in self.shards for start in range(0, len(shard), _CHUNK))

    def draw(self, seed: int, number: int, seq_len: int) -> Row:
        windows = np.cumsum([max(len(shard) - seq_len, 0) for shard in self.shards])
        choice = np.random.default_rng([seed, number]).integers(windows[-1])
        index = np.searchsorted(windows, choice, side="right")
        start = choice - (windows[index - 1] if index else 0)
        return self.shards[index][start : start + seq_len + 1], np.ones(seq_len + 1, bool)

    def padded_length(self, rows: Iterable[Row], seq_len: int) -> int:
        return seq_len

    def in_order(self, seq_len: int) -> Iterator[Row]:
        for shard in self.shards:
            for start in range(0, len(shard) - 1, seq_len):
                ids = shard[start : start + seq_len + 1]
                yield ids, np.ones(len(ids), bool)

    def split(self, tokens: int, seq_len: int) -> tuple["Stream", "Stream | None"]:
        """Holds out the end: enough to score `tokens`, but at most a tenth, and never what training cannot spare."""
        *others, last = self.shards
        held = min(tokens + 1, int(LARGEST_HELD_OUT_SHARE * len(self)), len(last) - seq_len - 1)
        return (self, None) if held < 2 else (Stream((*others, last[:-held])), Stream((last[-held:],)))


class Census(NamedTuple):
    """What a file of examples holds: each one's length before any cut, and its replies, by what became of them."""

    lengths: np.ndarray
    replies: int
    replies_cut: int
    replies_dropped: int


@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    """Prompts with their replies, in rows of one sequence. Training takes each once per epoch, in shuffled order.

    Attributes:
      ids: the rows, end to end.
      counted: for each id, whether it belongs to a reply.
      bounds: where each row starts, and where the last one ends.
      cut: how many examples lost part of their replies to fit a sequence.
      dropped: how many were left out because no token of a reply fitted.
      continues: for each row, whether it comes from the same example as the one before.
      padded: the rising lengths to which rows are padded, or none for the whole sequence length.
      group_size: how many rows of like length follow each other in the shuffled order.
    """

    ids: np.ndarray
    counted: np.ndarray
    bounds: np.ndarray
    cut: int = 0
    dropped: int = 0
    continues: np.ndarray | None = None
    census: Census | None = None
    padded: tuple[int, ...] = ()
    group_size: int = 1

    def __len__(self) -> int:
        return int(self.bounds[-1] - self.bounds[0])

    @property
    def count(self) -> int:
        return len(self.bounds) - 1

    @property
    def example_count(self) -> int:
        return self.count - (0 if self.continues is None else int(self.continues.sum()))

    @property
    def counted_tokens(self) -> int:
        unpredicted = np.count_nonzero(self.counted[self.bounds[:-1]])
        return int(np.count_nonzero(self.counted[self.bounds[0] : self.bounds[-1]]) - unpredicted)

    @property
    def needed(self) -> np.ndarray:
        """The sequence length that each row needs. Its last id is only predicted."""
        return np.diff(self.bounds) - 1

    def chunks(self) -> Iterator[np.ndarray]:
        return Stream((self.ids[self.bounds[0] : self.bounds[-1]],)).chunks()

    def draw(self, seed: int, number: int, seq_len: int) -> Row:
        epoch, place = divmod(number, self.count)
        return self._row(_shuffled(self, seed, epoch)[place])

    def in_order(self, seq_len: int) -> Iterator[Row]:
        return map(self._row, range(self.count))

    def with_padding(self, seq_len: int, most_lengths: int, group_size: int = 1) -> "Examples":
        padded = padding.choose_lengths(self.needed, seq_len, most_lengths)
        return dataclasses.replace(self, padded=padded, group_size=group_size)

    def padded_length(self, rows: Iterable[Row], seq_len: int) -> int:
        if not self.padded:
            return seq_len
        return self.padded[bisect.bisect_left(self.padded, max(len(ids) for ids, _ in rows) - 1)]

    def split(self, tokens: int, seq_len: int) -> tuple["Examples", "Examples | None"]:
        """Holds out the last examples: enough for `tokens` of theirs to count, but at most a tenth."""
        spare, start = int(LARGEST_HELD_OUT_SHARE * self.example_count), self.count
        while spare and tokens > 0:
            start -= 1
            while self.continues is not None and self.continues[start]:
                tokens, start = tokens - int(self._row(start)[1][1:].sum()), start - 1
            tokens, spare = tokens - int(self._row(start)[1][1:].sum()), spare - 1
        return self.split_at(start)

    def split_at(self, row: int) -> tuple["Examples", "Examples | None"]:
        def part(start: int, end: int) -> Examples:
            continues = None if self.continues is None else self.continues[start:end]
            return dataclasses.replace(self, bounds=self.bounds[start : end + 1], continues=continues)

        return (self, None) if row == self.count else (part(0, row), part(row, self.count))

    def _row(self, index: int) -> Row:
        start, end = self.bounds[index : index + 2]
        return self.ids[start:end], self.counted[start:end]


Dataset = Stream | Examples


@functools.lru_cache(maxsize=2)
def _shuffled(examples: Examples, seed: int, epoch: int) -> np.ndarray:
    """Returns the order of an epoch's rows, in which those of one update mostly need the same padded length."""
    rng, size = np.random.default_rng([seed, epoch]), examples.group_size
    order = rng.permutation(examples.count)
    if size > 1 and len(examples.padded) > 1:
        # An update may start in one epoch and end in the next. Those between are formed anew.
        inner = order[-epoch * examples.count % size :]
        inner = inner[: len(inner) // size * size]
        by_length = np.argsort(np.searchsorted(examples.padded, examples.needed[inner]), kind="stable")
        inner[:] = rng.permutation(inner[by_length].reshape(-1, size)).ravel()
    return order


def stack(rows: Iterable[Row], size: int, seq_len: int) -> Batch:
    """Pads up to `size` rows into a [size, seq_len + 1] batch."""
    tokens, weights = np.zeros((size, seq_len + 1), np.int32), np.zeros((size, seq_len), np.float32)
    for i, (ids, counted) in enumerate(rows):
        tokens[i, : len(ids)], weights[i, : len(ids) - 1] = ids, counted[1:]
    return Batch(tokens, weights)


def training_batch(data: Dataset, seed: int, numbers: np.ndarray, seq_len: int) -> Batch:
    """Returns the sequences with these `numbers`, which may have any shape."""
    flat = stack((data.draw(seed, int(number), seq_len) for number in numbers.flat), numbers.size, seq_len)
    return Batch(*(array.reshape(*numbers.shape, -1) for array in flat))


def sequences_per_epoch(data: Dataset, seq_len: int) -> int:
    """Returns the number of rows, or of windows that hold as many tokens as the running text."""
    return data.count if isinstance(data, Examples) else -(-len(data) // seq_len)


def update_length(data: Dataset, seed: int, numbers: np.ndarray, seq_len: int) -> int:
    """Returns the length to which the sequences with these `numbers` are padded together."""
    return data.padded_length((data.draw(seed, int(number), seq_len) for number in numbers.flat), seq_len)


def scoring_batches(data: Dataset, size: int, seq_len: int, max_tokens: int | None = None) -> Iterator[Batch]:
    """Yields the data in order, in batches of `size` rows, until `max_tokens` tokens have counted."""
    rows = data.in_order(seq_len)
    remaining = len(data) if max_tokens is None else max_tokens
    while remaining and (group := list(itertools.islice(rows, size))):
        batch = stack(group, size, data.padded_length(group, seq_len))
        batch.weights.flat[np.flatnonzero(batch.weights)[remaining:]] = 0
        remaining -= int(np.count_nonzero(batch.weights))
        yield batch


def require_length(data: Dataset, name: str, seq_len: int) -> None:
    """Raises ValueError if running text cannot fill one sequence."""
    if isinstance(data, Stream) and (longest := max(map(len, data.shards))) <= seq_len:
        raise ValueError(
            f"{name} is too short: a sequence of {seq_len} needs {seq_len + 1} tokens and it has {longest}. "
            f"Use more data{' or a smaller --seq-len' if longest > 1 else ''}."
        )


def survey(data: Dataset, name: str, vocab_size: int, checksum: int = 0) -> tuple[np.ndarray, int]:
    """Returns which ids occur, and `checksum` carried on over them. An id outside the vocabulary is a ValueError."""
    occurs, position = np.zeros(vocab_size, bool), 0
    for chunk in data.chunks():
        if chunk.min() < 0 or chunk.max() >= vocab_size:
            first = int(np.argmax((chunk < 0) | (chunk >= vocab_size)))
            raise ValueError(
                f"{name} holds token {chunk[first]} at position {position + first}, outside the model's vocabulary of "
                f"{vocab_size}. Choose the model that the data was tokenized for."
            )
        occurs[chunk] = True
        checksum, position = zlib.crc32(chunk.astype("<u4").tobytes(), checksum), position + len(chunk)
    if isinstance(data, Examples):
        checksum = zlib.crc32(data.counted.data, checksum)
    return occurs, checksum
