"""What `paceline slurm` writes. sbatch.py runs such scripts under real Slurm."""

import os
import re
import subprocess

import pytest
from typer.testing import CliRunner

from paceline.cli.commands import app
from paceline.errors import PacelineError
from paceline.launch.slurm import scripts
from tests.deploy.support import AWKWARD

SERVE = "--", "serve", "--model", "m"


@pytest.fixture
def write(project, monkeypatch):
    project.set({"rollout.engine": "auto"})
    monkeypatch.chdir(project.root)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(project.root / "home"))
    monkeypatch.setenv("PACELINE_API_KEY", "key-of-the-test")
    for name in "PACELINE_TOKEN", "PACELINE_TOKEN_FILE", "PACELINE_INSECURE":
        monkeypatch.delenv(name, raising=False)

    def write(*arguments, status=0):
        result = CliRunner().invoke(app, ["slurm", *arguments], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return write


def make_live(project):
    project.folder.create()
    project.folder.address.write_text("192.0.2.1:7000\n")


def places(script):
    """Nodes and GPUs a node asked for; then the trainer's tasks a node and each one's place."""
    asked = re.findall(r"^#SBATCH --(?:nodes|gpus-per-node)=(\d+)", script, re.M)
    trainer = re.findall(r"step ([\d ]+) trainer --", script)
    return " ".join(asked), *trainer, *re.findall(r"replica \d+ ([\d ]+) &", script)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", ("1 2", "1 0 1 0 1", "0 1 1 1")),
        (
            "rollout.replicas=2 slurm.gpus_per_node=0",
            ("3", "1 0 1 0 0", "1 1 0 0", "2 1 0 0"),
        ),
        (
            "trainer.ranks=12 rollout.replicas=3 rollout.tensor_parallel=2",
            ("3 8", "6 0 2 0 6", "0 1 6 2", "1 1 6 2", "2 1 0 2"),
        ),
        (
            "trainer.ranks=2 slurm.trainer_nodes=2 rollout.tensor_parallel=2 rollout.nodes=2",
            ("4 1", "1 0 2 0 1", "2 2 0 1"),
        ),
        (
            "trainer.ranks=16 rollout.replicas=2 rollout.tensor_parallel=4 rollout.colocate=turns",
            ("2 8", "8 0 2 0 8", "0 1 0 4", "0 1 4 4"),
        ),
    ],
)
def test_the_layout(write, overrides, expected):
    assert places(write("config.yaml", *overrides.split())) == expected


@pytest.mark.parametrize(
    ("colocate", "told"), [("side_by_side", "012"), ("turns", ""), ("auto", "")]
)
def test_replicas_on_the_trainers_gpus_are_told_to_leave_room(write, colocate, told):
    layout = "trainer.ranks=3", "rollout.replicas=10", f"rollout.colocate={colocate}"
    assert re.findall(r"replica (\d) .* --shared-gpu &", write("config.yaml", *layout)) == [*told]


def test_a_task_gets_its_gpus_and_its_share_of_the_cores(write, monkeypatch):
    monkeypatch.setattr(scripts, "PACELINE", ["printenv"])
    script = write("config.yaml", "trainer.ranks=6", "rollout.replicas=2")
    task = re.search(r"^task\(\).*?^}", script, re.M | re.S)[0]

    def run(**env):
        command = ["bash", "-c", task + "; task 6 2 CUDA_VISIBLE_DEVICES OMP_NUM_THREADS"]
        env |= {"SLURM_CPUS_ON_NODE": "96"}
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)

    assert run(CUDA_VISIBLE_DEVICES="a,b,c,d,e,f,g,h").stdout.split() == ["g,h", "12"]
    assert run(CUDA_VISIBLE_DEVICES="0,1,2,3,4,5,6,7", OMP_NUM_THREADS="3").stdout == "6,7\n3\n"
    for refused in run(), run(CUDA_VISIBLE_DEVICES="0,1,2,3,4,5,6"):
        assert refused.returncode == 1 and "fewer than 8 GPUs" in refused.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trainer.ranks=3 slurm.trainer_nodes=2", "3 ranks, which 2 nodes cannot share"),
        ("rollout.tensor_parallel=2 slurm.gpus_per_node=1", "a replica needs 2 GPUs on a node"),
        ("rollout.replicas=1000000000", "at most 1024 replicas"),
        ("rollout.replicas=1024 slurm.gpus_per_node=1", "at most 1024 nodes"),
        ("slurm.partition=a\n#SBATCH", "not one line"),
        ("slurm.options=[exclusive]", "not of the form --name"),
        ("slurm.hours=0.1", "twice slurm.grace"),
        ("slurm.mounts=[/data]", "need slurm.container"),
        ("slurm.container=image run.dir=a,b", "cannot mount"),
        ("data.train=missing.jsonl", "missing.jsonl"),
        ("--join", "no live run"),
        ("grpo.steps=2 -- generate --model m", "grpo.steps=2 cannot apply"),
    ],
)
def test_what_cannot_work_is_refused_before_it_queues(write, arguments, message):
    with pytest.raises(PacelineError, match=message):
        write("config.yaml", *arguments.split(" "))


