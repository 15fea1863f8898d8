"""deploy/ under a real Docker engine. Needs root: `make test-compose`."""

import json
import shutil
import subprocess

import pytest

from tests.conftest import ROOT
from tests.deploy.engine import Engine
from tests.deploy.support import hold_rewards, poll
from tests.support.history import check_history

TOKEN = "token-of-the-test"
CHECK = "paceline check /project/config.yaml run.dir=/runs/other 2>&1"

pytestmark = pytest.mark.timeout(3600)


@pytest.fixture(scope="module")
def docker():
    with Engine() as docker:
        docker.start()
        docker.import_base("base")
        settings = {"BASE": "base", "TORCH_BACKEND": "", "DOCKER_BUILDKIT": "0"}
        docker.run("compose", "build", env=settings, cwd=ROOT / "deploy", seconds=1800)
        yield docker


@pytest.fixture
def compose(docker, project, models):
    """Runs `docker compose` on the project."""
    shutil.copytree(models(), project.root / "model")
    project.set({"model.name": "./model"})
    subprocess.run(["chmod", "-R", "a+rX", project.root], check=True, timeout=30)
    settings = {"PROJECT": str(project.root), "RUN": "config", "PACELINE_TOKEN": TOKEN}

    def compose(*arguments, **options):
        return docker.run("compose", *arguments, env=settings, cwd=ROOT / "deploy", **options)

    yield compose
    print(compose("logs"))
    compose("down", "--volumes", "--timeout=0")


def test_a_run_finishes_with_a_scale_up_and_a_killed_container(docker, compose, project):
    def state(name):
        return json.loads(docker.run("inspect", f"paceline-{name}"))[0]["State"]

    def inside(*command, **options):
        return compose("exec", "-T", "trainer", *command, **options)

    release = hold_rewards(project)
    compose("up", "--detach", "--wait")
    started = state("trainer-1")["StartedAt"]
    compose("up", "--detach", "--wait", "--scale", "rollout=3")
    assert state("trainer-1")["StartedAt"] == started
    assert state("rollout-3")["Health"]["Status"] == "healthy"
    assert compose("logs", "trainer").count("has joined") == 3

    assert inside("id", "-u") == "1000"
    assert "is fine" in (checked := inside("sh", "-c", CHECK))
    assert "/dev/shm" not in checked
    status = "paceline", "status", "trainer:7000"
    inside(*status)
    inside("env", "PACELINE_TOKEN_FILE=", *status, status=1)
    assert TOKEN not in docker.run("inspect", "paceline-trainer-1", "paceline-rollout-1")

    docker.run("kill", "paceline-rollout-1")  # It has had the first prompts since the start.
    poll(lambda: "Lost " in compose("logs", "trainer"), "the eviction")
    release()
    others = "paceline-trainer-1", "paceline-rollout-2", "paceline-rollout-3"
    assert docker.run("wait", *others).split() == ["0", "0", "0"]

    compose("cp", "trainer:/runs/config", project.folder.root)
    check_history(project)
    assert (project.folder.model / "config.json").exists()
    assert TOKEN not in compose("logs")


def test_stop_checkpoints_and_up_continues(compose, project):
    project.set({"grpo.steps": 100_000, "reward": "reward.py:slow", "run.checkpoint_every": 0})
    compose("up", "--detach")
    metrics = "exec", "-T", "trainer", "cat", "/runs/config/metrics.jsonl"
    poll(lambda: compose(*metrics, status=None).count("\n"), "two steps")
    compose("stop")
    compose("cp", "trainer:/runs/config", project.folder.root)
    (checkpoint,) = project.folder.steps_saved()
    step = project.step
    assert checkpoint.name == f"step_{step}"

    project.set({"grpo.steps": step + 2})
    compose("up")
    assert f"Resuming from step {step}\n" in compose("logs", "trainer")
    shutil.rmtree(project.folder.root)
    compose("cp", "trainer:/runs/config", project.folder.root)
    check_history(project)


def test_check_warns_of_dockers_own_shared_memory(docker, compose, project):
    flags = "--rm", f"--volume={project.root}:/project:ro", "--entrypoint=sh"
    assert "/dev/shm has only 64 MiB" in docker.run("run", *flags, "paceline:cpu", "-c", CHECK)
