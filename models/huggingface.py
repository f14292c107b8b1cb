"""Hugging Face folders of the Llama, Qwen2 and Qwen3 architectures: config.json beside safetensors files."""

import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from jax_ane.models.config import Config
from jax_ane.models.files import creating, read_json, reading, write_json
from jax_ane.models.params import Params, build_params, folded_leaves, named_leaves, param_shapes
from jax_ane.models.tokenizer import Tokenizer

CONFIG_FILE = "config.json"
_WEIGHTS_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
HUB_FILES = (CONFIG_FILE, _INDEX_FILE, "model*.safetensors")

# What transformers assumes when config.json is silent, where the architectures differ.
_DEFAULTS: dict[str, dict[str, int]] = {
    "llama": {"max_position_embeddings": 2048},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32},
    "qwen3": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128},
}
_SIZES = {
    "vocab_size": "vocab_size",
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "context_len": "max_position_embeddings",
}
# Settings that change the mathematics, with the values that we implement. Each may also be absent or null.
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "attention_bias": (False,),
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "mlp_bias": (False,),
    "partial_rotary_factor": (1,),
    "quantization_config": (),
    "rope_interleaved": (False,),
    "rope_type": ("default", "llama3"),
}
_FLOATS = {
    "F64": jnp.float64,
    "F32": jnp.float32,
    "F16": jnp.float16,
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
}
_OUTER_NAMES = {
    "embedding": "model.embed_tokens.weight",
    "final_norm": "model.norm.weight",
    "classifier": "lm_head.weight",
}
_LAYER_NAMES = {
    "attention.norm": "input_layernorm.weight",
    "attention.q_norm": "self_attn.q_norm.weight",
    "attention.k_norm": "self_attn.k_norm.weight",
    **{f"attention.w{x}": f"self_attn.{x}_proj.weight" for x in "qkvo"},
    **{f"attention.b{x}": f"self_attn.{x}_proj.bias" for x in "qkv"},
    "feed_forward.norm": "post_attention_layernorm.weight",
    "feed_forward.w1": "mlp.gate_proj.weight",
    "feed_forward.w3": "mlp.up_proj.weight",
    "feed_forward.w2": "mlp.down_proj.weight",
}


def load_config(folder: Path) -> Config:
    settings = read_json(folder / CONFIG_FILE)
    with reading(folder / CONFIG_FILE):
        kind = settings["model_type"]
        if kind not in _DEFAULTS:
            raise ValueError(f"its model_type is {kind!r}, and the supported ones are {', '.join(_DEFAULTS)}.")
        settings = _DEFAULTS[kind] | settings
        # transformers 5 gathers RoPE's settings in rope_parameters; earlier releases have rope_theta and rope_scaling.
        rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
        settings |= {"rope_type": rope.get("type")} | rope
        _require_implemented(settings)
        sizes = {ours: settings[theirs] for ours, theirs in _SIZES.items()}
        return Config(
            **sizes,
            **_rope_stretch(settings),
            n_kv_heads=settings.get("num_key_value_heads") or sizes["n_heads"],
            head_dim=settings.get("head_dim") or sizes["dim"] // max(sizes["n_heads"], 1),
            rope_base=settings.get("rope_theta", 1e4),
            norm_eps=settings.get("rms_norm_eps", 1e-6),
            qk_norm=kind == "qwen3",
            qkv_bias=kind == "qwen2",
            tied_classifier=settings.get("tie_word_embeddings", False),
        )


def _require_implemented(settings: dict[str, Any]) -> None:
    refused = [name for name, values in _IMPLEMENTED.items() if settings.get(name) not in (None, *values)]
    if set(settings.get("layer_types") or ()) - {"full_attention"}:
        refused.append("layer_types")
    has_window = settings.get("use_sliding_window") and settings.get("sliding_window", True)
    if has_window and settings.get("max_window_layers", 28) < settings["num_hidden_layers"]:
        refused.append("use_sliding_window")
    if refused:
        listed = ", ".join(f"{name} = {settings[name]!r:.80}" for name in refused)
        raise ValueError(f"jax-ane does not implement {listed}, and would compute a different model.")
    if settings.get("attention_dropout"):
        warnings.warn("The model sets attention_dropout, which jax-ane does not apply in training.", stacklevel=2)


def _rope_stretch(settings: dict[str, Any]) -> dict[str, Any]:
    if settings["rope_type"] != "llama3":
        return {}
    length = settings["original_max_position_embeddings"]
    return {
        "rope_stretch": settings["factor"],
        "rope_stretch_from": length / settings["high_freq_factor"],
        "rope_stretch_to": length / settings["low_freq_factor"],
    }


class _Stored(NamedTuple):
    path: Path
    array: np.ndarray  # mapped, so nothing has been read yet


def load(folder: Path) -> tuple[Config, Params]:
    config = load_config(folder)
    stored = {name: _Stored(path, array) for path in _shards(folder) for name, array in _map_tensors(path)}
    if config.tied_classifier:
        _keep_one_tied_copy(stored)
    _check_tensors(folder, config, stored)
    return config, build_params(config, lambda name: _reorient(name, stored[_their_name(name)].array))


