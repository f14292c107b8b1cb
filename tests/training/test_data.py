import dataclasses

import numpy as np
import pytest

from jax_ane import models
from jax_ane.training import data
from jax_ane.training.settings import Settings

TEXT = "Un café,\n\ns'il vous plaît.\n"


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")])
def test_text_gives_the_same_bytes_however_it_was_saved(tmp_path, encoding, newline):
    path = tmp_path / "text.txt"
    path.write_text(TEXT, encoding=encoding, newline=newline)
    assert data.read_corpus(path).tokens.tobytes() == TEXT.encode()


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16", "utf-16-le"])
def test_other_encodings_are_refused(tmp_path, encoding):
    path = tmp_path / "text.txt"
    path.write_text(TEXT, encoding=encoding)
    with pytest.raises(ValueError, match="not UTF-8"):
        data.read_corpus(path)


def test_text_past_the_limit_is_refused_unread(tmp_path):
    path = tmp_path / "text.txt"
    with path.open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(ValueError, match="1 GiB"):
        data.read_corpus(path)


def test_batches_are_windows_that_depend_only_on_seed_and_step(tmp_path):
    np.arange(60000, 60010, dtype="<u2").tofile(tmp_path / "tokens.bin")
    corpus = data.read_corpus(tmp_path / "tokens.bin")
    settings = Settings.for_model(models.preset("tiny"), batch=16, accum=4, seq_len=7)
    batch = corpus.batch(settings, 5)

    assert batch.shape == (4, 16, 8) and batch.dtype == np.int32
    assert np.all(np.diff(batch) == 1)
    assert set(batch[..., 0].flat) == {60000, 60001, 60002}  # every window that fits, the last one too
    assert not np.array_equal(corpus.batch(settings, 6), batch)
    assert not np.array_equal(corpus.batch(dataclasses.replace(settings, seed=1), 5), batch)
    np.testing.assert_array_equal(corpus.batch(settings, 5), batch)
    joined = corpus.batch(dataclasses.replace(settings, batch=64, accum=1), 5)
    np.testing.assert_array_equal(joined, batch.reshape(1, 64, 8))
