"""Chooses `sampling.max_new_tokens` for a run that does not set it. Imports no torch."""

import contextlib
import json

from paceline.config import Config
from paceline.config.sampling import DEFAULT_NEW_TOKENS, DEFAULT_THINKING_TOKENS
from paceline.models.hub import check_model, model_file
from paceline.models.validate import longest
from paceline.thinking import has_thinking_mode, is_switched_off

_TEMPLATE_FILES = "chat_template.jinja", "chat_template.json", "tokenizer_config.json"


def with_default_length(config: Config) -> Config:
    """Returns the config with `sampling.max_new_tokens` set to what its model needs, if unset."""
    if "max_new_tokens" in config.sampling.model_fields_set:
        return config
    model_config = check_model(config.model)
    thinks = has_thinking_mode(chat_template_of(config))
    thinks = thinks and not is_switched_off(config.model.chat_template_kwargs)
    wanted = _with_length(config, DEFAULT_THINKING_TOKENS if thinks else DEFAULT_NEW_TOKENS)
    limits = longest(wanted, model_config) - 1, config.longest_reportable_completion
    return _with_length(config, min(wanted.sampling.max_new_tokens, *limits))


def _with_length(config: Config, length: int) -> Config:
    sampling = config.sampling.model_copy(update={"max_new_tokens": length})
    return config.model_copy(update={"sampling": sampling})


def chat_template_of(config: Config) -> str:
    """Returns the source of the run's chat template, or "", without loading the tokenizer."""
    if own := config.model.chat_template:
        return own.read_text("utf-8", "replace") if own.is_file() else ""
    for name in _TEMPLATE_FILES:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            text = model_file(config.model, name).read_text("utf-8")
            # The rest of tokenizer_config.json lists <think> for models that never use it.
            found = text if name.endswith(".jinja") else json.loads(text)["chat_template"]
            return found if isinstance(found, str) else "".join(t["template"] for t in found)
    return ""
