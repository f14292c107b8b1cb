"""The program of the helper processes in `transformers_client`. Each request and each answer is one line of JSON.

It is started by its path and imports nothing of ours, so that it needs no JAX.
"""

import json
import signal
import sys
from typing import Any

Json = dict[str, Any]


def complete_config(transformers: Any, model_type: str, entries: Json) -> Json:
    """Returns the entries of a config.json, with transformers' defaults for those that are missing."""
    return transformers.CONFIG_MAPPING[model_type].from_dict(entries).to_dict()


def correct_tokenizer(transformers: Any, folder: str, model_type: str | None, name: str, result_path: str) -> Json:
    """Loads `folder` with `AutoTokenizer`, which may change its tokenizer.json, and writes that to `result_path`."""
    is_known = model_type in transformers.CONFIG_MAPPING
    config = transformers.AutoConfig.for_model(model_type) if is_known else transformers.PreTrainedConfig()
    config.name_or_path = name
    auto = transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    auto.backend_tokenizer.save(result_path, pretty=False)
    return {
        "class_name": type(auto).__name__,
        "special_tokens": auto.special_tokens_map,
        "splits_special_tokens": auto.backend_tokenizer.encode_special_tokens,
    }


def render_chats(
    transformers: Any, templates: list[str], jobs: list[Any], most_seconds: float, most_chars: int
) -> list[list[str]]:
    """Applies chat templates to `jobs` as `templates.render` sends them. The limits hold for each rendered text."""

    def render(template: str, messages: list[Json], variables: Json) -> str:
        render_template = transformers.utils.chat_template_utils.render_jinja_template
        # This timer counts CPU time, so a busy machine does not set it off. Its signal ends the process.
        signal.setitimer(signal.ITIMER_PROF, most_seconds)
        try:
            [text], _ = render_template([messages], chat_template=template, **variables)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        if len(text) > most_chars:
            raise MemoryError
        return text

    texts = []
    for number, messages, variables, starts in jobs:
        present = [{key: value for key, value in message.items() if value is not None} for message in messages]
        parts = [(present[:count], variables | {"add_generation_prompt": opens}) for count, opens in starts]
        texts.append([render(templates[number], *part) for part in parts])
    return texts


def main() -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers would spend seconds on importing it.
    import transformers.models.auto.tokenization_auto  # It is slow to import, so do that ahead of the first request.
    import transformers.utils.chat_template_utils

    functions: Json = {function.__name__: function for function in (complete_config, correct_tokenizer, render_chats)}
    for line in sys.stdin:
        name, arguments = json.loads(line)
        try:
            answer = {"result": functions[name](transformers, **arguments)}
        except MemoryError:
            answer = {"too_large": True}
        except Exception as error:  # A template is a program, and the libraries' errors share no base class.
            answer = {"error": str(error)[:1000]}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
