"""Every grpcurl line of the manual, run as it is written."""

import asyncio
import json
import os
import re
import shutil
import subprocess

import pytest

from paceline.errors import STOPPED
from paceline.net.server import Server
from tests.conftest import ROOT
from tests.support.guards import make_certificates

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def installed():
    assert shutil.which("grpcurl"), "grpcurl is not on PATH: `make test-all` installs it"


def lines_of(*pages):
    text = "\n".join((ROOT / page).read_text() for page in pages)
    return re.findall(r"^grpcurl -.*", text, re.MULTILINE)


def start(line, folder, env):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(["bash", "-uc", line], cwd=folder, env=os.environ | env, **options)


def output(process):
    text = process.communicate(timeout=120)[0]
    assert process.returncode == 0, f"{process.args[-1]}\n{text}"
    return text


def test_the_lines_of_the_readme_and_the_api_page_operate_a_real_run(project):
    (project.root / "runs").mkdir()
    (project.root / "runs/run").symlink_to(project.folder.root)
    launcher = project.train("grpo.steps=100000", "reward=reward.py:slow")
    launcher.wait_for("1/100000")
    env = {"TRAINER": project.address, "REPLICA": project.status().replicas[0].address}
    said, watching = [], None
    for line in lines_of("README.md", "docs/api.md"):
        process = start(line, project.root, env)
        if "WatchMetrics" in line:  # It ends with the run.
            watching = process
            assert process.stdout.readline() == "{\n"
        else:
            said.append((line, output(process)))
    launcher.finish(STOPPED)
    assert watching.wait(60) == 0 and '"reward/mean"' in watching.stdout.read()

    for asked, expected in {
        " list": "paceline.v1.GenerateService\n",
        " describe": "paceline.v1.",
        "Health/Check": '"SERVING"',
        "GetStatus": "RUN_STATE_RUNNING",
        "GenerateService/Generate": '"version"',
        "SubmitPrompts": '"12"',
        "Stop": f'"step": {project.step}',
    }.items():
        answers = [text for line, text in said if asked in line]
        assert answers and all(expected in text for text in answers), (asked, answers)


@pytest.mark.parametrize("guard", ["-expand-headers", "-cacert"])
async def test_the_lines_of_the_security_page_pass_their_guard(guard, tmp_path, monkeypatch):
    env = make_certificates(tmp_path) if guard == "-cacert" else {"PACELINE_TOKEN": "secret"}
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    server = Server("127.0.0.1:0")
    await server.start()
    (line,) = [line for line in lines_of("docs/security.md") if guard in line]
    health = line.replace(" list", " grpc.health.v1.Health/Check")
    listed, checked = [
        await asyncio.to_thread(output, start(command, tmp_path, {"TRAINER": server.address}))
        for command in (line, health)
    ]
    await server.stop()
    assert "grpc.health.v1.Health" in listed
    assert json.loads(checked) == {"status": "NOT_SERVING"}