def test_the_live_check_gets_the_runs_nodes_for_a_short_time(write, project):
    layout = "config.yaml", "trainer.ranks=12", "rollout.replicas=3", "slurm.hours=48"
    script = write(*layout, "--", "check", "--live")
    assert places(script) == places(write(*layout))
    assert "--time=30\n" in script and "requeue " not in script
    assert not re.search(f"{project.folder.root}(?!.check-)", script)
    for wrong in ("--", "check"), ("--join", "--", "check", "--live"):
        assert "-- check --live" in write("config.yaml", *wrong, status=2)


def test_a_wrong_flag_of_the_launched_command_is_refused(write):
    assert "--prompts" in write("--", "generate", "--model", "m", "--prompts", "a", status=2)


def test_a_server_that_others_reach_needs_a_key(write, monkeypatch):
    assert "key-of-the-test" not in write(*SERVE)
    monkeypatch.delenv("PACELINE_API_KEY")
    assert "port=8123" in write(*SERVE, "--host", "127.0.0.1", "--port", "8123")
    with pytest.raises(PacelineError, match="PACELINE_API_KEY"):
        write(*SERVE)


def test_replicas_that_join_must_have_the_runs_shape(write, project):
    make_live(project)
    project.folder.config.write_text(project.path.read_text())
    assert places(write("config.yaml", "--join")) == ("1 1", "0 1 0 1")
    with pytest.raises(PacelineError, match="1 ranks on 1 nodes, not 2"):
        write("config.yaml", "--join", "rollout.tensor_parallel=2")


def test_a_token_is_made_once_and_only_if_none_is_given(write, project, monkeypatch):
    file = project.root / "home/paceline/token"
    with monkeypatch.context() as patch:
        patch.setenv("PACELINE_TOKEN", "token-of-the-test")
        assert "token-of-the-test" not in write("config.yaml")
    assert not file.exists()
    script, token = write("config.yaml"), file.read_text().strip()
    assert len(token) > 40 and token not in script and str(file) in script
    assert write("config.yaml") == script and file.read_text().strip() == token


@pytest.mark.parametrize("text", [AWKWARD, "a b 'c' $(d) \\", "~/x", os.fsdecode(b"\xff")])
def test_an_override_stays_text(write, text):
    override = f"run.dir={text}"
    (line,) = re.findall(r"^arguments=.*", write("config.yaml", override), re.M)
    printed = subprocess.check_output(["bash", "-c", line + '; printf %s "${arguments[1]}"'])
    assert os.fsdecode(printed) == override


def test_submitting_without_slurm_says_so(write, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(PacelineError, match="cannot run sbatch"):
        write("config.yaml", "--submit")


@pytest.mark.parametrize(
    ("first", "second", "reported"),
    [
        ("signalled", "signalled", 143),
        ("exit 137", "signalled", 137),
        ("exit 75", "signalled", 75),
        ("signalled", "exit 1", 199),
        ("exit 0", "exit 0", 0),
    ],
)
def test_a_step_counts_as_stopped_by_slurm_only_if_no_task_failed(write, first, second, reported):
    task = re.search(r"^task\(\) \{.*?^\}", write("config.yaml"), re.M | re.S)[0]
    task = re.sub(r'^.* -m paceline "\$@"', 'bash -c "$1"', task, flags=re.M)

    def status(rank, ending):
        ending = ending.replace("signalled", "kill -TERM $PPID; exit 1")
        command = ["bash", "-c", f'{task}; task 0 0 "$1"', "task", ending]
        env = os.environ | {"SLURM_PROCID": str(rank)}
        return subprocess.run(command, env=env, timeout=60).returncode

    assert max(status(0, first), status(1, second)) == reported


@pytest.mark.slow
def test_shellcheck_finds_nothing(write, project):
    make_live(project)
    image = "slurm.container=my image.sqsh", "slurm.mounts=[/data]"
    kinds = [
        ["config.yaml", f"data.system_prompt={AWKWARD}", "data.template=it's {{prompt}} $x \\"],
        ["config.yaml", "trainer.ranks=16", "rollout.tensor_parallel=2", "rollout.nodes=2", *image],
        ["config.yaml", "trainer.listen=[::]:7000", "trainer.advertise=fd00::1"],
        ["config.yaml", "--join", "slurm.container_runtime=apptainer", *image],
        ["--", "generate", "--model", "m", "--prompt", AWKWARD],
        SERVE,
        ["config.yaml", "trainer.ranks=16", *image, "--", "check", "--live"],
    ]
    for number, arguments in enumerate(kinds):
        (project.root / f"{number}.sh").write_text(write(*arguments))
    subprocess.run(["shellcheck", *project.root.glob("*.sh")], check=True, timeout=120)
