"""Jobs under real Slurm. Needs root: `make test-slurm`."""

import json
import re
import sys

import pytest
import yaml

from tests.deploy.cluster import HOSTS, Cluster
from tests.deploy.support import AWKWARD, hold_rewards, poll
from tests.support.history import check_history
from tests.support.project import Project, whole_lines

FOREVER = {"grpo.steps": 100_000, "reward": "reward.py:slow"}
STUCK = """
import pathlib, time

def stuck(tokens):
    while (mark := pathlib.Path(__file__).with_name("stuck")).exists():
        mark.with_name("waiting").touch()
        time.sleep(0.1)
    return -tokens.logprobs * tokens.advantages
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("slurm")) as cluster:
        cluster.start()
        yield cluster


@pytest.fixture
def user(cluster, tmp_path, models):
    root = tmp_path / """a b'c"d $HOME %j #"""
    root.mkdir()
    yield (user := User(cluster, Project(root, models())))
    print(*(f"{log}:\n{log.read_text()}" for log in user.logs()), sep="\n")
    cluster.run("scancel", "--user=root")
    cluster.wait_until_idle()


class User:
    def __init__(self, cluster, project):
        self.cluster, self.project = cluster, project
        self.env = {"XDG_CONFIG_HOME": str(project.root.parent / "config")}
        self.token_file = project.root.parent / "config/paceline/token"

    def paceline(self, *arguments, **env):
        command = sys.executable, "-m", "paceline", *arguments
        return self.cluster.run(*command, env=self.env | env, cwd=self.project.root)

    def submit(self, *arguments, **env):
        return self.paceline("slurm", "--submit", *arguments, **env)

    def logs(self):
        return sorted(
            [*self.project.root.glob("slurm-*"), *self.project.root.glob("run*/**/*.log")]
        )

    def output(self, job):
        path = self.project.root / f"slurm-{job}.out"
        return whole_lines(path.read_text()) if path.exists() else ""

    def wait_for(self, job, text, count=1):
        def seen():
            state = self.cluster.job(job, "State")
            found = self.output(job).count(text) >= count
            assert found or state not in ("FAILED", "COMPLETED"), f"it never said {text!r}"
            return found

        poll(seen, text)

    def finish(self, job, state="COMPLETED"):
        ends = "COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL"
        poll(lambda: self.cluster.job(job, "State") in ends, "the job's end")
        assert self.cluster.job(job, "State") == state


@pytest.mark.smoke
def test_a_run_finishes_on_three_nodes_though_a_replica_is_killed(cluster, user):
    project = user.project
    release = hold_rewards(project)
    project.set({"rollout.replicas": 2, "rollout.max_restarts": 0, "slurm.gpus_per_node": 1})
    project.set({"slurm.options": [f"--comment={AWKWARD.splitlines()[0]}"]})
    job = user.submit("config.yaml", f"data.system_prompt={AWKWARD}")
    user.wait_for(job, "has joined", 2)

    assert project.address.startswith(HOSTS["n1"] + ":")
    assert [node for node, _ in cluster.processes("rollout")] == ["n2", "n3"]
    assert cluster.job(job, "Comment") == AWKWARD.splitlines()[0]
    token = user.token_file.read_text().strip()
    assert user.token_file.stat().st_mode & 0o777 == 0o600
    assert token not in cluster.run("scontrol", "write", "batch_script", job, "-")
    for _, process in cluster.processes("-P"):
        assert token not in " ".join(process.cmdline() + process.parent().cmdline())
    assert cluster.processes("trainer")[0][1].environ()["PACELINE_TOKEN"] == token

    cluster.processes("replica-0")[0][1].kill()
    user.wait_for(job, "replica-0 failed")
    release()
    user.finish(job)

    check_history(project)
    assert (project.folder.model / "config.json").exists()
    assert yaml.safe_load(project.folder.config.read_text())["data"]["system_prompt"] == AWKWARD
    files = [path for path in project.root.rglob("*") if path.is_file()]
    assert not [path for path in files if token.encode() in path.read_bytes()]


