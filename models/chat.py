"""Chat templates: Jinja programs that come with a model, and therefore run in a sandbox."""

import datetime
import functools
import json
import re
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox

# transformers' own tag, which marks the replies and prints what it holds.
_GENERATION_TAG = re.compile(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})")


def default_template(entry: Any) -> str | None:
    """Picks from the "chat_template" entry of tokenizer_config.json, which may list several by name."""
    if isinstance(entry, list):
        return next((item["template"] for item in entry if item["name"] == "default"), None)
    return entry


def render(template: str, **variables: Any) -> str:
    """Renders as transformers does. Raises ValueError if the template is broken or refuses the conversation."""
    try:
        return _compile(template).render(tools=None, documents=None, **variables)
    except (jinja2.TemplateError, ArithmeticError, LookupError, TypeError) as error:
        raise ValueError(f"The model's chat template failed: {error}") from error


@functools.lru_cache(maxsize=4)
def _compile(template: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals |= {"raise_exception": _refuse, "strftime_now": datetime.datetime.now().strftime}
    return environment.from_string(_GENERATION_TAG.sub(r"\1with\2", template))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
