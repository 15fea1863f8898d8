"""Every Python name that users have been shown keeps its import path."""

import importlib
import pkgutil
import re
import subprocess
import sys

import pytest

from tests.conftest import ROOT

# Releases have promised these under "What stays stable" in docs/running.md. Never remove one.
STABLE = {
    "paceline": ["PacelineError", "Client", "AsyncClient", "CallError", "train", "Run"],
    "paceline.client": ["Status", "Replica", "Generation"],
    "paceline.config": ["load_config", "Config"],
    "paceline.rewards": ["math_reward", "exact_reward", "regex_reward"],
    "paceline.losses": ["Tokens"],
    "rollout_svc.inference": ["Model", "AsyncModel", "Output", "Sampling"],
}

PACKAGE = r"(?:paceline|refit|rollout_svc|trainer_svc)"
# "import paceline", "from paceline.losses import Tokens", "from paceline import (\n Client,\n)"
IMPORT = re.compile(
    rf"^[ \t]*(import {PACKAGE}\b.*|from {PACKAGE}[\w.]* import (?:\([^)]*\)|.*))", re.MULTILINE
)
# "paceline.Client" and "paceline.client.Status", but no config key or gRPC service
DOTTED_CLASS = re.compile(rf"(?<![\w./]){PACKAGE}(?!\.v1\.[A-Z])(?:\.[a-z_]\w*)*\.[A-Z]\w*")


def shown(pattern):
    """Returns what a pattern finds in the README, the docs and the examples."""
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.md")]
    paths = [*pages, *ROOT.glob("examples/**/*.py")]
    return sorted({found for path in paths for found in pattern.findall(path.read_text("utf-8"))})


@pytest.mark.parametrize("name", [f"{m}:{name}" for m, names in STABLE.items() for name in names])
def test_a_stable_name_can_be_imported(name):
    assert callable(pkgutil.resolve_name(name))


def test_every_proto_has_its_stubs():
    protos = list(ROOT.glob("protos/**/*.proto"))
    assert protos
    for proto in protos:
        importlib.import_module(f"paceline.v1.{proto.stem}_pb2")
        if re.search(r"^service ", proto.read_text("utf-8"), re.MULTILINE):
            importlib.import_module(f"paceline.v1.{proto.stem}_pb2_grpc")


def test_every_import_that_the_docs_show_works():
    statements = shown(IMPORT)
    assert "from paceline.rewards import math_reward" in statements
    for statement in statements:
        exec(statement, {})


def test_every_class_that_the_docs_name_by_its_path_exists():
    names = shown(DOTTED_CLASS)
    assert "paceline.Client" in names
    for name in names:
        pkgutil.resolve_name(name)


def test_the_package_and_the_client_load_no_torch():
    code = "import sys, paceline; paceline.Client; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
