"""`paceline check --live` on a sound machine, and with faults put in."""

import concurrent.futures
import re
import sys

import pytest

from paceline.live_check.examiner import Examiner
from paceline.live_check.report import Report
from paceline.live_check.scratch import Scratch
from paceline.run_folder import RunFolder
from tests.support.models import DEVICE

pytestmark = pytest.mark.slow


def verdicts(output):
    return [" ".join(found) for found in re.findall(r"^(ok|FAIL) +(\w+)", output, re.M)]


def test_it_passes_and_leaves_the_users_files_as_they_were(project):
    project.set({"trainer.ranks": 2, "rollout.replicas": 2})
    project.folder.create()
    project.folder.metrics.write_text('{"step": 1}\n')
    before = set(project.root.rglob("*"))
    output = (check := project.start("check", "--live", project.path)).finish()
    print(output)
    topics = "start", "devices", "refit", "logprobs", "recovery", "checkpoint"
    if re.search(r"^warn +refit .*NET/Socket", output, re.M):  # As between ranks on one GPU.
        topics = [topic for topic in topics if topic != "refit"]
    assert verdicts(output) == [f"ok {topic}" for topic in topics]
    assert re.search(r"trainer on .*: rank 0\b.*, 1\b", output) and "replica-1 on" in output
    assert set(project.root.rglob("*")) - before == {check.log}
    assert project.folder.metrics.read_text() == '{"step": 1}\n'


@pytest.mark.skipif(DEVICE.type == "cuda", reason="the fault is the lack of a GPU")
def test_a_start_that_fails_is_explained_and_its_logs_are_kept(project):
    output = project.start("check", "--live", project.path, "refit.transport=nccl").finish(1)
    assert re.search(r"FAIL start +trainer: refit.transport=nccl needs a GPU", output)
    (kept,) = project.root.glob("run.check-*")
    assert f"Its logs are in {kept}/run/logs" in output and not (kept / "model").exists()


def test_a_replica_that_ignores_refits_fails_the_probe(project, capsys):
    real, on_gpus = project.config(), DEVICE.type == "cuda"
    (scratch := Scratch(project.root / "scratch")).prepare(real, on_gpus)
    project.path, project.folder = scratch.config, RunFolder(scratch.run.root)
    project.trainer()
    stale = project.replica("--name", "replica-0", module=__name__)
    with concurrent.futures.ThreadPoolExecutor() as thread:
        examined = thread.submit(Examiner(real, scratch, Report(), on_gpus).run)
        assert stale.wait(300) == -9, stale.output
        project.replica("--name", "replica-0")
        examined.result()
    output = capsys.readouterr().out
    assert verdicts(output)[3:] == ["FAIL logprobs", "ok recovery", "ok checkpoint"]
    assert "a refit does not reach" in output


if __name__ == "__main__":  # The replica of the last test.
    from paceline.cli.commands import main
    from rollout_svc.engines.embedded.engine import TransformersEngine

    def only_once(engine, weights, update=TransformersEngine.update_weights):
        update(engine, weights)
        TransformersEngine.update_weights = lambda _, weights: list(weights)

    TransformersEngine.update_weights = only_once
    sys.exit(main())
