"""Writes docs/config.md from the config's types: `make docs`."""

import json
import typing
from typing import Any

from paceline.config.load import KEYS

_INTRODUCTION = """\
# Configuration

<!-- Generated from paceline/config/ by `make docs`. -->

A config is a YAML file. Only `model.name`, `data.train` and `reward` are required, the last two
perhaps in each of several [environments](environments.md). Any key can be replaced on the command
line, as in `grpo.max_lag=4` or `'trainer.betas=[0.9, 0.95]'`.

Paths in the file are relative to the file, and paths in overrides to the working directory. An
unknown key is an error that names the nearest match. So is a setting that could never apply.

Files are YAML 1.2, so `1e-6` is a number, `0100` is 100 and `1:30` is text. A setting that is true
or false also takes `yes` and `no`. Among a reward's `args` and `rollout.engine_args`, a bare `yes`,
`no`, `on` or `off` is a boolean: put quotes around it to pass the word.

Write LaTeX and regular expressions in single quotes. In double quotes a backslash starts an escape,
so `"\\boxed"` and `"\\times"` are errors. `\\n` and `\\t` work there, unless they spell a LaTeX
command.
"""


def reference() -> str:
    lines, section = [_INTRODUCTION.rstrip()], ""
    for key, field in KEYS.items():
        if section != key.partition(".")[0]:
            section = key.partition(".")[0]
            lines += ["", f"## {section}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        meaning = " ".join(f"{_choices(field.annotation)} {field.description}".split())
        lines.append(f"| `{key}` | {_default(field)} | {meaning} |")
    return "\n".join(lines) + "\n"


def _choices(annotation: Any) -> str:
    if typing.get_origin(annotation) is not typing.Literal:
        return ""
    return "One of " + ", ".join(f"`{choice}`" for choice in typing.get_args(annotation)) + "."


def _default(field: Any) -> str:
    if field.is_required():
        return "required"
    if field.default is None or "Default:" in field.description:
        return ""
    return "`" + json.dumps(field.get_default(call_default_factory=True)).strip('"') + "`"


if __name__ == "__main__":
    print(reference(), end="")
