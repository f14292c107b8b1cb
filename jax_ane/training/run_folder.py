"""The folder that a run writes: `run.json` at the start, `metrics.jsonl` as it goes, and the model at the end."""

import dataclasses
import itertools
import json
from pathlib import Path

from jax_ane.models.storage import CONFIG_FILE, WEIGHTS_FILE
from jax_ane.training.loop import Record
from jax_ane.training.settings import Settings

RUN_FILE = "run.json"
METRICS_FILE = "metrics.jsonl"
_DEFAULT_PARENT = Path("runs")
_VERSION = 1


def create(out: Path | None, settings: Settings, *, model: str, data: str, device: str) -> Path:
    """Starts a run in `out`, or in a new numbered folder under `runs/`. An earlier run is never overwritten."""
    folder = _fresh_folder() if out is None else out
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"--out must be a folder, but {folder} is a file.")
    for name in (RUN_FILE, METRICS_FILE, CONFIG_FILE, WEIGHTS_FILE):
        if (folder / name).exists():
            raise FileExistsError(f"{folder} already holds a run ({name}). Choose another --out, or remove that run.")
    folder.mkdir(parents=True, exist_ok=True)
    description = {"version": _VERSION, "model": model, "data": data, "device": device}
    with (folder / RUN_FILE).open("x", encoding="utf-8") as file:  # "x": of two runs that start together, one fails
        print(json.dumps(description | {"settings": dataclasses.asdict(settings)}, indent=2), file=file)
    return folder


def append_metrics(folder: Path, record: Record) -> None:
    """Adds one line, which a reader of the running folder sees at once."""
    with (folder / METRICS_FILE).open("a", encoding="utf-8") as file:
        file.write(json.dumps(record) + "\n")


def _fresh_folder() -> Path:
    _DEFAULT_PARENT.mkdir(exist_ok=True)
    numbers = itertools.count(1)
    while True:
        folder = _DEFAULT_PARENT / f"{next(numbers):03d}"
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        return folder
