"""The settings that define a model, and the named presets."""

import dataclasses
import math
from types import MappingProxyType


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The architecture of a Llama-family transformer. Hashable, so it can be a static argument of `jax.jit`.

    Attributes:
      vocab_size: V, the number of token ids.
      dim: D, the width of the residual stream.
      hidden_dim: F, the width inside the feed-forward branch.
      n_layers: L.
      n_heads: H, the number of query heads.
      n_kv_heads: key/value heads. Query head `h` uses key/value head `h // (n_heads // n_kv_heads)`.
      head_dim: the width of one head, which need not be `dim // n_heads`.
      context_len: the longest sequence that the model is meant for. It sets defaults; longer input still runs.
      rope_base: the base of the rotary embedding's wavelengths.
      rope_stretch: Llama 3's factor on the long wavelengths; 1 leaves them alone.
      rope_stretch_from: wavelengths up to this many tokens are not stretched.
      rope_stretch_to: wavelengths of at least this many tokens are stretched in full, and those in between in part.
      norm_eps: what RMSNorm adds to the mean square.
      qk_norm: whether each head's queries and keys pass through RMSNorm, as in Qwen3.
      qkv_bias: whether the query, key and value projections have biases, as in Qwen2.
      tied_classifier: whether the embedding doubles as the classifier.
      scale_residual: whether each branch is multiplied by 1/sqrt(2L) before it is added, as in maderix/ANE.
    """

    vocab_size: int
    dim: int
    hidden_dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    context_len: int = 1024
    rope_base: float = 1e4
    rope_stretch: float = 1.0
    rope_stretch_from: float = 2048.0
    rope_stretch_to: float = 8192.0
    norm_eps: float = 1e-5
    qk_norm: bool = False
    qkv_bias: bool = False
    tied_classifier: bool = True
    scale_residual: bool = False

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            _check_setting(field.name, field.type, getattr(self, field.name))
        if self.n_heads % self.n_kv_heads:
            raise ValueError(
                f"config: {self.n_heads} query heads cannot share {self.n_kv_heads} key/value heads; "
                f"choose a divisor of {self.n_heads}."
            )
        if self.head_dim % 2:
            raise ValueError(f"config: RoPE rotates pairs of channels, so head_dim must be even; got {self.head_dim}.")
        if self.rope_stretch_from >= self.rope_stretch_to:
            raise ValueError("config: rope_stretch_from must be less than rope_stretch_to.")

    @property
    def residual_scale(self) -> float:
        """What each branch is multiplied by before it joins the residual stream."""
        return (2 * self.n_layers) ** -0.5 if self.scale_residual else 1.0


def _check_setting(name: str, kind: object, value: object) -> None:
    if kind is bool and not isinstance(value, bool):
        raise ValueError(f"config: {name} must be true or false; got {value!r}.")
    is_positive = isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf
    if kind is int and not (is_positive and isinstance(value, int)):
        raise ValueError(f"config: {name} must be a positive integer; got {value!r}.")
    if kind is float and not is_positive:
        raise ValueError(f"config: {name} must be a positive, finite number; got {value!r}.")


PRESETS = MappingProxyType(
    {
        "tiny": Config(
            vocab_size=256, dim=128, hidden_dim=256, n_layers=2, n_heads=4, n_kv_heads=2, head_dim=32, context_len=64
        ),
        "stories110m": Config(
            vocab_size=32000, dim=768, hidden_dim=2048, n_layers=12, n_heads=12, n_kv_heads=12, head_dim=64
        ),
        "qwen3-0.6b": Config(
            vocab_size=151936,
            dim=1024,
            hidden_dim=3072,
            n_layers=28,
            n_heads=16,
            n_kv_heads=8,
            head_dim=128,
            context_len=40960,
            rope_base=1e6,
            norm_eps=1e-6,
            qk_norm=True,
        ),
    }
)


def preset(name: str) -> Config:
    """Returns the architecture called `name`: "tiny" (one token per byte), "stories110m" or "qwen3-0.6b"."""
    if name not in PRESETS:
        raise ValueError(f"There is no preset called {name!r}; choose one of {', '.join(PRESETS)}.")
    return PRESETS[name]
