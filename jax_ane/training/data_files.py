"""Opens what `--data` names, and writes token files. Tokens stay on disk and are mapped into memory."""

import array
import pydoc_data.topics
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

import numpy as np

from jax_ane.models import Tokenizer
from jax_ane.models.files import creating, reading
from jax_ane.training import text
from jax_ane.training.data import Dataset, Examples, Stream

HELP_TOPICS = "python-help"
TINYSTORIES = "tinystories"
TINYSTORIES_VOCAB_SIZE = 32000

# llama2.c's shards of TinyStories, in Llama 2's tokens. maderix/ANE trains on the same archive.
_TINYSTORIES_REPO, _TINYSTORIES_ARCHIVE = "enio/TinyStories", "tok32000/TinyStories_tok32000.tar.gz"
_TOKEN_SUFFIXES = (".bin", ".npy")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_NARROW, _WIDE = np.dtype("<u2"), np.dtype("<u4")


def locate(source: str) -> str:
    """Returns the name of a built-in data set, or an absolute path. A file goes before a name."""
    path = Path(source).expanduser()
    if source and path.exists():
        return str(path.resolve())
    if source in (HELP_TOPICS, TINYSTORIES):
        return source
    raise FileNotFoundError(f"The data file {source} does not exist.")


def is_text(source: str) -> bool:
    """Whether `source` needs a tokenizer."""
    return not (source == TINYSTORIES or Path(source).is_dir() or Path(source).suffix.lower() in _TOKEN_SUFFIXES)


def read(source: str, tokenizer: Tokenizer | None, seq_len: int, max_tokens: int | None = None) -> Dataset:
    """Opens a located `source`. Examples are cut to fit `seq_len`. Text may stop once it has passed `max_tokens`."""
    if not is_text(source):
        path = _download_tinystories() if source == TINYSTORIES else Path(source)
        return Stream(tuple(map(_map_tokens, _shards(path) if path.is_dir() else [path])))
    assert tokenizer is not None
    if _is_json(source) and not text.holds_documents(_checked(Path(source))):
        return _read_examples(Path(source), tokenizer, seq_len)
    with tempfile.TemporaryFile() as file:
        for ids in _running_ids(source, tokenizer):
            file.write(np.array(ids, _WIDE).data)
            if max_tokens is not None and file.tell() > max_tokens * _WIDE.itemsize:
                break
        return Stream((_mapped(file, _WIDE),))


def write_tokens(source: str, tokenizer: Tokenizer, out: Path) -> int:
    """Tokenizes running text into llama2.c's `.bin` or NumPy's `.npy`, as `out` is named. Returns how many tokens."""
    suffix, dtype = out.suffix.lower(), _NARROW if tokenizer.vocab_size <= 2**16 else _WIDE
    if suffix not in _TOKEN_SUFFIXES:
        raise ValueError(f"--out must end in .bin (llama2.c's 16-bit ids) or .npy (ids of any width); got {out}.")
    if suffix == ".bin" and dtype != _NARROW:
        raise ValueError(
            f"A .bin file has 16-bit ids, too few for {tokenizer.vocab_size:,} tokens. Use {out.with_suffix('.npy')}."
        )
    if not is_text(source):
        raise ValueError(f"{source} is not a text file; a folder, a .bin and a .npy file hold tokens already.")
    if _is_json(source) and not text.holds_documents(_checked(Path(source))):
        raise ValueError(f"A token file cannot mark the replies in {source}. Give that file to --data as it is.")

    count = 0
    with creating(out) as partial, partial.open("wb") as file:

        def write_header() -> None:
            if suffix == ".npy":  # NumPy leaves room in the header for the length to grow
                file.seek(0)
                np.lib.format.write_array_header_1_0(
                    file, {"descr": dtype.str, "fortran_order": False, "shape": (count,)}
                )

        write_header()
        for ids in _running_ids(source, tokenizer):
            file.write(np.array(ids, dtype).data)
            count += len(ids)
        write_header()
    return count


def _is_json(source: str) -> bool:
    return Path(source).suffix.lower() in _JSON_SUFFIXES


