"""Training data: a file becomes one long array of token ids, and each update draws windows from it."""

import dataclasses
import pydoc_data.topics
from pathlib import Path

import numpy as np

from jax_ane.training.settings import Settings

BYTE_VOCAB_SIZE = 256
_TOKEN_FILE_SUFFIX = ".bin"
_TOKEN_DTYPE = np.dtype("<u2")
_MAX_TEXT_BYTES = 2**30  # text is held in memory; token files are mapped, and have no limit
_CHUNK = 2**22


@dataclasses.dataclass(frozen=True)
class Corpus:
    """A sequence of token ids. With `is_text`, they are the bytes of UTF-8 text."""

    name: str
    tokens: np.ndarray
    is_text: bool

    def check(self, vocab_size: int, seq_len: int) -> None:
        """Raises ValueError unless a model with this vocabulary can train on sequences of this length."""
        if len(self.tokens) <= seq_len:
            raise ValueError(
                f"{self.name} is too short: a sequence of {seq_len} needs {seq_len + 1} tokens and it has "
                f"{len(self.tokens)}. Use more data or a smaller --seq-len."
            )
        for start in range(0, len(self.tokens), _CHUNK):
            chunk = self.tokens[start : start + _CHUNK]
            if (largest := int(chunk.max())) >= vocab_size:
                raise ValueError(
                    f"{self.name} holds token {largest} at position {start + int(chunk.argmax())}, outside the model's "
                    f"vocabulary of {vocab_size}. Choose the model that the data was tokenized for."
                )

    def batch(self, settings: Settings, step: int) -> np.ndarray:
        """Returns the [accum, batch, seq_len + 1] int32 windows of one update, a pure function of seed and step."""
        rng = np.random.default_rng([settings.seed, step])
        starts = rng.integers(len(self.tokens) - settings.seq_len, size=(settings.accum, settings.batch, 1))
        return np.asarray(self.tokens[starts + np.arange(settings.seq_len + 1)], np.int32)


def builtin_corpus() -> Corpus:
    """Returns the English text behind Python's `help()`, which needs no download."""
    text = "\n".join(pydoc_data.topics.topics.values())
    return Corpus("Python's help topics", np.frombuffer(text.encode(), np.uint8), is_text=True)


def read_corpus(path: Path) -> Corpus:
    """Reads llama2.c's headerless uint16 tokens from a `.bin` file, and UTF-8 text from any other."""
    if not path.exists():
        raise FileNotFoundError(f"The data file {path} does not exist.")
    if not path.is_file():
        raise ValueError(f"{path} is not a regular file; --data takes one text or token file.")
    size_bytes = path.stat().st_size
    if size_bytes == 0:
        raise ValueError(f"The data file {path} is empty.")
    is_text = path.suffix.lower() != _TOKEN_FILE_SUFFIX
    return Corpus(str(path), (_read_text if is_text else _map_tokens)(path, size_bytes), is_text)


def _map_tokens(path: Path, size_bytes: int) -> np.ndarray:
    if size_bytes % _TOKEN_DTYPE.itemsize:
        raise ValueError(
            f"{path} has an odd size, {size_bytes} bytes, but a {_TOKEN_FILE_SUFFIX} file holds two bytes per token. "
            "It is cut short, or is not a token file."
        )
    return np.memmap(path, _TOKEN_DTYPE, mode="r")


def _read_text(path: Path, size_bytes: int) -> np.ndarray:
    if size_bytes > _MAX_TEXT_BYTES:
        raise ValueError(f"{path} is larger than the 1 GiB limit for text. Use a part of it, or a token file.")
    advice = f"Save text as UTF-8, or give a token file a name that ends in {_TOKEN_FILE_SUFFIX}."
    encoded = bytearray()
    try:
        with path.open(encoding="utf-8-sig") as file:  # drops a byte-order mark and turns CRLF into LF
            while chunk := file.read(_CHUNK):
                if "\0" in chunk:
                    raise ValueError(f"{path} is not UTF-8 text: it holds NUL bytes. {advice}")
                encoded += chunk.encode()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error.reason}. {advice}") from error
    return np.frombuffer(encoded, np.uint8)
