"""Importing and exporting, and what damaged files get. test_against_transformers.py has the outside oracle."""

import dataclasses
import errno
import json
import os
import struct

import huggingface_hub
import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from jax_ane import models, transformers_client
from jax_ane.models import files

SMALL = models.Config(vocab_size=20, dim=24, hidden_dim=40, n_layers=2, n_heads=6, n_kv_heads=2, head_dim=4)


def random_params(config):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32) / 3, models.param_shapes(config))


def logits(config, params):
    return jax.jit(lambda p: models.forward(config, p, np.arange(9)[None], offload=False))(params)[0]


def assert_same(model, expected):
    assert model[0] == expected[0]
    jax.tree.map(np.testing.assert_array_equal, model[1], expected[1])


@pytest.fixture
def folder(tmp_path):
    models.save(tmp_path / "modèle", SMALL, random_params(SMALL))
    return tmp_path / "modèle"


def edit_config(folder, **change):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    safetensors.numpy.save_file(change(safetensors.numpy.load_file(path)), path)


@pytest.mark.parametrize(
    ("format", "change"),
    [
        ("hf", {"rope_stretch": 8.0, "rope_stretch_from": 4.0, "rope_stretch_to": 16.0}),
        ("hf", {"qk_norm": True, "head_dim": 10}),
        ("hf", {"qkv_bias": True, "tied_classifier": False}),
        ("hf", {"sliding_window": 3, "global_layers": (1,), "unrotated_layers": (0,)}),
        ("hf", {"rope_dim": 2, "rope_factors": (2.0,), "rope_long_factors": (3.0,), "rope_short_len": 8}),
        ("llama2c", {}),
        ("llama2c", {"tied_classifier": False}),
    ],
)
def test_export_then_import_is_bit_for_bit(tmp_path, format, change):
    config = dataclasses.replace(SMALL, **change)
    models.save(tmp_path / "new" / "out", config, random_params(config), format=format)
    assert_same(models.load(tmp_path / "new" / "out"), (config, random_params(config)))
    assert os.listdir(tmp_path / "new") == ["out"]


def test_stories260k_survives_both_formats_bit_for_bit(shared_data, tmp_path):
    original = shared_data("stories260K/stories260K.bin")
    models.save(tmp_path / "hf", *models.load(original))
    models.save(tmp_path / "again.bin", *models.load(tmp_path / "hf"), format="llama2c")
    theirs, ours = np.fromfile(original, "<f4"), np.fromfile(tmp_path / "again.bin", "<f4")
    tables = 512 * 8  # the unused cosines and sines at the end, which PyTorch computed in float32
    assert ours[:-tables].tobytes() == theirs[:-tables].tobytes()
    np.testing.assert_allclose(ours[-tables:], theirs[-tables:], atol=1e-4)


@pytest.mark.parametrize("format", ["hf", "llama2c"])
def test_the_residual_scale_and_adapters_are_folded_in(tmp_path, format):
    config = dataclasses.replace(SMALL, scale_residual=True)
    adapters = jax.tree.map(lambda x: np.full(x.shape, 0.1, np.float32), models.lora.shapes(config, 2))
    params = models.lora.attach(jax.device_put(random_params(config)), adapters)
    models.save(tmp_path / "out", config, params, format=format)
    np.testing.assert_allclose(logits(*models.load(tmp_path / "out")), logits(config, params), atol=1e-5)


@pytest.mark.parametrize(
    ("format", "change", "reason"),
    [
        ("hf", {"qk_norm": True, "qkv_bias": True}, "both qk_norm"),
        ("hf", {"dim": 26}, r"heads \(6\) to divide its width \(26\)"),
        ("llama2c", {"rope_base": 1e5, "qkv_bias": True}, "rope_base is 100000.0, where llama2.c has 10000; qkv_bias"),
        ("llama2c", {"head_dim": 8}, "head_dim is 8, where llama2.c has 4"),
        ("llama2c", {"norm_eps": 1e-6}, "norm_eps"),
        ("llama2c", {"rope_stretch": 2.0}, "rope_stretch"),
        ("llama2c", {"sliding_window": 4, "logit_cap": 3.0}, "sliding_window is 4.*logit_cap is 3"),
        ("hf", {"logit_cap": 3.0}, "logit_cap"),
        ("onnx", {}, "format must be"),
    ],
)
def test_a_model_that_the_format_cannot_express_is_refused(tmp_path, format, change, reason):
    config = dataclasses.replace(SMALL, **change)
    with pytest.raises(ValueError, match=reason):
        models.save(tmp_path / "out", config, random_params(config), format=format)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("format", ["hf", "llama2c"])
