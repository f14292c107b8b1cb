"""Tokenizes files of records into `Examples`, in batches on all cores."""

import hashlib
import itertools
import struct
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np

from jax_ane import transformers_client
from jax_ane.data import parallel, preferences, records, replies, schemas, text
from jax_ane.data.datasets import ROW, Examples
from jax_ane.data.rules import DataRules
from jax_ane.data.tally import Tally
from jax_ane.models import Tokenizer

_T = TypeVar("_T")

_ROW_LAYOUT = struct.Struct("<qiiq8s")  # as `ROW`
_BATCH_CHARS = 2**17


class _Item(NamedTuple):
    """A record, or a file of prose, which has no place and is one document."""

    path: Path
    place: str = ""
    record: Any = None


_Done = tuple[_Item, schemas.Parsed, replies.Encoded]


def read(
    paths: Sequence[Path], tokenizer: Tokenizer, rules: DataRules, seq_len: int, max_tokens: int | None
) -> Examples:
    """Reads examples, cut to fit `seq_len`, until `max_tokens` of their tokens count."""
    tally, rows, position, counted_tokens = Tally(rules), bytearray(), 0, 0
    encode = _batch_encoder(tokenizer, rules, seq_len + 1, tally.notices.append)
    threads = parallel.threads(paths) if max_tokens is None else 1
    results = parallel.ordered_map(encode, _batches(paths, rules, tally.notices.append), threads)
    with tempfile.TemporaryFile() as ids_file, tempfile.TemporaryFile() as counted_file:
        for item, parsed, encoded in itertools.chain.from_iterable(results):
            tally.add(f"{item.path}, {item.place}" if item.place else str(item.path), item.record, parsed, encoded)
            # Each part of a long document is an example by itself, so that holding one out does not take all of it.
            first, is_document = position, isinstance(parsed.example, schemas.Document)
            for ids, counted in encoded.rows:
                stored, count = ids.astype("<u4").tobytes(), int(np.count_nonzero(counted))
                example = position if is_document else first
                rows += _ROW_LAYOUT.pack(position, len(ids), count, example, hashlib.sha1(stored).digest())
                ids_file.write(stored)
                counted_file.write(counted.data)
                position, counted_tokens = position + len(ids), counted_tokens + count
            if max_tokens is not None and counted_tokens >= max_tokens:
                break
        transformers_client.release(keep=1)
        census = tally.census(paths, seq_len, has_rows=bool(rows))
        stored_rows, lengths = np.frombuffer(rows, ROW), np.array(tally.lengths)
        return Examples(mapped(ids_file, "<u4"), mapped(counted_file, bool), stored_rows, lengths, census)


def mapped(file: IO[bytes], dtype: Any) -> np.ndarray:
    """Maps all that has been written. The mapping outlives the file."""
    file.flush()
    return np.asarray(np.memmap(file, dtype, mode="r")) if file.tell() else np.zeros(0, dtype)


def _batches(paths: Sequence[Path], rules: DataRules, note: records.Note) -> Iterator[list[_Item]]:
    """A file of prose is a batch by itself."""
    for path in paths:
        if not records.holds_records(path):
            yield [_Item(path)]
            continue
        batch, chars = [], 0
        for place, record in records.read(path, rules, note):
            batch.append(_Item(path, place, record))
            if (chars := chars + len(repr(record))) >= _BATCH_CHARS:
                yield batch
                batch, chars = [], 0
        if batch:
            yield batch


def _batch_encoder(
    tokenizer: Tokenizer, rules: DataRules, max_ids: int, note: records.Note
) -> Callable[[list[_Item]], list[_Done]]:
    encoder = replies.Encoder(tokenizer, max_ids, rules.today)
    pairs = preferences.Encoder(tokenizer, max_ids, rules)

    def encode(batch: list[_Item]) -> list[_Done]:
        if not batch[0].place:
            encoded = encoder.document(text.prose_ids(batch[0].path, tokenizer, note))
            return [(batch[0], schemas.Parsed(schemas.Document(""), []), encoded)]
        if rules.preferences:
            return _for_each(batch, lambda item: (item, *pairs.encode(item.record)))
        parsed = _for_each(batch, lambda item: schemas.parse(item.record, rules, encoder.as_request))
        pending = encoder.encode_all([example for example, _ in parsed])
        return list(zip(batch, parsed, _for_each(batch, lambda _: next(pending))))

    return encode


def _for_each(batch: list[_Item], function: Callable[[_Item], _T]) -> list[_T]:
    """As `map`, but an error names its record."""
    results = []
    for item in batch:
        with records.at(item.path, item.place):
            results.append(function(item))
    return results
