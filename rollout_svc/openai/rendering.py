"""Renders a chat request with the model's template."""

import json
from typing import Any

from paceline.errors import PacelineError, describe
from paceline.images import Message
from paceline.models import chat
from paceline.models.spec import ModelSpec
from paceline.models.template import check_kwargs, variables_of
from paceline.thinking import THINKING_TAGS
from rollout_svc.openai.parsing.detect import call_format_of
from rollout_svc.openai.requests import ApiError, ChatRequest


def render(spec: ModelSpec, request: ChatRequest, messages: list[Message]) -> str:
    tokenizer, errors = spec.tokenizer, []
    if not tokenizer.chat_template:
        failure = chat.ToolsError if request.offered_tools else PacelineError
        raise failure("this model has no chat template: use /v1/completions")
    check_kwargs(tokenizer.chat_template, request.chat_template_kwargs)
    effort = _effort_kwargs(tokenizer.chat_template, request.reasoning_effort)
    kwargs = {**spec.chat_template_kwargs, **effort, **request.chat_template_kwargs}
    if not chat.reasoning_fields_in(str(tokenizer.chat_template)):
        messages = _with_thinking_in_content(tokenizer, messages)
    if request.offered_tools and "tool_calls" not in str(tokenizer.chat_template):
        messages = [_with_calls_in_content(tokenizer, message) for message in messages]
    # Some templates reject an earlier call in the shape in which we returned it.
    for reshape in dict, _with_arguments_as_text, _with_content_as_reasoning:
        try:
            shaped = [reshape(m) if m.get("tool_calls") else m for m in messages]
            return chat.render(tokenizer, shaped, request.offered_tools, kwargs)
        except chat.ToolsError:
            raise
        except Exception as error:
            errors.append(describe(error)[:500])
    raise PacelineError(f"the chat template failed: {errors[0]}")


def _effort_kwargs(template: Any, effort: str | None) -> dict[str, Any]:
    """Returns OpenAI's `reasoning_effort` in the variables that the template reads."""
    if effort is None:
        return {}
    known, both = variables_of(template), {"enable_thinking": True, "reasoning_effort": effort}
    if effort == "none" and "enable_thinking" in known:
        return {"enable_thinking": False}
    if not known & both.keys():
        message = "the chat template reads neither reasoning_effort nor enable_thinking"
        raise ApiError(400, message, param="reasoning_effort")
    return {key: value for key, value in both.items() if key in known}


def _with_thinking_in_content(tokenizer: Any, messages: list[Message]) -> list[Message]:
    """Puts reasoning back where the model wrote it, for a template that has no field for it."""
    if not any(map(chat.reasoning_of, messages)):
        return messages
    template, tokens = str(tokenizer.chat_template), tokenizer.get_added_vocab()
    tag = next((tag for tag in THINKING_TAGS if tag in template or tag in tokens), "<think>")
    return [
        message | {"content": tag + reasoning + THINKING_TAGS[tag] + message["content"]}
        if (reasoning := chat.reasoning_of(message)) and isinstance(message["content"], str)
        else message
        for message in messages
    ]


def _with_calls_in_content(tokenizer: Any, message: Message) -> Message:
    """Puts calls back where the model wrote them, for a template that has no field for them."""
    functions = [call["function"] for call in message.get("tool_calls", ())]
    is_plain = isinstance(message["content"], str) and all(
        isinstance(function["arguments"], dict) for function in functions
    )
    write = functions and is_plain and call_format_of(tokenizer).write
    return message | {"content": message["content"] + write(functions)} if write else message


def _with_arguments_as_text(message: Message) -> Message:
    def reshaped(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [call | {"function": reshaped(call["function"])} for call in message["tool_calls"]]
    return message | {"tool_calls": calls}


def _with_content_as_reasoning(message: Message) -> Message:
    reasoning = f"{chat.reasoning_of(message)}\n{message['content']}".strip()
    return message | dict.fromkeys(chat.REASONING_FIELDS, reasoning) | {"content": ""}
