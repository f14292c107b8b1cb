"""Finds the files of a source, which is a path or the id of a model on the Hugging Face hub."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jax_ane.models.files import Source

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".bin", ".json", ".safetensors")


def locate(source: Source, names: Sequence[str]) -> Path:
    """Returns `source` if it exists. For a hub id, returns a folder with those of the files `names` that it has."""
    path = Path(source).expanduser()
    if os.fspath(source) and path.exists():
        return path
    # "runs/tpyo" is a mistyped path when there is a folder "runs", and its name should not be sent anywhere.
    if not _HUB_ID.fullmatch(os.fspath(source)) or path.suffix in _FILE_SUFFIXES or path.parent.is_dir():
        raise FileNotFoundError(f"There is no file or folder {os.fspath(source)!r}.")

    import huggingface_hub  # slow to import, and local models do without it
    import huggingface_hub.utils

    class LateProgress(huggingface_hub.utils.tqdm):
        """Stays hidden when the files are in the cache already, and in a pipe, which tqdm's `disable=None` means."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"delay": 1, "disable": kwargs.get("disable") or None})

    try:
        patterns = list(names)
        return Path(huggingface_hub.snapshot_download(str(source), allow_patterns=patterns, tqdm_class=LateProgress))
    except Exception as error:  # The client's errors, and those of its transport, share no base.
        cause = " ".join(str(error).split())
        raise FileNotFoundError(
            f"There is no file or folder {os.fspath(source)!r}, and the Hugging Face hub did not supply it: {cause}"
        ) from error
