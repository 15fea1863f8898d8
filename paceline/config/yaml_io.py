"""Reads and writes settings as YAML 1.2."""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import webencodings
from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, SequenceNode, YAMLError
from ruamel.yaml.emitter import Emitter
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.representer import SafeRepresenter
from ruamel.yaml.resolver import VersionedResolver

from paceline.config.escapes import QUOTING_HINT, check_characters, check_escapes
from paceline.errors import LineError, PacelineError, first_line

MAX_BYTES, MAX_VALUES = 1 << 20, 100_000

_HEADER = "# Every setting, as Paceline understood it.\n"
_TAG = "tag:yaml.org,2002:"
_UNTYPED = ("args", "engine_args")  # The schema does not know the types of what these keys hold.
_YAML_1_1_BOOLEAN = re.compile("yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF")
_HASHES = re.compile(r" +####")  # Prompts for GSM8K ask for this mark: "End with #### 42".
_NEEDS_NO_QUOTES = re.compile(r"[A-Za-z/][\w./-]*", re.ASCII)  # Qwen/Qwen3-0.6B
_PYYAML_NUMBER = re.compile(r"-?(?:(?:0|[1-9]\d*)(?:\.\d+(?:e[-+]\d+)?)?|\.inf|\.nan)")  # 1.0e-06
_EXPONENT_WITHOUT_POINT = re.compile(r"^(-?\d+)e")  # 1e-06, which is text in YAML 1.1


def load_yaml(path: Path) -> dict[str, Any]:
    """Returns the mapping in a file. Raises PacelineError with the line and the cause."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise PacelineError(f"{path} is over a config's limit of {MAX_BYTES >> 20} MiB")
        text, _ = webencodings.decode(content, "utf-8", errors="strict")
        settings = parse_yaml(text, is_format_1=_is_format_1(path, text))
    except OSError as error:
        raise PacelineError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise PacelineError(f"{path}:{line}: not UTF-8 text: save the file as UTF-8") from None
    except LineError as error:
        raise PacelineError(f"{path}:{error.line}: {error}") from None
    if not isinstance(settings, dict):
        raise PacelineError(f"{path}: expected a mapping with model, data and reward")
    return settings


def dump_yaml(settings: dict[str, Any]) -> str:
    """Returns YAML that `load_yaml` reads as these settings, which have JSON's types."""
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.Representer, yaml.Emitter = _Representer, _Emitter
    yaml.default_flow_style, yaml.width = False, MAX_BYTES
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.dump(settings, text)
    return _HEADER + text.getvalue()


def parse_yaml(text: str, key: str = "", is_format_1: bool = False) -> Any:
    """Returns the value of a document, or of the one setting `key`. Raises LineError."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Resolver = _Resolver
    try:
        if (root := yaml.compose(text)) is None:
            return None
        for count, (node, is_untyped) in enumerate(_walk(root, key.endswith(_UNTYPED))):
            if count == MAX_VALUES:  # A few aliases can stand for billions.
                raise LineError(1, f"there are over {MAX_VALUES:,} values")
            if isinstance(node, ScalarNode):
                _retag(node, is_untyped, is_format_1)
                if not is_format_1:
                    _check_scalar(node, text)
        return yaml.constructor.construct_document(root)
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = f": {QUOTING_HINT}" if "escape" in str(error.problem) else ""
        raise LineError(line, f"not valid YAML: {error.problem}{hint}") from None
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError, RecursionError) as error:
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
        raise LineError(line, f"not valid YAML: {first_line(error)}") from None


def _is_format_1(path: Path, text: str) -> bool:
    """Returns whether PyYAML wrote this file into a run folder, by the rules of YAML 1.1."""
    is_in_run = path.name == "config.yaml" and path.with_name("metrics.jsonl").exists()
    return is_in_run and "\ninsight:\n" in text and not text.startswith(_HEADER)


def _walk(node: Node, is_untyped: bool) -> Iterator[tuple[Node, bool]]:
    """Yields each node, with whether it is among arguments whose types the schema does not know."""
    yield node, is_untyped
    if isinstance(node, SequenceNode):
        for item in node.value:
            yield from _walk(item, is_untyped)
    elif isinstance(node, MappingNode):
        seen = set()
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, ScalarNode):
                cause = "a key must be text: put quotes around a value that starts with {"
                raise LineError(line, f"not valid YAML: {cause}")
            if key.value in seen:
                raise LineError(line, f"not valid YAML: {key.value} is set twice")
            seen.add(key.value)
            yield key, False
            yield from _walk(value, is_untyped or key.value.endswith(_UNTYPED))


def _retag(node: ScalarNode, is_untyped: bool, is_format_1: bool) -> None:
    """Corrects the type that ruamel.yaml has guessed for a scalar."""
    kind = str(node.tag).removeprefix(_TAG)
    is_number = kind in ("int", "float")
    if kind in ("timestamp", "value"):  # ruamel.yaml keeps these two types of YAML 1.1.
        node.tag = _TAG + "str"
    elif is_format_1 and is_number and not _PYYAML_NUMBER.fullmatch(node.value):
        node.tag = _TAG + "str"  # PyYAML put no quotes around texts such as 1e5 and 089.
    elif is_untyped and node.style is None and _YAML_1_1_BOOLEAN.fullmatch(node.value):
        node.tag = _TAG + "bool"  # As text, `strict: no` would be true to the function that got it.


def _check_scalar(node: ScalarNode, text: str) -> None:
    try:
        if node.style == '"':
            check_escapes(text[node.start_mark.index : node.end_mark.index])
            # JSON, which is YAML too, writes an emoji as two halves.
            node.value = node.value.encode("utf-16", "surrogatepass").decode("utf-16")
        elif node.style is None and " " in node.value and _HASHES.match(text, node.end_mark.index):
            raise ValueError("#### starts a comment, which cuts the text short: put it in quotes")
        if not text.startswith(_HEADER):  # A run may have begun before these were refused.
            check_characters(node.value)
    except ValueError as error:
        raise LineError(node.start_mark.line + 1, str(error)) from None


class _Resolver(VersionedResolver):
    processing_version = (1, 2)  # Even under a `%YAML 1.1` line.


class _Emitter(Emitter):
    # The others are written by number, as `check_escapes` would suspect \n before "eq".
    ESCAPE_REPLACEMENTS: ClassVar = {'"': '"', "\\": "\\"}  # type: ignore[misc]


class _Representer(SafeRepresenter):
    """Writes texts and numbers so that readers of YAML 1.1 agree on them."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> ScalarNode:
        is_bare = _NEEDS_NO_QUOTES.fullmatch(data) and not _YAML_1_1_BOOLEAN.fullmatch(data)
        style = None if is_bare else "'" if data.isprintable() else '"'
        return self.represent_scalar(_TAG + "str", data, style)

    def represent_float(self, data: float) -> ScalarNode:
        node = super().represent_float(data)
        node.value = _EXPONENT_WITHOUT_POINT.sub(r"\1.0e", node.value)
        return node


_Representer.add_representer(str, _Representer.represent_str)
_Representer.add_representer(float, _Representer.represent_float)
