"""Reads a YAML file and `a.b=value` overrides into a Config, or says in one line what is wrong."""

import difflib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from paceline.config.base import explain
from paceline.config.data import HUB_PREFIX, DataConfig
from paceline.config.environments import DEFAULT_ENVIRONMENT, OWN_SECTIONS, EnvironmentConfig
from paceline.config.escapes import check_characters
from paceline.config.rewards import GYM_PREFIX
from paceline.config.schema import Config
from paceline.config.yaml_io import load_yaml, parse_yaml
from paceline.errors import LineError, PacelineError

S = TypeVar("S", bound=BaseModel)

PATH_KEYS = {"data.train", "data.eval", "lora.start", "model.chat_template", "run.dir"}
REMOVED = {
    "buffer_guaranteed_fraction": "rollout.max_running, with rollout.kv_cache_gib",
    "unified_memory_level": "rollout.colocate=turns, which frees the KV cache between turns",
    "buffer_overflow_factor": "rollout.max_batch_tokens",
}
"""Retired keys with what replaces them, in any section and among engine arguments."""


def load_config(path: str | Path | Mapping[str, Any], overrides: Sequence[str] = ()) -> Config:
    """Reads a config from a file, or from a dict of its sections.

    Paths in a file are relative to it, and those in a dict or in overrides to `.`.
    """
    if isinstance(path, Mapping):
        defaults = {"run.dir": os.path.abspath("runs/default")}
        return validated(Config, overridden(defaults | flattened(path), overrides))
    defaults = {"run.dir": os.path.abspath(f"runs/{Path(path).stem}")}
    return validated(Config, defaults | read_settings(Path(path), overrides), f"{path}: ")


def read_settings(path: Path | None, overrides: Sequence[str]) -> dict[str, Any]:
    """Returns the settings by dotted key, with paths made absolute, not yet validated."""
    return overridden(flattened(load_yaml(path), path.parent) if path else {}, overrides)


