"""Text to token ids and back.

Every tokenizer is held in Hugging Face's form, llama2.c's and plain bytes included, so that any model can be exported
with its own. A published one splits text as transformers' AutoTokenizer does.
"""

import codecs
import copy
import datetime
import functools
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from jax_ane import transformers_client
from jax_ane.models.files import Source, read_json, reading, write_json
from jax_ane.models.tokenizers import auto_tokenizer, chat, templates

SPEC_FILE = "tokenizer.json"
LLAMA2C_FILE = "tokenizer.bin"
_SETTINGS_FILE = "tokenizer_config.json"
_SPECIAL_TOKENS_FILE = "special_tokens_map.json"
_TEMPLATE_FILE = "chat_template.jinja"
_OTHER_TEMPLATES = "additional_chat_templates/*.jinja"
_GENERATION_FILE = "generation_config.json"
_MODEL_FILE = "config.json"
# The same vocabulary in the forms that other programs read. They are saved again as they are.
_OTHER_FORMS = ("tokenizer.model", "tokenizer.model.v?", "tekken.json", "vocab.json", "merges.txt", "added_tokens.json")
HUB_FILES = (
    *_OTHER_FORMS,
    SPEC_FILE,
    _SETTINGS_FILE,
    _SPECIAL_TOKENS_FILE,
    _TEMPLATE_FILE,
    _OTHER_TEMPLATES,
    _GENERATION_FILE,
    _MODEL_FILE,
)

# The class that takes a tokenizer.json as it is, by the name that old and new releases of transformers both know.
_GENERIC_CLASS = "PreTrainedTokenizerFast"
_VARIABLES = "chat_template_kwargs"  # An entry of our own in tokenizer_config.json
# A private-use character. Rendering it as a reply shows what a template puts around replies.
PLACEHOLDER = "\ue000"


