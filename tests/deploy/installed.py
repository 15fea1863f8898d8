"""The quick start, from an installation outside the checkout: `make test-install`."""

import os
import shutil
import subprocess
import sys

import pytest
import uv

from paceline.run_folder import RunFolder
from tests.conftest import ROOT


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_quick_start_runs(source, tmp_path):
    def run(*command):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        options = {"stdout": subprocess.PIPE, "text": True, "check": True, "timeout": 1800}
        return subprocess.run(command, env=env, cwd=tmp_path, **options).stdout

    tool, python = uv.find_uv_bin(), tmp_path / "env/bin/python"
    package = f"git+{ROOT.as_uri()}"  # The last commit, without the changes since.
    if source == "wheel":
        run(tool, "build", "--out-dir=dist", f"--python={sys.executable}", ROOT)  # From the sdist.
        (package,) = tmp_path.glob("dist/*.whl")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    try:
        run(tool, "venv", f"--python={sys.executable}", "env")
        run(tool, "pip", "install", "--quiet", f"--python={python}", package)
        assert run(python, "-c", "import paceline; print(paceline.__file__)").startswith(
            str(tmp_path)
        )
        short = "grpo.steps=1", "eval.max_prompts=4"
        run("env/bin/paceline", "train", "examples/quickstart.yaml", *short)
    finally:
        shutil.rmtree(tmp_path / "env", ignore_errors=True)  # Several GB.

    folder = RunFolder(tmp_path / "runs/quickstart")
    assert [(row["step"], row["eval/prompts"]) for row in folder.read_metrics()] == [(0, 4), (1, 4)]
    assert list(folder.model.glob("*.safetensors"))
