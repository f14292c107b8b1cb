"""The call into transformers, which decides how a published tokenizer splits text."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from jax_ane import transformers_client


class Auto(NamedTuple):
    """What we need of an `AutoTokenizer`."""

    backend: Any
    special_tokens: dict[str, Any]
    class_name: str


def load(write_files: Callable[[Path], None], model_type: str | None, name: str) -> Auto:
    """Returns what `AutoTokenizer` makes of the files that `write_files(folder)` writes.

    It gets copies because it cannot read files that start with a byte-order mark. It also picks its class by
    `model_type` and the model's `name`. It never runs code that comes with a model.
    """
    transformers_client.prepare()
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder))
        result_path = f"{folder}/corrected.json"
        try:
            found = transformers_client.call(
                "correct_tokenizer", folder=folder, model_type=model_type, name=name, result_path=result_path
            )
        except transformers_client.Failed as error:
            raise ValueError(f"it does not describe a tokenizer ({' '.join(str(error).split())}).") from error
        backend = tokenizers.Tokenizer.from_file(result_path)
    backend.encode_special_tokens = found["splits_special_tokens"]  # The file does not hold this setting.
    return Auto(backend, found["special_tokens"], found["class_name"])