def overridden(settings: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Applies overrides, of which `environments.NAME.a.b=value` is for that entry alone."""
    parsed = _parse_overrides(overrides)
    of_entries = {key: parsed.pop(key) for key in list(parsed) if key.startswith("environments.")}
    settings = settings | flattened(parsed)
    entries = settings.get("environments") if of_entries else None
    for key, value in of_entries.items():
        name, _, inner = key.removeprefix("environments.").partition(".")
        named = [e for e in entries if e.get("name") == name] if isinstance(entries, list) else []
        if not named or not inner:
            raise PacelineError(f"{key} names no environment's key: write environments.NAME.a.b")
        for section, given in _entry({"name": name, inner: value}, Path()).items():
            before = named[0].get(section)
            is_partial = section in SECTIONS and isinstance(before, dict)
            named[0][section] = before | given if is_partial else given
    return settings


def flattened(nested: Mapping[str, Any], base: Path = Path()) -> dict[str, Any]:
    return {key: _absolute_paths(key, value, base) for key, value in _flatten(nested)}


def validated(section: type[S], settings: dict[str, Any], prefix: str = "") -> S:
    try:
        return section.model_validate(_nest(settings) if section is Config else settings)
    except ValidationError as error:
        raise PacelineError(prefix + explain(error)) from None


def data_settings(settings: dict[str, Any]) -> dict[str, DataConfig]:
    """Returns each environment's `data`, from settings whose other sections may be incomplete."""
    by_name = {
        given["name"]: settings | validated(EnvironmentConfig, given, "environments: ").settings
        for given in settings.get("environments") or ()
    }
    return {
        name: validated(DataConfig, {k[5:]: v for k, v in own.items() if k[:5] == "data."}, "data.")
        for name, own in (by_name or {DEFAULT_ENVIRONMENT: settings}).items()
    }


def keys(section: type[BaseModel] = Config, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yields every dotted key with its pydantic field."""
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from keys(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


KEYS = dict(keys())
SECTIONS = {key.partition(".")[0] for key in KEYS if "." in key}


def _parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    settings = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise PacelineError(f"{override!r} is not an override: write a.b=value")
        try:
            settings[key] = _override_value(key, text)
        except (LineError, ValueError) as error:
            raise PacelineError(f"{key}: {error}") from None
    return settings


def _override_value(key: str, text: str) -> Any:
    """Returns a scalar as typed, for its field to read: run.dir=007 is not the number 7."""
    check_characters(text)
    is_text = key.endswith(("data.template", "data.system_prompt"))
    is_structure = text.startswith(("[", "{")) and text.rstrip().endswith(("]", "}"))
    return parse_yaml(text, key) if (is_structure and not is_text) or text in ("", "null") else text


def _flatten(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if key not in SECTIONS:
            yield _checked_key(str(key), value), value
        elif isinstance(value, Mapping):
            yield from ((_checked_key(f"{key}.{name}", item), item) for name, item in value.items())
        elif key == "teacher" and isinstance(value, str | os.PathLike):
            yield "teacher.name", value
        elif value is not None:
            example = next(known for known in KEYS if known.startswith(f"{key}."))
            raise PacelineError(f"{key} is a section, with keys such as {example}, not {value!r}")


def _checked_key(key: str, value: Any) -> str:
    inner = value if key == "rollout.engine_args" and isinstance(value, dict) else ()
    for full in key, *(f"{key}.{name}" for name in inner):
        if instead := REMOVED.get(full.rpartition(".")[2]):
            raise PacelineError(f"{full} is retired: use {instead}")
    if key in KEYS:
        return key
    if whole := next((known for known in KEYS if key.startswith(f"{known}.")), None):
        raise PacelineError(f"unknown key {key}: {whole} is one setting, so give its whole value")
    misplaced = [known for known in KEYS if known.split(".")[-1] == key.split(".")[-1]]
    candidates = SECTIONS if isinstance(value, dict) else KEYS
    nearest = misplaced or difflib.get_close_matches(key, candidates, n=1, cutoff=0)
    raise PacelineError(f"unknown key {key}: did you mean {nearest[0]}?")


def _absolute_paths(key: str, value: Any, base: Path) -> Any:
    def absolute(path: str) -> str:
        return os.path.abspath(base / os.path.expanduser(path))

    def folder_or_hub_name(name: str) -> str:
        is_folder = name.startswith((".", "~")) or os.path.isdir(absolute(name))
        return absolute(name) if is_folder else name

    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if key == "environments" and isinstance(value, list | tuple):
        return [_entry(entry, base) for entry in value]
    if isinstance(value, list | tuple) and key in ("data.train", "data.eval", "reward"):
        return [_absolute_paths(key, item, base) for item in value]
    if isinstance(value, dict) and key == "reward" and "name" in value:
        return value | {"name": _absolute_paths(key, value["name"], base)}
    if not isinstance(value, str) or value.startswith(GYM_PREFIX):
        return value
    if key in PATH_KEYS and value.startswith(HUB_PREFIX):
        return HUB_PREFIX + folder_or_hub_name(value.removeprefix(HUB_PREFIX))
    if key in PATH_KEYS:
        return absolute(value) if value else None
    if key in ("model.name", "teacher.name") and value:
        return folder_or_hub_name(value)
    if key in ("reward", "algorithm.loss", "agent.name"):
        if value.endswith(".py"):
            return absolute(value)
        file, _, function = value.rpartition(":")
        return f"{absolute(file)}:{function}" if file.endswith(".py") else value
    return value


def _entry(entry: Any, base: Path) -> dict[str, Any]:
    """Returns an entry of `environments`, with its keys checked and its paths made absolute."""
    if not isinstance(entry, Mapping) or "name" not in entry:
        raise PacelineError("each of environments needs a name, as in {name: sums, data: ...}")
    own = {key: entry[key] for key in ("name", "weight") if key in entry}
    sections = {key: value for key, value in entry.items() if key not in own}
    try:
        if other := [key for key in sections if str(key).partition(".")[0] not in OWN_SECTIONS]:
            known = ", ".join(["name", "weight", *OWN_SECTIONS])
            raise PacelineError(f"unknown key {other[0]}: an environment has {known}")
        return own | _nest(flattened(sections, base), ())
    except PacelineError as error:
        raise PacelineError(f"environments.{entry['name']}: {error}") from None


def _nest(settings: dict[str, Any], sections: Iterable[str] = SECTIONS) -> dict[str, Any]:
    nested: dict[str, Any] = {section: {} for section in sections}
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    return nested
