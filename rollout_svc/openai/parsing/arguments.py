"""Reads a tool call's arguments, in each notation that models write them in.

A reader takes a text, a position in it and the JSON schema of each argument. It returns what it
has read and where that ends, or raises ValueError.
"""

import contextlib
import json
import re
from collections.abc import Callable
from typing import Any

Reader = Callable[[str, int, dict[str, Any]], tuple[Any, int]]

_TOKEN = re.compile(
    r"""(?xs) \s*+ (?:
      <\|"\|> (?P<verbatim>.*?) <\|"\|>
    | (?P<quoted> "(?:[^"\\]|\\.)*+" | '(?:[^'\\]|\\.)*+' )
    | (?P<key> [\w$.-]++ ) \s*+ [:=]
    | (?P<word> [\w.+-]++ | [][{}(),:] ) )"""
)
_WORDS = {"True": "true", "False": "false", "None": "null", "(": "[", ")": "]"}
_DEPTH_CHANGE = {"[": 1, "{": 1, "]": -1, "}": -1}
_ESCAPE = re.compile(r"""(?s)\\["\\/bfnrtu]|(\\'|\\|")""")  # The group is what JSON lacks.
_JSON_ESCAPES = {"\\'": "'", "\\": "\\\\", '"': '\\"'}
_JSON_TYPES = {
    bool: "boolean", int: "number", float: "number", str: "string",
    list: "array", dict: "object", type(None): "null",
}  # fmt: skip


def read_json(text: str, at: int, _schemas: object) -> tuple[Any, int]:
    return json.JSONDecoder().raw_decode(text, at)


def read_keywords(text: str, at: int, _schemas: object) -> tuple[Any, int]:
    """Reads Python's `(key='a', n=1)`, or Gemma's `{key:<|"|>a<|"|>,n:1}`."""
    tokens, end = _as_json(text, at)
    return json.loads(f"{{{' '.join(tokens[1:-1])}}}", strict=False), end


def read_tagged(pattern: str) -> Reader:
    """Returns a reader of arguments that each match `pattern`, with a `key` and a `value`."""
    argument = re.compile(pattern, re.DOTALL)

    def read(text: str, at: int, schemas: dict[str, Any]) -> tuple[Any, int]:
        arguments, types = {}, dict[str, set[str]]()
        while found := argument.match(text, at):
            if (key := found["key"]) not in types:
                types[key] = _types_in(schemas.get(key))
            arguments[key], at = _typed(found["value"], types[key]), found.end()
        return arguments, at

    return read


def _typed(text: str, types: set[str]) -> Any:
    """Returns the value that unquoted text stands for. Only a schema tells "7" from 7."""
    with contextlib.suppress(ValueError, RecursionError):
        tokens, end = _as_json(text, 0)
        value = json.loads(" ".join(tokens), strict=False)
        is_wanted = "string" not in types or _JSON_TYPES[type(value)] in types
        if is_wanted and not (isinstance(value, str) or text[end:].strip()):
            json.dumps(value, allow_nan=False)
            return value
    return text


def _types_in(schema: Any) -> set[str]:
    """Returns the JSON types that a schema allows, or none if it does not say."""
    if not isinstance(schema, dict):
        return set()

    def listed(key: str) -> list[Any]:
        value = schema.get(key, [])
        return value if isinstance(value, list) else [value]

    types = {str(name).lower().replace("integer", "number") for name in listed("type")}
    types |= {_JSON_TYPES[type(value)] for value in listed("enum") + listed("const")}
    return types.union(*map(_types_in, listed("anyOf") + listed("oneOf")))


def _as_json(text: str, at: int) -> tuple[list[str], int]:
    """Translates one literal of JSON, Python or Gemma into JSON's tokens. Also returns its end."""
    tokens, depth = list[str](), 0
    while depth or not tokens:
        if not (token := _TOKEN.match(text, at)):
            raise ValueError("not a literal")
        if token["word"]:
            tokens.append(_WORDS.get(token["word"], token["word"]))
            depth += _DEPTH_CHANGE.get(tokens[-1], 0)
        elif token["key"]:
            tokens.append(f'"{token["key"]}":')
        elif token["quoted"]:
            inner = _ESCAPE.sub(lambda m: _JSON_ESCAPES.get(m[1], m[0]), token["quoted"][1:-1])
            tokens.append(f'"{inner}"')
        else:
            tokens.append(json.dumps(token["verbatim"]))
        at = token.end()
    return tokens, at
