"""Hugging Face's config.json as a `Config`, and back. Every architecture is a set of settings of the one model."""

import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from jax_ane.models.config import MAX_LAYERS, Config

Json = dict[str, Any]

_Count = Annotated[int, msgspec.Meta(gt=0)]
_Positive = Annotated[float, msgspec.Meta(gt=0)]
_FULL, _SLIDING = "full_attention", "sliding_attention"
_SIZES = {
    "vocab_size": "vocab_size",
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "context_len": "max_position_embeddings",
}
_GRANITE_FACTORS = {
    "embedding_scale": "embedding_multiplier",
    "branch_scale": "residual_multiplier",
    "attention_scale": "attention_multiplier",
    "logit_divisor": "logits_scaling",
}
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_new": "gelu", "gelu_pytorch_tanh": "gelu"}
# Settings that change the mathematics, with the values that we implement. Each may also be absent or null.
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "attention_bias": (False,),
    "is_causal": (True,),
    "mlp_bias": (False,),
    "quantization": (),
    "quantization_config": (),
    "rope_interleaved": (False,),
    "use_bidirectional_attention": (False,),
}
_DROPOUTS = ("attention_dropout", "embd_pdrop", "resid_pdrop")


class _Entries(dict[str, Any]):
    """A JSON object whose entries are read with their types."""

    def need(self, name: str, kind: Any) -> Any:
        """Takes 4.0 and "4" for 4. The string "false" is refused, since transformers may take it for true."""
        try:
            self[name] = msgspec.convert(self[name], kind, strict=kind is bool)
            return self[name]
        except msgspec.ValidationError as error:
            raise ValueError(f"its {name} is {self[name]!r:.80}. {error}.") from error

    def maybe(self, name: str, kind: Any) -> Any:
        """Returns None for an entry that is absent or null."""
        return None if self.get(name) is None else self.need(name, kind)

    def refusal(self, *names: str) -> ValueError:
        listed = ", ".join(f"{name} = {self[name]!r:.80}" for name in names)
        return ValueError(f"jax-ane does not implement {listed}, and would compute a different model.")


class Architecture(NamedTuple):
    """One value of `model_type`.

    Attributes:
      name: what transformers' classes start with.
      defaults: what transformers assumes where config.json is silent.
      read: gives the fields of `Config` that are particular to it, from config.json.
      write: gives the entries of config.json that are particular to it.
      gain_offset: what is added to each stored gain.
      is_fused: whether queries, keys and values are stored as one matrix, and so are gate and up.
    """

    name: str
    defaults: Json
    read: Callable[[_Entries], Json]
    write: Callable[[Config], Json] = lambda config: {}
    gain_offset: float = 0
    is_fused: bool = False


def _layers(entries: _Entries) -> range:
    return range(entries["num_hidden_layers"])


def _per_layer(entries: _Entries, name: str, kind: Any) -> list[Any] | None:
    values = entries.maybe(name, list[kind])
    if values is not None and len(values) < len(_layers(entries)):
        raise ValueError(f"its {name} lists {len(values)} of {len(_layers(entries))} layers.")
    return values


def _windows(entries: _Entries, slides: Callable[[int], bool], is_enabled: bool = True) -> Json:
    """Reads the window, and which layers have it. `slides(layer)` tells that where `layer_types` does not."""
    window = entries.maybe("sliding_window", _Count) if is_enabled else None
    types = _per_layer(entries, "layer_types", Literal["full_attention", "sliding_attention"])
    whole = [i for i in _layers(entries) if not (types[i] == _SLIDING if types else window and slides(i))]
    if len(whole) == len(_layers(entries)):
        return {}
    if window is None:
        raise ValueError("its layer_types has sliding_attention, but no sliding_window is in use.")
    return {"sliding_window": window, "global_layers": tuple(whole)}


def _write_windows(config: Config) -> Json:
    types = [_SLIDING if config.of_layer(i).sliding_window else _FULL for i in range(config.n_layers)]
    return {"sliding_window": config.sliding_window, "layer_types": types}


def _write_optional_windows(config: Config) -> Json:
    return _write_windows(config) | {"use_sliding_window": True} if config.sliding_window else {}


