"""Prints the live check's lines as they come, with no secret in them."""

import importlib.metadata
import os
import platform
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from paceline.checks.gpus import find_gpus
from paceline.config import Config
from paceline.errors import PacelineError
from paceline.net.auth import Credentials

_PACKAGES = "paceline torch transformers vllm megatron-core nvidia-nccl-cu12 nvidia-nccl-cu13"
_SHOWN_VARIABLES = re.compile(r"(NCCL|GLOO|FI|UCX|VLLM|TORCH_NCCL|PYTORCH)_")
_SECRET_VARIABLES = re.compile(r"(TOKEN|KEY|SECRET|PASSWORD|PASSWD|CREDENTIALS?|AUTH)(_|$)", re.I)
_SHORTEST_SECRET = 4  # A shorter value, such as 1, is a switch.
_IN_URLS_AND_HEADERS = re.compile(r"(?<=://)[^/\s@]+(?=@)|(?<=Bearer )\S+")


@dataclass(frozen=True)
class Line:
    """Holds one result. One that is not "ok" comes with its likely cause."""

    verdict: Literal["ok", "warn", "FAIL"]
    topic: str
    text: str
    cause: str = ""
    details: str = ""


class Report:
    def __init__(self) -> None:
        self.failures: list[str] = []
        values = {v for name, v in os.environ.items() if _SECRET_VARIABLES.search(name)}
        secrets = {value.strip() for value in values if len(value.strip()) >= _SHORTEST_SECRET}
        secrets |= {Credentials.from_environment().token} - {""}
        self._secrets = sorted(secrets, key=len, reverse=True)

    def begin(self, real: Config) -> None:
        """Prints what a bug report needs: the versions, the layout and the network's variables."""
        versions = [f"Python {platform.python_version()}"]
        for name in _PACKAGES.split():
            found = next(iter(importlib.metadata.distributions(name=name)), None)
            versions += [f"{name} {found.version}"] if found else []
        versions += {f"driver {gpu.driver}" for gpu in find_gpus() if gpu.driver}
        sections = {"trainer", "rollout", "refit", "lora"}
        settings = real.model_dump(mode="json", include=sections, exclude_defaults=True)
        # Of the engine's arguments only the names are shown, as one may be a token.
        layout = [
            f"{section}.{key}={[*value] if isinstance(value, dict) else value}"
            for section, values in settings.items()
            for key, value in values.items()
        ]
        variables = [f"{k}={v}" for k, v in sorted(os.environ.items()) if _SHOWN_VARIABLES.match(k)]
        self.say(f"Live check of {real.model.name}, on {platform.platform()}")
        for words in ", ".join(versions), " ".join(layout), " ".join(variables):
            if words:
                self.say(f"  {words}")

    def add(self, line: Line) -> None:
        if line.verdict == "FAIL" and line.topic not in self.failures:
            self.failures.append(line.topic)
        self.say(f"{line.verdict:<5}{line.topic:<12}{line.text}")
        for more in line.cause and f"Likely cause: {line.cause}", line.details:
            if more:
                self.say(textwrap.indent(more, " " * 17))

    def end(self, logs: Path) -> None:
        if self.failures:
            topics = ", ".join(self.failures)
            raise PacelineError(f"the live check failed: {topics}. Its logs are in {logs}")
        self.say("The live check passed")

    def say(self, text: str) -> None:
        print(self.masked(text), flush=True)

    def masked(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return _IN_URLS_AND_HEADERS.sub("***", text)
