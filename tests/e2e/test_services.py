"""The two services started by hand, while replicas come and go."""

import json
import re
import signal
from collections import defaultdict

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from paceline.errors import STOPPED
from paceline.v1 import trainer_pb2, trainer_pb2_grpc
from tests.e2e import leases
from tests.support.history import check_history
from tests.support.project import wait_until

ENDLESS = {"grpo.steps": 100_000, "reward": "reward.py:slow", "run.resume": True}


def services_of(address):
    with grpc.insecure_channel(address) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 10)
        assert health.status == health.SERVING
        names = ProtoReflectionDescriptorDatabase(channel).get_services()
        return {name for name in names if name.startswith("paceline.")}


def finish(project, trainer):
    """Stops an endless run, and resumes it for the few steps that settle what was under way."""
    trainer.terminate()
    trainer.finish(STOPPED)
    project.set({"grpo.steps": project.step + 4})
    project.trainer().finish()
    check_history(project)


@pytest.mark.slow
def test_two_replicas_share_the_work_and_one_drains_without_losing_any(project):
    project.set(ENDLESS | {"grpo.group_size": 8})
    trainer = project.trainer()
    stays, leaves = project.replica("--name", "a"), project.replica("--name", "b")
    wait_until(lambda: project.serving() == {"a", "b"}, "both replicas")
    assert services_of(project.address) == {
        "paceline.v1.ControlService",
        "paceline.v1.GenerateService",
        "paceline.v1.TrainerService",
    }
    assert services_of(project.status().replicas[0].address) == {
        "paceline.v1.GenerateService",
        "paceline.v1.RolloutService",
        "paceline.v1.RefitService",
    }
    wait_until(lambda: all(r.groups for r in project.status().replicas), "work on both")
    project.wait_for_steps(3)
    leaves.terminate()
    leaves.finish()
    project.wait_for_steps(2)
    assert "b has left" in trainer.output and "Retrying" not in trainer.output

    finish(project, trainer)
    stays.finish()
    groups = defaultdict(list)
    for r in project.rollouts():
        if r["step"] <= 3 and len(r["tokens"]) > 5:  # Short ones may match by chance.
            groups[r["epoch"], r["prompt_id"]].append(tuple(r["tokens"]))
    assert groups and all(len(set(group)) == len(group) for group in groups.values())


@pytest.mark.slow
def test_a_frozen_replica_is_evicted_the_trainer_says_it_waits_and_it_returns(project):
    project.set(ENDLESS | leases.SHORT_LEASE)
    trainer, replica = project.trainer(), project.replica("--name", "only")
    project.wait_for_steps(2)
    trainer_says = leases.mark(trainer)
    leases.wait_until_serving(project, "only")
    replica.send_signal(signal.SIGSTOP)
    leases.wait_until_evicted(project, "only")
    trainer_says(f"Lost only{leases.SUFFIX}: no heartbeat within 3 s")
    reminder = f"WARNING Waiting for a replica: paceline rollout --trainer {project.address}"
    trainer_says(re.escape(reminder))
    replica.send_signal(signal.SIGCONT)
    project.wait_for_steps(4)
    finish(project, trainer)


@pytest.mark.slow
def test_after_a_resume_a_new_replica_samples_the_checkpoints_version_first(project):
    project.train("grpo.steps=3").finish()
    manifest = json.loads((project.folder.checkpoints / "step_3/checkpoint.json").read_text())
    waits = "import os, time\ndef parity(completions, **columns):\n"
    waits += "    while not os.path.exists('go'): time.sleep(0.05)\n"
    (project.root / "reward.py").write_text(waits + "    return list(range(len(completions)))\n")
    trainer, _ = project.trainer("grpo.steps=5", "run.resume=true"), project.replica()
    wait_until(project.serving, "the replica")

    (replica,) = project.status().replicas
    assert (replica.version, replica.checksum) == (3, manifest["checksum"])
    (project.root / "go").touch()
    trainer.finish()
    assert min(r["versions"][0] for r in project.rollouts() if r["step"] > 3) == 3
    check_history(project, steps=5)


@pytest.mark.slow
@pytest.mark.parametrize("part", ["model", "tokenizer"])
def test_a_replica_of_another_run_is_refused_with_the_reason(project, models, part):
    trainer, replica = project.trainer("grpo.steps=100000"), project.replica()
    wait_until(project.serving, "the replica")
    trainer.kill()
    trainer.wait()
    (project.root / "other.jinja").write_text("{{ messages[0].content }}")
    change = {
        "model": f"model.name={models('llama')}",
        "tokenizer": "model.chat_template=other.jinja",
    }
    project.trainer("run.dir=other", f"trainer.listen={project.address}", change[part])
    assert f"refused this replica: it was built for another {part}" in replica.finish(status=1)


def test_another_protocol_is_refused_and_so_is_a_second_trainer_in_the_folder(project):
    project.trainer()
    with grpc.insecure_channel(project.address) as channel, pytest.raises(grpc.RpcError) as error:
        stub = trainer_pb2_grpc.TrainerServiceStub(channel)
        stub.Register(trainer_pb2.RegisterRequest(protocol=999), timeout=60)
    assert error.value.code() == grpc.StatusCode.FAILED_PRECONDITION
    assert "protocol 999" in error.value.details()
    assert "another trainer is running" in project.trainer().finish(status=1)
