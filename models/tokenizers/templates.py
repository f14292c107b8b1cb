"""Runs chat templates, with transformers, within limits on their time and memory.

A template is a program that came with a model. Jinja's sandbox keeps it from the machine, but not from looping for
ever or from filling the memory in one expression. Only ending its process can interrupt those.
"""

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax_ane import transformers_client

_MOST_SECONDS = 3.0  # of CPU time for one chat, and as much again for each MiB of its text
_MOST_BYTES = 2**30
_MOST_ADDED_CHARS = 2**22

_DATE_CODE = re.compile(r"%-?[a-zA-Z]")
# Put before a template, this makes `strftime_now` print a fixed date. It is a macro because a template's variables must
# be plain data. Jinja drops its final line break.
_FIXED_DATE = (
    "{% macro strftime_now(layout) %}{% set date = namespace(text=layout) %}"
    "{% for code, value in DATE_CODES %}{% set date.text = date.text.replace(code, value) %}{% endfor %}"
    "{{ date.text }}{% endmacro %}\n"
)

Start = tuple[int, bool]  # How many of a chat's messages to render, and whether to add the generation prompt.


class Job(NamedTuple):
    template: str
    messages: Sequence[Mapping[str, Any]]
    variables: Mapping[str, Any]
    starts: Sequence[Start]


class RunawayTemplate(ValueError):
    """A chat template has passed a limit. Unlike one that refuses a chat, it is of no use for any other."""

    def __init__(self, problem: str) -> None:
        super().__init__(
            f"The model's chat template {problem}, so it was stopped. Mend chat_template.jinja or the entry in "
            "tokenizer_config.json, or train with another: --chat-template."
        )


def prints_date(template: str) -> bool:
    return "strftime_now" in template


def _with_fixed_date(template: str, date: datetime.datetime | None) -> str:
    if date is None or not prints_date(template):
        return template
    codes = [[code, date.strftime(code)] for code in sorted(set(_DATE_CODE.findall(template)))]
    return _FIXED_DATE.replace("DATE_CODES", json.dumps(codes)) + template


def render(jobs: Sequence[Job], date: datetime.datetime | None) -> list[list[str]]:
    """Returns the text of `apply_chat_template` for each start of each job.

    Raises:
      ValueError: A template is broken or refuses a chat.
    """
    if not jobs:
        return []
    sources = list(dict.fromkeys(job.template for job in jobs))  # Each is sent once, and the jobs give its number.
    numbered = [(sources.index(template), *rest) for template, *rest in jobs]
    templates = [_with_fixed_date(source, date) for source in sources]
    chars = len(transformers_client.as_json([templates, numbered]))
    limits = {"most_seconds": _MOST_SECONDS * (1 + chars / 2**20), "most_chars": _MOST_ADDED_CHARS + 8 * chars}
    try:
        return transformers_client.call("render_chats", _MOST_BYTES, templates=templates, jobs=numbered, **limits)
    except transformers_client.Failed as error:
        raise ValueError(f"The model's chat template failed: {error}") from None
    except transformers_client.TooMuchMemory:
        raise RunawayTemplate(f"takes over {_MOST_BYTES >> 30} GiB of memory") from None
    except MemoryError:
        raise RunawayTemplate(f"builds a text of over {_MOST_ADDED_CHARS:,} characters") from None
    except TimeoutError:
        raise RunawayTemplate(f"runs for over {_MOST_SECONDS:g} seconds on one chat") from None
