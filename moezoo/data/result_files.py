"""Makes a run's result prompt and stop as it was trained to."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from moezoo.data.dialect import Dialect
from moezoo.errors import DataError
from moezoo.tokenizer.templates import as_defaults
from moezoo.tokenizer.tokenizer import Tokenizer
from moezoo.weights.repository import json_bytes, parse_object
from moezoo.weights.source import TEMPLATE_FILE
from moezoo.weights.stopping import GENERATION_CONFIG, generation_config, stop_tokens


def files_after_training(
    tokenizer: Tokenizer,
    files: Mapping[str, bytes],
    config: Mapping[str, Any],
    options: Mapping[str, Any] | None = None,
) -> dict[str, bytes]:
    """Changes a model's companion files to carry the template and its options, and to stop where answers end."""
    changed, options = dict(files), {**tokenizer._options, **(options or {})}
    if options or tokenizer._template != tokenizer._own_template:
        defaults = as_defaults(options)
        changed = {name: content for name, content in files.items() if "chat_template" not in name}
        listed: Any = defaults + tokenizer._template
        changed[TEMPLATE_FILE] = listed.encode()
        if tokenizer._tool_template:
            named = {"default": listed, "tool_use": defaults + tokenizer._tool_template}
            changed["additional_chat_templates/tool_use.jinja"] = named["tool_use"].encode()
            listed = [{"name": name, "template": template} for name, template in named.items()]
        settings = parse_object(files.get("tokenizer_config.json", b"{}"), "tokenizer_config.json")
        changed["tokenizer_config.json"] = json_bytes(settings | {"chat_template": listed})
    settings, ends = generation_config(files, config), Dialect(tokenizer, False, {}).end_tokens
    with suppress(DataError):  # a template may refuse all tools
        ends += Dialect(tokenizer, True, {}).end_tokens
    if set(ends) - set(stop_tokens(settings)):
        stops = stop_tokens(settings) or stop_tokens(generation_config({}, config))
        settings["eos_token_id"] = list(dict.fromkeys([*stops, *ends]))
        settings.pop("_from_model_config", None)  # with it, transformers may prefer config.json's tokens
        changed[GENERATION_CONFIG] = json_bytes(settings)
    return changed