@pytest.mark.parametrize("partition", ["main", "gentle"], ids=["at_once", "with_grace"])
def test_a_preempted_run_checkpoints_and_goes_on(cluster, user, partition):
    project = user.project
    project.set(FOREVER | {"run.checkpoint_every": 0, "slurm.partition": partition})
    job = user.submit("config.yaml")
    project.wait_for_steps(2)
    assert project.address.startswith(HOSTS["n1"] + ":")  # Though the job has no other node.
    urgent = cluster.run(
        "sbatch", "--parsable", "-purgent", "-N3", "--exclusive", "-o/dev/null", "--wrap=sleep 600"
    )
    poll(lambda: cluster.job(urgent, "State") == "RUNNING", "the urgent job")

    (checkpoint,) = project.folder.steps_saved()
    step = project.step
    assert checkpoint.name == f"step_{step}"
    project.set({"grpo.steps": step + 2})
    cluster.run("scancel", urgent)
    user.finish(job)
    assert f"Resuming from step {step}\n" in user.output(job)
    check_history(project)


def test_the_time_limit_requeues_a_run_and_scancel_does_not(cluster, user):
    project = user.project
    project.set(FOREVER | {"run.checkpoint_every": 0, "slurm.hours": 2, "slurm.grace": 1800})
    job = user.submit("config.yaml")
    project.wait_for_steps(2)
    cluster.run("scontrol", "update", f"JobId={job}", "TimeLimit=20")
    user.wait_for(job, "Requeueing")
    cluster.run("scontrol", "update", f"JobId={job}", "TimeLimit=120")
    user.wait_for(job, "Resuming from step")
    project.wait_for_steps(2)

    cluster.run("scancel", job)
    user.finish(job, "CANCELLED")
    assert project.folder.steps_saved()[-1].name == f"step_{project.step}"
    assert cluster.job(job, "RestartCnt") == "1"


def test_a_job_is_requeued_though_its_last_checkpoint_is_late(cluster, user):
    project = user.project
    (project.root / "loss.py").write_text(STUCK)
    project.set(FOREVER | {"algorithm.loss": "loss.py:stuck", "slurm.hours": 2})
    job = user.submit("config.yaml")
    project.wait_for_steps(1)
    (project.root / "stuck").touch()
    poll((project.root / "waiting").exists, "a learner that cannot checkpoint")
    minutes = int(cluster.job(job, "TimeUsed").partition(":")[0]) + 2
    cluster.run("scontrol", "update", f"JobId={job}", f"TimeLimit={minutes}")
    user.wait_for(job, "the trainer has not ended")
    poll(lambda: cluster.job(job, "RestartCnt") == "1", "the requeue")
    (project.root / "stuck").unlink()
    assert "TIME LIMIT" not in user.output(job)


def test_the_live_check_passes_on_three_nodes(user):
    layout = "rollout.replicas=2", "slurm.gpus_per_node=0"
    user.finish(job := user.submit("config.yaml", *layout, "--", "check", "--live"))
    output = user.output(job)
    for text in "trainer on n1, CPU", "replica-1 on n3, CPU", "The live check passed":
        assert text in output
    assert user.token_file.read_text().strip() not in output and " INFO " not in output
    assert not list(user.project.root.glob("run*"))


def test_the_live_check_of_split_services_fails_only_for_the_fake_gpus(user):
    project = user.project
    project.set({"trainer.backend": "megatron", "trainer.tensor_parallel": 2})
    project.set({"rollout.engine": "vllm", "rollout.tensor_parallel": 2, "rollout.nodes": 2})
    job = user.submit("config.yaml", "--", "check", "--live")
    poll(lambda: re.search("^(ok +logprobs|error)", user.output(job), re.M), "the probe", 600)
    user.finish(job, "FAILED")
    output = user.output(job)
    assert re.findall("^FAIL.*", output, re.M) == [
        "FAIL devices     ranks run on the CPU on n1, n2, n3"
    ]
    assert "replica-0 on n3, CPU: rank 1" in output and "ok   checkpoint" in output
    assert (project.root / f"run.check-{job}/run/logs/replica-0.log").exists()