def _read_windowless(entries: _Entries) -> Json:
    if set(entries.maybe("layer_types", list[str]) or ()) - {_FULL}:
        raise entries.refusal("layer_types")
    if entries.get("use_sliding_window"):
        raise entries.refusal("use_sliding_window")
    return {}


def _read_qwen(entries: _Entries) -> Json:
    is_enabled = bool(entries.maybe("use_sliding_window", bool))
    return _windows(entries, lambda i: i >= entries.need("max_window_layers", int), is_enabled)


def _read_mistral(entries: _Entries) -> Json:
    return _windows(entries, lambda i: True)


def _read_phi3(entries: _Entries) -> Json:
    return _windows(_Entries(entries, layer_types=None), lambda i: True)


def _write_phi3(config: Config) -> Json:
    return {
        "sliding_window": config.sliding_window,
        "partial_rotary_factor": config.rotated_dim / config.head_dim,
        "original_max_position_embeddings": config.rope_short_len if config.rope_long_factors else config.context_len,
    }


def _read_smollm3(entries: _Entries) -> Json:
    rotates = _per_layer(entries, "no_rope_layers", int)  # Despite its name, 1 marks a layer that has RoPE.
    rotates = rotates or [(i + 1) % entries.need("no_rope_layer_interval", _Count) for i in _layers(entries)]
    unrotated = tuple(i for i in _layers(entries) if not rotates[i])
    is_enabled = bool(entries.maybe("use_sliding_window", bool))
    return _windows(entries, lambda i: is_enabled and i in unrotated) | {"unrotated_layers": unrotated}


def _write_smollm3(config: Config) -> Json:
    rotates = [int(i not in config.unrotated_layers) for i in range(config.n_layers)]
    return _write_optional_windows(config) | {"no_rope_layers": rotates}


def _read_olmo2(entries: _Entries) -> Json:
    norms = {"pre_norm": False, "post_norm": True, "qk_norm": True, "qk_norm_across_heads": True}
    return _read_windowless(entries) | norms


def _read_granite(entries: _Entries) -> Json:
    factors = {ours: entries.need(theirs, _Positive) for ours, theirs in _GRANITE_FACTORS.items()}
    return _read_windowless(entries) | factors


def _write_granite(config: Config) -> Json:
    factors = {theirs: getattr(config, ours) for ours, theirs in _GRANITE_FACTORS.items()}
    return factors | {"attention_multiplier": config.attention_scale or config.head_dim**-0.5}


def _read_gemma(entries: _Entries, period: int) -> Json:
    return _windows(entries, lambda i: (i + 1) % period > 0) | {
        "activation": _activation(entries, "hidden_activation"),
        "post_norm": True,
        "embedding_scale": entries["hidden_size"] ** 0.5,
        "attention_scale": entries.need("query_pre_attn_scalar", _Positive) ** -0.5,
        "logit_cap": entries.maybe("final_logit_softcapping", _Positive),
    }


def _write_gemma(config: Config) -> Json:
    scalar = round((config.attention_scale or config.head_dim**-0.5) ** -2, 9)
    return _write_windows(config) | {
        "sliding_window": config.sliding_window or config.context_len,  # transformers needs one, even unused
        "hidden_activation": _activation_name(config),
        "query_pre_attn_scalar": int(scalar) if scalar.is_integer() else scalar,
        "attn_logit_softcapping": config.attention_cap,
        "final_logit_softcapping": config.logit_cap,
    }


def _read_gemma2(entries: _Entries) -> Json:
    return _read_gemma(entries, 2) | {"attention_cap": entries.maybe("attn_logit_softcapping", _Positive)}


def _read_gemma3(entries: _Entries) -> Json:
    fields = _read_gemma(entries, entries.need("sliding_window_pattern", _Count)) | {"qk_norm": True}
    local = _Entries(_Entries(entries.maybe("rope_parameters", dict) or {}).maybe(_SLIDING, dict) or {})
    if local.get("rope_type", "default") != "default":
        raise entries.refusal("rope_parameters")
    base = local.maybe("rope_theta", _Positive) or entries.need("rope_local_base_freq", _Positive)
    return fields | {"local_rope_base": base if "sliding_window" in fields else None}


