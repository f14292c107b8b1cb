"""Keeps the files of a LoRA run's base model in the run's folder, as clones, which take no space, or as copies."""

import dataclasses
import hashlib
import threading
import warnings
from collections.abc import Iterable
from concurrent.futures import Future
from pathlib import Path

from jax_ane.models.files import clone_or_copy, creating, reading, typed
from jax_ane.models.formats import storage

FOLDER = "base"
MANIFEST_FILE = "base.json"


@dataclasses.dataclass(frozen=True)
class Manifest:
    source: str  # Within the base's folder: the model's file, or "." for the folder itself.
    sha256: dict[str, str]
    run_id: str | None = None


class Originals:
    """A model's files. Make this before reading the weights, so that `copy_into` can tell if a file changed since.

    Their checksums are computed meanwhile, in a thread.

    Args:
      source: the model's folder, or its one file.
      files: those in or beside `source`.
      shared: more files, under their names relative to `source`.
    """

    def __init__(self, source: Path, files: Iterable[Path], shared: dict[str, Path] | None = None) -> None:
        self._root, self._source = (source, ".") if source.is_dir() else (source.parent, source.name)
        self._files = {path.relative_to(self._root).as_posix(): path for path in files} | (shared or {})
        self._states = {name: _file_state(path) for name, path in self._files.items()}
        self._checksums: Future[dict[str, str]] = Future()
        # As a daemon, it does not delay the exit after an error or Ctrl-C.
        threading.Thread(target=self._compute_checksums, daemon=True).start()

    def _compute_checksums(self) -> None:
        try:
            self._checksums.set_result({name: _sha256(path) for name, path in self._files.items()})
        except Exception as error:
            self._checksums.set_exception(error)

    def copy_into(self, run: Path) -> Manifest:
        """Puts them into the run's folder, and returns their checksums for `write_manifest`."""
        checksums, copied_bytes = self._checksums.result(), 0
        with creating(run / FOLDER) as partial:
            for name, original in self._files.items():
                (target := partial / name).parent.mkdir(parents=True, exist_ok=True)
                if not clone_or_copy(original, target):
                    copied_bytes += target.stat().st_size
                if _file_state(original) != self._states[name]:
                    raise ValueError(f"{original} has changed since its weights were read. Start the run again.")
        if copied_bytes:
            message = f"{run} cannot share files with {self._root}, so it has a copy of {copied_bytes / 1e6:,.1f} MB."
            warnings.warn(message, stacklevel=2)
        return Manifest(self._source, checksums)


def write_manifest(run: Path, manifest: Manifest, run_id: str | None) -> None:
    storage.write_description(run / MANIFEST_FILE, dataclasses.asdict(manifest) | {"run_id": run_id})


def is_in(run: Path) -> bool:
    return (run / MANIFEST_FILE).is_file()


def files(run: Path) -> list[Path]:
    return [run / MANIFEST_FILE, *(run / FOLDER / name for name in _read_manifest(run).sha256)]


def checked_source(run: Path, run_id: str | None) -> Path:
    """Returns the base as a source, once every file has matched its checksum."""
    manifest = _read_manifest(run)
    with reading(run / MANIFEST_FILE):
        storage.require_same_run(manifest.run_id, run_id)
    for name, checksum in manifest.sha256.items():
        if not (path := run / FOLDER / name).is_file():
            raise FileNotFoundError(f"{path} is missing. Put a copy of the original model's file there.")
        if _sha256(path) != checksum:
            raise ValueError(
                f"{path} does not match its checksum: it is damaged, or comes from another model. Delete it first, "
                "since it may be a hard link to a file of yours, which writing over it would change too. Then put a "
                f"copy of the original there, whose SHA-256 is in {MANIFEST_FILE}."
            )
    return run / FOLDER / manifest.source


def replace_hard_links(run: Path) -> None:
    """Gives a run of format 2 files of its own. Its base may be hard links, which change with their originals."""
    for path in files(run) if is_in(run) else ():
        if path.stat().st_nlink > 1:
            try:
                with creating(path, overwrite=True) as partial:
                    clone_or_copy(path, partial)
            except OSError as error:
                warnings.warn(f"{error} It is still a hard link, so never write over its original.", stacklevel=2)


def _read_manifest(run: Path) -> Manifest:
    description = storage.read_description(run / MANIFEST_FILE)
    with reading(run / MANIFEST_FILE):
        manifest = typed(description, Manifest)
        for name in map(Path, [manifest.source, *manifest.sha256]):
            if name.is_absolute() or ".." in name.parts:
                raise ValueError(f"it names {str(name)!r:.80}, which is outside {FOLDER}/.")
        return manifest


def _file_state(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
