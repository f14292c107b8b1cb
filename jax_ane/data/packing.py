"""Packs sequences into rows, and chooses the few sizes to which rows are padded. Each size compiles anew."""

import bisect
from collections.abc import Sequence

import numpy as np

ROW_TOKENS = 1024  # With rows of this length, a dispatch costs little beside its products, and attention does too.
MOST_SIZES = 4

_MULTIPLE = 32
_SHORT_SHARE = 0.25


def pack(lengths: np.ndarray, seq_len: int) -> list[list[int]]:
    """Returns rows of indices into `lengths`. A row holds `seq_len + 1` ids, since its last one is only predicted.

    Each sequence goes into the fullest row that has room for it, and long ones go first (best fit decreasing). Short
    ones stay in the order that they have, or each row would get sequences of one length, which often are of one kind.
    """
    rows: list[list[int]] = []
    with_room: list[tuple[int, int]] = []  # (free ids, row), sorted
    order = np.argsort(np.where(lengths > _SHORT_SHARE * seq_len, -lengths, 0), kind="stable")
    for index, length in zip(order.tolist(), lengths[order].tolist()):
        place = bisect.bisect_left(with_room, (length, 0))
        if place == len(with_room):
            free, row = seq_len + 1, len(rows)
            rows.append([])
        else:
            free, row = with_room.pop(place)
        rows[row].append(index)
        bisect.insort(with_room, (free - length, row))
    return rows


def round_up(needed: np.ndarray | int, longest: int) -> np.ndarray:
    return np.minimum(-(-needed // _MULTIPLE) * _MULTIPLE, longest)


def pack_into(lengths: np.ndarray, seq_len: int, parts: int) -> tuple[list[list[int]], int]:
    """Packs sequences into `parts` arrays of one shape.

    Returns:
      The rows, and the size that each array needs: a multiple of `seq_len`, or less for a single shorter row.
    """
    rows = pack(lengths, seq_len)
    if len(rows) > parts:
        return rows, -(-len(rows) // parts) * seq_len
    size = int(round_up(max(lengths.max(), -(-lengths.sum() // parts)) - 1, seq_len))
    while len(rows := pack(lengths, size)) > parts:
        size = int(round_up(size + 1, seq_len))
    return rows, size


def choose_sizes(needed: Sequence[int] | np.ndarray, smallest_saving: float) -> tuple[int, ...]:
    """Returns up to `MOST_SIZES` of the `needed` sizes, in rising order, that minimize the padding of all of them.

    One more size is worth compiling if it saves the share `smallest_saving` of all computed tokens.
    """
    sizes, counts = np.unique(needed, return_counts=True)
    fitting = np.cumsum(counts)
    # Dynamic programming over the number of sizes. For each size, `choices` has the best sizes whose largest is that
    # one, and `tokens` what the arrays that fit it then take, padding included.
    choices: list[tuple[int, ...]] = [(int(size),) for size in sizes]
    tokens = sizes * fitting
    for _ in range(MOST_SIZES - 1):
        # Entry [i, j] adds size j to the sizes that end with size i.
        extended = np.where(sizes[:, None] <= sizes, tokens[:, None] + sizes * (fitting - fitting[:, None]), np.inf)
        if extended[:, -1].min() > (1 - smallest_saving) * tokens[-1]:
            break
        choices = [tuple(sorted({*choices[i], int(size)})) for i, size in zip(extended.argmin(axis=0), sizes)]
        tokens = extended.min(axis=0)
    return choices[-1]