def test_an_export_neither_overwrites_nor_half_appears(folder, format, monkeypatch):
    for taken in (folder, folder / "config.json"):
        with pytest.raises(FileExistsError, match="already exists"):
            models.save(taken, SMALL, random_params(SMALL), format=format)

    def full_disk(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"Cannot write .*other: No space left"):
        models.save(folder.parent / "other", SMALL, random_params(SMALL), format=format)
    assert os.listdir(folder.parent) == [folder.name]
    assert_same(models.load(folder), (SMALL, random_params(SMALL)))


def test_overwriting_keeps_the_old_file_until_the_new_is_whole_and_clears_leftovers(tmp_path):
    path = tmp_path / "state.json"
    path.write_text("old")
    interrupted = files.creating(path, overwrite=True)
    interrupted.__enter__().write_text("half")  # As if the process had been killed here.
    assert path.read_text() == "old" and len(os.listdir(tmp_path)) == 2
    with files.creating(path, overwrite=True) as partial:
        partial.write_text("new")
    assert path.read_text() == "new" and os.listdir(tmp_path) == [path.name]


def test_a_complete_config_loads_without_transformers(folder, monkeypatch):
    monkeypatch.delattr(transformers_client, "call")
    contents = json.loads((folder / "config.json").read_text())
    del contents["head_dim"]  # Llamas from before 2024 lack it.
    (folder / "config.json").write_text(json.dumps(contents))
    assert models.load_config(folder) == SMALL


def test_an_empty_folder_is_filled_unless_that_would_strand_the_shell(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(FileExistsError, match="current folder"):
        patch.chdir(tmp_path)
        models.save(".", SMALL, random_params(SMALL))
    models.save(tmp_path, SMALL, random_params(SMALL))
    assert sorted(os.listdir(tmp_path)) == ["config.json", "model.safetensors"]


def test_loaded_weights_outlive_their_file(folder):
    model, path = models.load(folder), folder / "model.safetensors"
    path.write_bytes(bytes(path.stat().st_size))
    assert_same(model, (SMALL, random_params(SMALL)))


@pytest.mark.parametrize(
    "dtype", [np.float64, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
)
def test_any_float_type_becomes_float32(folder, dtype):
    edit_tensors(folder, lambda tensors: {name: w.astype(dtype) for name, w in tensors.items()})
    expected = jax.tree.map(lambda w: w.astype(dtype).astype(np.float32), random_params(SMALL))
    assert_same(models.load(folder), (SMALL, expected))


def test_harmless_differences_change_nothing(folder):
    extras = lambda t: {"lm_head.weight": t["model.embed_tokens.weight"], "model.rotary_emb.inv_freq": np.ones(2)}
    edit_tensors(folder, lambda tensors: tensors | extras(tensors))
    edit_config(folder, sliding_window=4, use_sliding_window=False, head_dim=None, pretraining_tp=2)
    edit_config(folder, num_hidden_layers=float(SMALL.n_layers), hidden_size=str(SMALL.dim), attention_dropout="0.0")
    text = json.dumps(json.loads((folder / "config.json").read_text()), indent=1)
    (folder / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert_same(models.load(folder), (SMALL, random_params(SMALL)))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2'"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"attention_bias": True, "mlp_bias": True}, "attention_bias = True, mlp_bias = True"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type = 'dynamic'"),
        ({"rope_parameters": {"rope_type": "yarn", "truncate": False}}, "truncate = False"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "no 'original_max_position_embeddings' entry"),
        ({"use_sliding_window": True, "max_window_layers": 1}, "use_sliding_window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ({"model_type": "gemma2", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "mistral", "layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings is 'false'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": "wide"}, "hidden_size is 'wide'. Expected `int`"),
        ({"num_attention_heads": 0, "head_dim": None}, "num_attention_heads is 0"),
        ({"hidden_size": 10**12}, r"model\.safetensors: model\.embed_tokens\.weight has shape \(20, 24\)"),
        ({"num_hidden_layers": 10**12}, "1,000,000,000,000 layers"),
        ({"num_hidden_layers": 3}, r"calls for model\.layers\.2"),
        ({"num_hidden_layers": 1}, r"no use for model\.layers\.1"),
        ({"tie_word_embeddings": False}, r"calls for lm_head\.weight"),
    ],
)
def test_a_setting_that_we_cannot_honour_is_refused_by_name(folder, change, cause):
    edit_config(folder, **change)
    with pytest.raises(ValueError, match=cause) as error:
        models.load(folder)
    assert "config.json" in str(error.value) and str(folder) in str(error.value)


def test_dropout_is_not_ignored_silently(folder):
    edit_config(folder, attention_dropout=0.1)
    with pytest.warns(UserWarning, match="attention_dropout"):
        models.load_config(folder)


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"lm_head.weight": np.ones((20, 24), np.float32)}, "differs from the embedding"),
        ({"model.norm.weight": np.ones(24, np.int8)}, "holds I8"),
    ],
)
def test_tensors_that_contradict_the_config_are_refused(folder, extra, cause):
    edit_tensors(folder, lambda tensors: tensors | extra)
    with pytest.raises(ValueError, match=rf"model\.safetensors: .*{cause}"):
        models.load(folder)