def _write_gemma3(config: Config) -> Json:
    return _write_gemma(config) | {"rope_local_base_freq": config.local_rope_base or config.rope_base}


_DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e4, "tie_word_embeddings": False}
_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
_PHI3 = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
_SMOLLM3 = {
    "max_position_embeddings": 32768,
    "no_rope_layer_interval": 4,
    "num_key_value_heads": 4,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}
_GRANITE = {"max_position_embeddings": 2048} | dict.fromkeys(_GRANITE_FACTORS.values(), 1.0)
_GEMMA = {
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_GEMMA2 = _GEMMA | {"max_position_embeddings": 8192, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
_GEMMA3 = _GEMMA | {
    "max_position_embeddings": 131072,
    "rope_local_base_freq": 1e4,
    "rope_theta": 1e6,
    "sliding_window_pattern": 6,
    "vocab_size": 262208,
}

# An export takes the model's own, or else the first that can express it.
ARCHITECTURES = {
    "llama": Architecture("Llama", {"max_position_embeddings": 2048}, _read_windowless),
    "qwen2": Architecture("Qwen2", _QWEN, lambda e: _read_qwen(e) | {"qkv_bias": True}, _write_optional_windows),
    "qwen3": Architecture(
        "Qwen3", _QWEN | {"head_dim": 128}, lambda e: _read_qwen(e) | {"qk_norm": True}, _write_optional_windows
    ),
    "mistral": Architecture("Mistral", _MISTRAL, _read_mistral, lambda c: {"sliding_window": c.sliding_window}),
    "ministral": Architecture("Ministral", _MISTRAL, _read_mistral, _write_windows),
    "gemma2": Architecture("Gemma2", _GEMMA2, _read_gemma2, _write_gemma, gain_offset=1),
    "gemma3_text": Architecture("Gemma3", _GEMMA3, _read_gemma3, _write_gemma3, gain_offset=1),
    "phi3": Architecture("Phi3", _PHI3, _read_phi3, _write_phi3, is_fused=True),
    "smollm3": Architecture("SmolLM3", _SMOLLM3, _read_smollm3, _write_smollm3),
    "olmo2": Architecture("Olmo2", {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}, _read_olmo2),
    "granite": Architecture("Granite", _GRANITE, _read_granite, _write_granite),
}
WITH_VISION = "gemma3"  # Gemma 3 from 4B up, whose text_config is a gemma3_text.


def read(contents: Json) -> Config:
    """Returns the model that the contents of a config.json describe.

    Raises:
      KeyError: An entry is missing.
      ValueError: An entry has the wrong type, or asks for mathematics that is not implemented.
    """
    given = _Entries(contents)
    kind = model_type = given.need("model_type", str)
    if kind == WITH_VISION:
        outer = {name: contents[name] for name in ("tie_word_embeddings", *_IMPLEMENTED) if name in contents}
        kind, given = "gemma3_text", given.need("text_config", dict) | outer
    if kind not in ARCHITECTURES:
        raise ValueError(f"its model_type is {kind!r:.80}, and the supported ones are {', '.join(ARCHITECTURES)}.")
    entries = _Entries(_DEFAULTS | ARCHITECTURES[kind].defaults | given)
    if refused := [name for name, values in _IMPLEMENTED.items() if entries.get(name) not in (None, *values)]:
        raise entries.refusal(*refused)
    for name in filter(entries.get, _DROPOUTS):
        if entries.need(name, float):
            warnings.warn(f"The model sets {name}, which jax-ane does not apply in training.", stacklevel=2)

    fields = {ours: entries.need(theirs, _Count) for ours, theirs in _SIZES.items()}
    if fields["n_layers"] > MAX_LAYERS:
        raise ValueError(f"it calls for {fields['n_layers']:,} layers, and the limit is {MAX_LAYERS:,}.")
    fields |= {
        "n_kv_heads": entries.maybe("num_key_value_heads", _Count) or fields["n_heads"],
        "head_dim": entries.maybe("head_dim", _Count) or fields["dim"] // fields["n_heads"],
        "norm_eps": entries.need("rms_norm_eps", _Positive),
        "tied_classifier": bool(entries.maybe("tie_word_embeddings", bool)),
    }
    fields |= ARCHITECTURES[kind].read(entries) | _read_rope(entries, kind, fields["head_dim"])
    if "activation" not in fields:
        fields["activation"] = _activation(entries, "hidden_act")
    return Config(**fields, model_type=model_type)


def _activation(entries: _Entries, name: str) -> str:
    if entries.need(name, str) not in _ACTIVATIONS:
        raise entries.refusal(name)
    return _ACTIVATIONS[entries[name]]


def _activation_name(config: Config) -> str:
    return "silu" if config.activation == "silu" else "gelu_pytorch_tanh"


def _read_rope(entries: _Entries, kind: str, head_dim: int) -> Json:
    # transformers 5 gathers RoPE's settings in rope_parameters; earlier releases have rope_theta and rope_scaling.
    scaling, gathered = entries.maybe("rope_scaling", dict), entries.maybe("rope_parameters", dict) or {}
    given = (gathered.get(_FULL) or {}) | (scaling or {}) if kind == "gemma3_text" else scaling or gathered
    if _FULL in given or _SLIDING in given:
        raise entries.refusal("rope_scaling" if scaling else "rope_parameters")
    rope = _Entries(entries | {"rope_type": given.get("type")} | given)
    if "original_max_position_embeddings" in entries:  # Phi-3 keeps it outside, and that one wins.
        rope["original_max_position_embeddings"] = entries["original_max_position_embeddings"]

    fields = {"rope_base": rope.need("rope_theta", _Positive)}
    if (share := rope.maybe("partial_rotary_factor", _Positive) or 1) != 1:
        if kind != "phi3":
            raise rope.refusal("partial_rotary_factor")
        fields["rope_dim"] = int(head_dim * share)
    rope_type = rope.maybe("rope_type", str) or "default"
    if kind == "phi3" and rope_type in ("su", "yarn"):  # LongRoPE's earlier names
        rope_type = "longrope"
    if rope_type not in _ROPE_READERS:
        raise rope.refusal("rope_type")
    return fields | _ROPE_READERS[rope_type](rope)


def _read_llama3(rope: _Entries) -> Json:
    length = rope.need("original_max_position_embeddings", _Count)
    return {
        "rope_stretch": rope.need("factor", _Positive),
        "rope_stretch_from": length / rope.need("high_freq_factor", _Positive),
        "rope_stretch_to": length / rope.need("low_freq_factor", _Positive),
    }


def _extension(rope: _Entries) -> tuple[int, float]:
    """Returns the length that the model was first trained at, and by what factor that was extended."""
    length = rope.maybe("original_max_position_embeddings", _Count) or rope["max_position_embeddings"]
    return length, rope.maybe("factor", _Positive) or rope["max_position_embeddings"] / length


def _read_yarn(rope: _Entries) -> Json:
    if rope.get("truncate") is False:
        raise rope.refusal("truncate")
    length, factor = _extension(rope)
    gain_of = lambda weight: 1 + 0.1 * weight * math.log(max(factor, 1))
    above, below = rope.maybe("mscale", float), rope.maybe("mscale_all_dim", float)
    usual_gain = gain_of(above) / gain_of(below) if above and below else gain_of(1)
    return {
        "rope_ramp": "yarn",
        "rope_stretch": factor,
        "rope_stretch_from": length / (rope.maybe("beta_fast", _Positive) or 32),
        "rope_stretch_to": length / (rope.maybe("beta_slow", _Positive) or 1),
        "rope_gain": rope.maybe("attention_factor", _Positive) or usual_gain,
    }


def _read_longrope(rope: _Entries) -> Json:
    length, factor = _extension(rope)
    return {
        "rope_factors": rope.need("short_factor", tuple[_Positive, ...]),
        "rope_long_factors": rope.need("long_factor", tuple[_Positive, ...]),
        "rope_short_len": length,
        "rope_gain": rope.maybe("attention_factor", _Positive) or _longrope_gain(length, factor),
    }


def _longrope_gain(length: int, factor: float) -> float:
    return math.sqrt(1 + math.log(max(factor, 1), length))


_ROPE_READERS: dict[str, Callable[[_Entries], Json]] = {
    "default": lambda rope: {},
    "linear": lambda rope: {"rope_ramp": "linear", "rope_stretch": rope.need("factor", _Positive)},
    "llama3": _read_llama3,
    "longrope": _read_longrope,
    "yarn": _read_yarn,
}


def _write_rope(config: Config) -> Json | None:
    if config.rope_long_factors:
        factors = {"short_factor": list(config.rope_factors), "long_factor": list(config.rope_long_factors)}
        if config.rope_gain != _longrope_gain(config.rope_short_len, config.context_len / config.rope_short_len):
            return {"type": "longrope", **factors, "attention_factor": config.rope_gain}
        return {"type": "longrope", **factors}  # transformers 4 takes these three entries and no other.
    if config.rope_stretch == config.rope_gain == 1:
        return None
    scaling = {"rope_type": config.rope_ramp, "factor": float(config.rope_stretch)}
    if config.rope_ramp == "linear":
        return scaling
    length = math.ceil(config.rope_stretch_to)
    slow, fast = length / config.rope_stretch_to, length / config.rope_stretch_from
    scaling["original_max_position_embeddings"] = length
    if config.rope_ramp == "llama3":
        return scaling | {"low_freq_factor": slow, "high_freq_factor": fast}
    return scaling | {"beta_slow": slow, "beta_fast": fast, "attention_factor": float(config.rope_gain)}


def write(config: Config) -> Json:
    """Returns the contents of config.json, in the layout that old and new releases of transformers both read.

    It leaves out `scale_residual`, which has to go into the weights.

    Raises:
      ValueError: No architecture can express the model.
    """
    misses = {}
    for kind in sorted(ARCHITECTURES, key=lambda kind: kind != config.model_type):
        contents = _write_as(kind, config)
        try:
            misses[kind] = _lost_in(read(contents), config)
        except ValueError:
            continue
        if misses[kind]:
            continue
        if kind in ("llama", "gemma2", "gemma3_text") and config.dim % config.n_heads:
            raise ValueError(
                f"Hugging Face's {ARCHITECTURES[kind].name} needs its heads ({config.n_heads}) to divide its width "
                f"({config.dim})."
            )
        return contents
    nearest = min(misses, key=lambda kind: len(misses[kind]))
    raise ValueError(
        f"No Hugging Face architecture has both {' and '.join(misses[nearest])} as this model sets them, and its other "
        f"settings, which are {ARCHITECTURES[nearest].name}'s."
    )


def _write_as(kind: str, config: Config) -> Json:
    contents = {
        "architectures": [f"{ARCHITECTURES[kind].name}ForCausalLM"],
        "model_type": kind,
        **{theirs: getattr(config, ours) for ours, theirs in _SIZES.items()},
        "num_key_value_heads": config.n_kv_heads,
        "head_dim": config.head_dim,
        "hidden_act": _activation_name(config),
        "rms_norm_eps": float(config.norm_eps),
        "rope_theta": float(config.rope_base),
        "rope_scaling": _write_rope(config),
        "tie_word_embeddings": config.tied_classifier,
        "pad_token_id": None,  # Some architectures assume one, which a smaller vocabulary lacks.
    }
    if config.rope_long_factors:
        contents["original_max_position_embeddings"] = config.rope_short_len
    return contents | ARCHITECTURES[kind].write(config)


def _lost_in(copy: Config, config: Config) -> list[str]:
    """Returns the settings that make a layer of `copy` compute something else than that of `config`."""
    pairs = {(_essence(copy.of_layer(i)), _essence(config.of_layer(i))) for i in range(config.n_layers)}
    return sorted({name for ours, theirs in pairs for name in ours.differences(theirs)})


def _essence(config: Config) -> Config:
    """Gives one spelling to settings that have several, and the defaults to those that have no effect."""
    idle = ["scale_residual"] + ["rope_short_len"] * (not config.rope_long_factors)
    idle += ["rope_ramp"] * (config.rope_stretch == 1)
    idle += ["rope_stretch_from", "rope_stretch_to"] * (config.rope_stretch == 1 or config.rope_ramp == "linear")
    defaults = {name: getattr(Config, name) for name in idle}
    scale = config.attention_scale or config.head_dim**-0.5
    return dataclasses.replace(config, **defaults, rope_dim=config.rotated_dim, attention_scale=scale)
