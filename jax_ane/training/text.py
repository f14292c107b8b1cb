"""Turns running text into token ids, a piece at a time, so that memory does not grow with the file."""

import importlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jax_ane.models import Tokenizer
from jax_ane.training import records

_PIECE_CHARS = 2**16
_LONGEST_END_TOKEN_CHARS = 64
# Matches up to the last place where a word ends and a space or a line break follows. Tokenizers split there anyway.
_UP_TO_LAST_WORD = re.compile(r".*\w(?=[ \n])", re.DOTALL)


def text_ids(path: Path, tokenizer: Tokenizer) -> Iterator[list[int]]:
    """Yields the ids of a text file, which is one document."""
    return _with_opening(bare_ids(path, tokenizer), tokenizer)


def document_ids(text: str, tokenizer: Tokenizer) -> Iterator[list[int]]:
    """Yields the ids of one document among many, with what opens and closes it."""
    yield from _with_opening(bare_ids(text, tokenizer), tokenizer)
    yield closing(tokenizer, text)


def opening(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """Returns the start token, unless the model has none or `ids` start with it."""
    return [] if tokenizer.bos_id is None or tokenizer.bos_id in ids[:1] else [tokenizer.bos_id]


def closing(tokenizer: Tokenizer, text: str) -> list[int]:
    """Returns the end token, or a line break for a model that has none, unless `text` spells out an end token."""
    if tokenizer.eos_id is None:
        return tokenizer.encode("\n")
    last = tokenizer.encode(text.rstrip()[-_LONGEST_END_TOKEN_CHARS:])[-1:]
    return [] if set(last).intersection(tokenizer.end_ids) else [tokenizer.eos_id]


def bare_ids(source: Path | str, tokenizer: Tokenizer) -> Iterator[list[int]]:
    """Gives the ids that encoding a whole file or text would, unless a piece has no word before a space or break."""
    if isinstance(source, Path):
        pieces: Iterable[str] = records.text_pieces(source, _PIECE_CHARS)
    else:
        pieces = (source[i : i + _PIECE_CHARS] for i in range(0, len(source), _PIECE_CHARS))
    # Each part is encoded after the last letter of the one before, since some tokenizers mark the start of a text.
    letter, pending = "", ""
    for piece in pieces:
        if len(pending) >= _PIECE_CHARS // 2:
            words = _UP_TO_LAST_WORD.match(pending)
            part = words[0] if words else pending
            yield tokenizer.encode(letter + part)[len(tokenizer.encode(letter)) :]
            letter, pending = part[-1] if words else "", pending[len(part) :]
        pending += piece
    yield tokenizer.encode(letter + pending)[len(tokenizer.encode(letter)) :]


def _with_opening(parts: Iterator[list[int]], tokenizer: Tokenizer) -> Iterator[list[int]]:
    first = next(parts)
    yield opening(tokenizer, first) + first
    yield from parts


def __getattr__(name: str) -> Any:
    """These were here first, and now live above this module."""
    if name in ("holds_documents", "documents", "examples"):
        return getattr(importlib.import_module("jax_ane.training.data_version_1"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