def claiming_terabytes(_):
    header = json.dumps({"w": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}}).encode()
    return struct.pack("<Q", len(header)) + header


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("config.json", lambda old: old[:-9], "line"),
        ("config.json", lambda old: b"[]", "JSON object"),
        ("config.json", lambda old: b"{}", "no 'model_type' entry"),
        ("model.safetensors", lambda old: old[:-9], "truncated"),
        ("model.safetensors", lambda old: b"", "truncated"),
        ("model.safetensors", lambda old: struct.pack("<Q", 2**42) + old[8:], "header too large"),
        ("model.safetensors", claiming_terabytes, "truncated"),
        ("config.json", lambda old: b"\n", "it is empty"),
        ("config.json", lambda old: b"// mine\n" + old, "not valid JSON.*line 1 .* near '// mine"),
    ],
)
def test_a_damaged_file_in_a_folder_is_named(folder, name, damage, cause):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
        models.load(folder)


def test_shards_are_joined_and_a_missing_one_is_named(folder):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"neither model\.safetensors nor"):
        models.load(folder)
    homes = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    for shard in sorted(set(homes.values())):
        with pytest.raises(FileNotFoundError, match=f"{shard} is missing"):
            models.load(folder)
        safetensors.numpy.save_file({name: w for name, w in tensors.items() if homes[name] == shard}, folder / shard)
    assert_same(models.load(folder), (SMALL, random_params(SMALL)))


