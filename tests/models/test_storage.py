import json

import jax
import numpy as np
import pytest
import safetensors.numpy

from jax_ane import models


def assert_holds(folder, config, params):
    loaded_config, loaded = models.load(folder)
    assert loaded_config == config
    jax.tree.map(np.testing.assert_array_equal, loaded, params)
    assert sorted(path.name for path in folder.iterdir()) == ["model.json", "weights.safetensors"]


def test_a_saved_model_loads_bit_for_bit(any_model, tmp_path):
    config, params = any_model
    params["embedding"] = np.asfortranarray(params["embedding"])
    models.save_weights(tmp_path / "modèle", config, params)
    assert_holds(tmp_path / "modèle", config, params)


def test_a_failed_save_leaves_the_last_one_whole(model, tmp_path, monkeypatch):
    config, params = model
    models.save_weights(tmp_path, config, params)

    def fill_the_disk(tensors, path):
        path.write_bytes(b"half")
        raise safetensors.SafetensorError("No space left on device")

    monkeypatch.setattr(safetensors.numpy, "save_file", fill_the_disk)
    with pytest.raises(OSError, match=r"weights\.safetensors: No space left"):
        models.save_weights(tmp_path, config, jax.tree.map(np.zeros_like, params))
    assert_holds(tmp_path, config, params)


def with_settings(**change):
    return lambda old: json.dumps({"version": 1, "config": json.loads(old)["config"] | change}).encode()


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.json", lambda old: old[:-9], r"model\.json"),
        ("model.json", lambda old: b"[]", r"model\.json"),
        ("model.json", lambda old: b"{}", "no 'version' entry"),
        ("model.json", lambda old: b'{"version": 2}', "format version is 2"),
        ("model.json", with_settings(sliding_window=4), "sliding_window"),
        ("model.json", with_settings(dim=10**12), r"weights\.safetensors.*has shape"),
        ("model.json", with_settings(n_layers=10**12), "too few"),
        ("weights.safetensors", lambda old: old[:-9], r"weights\.safetensors"),
    ],
)
def test_a_damaged_file_is_named(model, tmp_path, name, damage, message):
    models.save_weights(tmp_path, *model)
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    with pytest.raises(ValueError, match=message):
        models.load(tmp_path)


@pytest.mark.parametrize("name", ["model.json", "weights.safetensors"])
def test_a_missing_file_is_named(model, tmp_path, name):
    models.save_weights(tmp_path, *model)
    (tmp_path / name).unlink()
    with pytest.raises(FileNotFoundError, match=name):
        models.load(tmp_path)
