"""Hugging Face's config.json as a `Config`, and back."""

import dataclasses
import warnings
from typing import Any

from jax_ane import transformers_client
from jax_ane.models.config import MAX_LAYERS, Config, Count, Positive
from jax_ane.models.formats import mlx_quantized
from jax_ane.models.formats.architectures import ARCHITECTURES, MULTIMODAL, activation_name, read_activation
from jax_ane.models.formats.config_entries import Entries, Json
from jax_ane.models.formats.config_rope import read_rope, write_rope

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
    "conv_bias": (False,),
    "enable_moe_block": (False,),
    "is_causal": (True,),
    "mlp_bias": (False,),
    "rope_interleaved": (False,),
    "use_bidirectional_attention": (False, "vision"),
}
_DROPOUTS = ("attention_dropout", "embd_pdrop", "resid_pdrop")


def read(contents: Json) -> Config:
    """Returns the model that the contents of a config.json describe.

    Raises:
      KeyError: An entry is missing.
      ValueError: An entry has the wrong type, or asks for mathematics that is not implemented.
    """
    given = Entries(contents)
    kind = model_type = given.need("model_type", str)
    if kind in MULTIMODAL:
        outer = {name: contents[name] for name in ("tie_word_embeddings", *_IMPLEMENTED) if name in contents}
        kind, given = MULTIMODAL[kind], given.need("text_config", dict) | outer
    if kind not in ARCHITECTURES:
        supported = ", ".join(sorted([*ARCHITECTURES, *MULTIMODAL]))
        raise ValueError(f"its model_type is {kind!r:.80}, and the supported ones are {supported}.")
    entries, bits = Entries(given), mlx_quantized.bits_per_weight({**given, **contents})
    if refused := [name for name, values in _IMPLEMENTED.items() if entries.get(name) not in (None, *values)]:
        raise entries.refusal(*refused)
    for name in filter(entries.get, _DROPOUTS):
        if entries.need(name, float):
            warnings.warn(f"The model sets {name}, which jax-ane does not apply in training.", stacklevel=2)

    if (layers := entries.need("num_hidden_layers", Count)) > MAX_LAYERS:
        raise ValueError(f"it calls for {layers:,} layers, and the limit is {MAX_LAYERS:,}.")
    try:
        fields = _read_fields(kind, entries)
    except KeyError as absent:  # Most files are complete, and so load without transformers.
        fields = _read_fields(kind, _with_defaults(kind, given, absent))
    config = Config(**fields, model_type=model_type, quantized_bits=bits)
    for index in range(config.n_layers - config.shared_kv_layers, config.n_layers):
        config.kv_source(index)  # Raises if there is none.
    return config


def _read_fields(kind: str, entries: Entries) -> Json:
    entries.update({usual: entries[own] for usual, own in ARCHITECTURES[kind].aliases.items() if own in entries})
    fields = {ours: entries.need(theirs, Count) for ours, theirs in _SIZES.items()}
    fields |= {
        "n_kv_heads": entries.need("num_key_value_heads", Count | None) or fields["n_heads"],
        "head_dim": entries.maybe("head_dim", Count) or fields["dim"] // fields["n_heads"],
        "norm_eps": entries.need("rms_norm_eps", Positive),
        "tied_classifier": bool(entries.need("tie_word_embeddings", bool | None)),
    }
    fields |= ARCHITECTURES[kind].read(entries)
    fields |= read_rope(entries, kind, fields["head_dim"])
    if "activation" not in fields:
        fields["activation"] = read_activation(entries, "hidden_act")
    return fields


def _with_defaults(kind: str, given: Json, absent: KeyError) -> Entries:
    """Returns the `given` entries as transformers completes them. If it cannot, raises `absent`."""
    # Its default token ids may lie outside a small vocabulary, which it would complain of. We read none from here.
    no_ids = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    try:
        return Entries(transformers_client.call("complete_config", model_type=kind, entries=given | no_ids))
    except transformers_client.Failed as error:
        raise absent from error


def write(config: Config) -> Json:
    """Returns the contents of config.json, in the layout that old and new releases of transformers both read.

    It leaves out `scale_residual`, which has to go into the weights.

    Raises:
      ValueError: No architecture can express the model.
    """
    misses = {}  # For each architecture, the settings that do not survive being written and read again.
    for kind in sorted(ARCHITECTURES, key=lambda kind: kind != config.model_type):
        contents = _write_as(kind, config)
        try:
            misses[kind] = _changed_settings(read(contents), config)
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
        "hidden_act": activation_name(config),
        "rms_norm_eps": float(config.norm_eps),
        "rope_theta": float(config.rope_base),
        "rope_scaling": write_rope(config),
        "tie_word_embeddings": config.tied_classifier,
        "pad_token_id": None,  # Some architectures assume one, which a smaller vocabulary lacks.
    }
    if config.rope_long_factors:
        contents["original_max_position_embeddings"] = config.rope_short_len
    contents |= ARCHITECTURES[kind].write(config)
    return {name: value for name, value in contents.items() if name not in ARCHITECTURES[kind].omitted}


def _changed_settings(reread: Config, config: Config) -> list[str]:
    """Returns the settings that make a layer of `reread` compute something else than that of `config`."""
    pairs = set(zip(map(_canonical, reread.layers), map(_canonical, config.layers)))
    return sorted({name for ours, theirs in pairs for name in ours.differences(theirs)})


def _canonical(config: Config) -> Config:
    """Gives one spelling to settings that have several, and the defaults to those that have no effect."""
    unused = ["scale_residual"] + ["rope_short_len"] * (not config.rope_long_factors)
    unused += ["conv_width"] * (config.mixer == "attention") + ["rope_ramp"] * (config.rope_stretch == 1)
    unused += ["rope_stretch_from", "rope_stretch_to"] * (config.rope_stretch == 1 or config.rope_ramp == "linear")
    defaults = {name: getattr(Config, name) for name in unused}
    return dataclasses.replace(config, **defaults, rope_dim=config.rotated_dim, attention_scale=config.score_scale)
