"""Turns text and JSON Lines into token ids, a piece at a time, so that memory does not grow with the file."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from jax_ane.models import Tokenizer
from jax_ane.training.data import Row

_PIECE_CHARS = 2**16
_MAX_LINE_CHARS = 2**24
# Matches up to the last place where a word ends and a space or a line break follows. Tokenizers split there anyway.
_UP_TO_LAST_WORD = re.compile(r".*\w(?=[ \n])", re.DOTALL)
_KINDS = '"text", "prompt" and "completion", or "messages"'


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as file:  # drops a byte-order mark and turns CRLF into LF
            yield file
    except UnicodeDecodeError as error:
        raise _not_text(path, error.reason) from error


def _not_text(path: Path, reason: str) -> ValueError:
    return ValueError(f"{path} is not UTF-8 text: {reason}. Save text as UTF-8, or name a token file .bin or .npy.")


def text_ids(path: Path, tokenizer: Tokenizer) -> Iterator[list[int]]:
    """Yields the ids of a text file, which is one document."""

    def pieces() -> Iterator[str]:
        with _opened(path) as file:
            while piece := file.read(_PIECE_CHARS):
                if "\0" in piece:
                    raise _not_text(path, "it holds NUL bytes")
                yield piece

    return _encode_pieces(pieces(), tokenizer)


def document_ids(text: str, tokenizer: Tokenizer) -> Iterator[list[int]]:
    """Yields the ids of one document among many, with what opens and closes it."""
    yield from _encode_pieces((text[i : i + _PIECE_CHARS] for i in range(0, len(text), _PIECE_CHARS)), tokenizer)
    yield _closing(tokenizer)


def _encode_pieces(pieces: Iterable[str], tokenizer: Tokenizer) -> Iterator[list[int]]:
    """Gives the ids that encoding the whole would, unless a piece has no word that ends in a space or line break."""
    yield _opening(tokenizer)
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


def _opening(tokenizer: Tokenizer) -> list[int]:
    return [] if tokenizer.bos_id is None else [tokenizer.bos_id]


def _closing(tokenizer: Tokenizer) -> list[int]:
    return tokenizer.encode("\n") if tokenizer.eos_id is None else [tokenizer.eos_id]


def holds_documents(path: Path) -> bool:
    """Whether a JSON Lines file has "text", as opposed to prompts and replies. Its first record decides."""
    for _, record in _records(path):
        return _is_document(record)
    raise ValueError(f"The data file {path} has only blank lines.")


def documents(path: Path, tokenizer: Tokenizer) -> Iterator[list[int]]:
    """Yields the ids of the documents in a JSON Lines file, end to end."""
    for number, record in _records(path):
        with _at_line(path, number):
            if not _is_document(record):
                raise ValueError('the lines before it have "text", so it needs that too, and no prompt or messages.')
            yield from document_ids(_string(record, "text"), tokenizer)


def examples(path: Path, tokenizer: Tokenizer, max_ids: int) -> Iterator[Row]:
    """Yields the prompts and replies in a JSON Lines file. A conversation ends once it has passed `max_ids`."""
    for number, record in _records(path):
        with _at_line(path, number):
            if _is_document(record):
                raise ValueError('it has "text", but the lines before it have prompts or messages. Use one kind.')
            yield from _rows(_turns(record, tokenizer), max_ids)


def _records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    with _opened(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_CHARS + 1), ""), 1):
            if "\0" in line:
                raise _not_text(path, "it holds NUL bytes")
            if line.isspace():
                continue
            with _at_line(path, number):
                if len(line) > _MAX_LINE_CHARS:
                    raise ValueError(f"it is longer than {_MAX_LINE_CHARS:,} characters.")
                record = json.loads(line.rstrip("\n"))
                if not isinstance(record, dict) or not record.keys() & {"text", "prompt", "completion", "messages"}:
                    raise ValueError(f"each line must be a JSON object with {_KINDS}.")
            yield number, record


@contextlib.contextmanager
def _at_line(path: Path, number: int) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{path}, line {number}: it is not JSON ({error.msg}, column {error.colno}). Put one object on each line."
        ) from error
    except (RecursionError, ValueError) as error:
        raise ValueError(f"{path}, line {number}: {error}") from error


def _is_document(record: dict[str, Any]) -> bool:
    return "text" in record and not record.keys() & {"completion", "messages"}


def _string(record: Any, key: str) -> str:
    if not isinstance(record, dict) or not isinstance(record.get(key), str):
        raise ValueError(f'it needs a string for "{key}".')
    return record[key]


def _turns(record: dict[str, Any], tokenizer: Tokenizer) -> Iterator[tuple[list[int], list[int]]]:
    """Yields, for each reply, the ids of all that precedes it, and those of the same with the reply."""
    if "messages" not in record:
        prompt, completion = _string(record, "prompt"), _string(record, "completion")
        opening = _opening(tokenizer)
        yield opening + tokenizer.encode(prompt), opening + tokenizer.encode(prompt + completion) + _closing(tokenizer)
        return
    messages = record["messages"]
    if not isinstance(messages, list):
        raise ValueError('"messages" must be a list of objects with "role" and "content".')
    if record.get("tools"):
        raise ValueError('"tools" is not supported; describe them in a system message.')
    roles = [role for role, _ in ((_string(message, "role"), _string(message, "content")) for message in messages)]
    if "assistant" not in roles[1:]:
        raise ValueError('its messages have no reply to learn from: one with the role "assistant", after a prompt.')
    for i in range(1, len(messages)):
        if roles[i] == "assistant":
            before = tokenizer.render_chat(messages[:i], add_generation_prompt=True)
            yield tokenizer.encode(before), tokenizer.encode(tokenizer.render_chat(messages[: i + 1]))


def _rows(turns: Iterable[tuple[list[int], list[int]]], max_ids: int) -> Iterator[Row]:
    """Joins turns into one row while each extends the last. Some templates rewrite earlier replies, as Qwen3's does."""
    ids: list[int] = []
    counted: list[bool] = []
    for before, through in turns:
        if through[: len(ids)] != ids:
            yield np.array(ids), np.array(counted)
            counted = []
        # A token that spans the boundary belongs to the reply.
        shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(before, through)))
        ids, counted = through, counted + [i >= shared for i in range(len(counted), len(through))]
        if len(ids) > max_ids:
            break
    yield np.array(ids), np.array(counted)
