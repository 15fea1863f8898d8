"""Brings a row's messages and tools into the one shape that chat templates take."""

import json
from typing import Any

from paceline.data.limits import TOO_DEEP, plain

Message = dict[str, Any]


def checked_message(message: Message) -> Message:
    """Returns a message without nulls, and with each tool call's arguments as an object."""
    message = {key: value for key, value in message.items() if value is not None}
    if calls := _objects(message.pop("tool_calls", None), "tool_calls"):
        for function in map(_function, calls):
            function["arguments"] = _object(function.get("arguments"), "a tool call's arguments")
        message["tool_calls"] = calls
    return message


def checked_tools(tools: Any) -> list[dict[str, Any]] | None:
    """Returns the schemas in a `tools` column, or None if it is blank. Raises ValueError."""
    try:
        schemas = _objects(tools, "tools")
    except ValueError as error:
        raise ValueError(f"{error}. If the column holds no tool schemas, rename it") from None
    for function in map(_function, schemas):
        if isinstance(function.get("parameters"), str):
            function["parameters"] = _object(function["parameters"], "a tool's parameters")
    return schemas or None


def without_padded_parts(row: dict[str, Any]) -> dict[str, Any]:
    """Returns a row whose messages' parts lack the null keys that Arrow gives them."""
    if isinstance(row["prompt"], str):
        return row
    chat = [
        message | {"content": _without_nulls(message["content"])}
        if isinstance(message.get("content"), list)
        else message
        for message in row["prompt"]
    ]
    return row | {"prompt": chat}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _function(entry: dict[str, Any]) -> dict[str, Any]:
    """Returns a tool's or a call's function, which may come without OpenAI's wrapper."""
    return entry["function"] if isinstance(entry.get("function"), dict) else entry


def _objects(value: Any, name: str) -> list[dict[str, Any]]:
    if (items := _decoded(value, name)) is None:
        return []
    items = items if isinstance(items, list) else [items]
    return [_object(item, f"each of {name}") for item in items]


def _object(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(decoded := _decoded(value, name), dict | None):
        raise ValueError(f"{name} must be an object, not {value!r:.40}")
    return decoded or {}


def _decoded(value: Any, name: str) -> Any:
    """Returns what a JSON text stands for, None for a blank, and any other value as it is."""
    if not isinstance(value, str):
        return value if value == value else None  # NaN is pandas' blank.
    try:
        return plain(json.loads(value)) if value.strip() else None
    except json.JSONDecodeError as error:
        raise ValueError(f"{name} must be JSON, not {value!r:.40} ({error.msg})") from None
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