def _checked(path: Path) -> Path:
    if not path.is_file():
        raise ValueError(f"{path} is not a regular file.")
    if path.stat().st_size == 0:
        raise ValueError(f"The data file {path} is empty.")
    return path


def _running_ids(source: str, tokenizer: Tokenizer) -> Iterator[list[int]]:
    if source == HELP_TOPICS:
        return text.document_ids("\n".join(pydoc_data.topics.topics.values()), tokenizer)
    return (text.documents if _is_json(source) else text.text_ids)(_checked(Path(source)), tokenizer)


def _mapped(file: IO[bytes], dtype: np.dtype) -> np.ndarray:
    """Maps all that has been written. The mapping outlives the file."""
    file.flush()
    return np.memmap(file, dtype, mode="r") if file.tell() else np.zeros(0, dtype)


def _read_examples(path: Path, tokenizer: Tokenizer, seq_len: int) -> Examples:
    bounds, cut, dropped = array.array("q", [0]), 0, 0
    with tempfile.TemporaryFile() as ids_file, tempfile.TemporaryFile() as counted_file:
        for ids, counted in text.examples(path, tokenizer, seq_len + 1):
            if not counted[1 : seq_len + 1].any():
                dropped += 1
                continue
            cut += len(ids) > seq_len + 1
            ids_file.write(ids[: seq_len + 1].astype(_WIDE).data)
            bounds.append(bounds[-1] + counted_file.write(counted[: seq_len + 1].data))
        if len(bounds) == 1:
            raise ValueError(f"No example in {path} reaches its reply within {seq_len} tokens. Raise --seq-len.")
        return Examples(_mapped(ids_file, _WIDE), _mapped(counted_file, np.dtype(bool)), np.array(bounds), cut, dropped)


def _shards(folder: Path) -> list[Path]:
    # macOS leaves hidden "._NAME" files beside copies on other file systems.
    paths = sorted(p for p in folder.iterdir() if p.suffix.lower() in _TOKEN_SUFFIXES and not p.name.startswith("."))
    if not paths:
        raise ValueError(f"The folder {folder} has no token shards (.bin or .npy). For text, name one file.")
    return paths


def _map_tokens(path: Path) -> np.ndarray:
    size_bytes = _checked(path).stat().st_size
    with reading(path):
        if path.suffix.lower() == ".npy":
            tokens = np.lib.format.open_memmap(path, mode="r")
            if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
                raise ValueError(f"it must hold one row of integers, not {tokens.dtype} of shape {tokens.shape}.")
            return tokens
        if size_bytes % _NARROW.itemsize:
            raise ValueError(f"it has an odd size, {size_bytes} bytes, but a .bin file holds two bytes per token.")
        return np.memmap(path, _NARROW, mode="r")


def _download_tinystories() -> Path:
    """Returns the folder of shards in Hugging Face's cache, filling it the first time."""
    import huggingface_hub  # slow to import, and local data does without it

    folder = huggingface_hub.cached_assets_path("jax-ane", "tinystories") / "tok32000"
    if folder.exists():
        return folder
    try:
        archive = huggingface_hub.hf_hub_download(_TINYSTORIES_REPO, _TINYSTORIES_ARCHIVE, repo_type="dataset")
    except Exception as error:  # The client's errors, and those of its transport, share no base.
        raise OSError(f"Cannot download {_TINYSTORIES_REPO} from the hub: {' '.join(str(error).split())}") from error
    with creating(folder) as partial:
        partial.mkdir()
        try:
            with tarfile.open(archive, "r|gz") as members:
                _extract_shards(members, partial)
        except tarfile.TarError as error:
            raise ValueError(f"Cannot read {archive}: {error}. Remove it and try again.") from error
    return folder


def _extract_shards(members: tarfile.TarFile, folder: Path) -> None:
    for member in members:
        name = PurePosixPath(member.name).name  # The archive's own paths are never followed.
        if member.isfile() and name.endswith(".bin") and (contents := members.extractfile(member)):
            with (folder / name).open("wb") as file:
                shutil.copyfileobj(contents, file)
    if not any(folder.iterdir()):
        raise tarfile.ReadError("it holds no .bin file")
