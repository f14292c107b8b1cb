"""A run's data, as `train` uses it and `preview` shows it: read, split, checked and given its sequence length."""

import dataclasses
import datetime

import numpy as np

from jax_ane.cli import data_options
from jax_ane.models import Config, Tokenizer
from jax_ane.training import data, data_sources, data_version_1, padding
from jax_ane.training.data import Dataset, Examples
from jax_ane.training.run_folder import DataRules
from jax_ane.training.settings import Settings

_MOST_HELD_OUT_LENGTHS = 2


@dataclasses.dataclass(frozen=True)
class Corpus:
    """A run's data. `occurs` tells for each token of the vocabulary whether either part has it.

    `whole` is all that the training files hold, which may end with the held-out part.
    """

    source: str
    eval_source: str | None
    train: Dataset
    held_out: Dataset | None
    occurs: np.ndarray
    checksum: int
    whole: Dataset | None = None
    is_split: bool = False
    seq_len: int = 0
    rules: DataRules = dataclasses.field(default_factory=DataRules)


def read(
    source: str,
    eval_source: str | None,
    model: str,
    config: Config,
    tokenizer: Tokenizer | None,
    settings: Settings,
    rules: DataRules,
    longest_example: int | None = None,
) -> Corpus:
    """With `longest_example`, examples choose their own sequence length up to that, in place of the settings'."""
    date = None if rules.date is None else datetime.datetime.fromisoformat(rules.date)
    is_old = rules.version == 1

    def open_part(name: str, seq_len: int, max_tokens: int | None = None) -> Dataset:
        if is_old:
            return data_version_1.read(name, tokenizer, seq_len, max_tokens, date)
        is_held_out = max_tokens is not None
        return data_options.read(name, model, config, tokenizer, seq_len, max_tokens, held_out=is_held_out, date=date)

    train = whole = open_part(source, longest_example or settings.seq_len)
    chooses_length = longest_example is not None and isinstance(whole, Examples)
    seq_len = longest_example if longest_example and chooses_length else settings.seq_len
    occurs, checksum = data.survey(whole, source, config.vocab_size)

    held_out, eval_source = None, eval_source if settings.eval_tokens else None
    held_source = eval_source or (source if not is_old and data_sources.files(source).valid else None)
    if settings.eval_tokens and held_source:
        held_out = open_part(held_source, seq_len, settings.eval_tokens)
        data.require_length(held_out, held_source, 1)
        also_occurs, checksum = data.survey(held_out, held_source, config.vocab_size, checksum)
        occurs |= also_occurs
    elif settings.eval_tokens:
        split = data_version_1.split if is_old else type(whole).split
        train, held_out = split(whole, settings.eval_tokens, seq_len)  # type: ignore[arg-type]

    if chooses_length:
        needed = np.concatenate([part.needed for part in (train, held_out) if isinstance(part, Examples)])
        seq_len = int(padding.round_up(needed.max(), seq_len))
    if isinstance(train, Examples) and not is_old:
        train = train.with_padding(seq_len, padding.MOST_LENGTHS, rules.group_size)
    if isinstance(held_out, Examples) and not is_old:
        held_out = held_out.with_padding(seq_len, _MOST_HELD_OUT_LENGTHS)
    return Corpus(source, eval_source, train, held_out, occurs, checksum, whole, not held_source, seq_len, rules)