def test_a_second_job_adds_replicas_and_keeps_a_deserted_run_going(cluster, user):
    project = user.project
    project.set(FOREVER | {"rollout.max_restarts": 1})
    first = user.submit("config.yaml")
    project.wait_for_steps(1)
    second = user.submit("config.yaml", "--join", "slurm.gpus_per_node=0")
    user.wait_for(first, f"replica-{second}-0 has joined")
    gpus = [
        (node, process.environ()["CUDA_VISIBLE_DEVICES"])
        for word in ("trainer", "replica-0", f"replica-{second}-0")
        for node, process in cluster.processes(word)
    ]
    assert gpus == [("n1", "0"), ("n1", "1"), ("n2", "")]

    cluster.processes("replica-0")[0][1].kill()
    user.wait_for(first, "replica-0 has joined", 2)
    cluster.processes("replica-0")[0][1].kill()
    user.wait_for(first, "No restarts are left")
    project.wait_for_steps(20)

    cluster.run("scancel", second)
    user.finish(first, "FAILED")
    assert "ExitCode=75:0" in cluster.run("scontrol", "show", "job", first)
    assert project.folder.steps_saved()[-1].name == f"step_{project.step}"


def test_a_failed_node_does_not_end_the_job(cluster, user):
    release = hold_rewards(user.project)
    job = user.submit("config.yaml", "rollout.replicas=2", "slurm.gpus_per_node=0")
    user.wait_for(job, "has joined", 2)
    with cluster.failed("n3"):
        user.wait_for(job, "replica-1 failed")
        release()
        user.finish(job)
    check_history(user.project)


def test_a_trainer_on_two_nodes_is_requeued_when_one_fails(cluster, user):
    project = user.project
    project.set(FOREVER | {"trainer.ranks": 2, "slurm.gpus_per_node": 1, "run.checkpoint_every": 2})
    job = user.submit("config.yaml")
    user.wait_for(job, "Wrote the checkpoint")
    assert [node for node, _ in cluster.processes("trainer")] == ["n1", "n2"]
    with cluster.failed("n2"):
        user.wait_for(job, "Requeueing")
        project.set({"grpo.steps": project.step + 2})
    user.finish(job)
    assert "Resuming from step" in user.output(job)
    check_history(project)


def test_two_ranks_train_and_a_replica_on_two_nodes_samples(cluster, user):
    project = user.project
    release = hold_rewards(project)
    project.set({"trainer.backend": "megatron", "trainer.tensor_parallel": 2})
    project.set({"rollout.engine": "vllm", "rollout.tensor_parallel": 2, "rollout.nodes": 2})
    job = user.submit("config.yaml", "grpo.max_lag=0", "rollout.max_restarts=0")
    user.wait_for(job, "has joined")
    nodes = [node for word in ("trainer", "rollout", "node") for node, _ in cluster.processes(word)]
    assert nodes == ["n1", "n1", "n2", "n3"]
    release()
    user.finish(job)
    check_history(project)
    assert all(row["mismatch/token_mult_prob_error"] < 1.001 for row in project.metrics())


def test_generate_and_serve(cluster, user, models):
    model, key = ("--model", str(models())), {"PACELINE_API_KEY": "key-of-the-test"}
    share = "slurm.cpus_per_node=2", "slurm.memory_gib=2"
    flags = "--prompt", AWKWARD, "--max-tokens", "3", "--output", "a b.jsonl"
    generating = user.submit(*share, "--", "generate", *model, *flags)
    serving = user.submit(*share, "--", "serve", *model, **key)
    user.finish(generating)
    assert json.loads((user.project.root / "a b.jsonl").read_text())["prompt"] == AWKWARD
    assert cluster.job(serving, "NumCPUs") == "2"

    user.wait_for(serving, "/v1")
    url = re.search(r"http://192\S+", user.output(serving))[0]
    ask = (
        "import openai, os, sys;"
        "client = openai.OpenAI(base_url=sys.argv[1], api_key=os.environ['PACELINE_API_KEY']);"
        "print(client.models.list().data[0].id)"
    )
    command = sys.executable, "-c", ask, url
    assert poll(lambda: cluster.run(*command, env=key, status=None), url) == model[1]