def maderix_checkpoint():
    """Returns a checkpoint's bytes, and the logits of tokens 0 to 8 as that trainer's forward pass defines them."""
    rng = np.random.default_rng(0)
    draw = lambda *shape: rng.standard_normal(shape, np.float32) / 3
    v, d, f, heads, kv_heads, e = 20, 24, 40, 6, 2, 8
    shapes = [(heads * e, d), (kv_heads * e, d), (kv_heads * e, d), (d, heads * e), (f, d), (d, f), (f, d), (d,), (d,)]
    layers, final, embedding = [[draw(*shape) for shape in shapes] for _ in range(2)], draw(d), draw(v, d)
    data = struct.pack("<10i2f3d6i", 0x424C5A54, 4, 7, 99, 2, v, d, f, heads, 256, *[1] * 8, kv_heads, e, heads * e)
    for group in [*layers, [final], [embedding]]:
        data += b"".join(w.tobytes() for w in group) + b"".join(draw(2, w.size).tobytes() for w in group)

    norm = lambda x, gain: gain * x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)
    turns = np.exp(1j * np.outer(np.arange(9), 1e4 ** (-np.arange(0, e, 2) / e)))[:, None]
    rope = lambda y: (y.reshape(9, -1, e).view(complex) * turns).view(float)
    x, shared = embedding[:9].astype(float), np.arange(heads) % kv_heads
    for wq, wk, wv, wo, w1, w2, w3, attention_gain, feed_forward_gain in layers:
        h = norm(x, attention_gain)
        odds = np.tril(np.exp(np.einsum("the,she->hts", rope(h @ wq.T), rope(h @ wk.T)[:, shared]) / e**0.5))
        mixed = np.einsum("hts,she->the", odds / odds.sum(-1, keepdims=True), (h @ wv.T).reshape(9, -1, e)[:, shared])
        x = x + mixed.reshape(9, -1) @ wo.T / 2
        h = norm(x, feed_forward_gain)
        x = x + (h @ w1.T / (1 + np.exp(-h @ w1.T)) * (h @ w3.T)) @ w2.T / 2
    return data, norm(x, final) @ embedding.T


def test_a_maderix_checkpoint_computes_what_its_trainer_did(tmp_path):
    data, expected = maderix_checkpoint()
    (tmp_path / "ckpt.bin").write_bytes(data)
    np.testing.assert_allclose(logits(*models.load(tmp_path / "ckpt.bin")), expected, atol=1e-5)
    assert models.load_tokenizer(tmp_path / "ckpt.bin") is None


def with_integer(index, value):
    return lambda old: old[: 4 * index] + struct.pack("<i", value) + old[4 * index + 4 :]


@pytest.mark.parametrize(
    ("kind", "damage", "cause"),
    [
        ("llama2c", lambda old: old[:-4], "truncated"),
        ("llama2c", lambda old: old + b"1234", "header does not describe it"),
        ("llama2c", lambda old: old[:20], "truncated"),
        ("llama2c", lambda old: b"Some text that is no model at all.", "neither a llama2.c model nor"),
        ("llama2c", with_integer(1, 2**31 - 1), r"calls for 1,236,950,\S+ bytes"),
        ("llama2c", with_integer(2, 2**31 - 1), "neither a llama2.c model nor"),
        ("llama2c", with_integer(4, 5), "cannot share 5"),
        ("llama2c", with_integer(0, 0x616B3432), "--version 0"),
        ("llama2c", lambda old: b"PK\x03\x04" + old, "pickled"),
        ("maderix", lambda old: old[:-4], "truncated"),
        ("maderix", lambda old: old[:50], "truncated"),
        ("maderix", with_integer(1, 5), "version 5"),
        ("maderix", with_integer(4, 2**31 - 1), "2,147,483,647 layers"),
        ("maderix", with_integer(7, 2**31 - 1), r"calls for 3,710,851,\S+ bytes"),
    ],
)
def test_a_damaged_model_file_is_named(tmp_path, kind, damage, cause):
    path = tmp_path / "model.bin"
    models.save(path, SMALL, random_params(SMALL), format="llama2c")
    path.write_bytes(damage(path.read_bytes() if kind == "llama2c" else maderix_checkpoint()[0]))
    with pytest.raises(ValueError, match=rf"model\.bin: .*{cause}"):
        models.load(path)


def test_a_missing_model_is_an_error_and_only_hub_ids_are_looked_up(tmp_path, monkeypatch):
    asked = []

    def unreachable(name, **_):
        asked.append(name)
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", unreachable)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    for source in ("", "absent", "runs/absent", "out/model.bin", "./a/b", tmp_path / "absent"):
        with pytest.raises(FileNotFoundError, match="There is no file or folder"):
            models.load(source)
    with pytest.raises(FileNotFoundError, match="tiny is a preset"):
        models.load("tiny")
    with pytest.raises(FileNotFoundError, match="runs "):
        models.load("runs")
    with pytest.raises(FileNotFoundError, match="hub did not supply it: no route"):
        models.load("someone/model-1.5B")
    assert asked == ["someone/model-1.5B"]
