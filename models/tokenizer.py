"""Text to token ids and back.

Every tokenizer is held in Hugging Face's form, llama2.c's and plain bytes included, so that any model can be exported
with its own.
"""

import functools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from jax_ane.models import chat
from jax_ane.models.files import Source, read_json, reading, write_json

SPEC_FILE = "tokenizer.json"
LLAMA2C_FILE = "tokenizer.bin"
_SETTINGS_FILE = "tokenizer_config.json"
_SPECIAL_TOKENS_FILE = "special_tokens_map.json"
_TEMPLATE_FILE = "chat_template.jinja"
_GENERATION_FILE = "generation_config.json"
HUB_FILES = (SPEC_FILE, _SETTINGS_FILE, _SPECIAL_TOKENS_FILE, _TEMPLATE_FILE, _GENERATION_FILE)


class Tokenizer:
    """A model's tokenizer, from `load_tokenizer` or `byte_tokenizer`. Two are equal if they give the same ids.

    Attributes:
      vocab_size: one more than the largest id. A model may have more rows than that.
      bos_id: the id that the model expects at the start of a document, or None if it expects none.
      eos_id: the id that ends a document or a reply, or None.
      stop_ids: the ids at which generation ends.
      chat_template: the Jinja source that `render_chat` uses, or None.
      llama2c_bytes: the contents of llama2.c's tokenizer file, if that is where this one came from.
    """

    def __init__(
        self,
        spec: dict[str, Any],
        settings: dict[str, Any],
        generation: dict[str, Any],
        llama2c_bytes: bytes | None = None,
    ) -> None:
        """Takes the contents of tokenizer.json, tokenizer_config.json and generation_config.json."""
        # Some files ask for padding or truncation, which would silently change or cut the text.
        self._spec = json.dumps(spec | {"padding": None, "truncation": None}, ensure_ascii=False)
        self._settings, self._generation = settings, generation
        self._backend = _compile(self._spec)
        self._special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self.vocab_size: int = max(self._backend.get_vocab().values()) + 1
        self.bos_id = self._leading_id()
        self.eos_id = self._special_id("eos_token")
        listed = generation.get("eos_token_id")
        stops = [*(listed if isinstance(listed, list) else [listed]), self.eos_id, self.bos_id]
        self.stop_ids = frozenset(int(i) for i in stops if i is not None)
        self.chat_template = chat.default_template(settings.get("chat_template"))
        self.llama2c_bytes = llama2c_bytes

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and self._spec == other._spec

    def __hash__(self) -> int:
        return hash(self._spec)

    def check_fits(self, model_vocab_size: int) -> None:
        """Raises ValueError if this tokenizer has ids that a model with so many rows lacks."""
        if self.vocab_size > model_vocab_size:
            raise ValueError(
                f"The tokenizer has {self.vocab_size:,} tokens and the model only {model_vocab_size:,}, "
                "so they do not belong together."
            )

    def encode(self, text: str) -> list[int]:
        """Returns the ids of `text`, adding neither `bos_id` nor `eos_id`. A special token in it becomes its id."""
        text.encode()  # The library reports a lone surrogate as a TypeError; this names it.
        return self._backend.encode(text, add_special_tokens=False).ids

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text of `ids`. Special tokens are spelled out, and bytes that are not UTF-8 become U+FFFD."""
        return self._backend.decode([int(i) for i in ids], skip_special_tokens=False)

    def stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Yields the text that `ids` add to the ids `after`, as they arrive, in whole characters."""
        # The library's DecodeStream raises when a model emits a stray byte, and drops an unfinished last character.
        context = [token for token in after if token != self.bos_id]  # Spelled out, it would be followed by a space.
        pending: list[int] = []

        def new_text() -> str:
            return self.decode(context + pending)[len(self.decode(context)) :]

        for token in ids:
            pending.append(token)
            if (text := new_text()) and not text.endswith("\ufffd"):
                yield text
                context, pending = pending, []
        if text := new_text():
            yield text

    def render_chat(self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool = False) -> str:
        """Returns a conversation as the model saw them in training, with `bos_id` spelled out if it belongs there.

        Args:
          messages: each with a "role" and a "content".
          add_generation_prompt: whether to end with the opening of the assistant's next reply.
        """
        if self.chat_template is None:
            raise ValueError("The tokenizer has no chat template. Use an instruction-tuned model, or plain text.")
        return chat.render(
            self.chat_template, messages=messages, add_generation_prompt=add_generation_prompt, **self._special_tokens
        )

    def save(self, folder: Source) -> None:
        """Writes the files that `load_tokenizer` and transformers read into the existing `folder`."""
        folder = Path(folder)
        (folder / SPEC_FILE).write_text(self._spec, encoding="utf-8")
        write_json(folder / _SETTINGS_FILE, {"tokenizer_class": "PreTrainedTokenizerFast"} | self._settings)
        if self._generation:
            write_json(folder / _GENERATION_FILE, self._generation)
        if self.llama2c_bytes is not None:
            (folder / LLAMA2C_FILE).write_bytes(self.llama2c_bytes)

    def _special_id(self, name: str) -> int | None:
        return self._backend.token_to_id(self._special_tokens[name]) if name in self._special_tokens else None

    def _leading_id(self) -> int | None:
        """Many tokenizers name a bos_token that they never use, so see what this one does."""
        bare, wrapped = self.encode("a"), self._backend.encode("a").ids
        if wrapped[:1] != bare[:1]:
            return wrapped[0]
        return self._special_id("bos_token") if self._settings.get("add_bos_token") else None