class Tokenizer:
    """A model's tokenizer, from `load_tokenizer` or `byte_tokenizer`. Two are equal if they give the same ids.

    Attributes:
      vocab_size: one more than the largest id. A model may have more rows than that.
      bos_id: the id that the model expects at the start of a document, or None if it expects none.
      eos_id: the id that ends a document or a reply, or None.
      chat_template: the Jinja source that `render_chat` uses, or None.
      template_variables: what it gives the template by default. A tuned model has those that it was trained with.
      llama2c_bytes: the contents of llama2.c's tokenizer file, if that is where this one came from.
    """

    def __init__(
        self,
        spec: dict[str, Any],
        settings: dict[str, Any],
        generation: dict[str, Any],
        llama2c_bytes: bytes | None = None,
        *,
        auto: auto_tokenizer.Auto | None = None,
        other_files: Mapping[str, bytes] | None = None,
    ) -> None:
        """Takes the contents of tokenizer.json, tokenizer_config.json and generation_config.json.

        `auto` is transformers' AutoTokenizer for these files, which may correct `spec`. Without it, `spec` decides.
        `other_files` has the contents of those that lay beside them, by name, for `save`.
        """
        self._spec, self._settings, self._generation, self._auto = _spec_text(spec), settings, generation, auto
        self._backend = _compile(self._spec) if auto is None else auto.backend
        self._special_tokens = _named_tokens(settings if auto is None else auto.special_tokens)
        self._templates = chat.named_templates(settings.get("chat_template"))
        self._listed_ends = _id_list(generation.get("eos_token_id"))
        self.vocab_size: int = max(self._backend.get_vocab().values()) + 1
        self.bos_id = self._leading_id()
        self.eos_id = self.special_id("eos_token")
        self.chat_template = self._templates.get("default")
        self.template_variables: dict[str, Any] = dict(settings.get(_VARIABLES) or {})
        self.llama2c_bytes, self._other_files = llama2c_bytes, other_files or {}

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Tokenizer)
            and self.vocab_size == other.vocab_size
            and self._fingerprint == other._fingerprint
        )

    def __hash__(self) -> int:
        return hash(self._fingerprint)

    def spec(self) -> dict[str, Any]:
        """Returns the contents of tokenizer.json, with any corrections that transformers makes to it."""
        return json.loads(self._backend.to_str())

    @functools.cached_property
    def _fingerprint(self) -> str:
        """Everything that decides which ids a text gets, as one string to compare."""
        spec = self.spec()
        added = [(token["id"], token["content"]) for token in spec["added_tokens"]]
        return json.dumps([added, spec["normalizer"], spec["pre_tokenizer"], spec["model"], self.bos_id])

    def digest(self, date: datetime.datetime) -> str:
        """Returns a hash of all that decides the ids of a text, and of a chat that is rendered on `date`."""
        dates = [date.isoformat() for template in self._templates.values() if templates.prints_date(template)]
        parts = [self._fingerprint, self._templates, self._special_tokens, self.template_variables, self.end_ids, dates]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    @functools.cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(i for i, token in self._backend.get_added_tokens_decoder().items() if token.special)

    def splits_at(self, token_id: int) -> bool:
        """Whether the ids of a text are always those of the part before this token, followed by those of the rest."""
        token = self._backend.get_added_tokens_decoder().get(token_id)
        return token is not None and not (token.lstrip or token.normalized or token.single_word)

    @property
    def end_ids(self) -> list[int]:
        """The ids that end a text or a reply: `eos_id`, those that the model's files list, and the template's own."""
        ends = [self.eos_id, *self._listed_ends, self.turn_end[0]]
        return list(dict.fromkeys(end for end in ends if end is not None))

    @functools.cached_property
    def stop_ids(self) -> frozenset[int]:
        """The ids at which generation ends: `end_ids`, and the start of another document."""
        return frozenset(self.end_ids if self.bos_id is None else [*self.end_ids, self.bos_id])

    @functools.cached_property
    def turn_end(self) -> tuple[int | None, str]:
        """The special token with which the chat template ends a reply, if any, and the text that it adds after that."""
        asked, answered = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": PLACEHOLDER}
        # What follows a reply that ends the chat, and one that does not.
        after_last = self.after_placeholder([asked, answered])
        after_earlier = self.after_placeholder([asked, answered, asked])
        added = self._backend.get_added_tokens_decoder()
        encoding = self._backend.encode(after_last, add_special_tokens=False)
        candidates = [
            (token, end)
            for token, (_, end) in zip(encoding.ids, encoding.offsets)
            if token in added and not added[token].content.isspace()
        ]
        # Some templates, such as Phi-3's, close the whole chat with one more token. That one does not end a reply.
        candidates = [pair for pair in candidates if after_earlier.startswith(after_last[: pair[1]])] or candidates
        declared = [(token, end) for token, end in candidates if token in (self.eos_id, *self._listed_ends)]
        special = [(token, end) for token, end in candidates if added[token].special]
        token, end = next(iter(declared or special or candidates), (None, len(after_last)))
        return token, after_last[end:]

    def after_placeholder(self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool = False) -> str:
        """Returns what the chat template writes after the `PLACEHOLDER` in `messages`, or nothing if it fails."""
        try:
            return self.render_chat(messages, add_generation_prompt).partition(PLACEHOLDER)[2]
        except templates.RunawayTemplate:
            raise
        except ValueError:  # A template that is missing or broken is reported where it is needed.
            return ""

    def check_fits(self, model_vocab_size: int) -> None:
        """Raises ValueError if this tokenizer has ids that a model with so many rows lacks.

        Added tokens may lie beyond them, as Gemma 3's token for images does. Data that uses one is refused.
        """
        if self.vocab_size > model_vocab_size <= max(self._backend.get_vocab(with_added_tokens=False).values()):
            raise ValueError(
                f"The tokenizer has {self.vocab_size:,} tokens and the model only {model_vocab_size:,}, "
                "so they do not belong together."
            )

    def encode(self, text: str) -> list[int]:
        """Returns the ids of `text`, adding neither `bos_id` nor `eos_id`. A special token in it becomes its id."""
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        """As `encode` for each of the `texts`, on all cores."""
        for text in texts:
            text.encode()  # Raises a clear error for a lone surrogate, where the library gives an obscure TypeError.
        # Unlike the library's `encode`, this call lets other threads run, and computes no offsets.
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text of `ids`. Special tokens are spelled out, and bytes that are not UTF-8 become U+FFFD."""
        return self._backend.decode([int(i) for i in ids], skip_special_tokens=False)

    def stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Yields the text that `ids` add to the ids `after`, as they arrive, in whole characters."""
        # The library's DecodeStream raises when a model emits a stray byte, and drops an unfinished last character.
        # The start token is left out of the context, since decoding it would put a space before the first word.
        context = [token for token in after if token != self.bos_id]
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

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        add_generation_prompt: bool = False,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        date: datetime.datetime | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Returns a conversation in the model's chat template, with `bos_id` spelled out if it belongs there.

        Args:
          messages: each with a "role" and a "content".
          add_generation_prompt: whether to end with the opening of the assistant's next reply.
          tools: the JSON schemas of the functions that the assistant may call.
          date: what a template that prints the date prints, by default the present.
          variables: more for the template to read, such as `enable_thinking`. They override `template_variables`.
        """
        job = self.template_job(messages, [(len(messages), add_generation_prompt)], tools, variables)
        return templates.render([job], date)[0][0]

    def template_job(
        self,
        messages: Sequence[Mapping[str, Any]],
        starts: Sequence[templates.Start],
        tools: Sequence[Mapping[str, Any]] | None,
        variables: Mapping[str, Any] | None,
    ) -> templates.Job:
        """Returns what `templates.render` needs to render these `starts` of a chat as `render_chat` would."""
        template = self._templates.get("tool_use", self.chat_template) if tools else self.chat_template
        if template is None:
            raise ValueError(
                "The tokenizer has no chat template. Use a chat model, or train with --chat-template plain."
            )
        variables = {**self._special_tokens, **self.template_variables, **(variables or {}), "tools": tools}
        return templates.Job(template, messages, variables, starts)

    def with_chat_template(self, template: str | None) -> "Tokenizer":
        """Returns a tokenizer that gives the same ids, and renders and saves `template`."""
        other = self._with_setting("chat_template", template)
        other._templates, other.chat_template = chat.named_templates(template), template
        other._other_files = {name: kept for name, kept in self._other_files.items() if not name.endswith(".jinja")}
        if template and _TEMPLATE_FILE in self._other_files:
            other._other_files[_TEMPLATE_FILE] = template.encode()
        return other

    def with_template_variables(self, variables: Mapping[str, Any]) -> "Tokenizer":
        """Returns a tokenizer that renders and saves these `template_variables` in place of its own."""
        if variables == self.template_variables:
            return self
        other = self._with_setting(_VARIABLES, dict(variables))
        other.template_variables = dict(variables)
        return other

    def _with_setting(self, name: str, value: Any) -> "Tokenizer":
        other = copy.copy(self)
        for derived in ("turn_end", "stop_ids"):
            vars(other).pop(derived, None)
        other._settings = {key: kept for key, kept in self._settings.items() if key != name}
        other._settings |= {name: value} if value else {}
        return other

    def save(self, folder: Source) -> None:
        """Writes the files that `load_tokenizer` and transformers read into the existing `folder`."""
        folder = Path(folder)
        # AutoTokenizer may have chosen its class by the model's name or type. `folder` has neither, so it is recorded.
        chosen = _GENERIC_CLASS if self._auto is None else self._auto.class_name
        named = {"tokenizer_class": _GENERIC_CLASS if chosen == "TokenizersBackend" else chosen}
        _write(folder, self._spec, self._settings | named)
        ends = self.end_ids
        if generation := self._generation | ({"eos_token_id": ends} if set(ends) != set(self._listed_ends) else {}):
            write_json(folder / _GENERATION_FILE, generation)
        if self.llama2c_bytes is not None:
            (folder / LLAMA2C_FILE).write_bytes(self.llama2c_bytes)
        for name, contents in self._other_files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(contents)

    def special_id(self, name: str) -> int | None:
        """Returns the id of the token that the settings call `name`, such as "pad_token", if they have one."""
        return self._backend.token_to_id(self._special_tokens[name]) if name in self._special_tokens else None

    def _leading_id(self) -> int | None:
        """The id that encoding puts before a text. Many tokenizers name a bos_token that they never put there."""
        bare, wrapped = self.encode("a"), self._backend.encode("a").ids
        if wrapped[:1] != bare[:1]:
            return wrapped[0]
        return self.special_id("bos_token") if self._auto is None and self._settings.get("add_bos_token") else None


class _ByteTokenizer(Tokenizer):
    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return [list(text.encode()) for text in texts]


@functools.cache
def byte_tokenizer() -> Tokenizer:
    """Returns the tokenizer whose 256 ids are the bytes of UTF-8."""
    return _ByteTokenizer(_byte_spec(), {}, {})


def _byte_spec() -> dict:
    # Byte-level vocabularies spell a visible byte as itself, and the others as U+0100 onward.
    hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    vocab = {chr(0x100 + hidden.index(byte) if byte in hidden else byte): byte for byte in range(256)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return bpe_spec(vocab, [], pre_tokenizer=byte_level, decoder=byte_level)


def bpe_spec(vocab: dict[str, int], merges: list[list[str]], byte_fallback: bool = False, **parts: Any) -> dict:
    """Returns the contents of a tokenizer.json for byte-pair encoding, with `parts` such as its decoder."""
    model = {"type": "BPE", "byte_fallback": byte_fallback, "vocab": vocab, "merges": merges}
    absent = dict.fromkeys(["truncation", "padding", "normalizer", "pre_tokenizer", "post_processor", "decoder"])
    return {"version": "1.0", "added_tokens": [], **absent, **parts, "model": model}


def read(path: Path, source: str = "") -> Tokenizer:
    """Reads a tokenizer.json, with the settings and the chat templates that lie beside it.

    `source` is the model as the user named it. transformers corrects some tokenizers by their id on the hub.
    """

    def beside(name: str) -> dict[str, Any]:
        return read_json(path.with_name(name)) if path.with_name(name).is_file() else {}

    settings = beside(_SPECIAL_TOKENS_FILE) | beside(_SETTINGS_FILE) | _template_files(path.parent)
    if settings.get("chat_template"):
        transformers_client.prepare()
    spec, model, generation = read_json(path), beside(_MODEL_FILE), beside(_GENERATION_FILE)
    original = path.with_name(LLAMA2C_FILE).read_bytes() if path.with_name(LLAMA2C_FILE).is_file() else None
    patterns = (*_OTHER_FORMS, _SPECIAL_TOKENS_FILE, _TEMPLATE_FILE, _OTHER_TEMPLATES)
    others = {
        file.relative_to(path.parent).as_posix(): file.read_bytes().removeprefix(codecs.BOM_UTF8)
        for pattern in patterns
        for file in path.parent.glob(pattern)
    }
    with reading(path):
        listed = _id_list(generation.get("eos_token_id"))
        in_config = _id_list(((model.get("text_config") or {}) | model).get("eos_token_id"))
        if more := [end for end in in_config if end not in listed]:
            generation["eos_token_id"] = listed + more
        is_bytes = spec == _byte_spec() and settings.keys() <= {"tokenizer_class", "chat_template", _VARIABLES}
        if is_bytes and settings.keys() <= {"tokenizer_class"} and not generation:
            return byte_tokenizer()
        # transformers has nothing to add to the tokenizers that we wrote ourselves, and cannot load a lone file.
        if is_bytes or original is not None or not (settings or model):
            return Tokenizer(spec, settings, generation, original, other_files=others)
        write_files = lambda folder: _write(folder, _spec_text(spec), settings)
        auto = auto_tokenizer.load(write_files, model.get("model_type"), source)
        return Tokenizer(spec, settings, generation, auto=auto, other_files=others)


def _template_files(folder: Path) -> dict[str, Any]:
    """Returns the templates that have files of their own, as tokenizer_config.json would hold them."""
    paths = {"default": folder / _TEMPLATE_FILE} | {path.stem: path for path in sorted(folder.glob(_OTHER_TEMPLATES))}
    found = {}
    for name, path in paths.items():
        if path.is_file():
            with reading(path):
                found[name] = path.read_text(encoding="utf-8-sig")
    if found.keys() == {"default"}:
        return {"chat_template": found["default"]}
    return {"chat_template": [{"name": name, "template": text} for name, text in found.items()]} if found else {}


def _named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    return {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in settings.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }


def _id_list(entry: Any) -> list[int]:
    return [int(i) for i in (entry if isinstance(entry, list) else [entry]) if i is not None]


def _spec_text(spec: dict[str, Any]) -> str:
    # Some files ask for padding or truncation, which would silently change or cut the text.
    return json.dumps(spec | {"padding": None, "truncation": None}, ensure_ascii=False)


def _write(folder: Path, spec_text: str, settings: dict[str, Any]) -> None:
    (folder / SPEC_FILE).write_text(spec_text, encoding="utf-8")
    write_json(folder / _SETTINGS_FILE, settings)


def _compile(spec: str) -> Any:
    try:
        return tokenizers.Tokenizer.from_str(spec)
    except Exception as error:  # The library raises nothing more specific.
        raise ValueError(f"it does not describe a tokenizer ({error}).") from error