def _map_tensors(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """The library checks the header against the file. It cannot hand float8 to NumPy, so the views are made here."""
    with reading(path):
        try:
            file = safetensors.safe_open(path, framework="numpy")
        except safetensors.SafetensorError as error:
            raise ValueError(f"it is truncated, or its header is wrong ({error}).") from error
        data = np.memmap(path, np.uint8, "r")
        offset = 8 + int.from_bytes(data[:8], "little")
        for name in file.offset_keys():  # The format allows no gaps.
            header = file.get_slice(name)
            if header.get_dtype() not in _FLOATS:
                raise ValueError(f"{name} holds {header.get_dtype()}; quantized weights are not supported.")
            array = np.ndarray(header.get_shape(), _FLOATS[header.get_dtype()], data, offset)
            offset += array.nbytes
            if not name.endswith("rotary_emb.inv_freq"):  # Older files store this table, which nothing reads.
                yield name, array


def _shards(folder: Path) -> list[Path]:
    if (folder / _WEIGHTS_FILE).is_file():
        return [folder / _WEIGHTS_FILE]
    if not (folder / _INDEX_FILE).is_file():
        raise FileNotFoundError(
            f"{folder} has neither {_WEIGHTS_FILE} nor {_INDEX_FILE}. Pickled weights (pytorch_model.bin) are not read."
        )
    index = read_json(folder / _INDEX_FILE)
    with reading(folder / _INDEX_FILE):
        shards = sorted({folder / name for name in index["weight_map"].values()})
        if outside := [path for path in shards if path.parent != folder]:
            raise ValueError(f"it names {outside[0]}, which is outside its folder.")
    if missing := [path for path in shards if not path.is_file()]:
        raise FileNotFoundError(f"{missing[0]} is missing: {_INDEX_FILE} lists it as one of {len(shards)} shards.")
    return shards


def _keep_one_tied_copy(stored: dict[str, _Stored]) -> None:
    """A tied matrix may be stored under either of its names, or under both."""
    if (head := stored.pop(_OUTER_NAMES["classifier"], None)) is None:
        return
    if not np.array_equal(stored.setdefault(_OUTER_NAMES["embedding"], head).array, head.array):
        raise ValueError(
            f"Cannot read {head.path}: lm_head.weight differs from the embedding, although {CONFIG_FILE} sets "
            "tie_word_embeddings. Set that to false to use both."
        )


def _check_tensors(folder: Path, config: Config, stored: dict[str, _Stored]) -> None:
    """Compares the headers with the config, before any weight is read."""
    if config.n_layers > len(stored):
        raise ValueError(
            f"Cannot read {folder / CONFIG_FILE}: it calls for {config.n_layers:,} layers, "
            f"and the safetensors files hold {len(stored)} tensors in all."
        )
    shapes = named_leaves(param_shapes(config))
    for name, leaf in shapes.items():
        if _their_name(name) not in stored:
            raise ValueError(f"{folder / CONFIG_FILE} calls for {_their_name(name)}, which no safetensors file holds.")
        (path, array), shape = stored[_their_name(name)], leaf.shape if name in _OUTER_NAMES else leaf.shape[::-1]
        if array.shape != shape:
            raise ValueError(
                f"Cannot read {path}: {_their_name(name)} has shape {array.shape}, and {CONFIG_FILE} calls for {shape}."
            )
    if unused := stored.keys() - map(_their_name, shapes):
        raise ValueError(f"Cannot read {stored[min(unused)].path}: {CONFIG_FILE} has no use for {min(unused)}.")


def _their_name(name: str) -> str:
    if name in _OUTER_NAMES:
        return _OUTER_NAMES[name]
    _, layer, weight = name.split(".", 2)
    return f"model.layers.{layer}.{_LAYER_NAMES[weight]}"


def _reorient(name: str, weight: np.ndarray) -> np.ndarray:
    """Their matrices in a layer are [out, in] and ours [in, out]."""
    return weight if name in _OUTER_NAMES else weight.T


def save(folder: Path, config: Config, params: Params, tokenizer: Tokenizer | None) -> None:
    settings = describe(config) | {
        "bos_token_id": tokenizer and tokenizer.bos_id,
        "eos_token_id": tokenizer and tokenizer.eos_id,
    }
    with creating(folder) as partial:
        leaves = folded_leaves(config, params)
        tensors = {_their_name(name): np.ascontiguousarray(_reorient(name, w)) for name, w in leaves.items()}
        partial.mkdir()
        write_json(partial / CONFIG_FILE, settings)
        safetensors.numpy.save_file(tensors, partial / _WEIGHTS_FILE, metadata={"format": "pt"})
        (partial / _WEIGHTS_FILE).chmod((partial / CONFIG_FILE).stat().st_mode)  # safetensors ignores the umask
        if tokenizer is not None:
            tokenizer.save(partial)


def describe(config: Config) -> dict[str, Any]:
    """Returns the contents of config.json, in the layout that old and new releases of transformers both read.

    Raises:
      ValueError: None of the three architectures can express the model.
    """
    kind = "qwen3" if config.qk_norm else "qwen2" if config.qkv_bias else "llama"
    if config.qk_norm and config.qkv_bias:
        raise ValueError("No Hugging Face architecture has both qk_norm (as Qwen3) and qkv_bias (as Qwen2).")
    if kind == "llama" and config.dim % config.n_heads:
        raise ValueError(f"Hugging Face's Llama needs its heads ({config.n_heads}) to divide its width ({config.dim}).")
    length = math.ceil(config.rope_stretch_to)
    scaling = {
        "rope_type": "llama3",
        "factor": float(config.rope_stretch),
        "original_max_position_embeddings": length,
        "low_freq_factor": length / config.rope_stretch_to,
        "high_freq_factor": length / config.rope_stretch_from,
    }
    return {
        "architectures": [f"{kind.capitalize()}ForCausalLM"],
        "model_type": kind,
        **{theirs: getattr(config, ours) for ours, theirs in _SIZES.items()},
        "num_key_value_heads": config.n_kv_heads,
        "head_dim": config.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": float(config.norm_eps),
        "rope_theta": float(config.rope_base),
        "rope_scaling": scaling if config.rope_stretch != 1 else None,
        "tie_word_embeddings": config.tied_classifier,
        "torch_dtype": "float32",
    }