class _ByteTokenizer(Tokenizer):
    def encode(self, text: str) -> list[int]:
        return list(text.encode())


@functools.cache
def byte_tokenizer() -> Tokenizer:
    """Returns the tokenizer whose 256 ids are the bytes of UTF-8."""
    # Byte-level vocabularies spell a visible byte as itself, and the others as U+0100 onward.
    hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    vocab = {chr(0x100 + hidden.index(byte) if byte in hidden else byte): byte for byte in range(256)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return _ByteTokenizer(bpe_spec(vocab, [], pre_tokenizer=byte_level, decoder=byte_level), {}, {})


def bpe_spec(vocab: dict[str, int], merges: list[list[str]], byte_fallback: bool = False, **parts: Any) -> dict:
    """Returns the contents of a tokenizer.json for byte-pair encoding, with `parts` such as its decoder."""
    model = {"type": "BPE", "byte_fallback": byte_fallback, "vocab": vocab, "merges": merges}
    absent = dict.fromkeys(["truncation", "padding", "normalizer", "pre_tokenizer", "post_processor", "decoder"])
    return {"version": "1.0", "added_tokens": [], **absent, **parts, "model": model}


def read(path: Path) -> Tokenizer:
    """Reads a tokenizer.json, with the settings and the chat template that lie beside it."""

    def beside(name: str) -> dict[str, Any]:
        return read_json(path.with_name(name)) if path.with_name(name).is_file() else {}

    spec, settings = read_json(path), beside(_SPECIAL_TOKENS_FILE) | beside(_SETTINGS_FILE)
    if (template := path.with_name(_TEMPLATE_FILE)).is_file():
        with reading(template):
            settings["chat_template"] = template.read_text(encoding="utf-8-sig")
    generation = beside(_GENERATION_FILE)
    original = path.with_name(LLAMA2C_FILE).read_bytes() if path.with_name(LLAMA2C_FILE).is_file() else None
    with reading(path):
        tokenizer = Tokenizer(spec, settings, generation, original)
    return byte_tokenizer() if tokenizer == byte_tokenizer() and tokenizer.chat_template is None else tokenizer


def _compile(spec: str) -> Any:
    try:
        tokenizer: Any = tokenizers.Tokenizer.from_str(spec)
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from tokenizers 1.0 on
    except Exception as error:  # The library raises nothing more specific.
        raise ValueError(f"it does not describe a tokenizer ({error}).") from error
