"""What the live check says of made-up machines, figures and logs."""

import math

import pytest

from paceline.client import Device, Replica, Status
from paceline.config import load_config
from paceline.errors import PacelineError
from paceline.live_check import causes, verdicts
from paceline.live_check.report import Line, Report

NCCL = "node2:71:93 [0] NCCL INFO "
REFITS = [
    {"time/refit": seconds, "refit/bytes": 2e9, "time/refit_pause": 0.01} for seconds in (3, 0.1)
]


def status(trainer, *replicas):
    """Each process is a list of `host:uuid`."""

    def devices(names):
        pairs = (name.split(":") for name in names)
        return tuple(Device(host, uuid and "H100", uuid) for host, uuid in pairs)

    fleet = [
        Replica(f"r{n}", "", 0, 0, 8, "nccl", False, devices(r)) for n, r in enumerate(replicas)
    ]
    return Status("paused", 0, 9, "", "", {}, 0, tuple(fleet), devices(trainer))


def test_each_rank_is_listed_and_one_without_a_gpu_fails(project):
    def judged(*processes):
        return list(verdicts.devices(status(*processes), project.config(), wants_gpus=True))

    (fine,) = judged(["a:1", "a:2", "b:3"], ["b:4"])
    assert (fine.verdict, fine.text) == ("ok", "4 ranks, on 4 GPUs of 2 machines")
    assert fine.details.splitlines() == [
        "trainer on a, H100: rank 0 (1), 1 (2)",
        "trainer on b, H100: rank 2 (3)",
        "r0 on b, H100: rank 0 (4)",
    ]
    assert [line.verdict for line in judged(["a:1", "a:2"], ["a:2"])] == ["ok", "warn"]
    (blind,) = judged(["a:1"], ["b:"])
    assert (blind.verdict, blind.text) == ("FAIL", "ranks run on the CPU on b")


@pytest.mark.parametrize(
    ("log", "verdict", "link"),
    [
        ("Channel 00/0 : 1[0] -> 0[3] via P2P/CUMEM/read", "ok", "P2P/CUMEM (NVLink or PCIe)"),
        ("Channel 01/0 : 0[0] -> 1[0] [receive] via NET/IB/4/GDRDMA", "ok", "NET/IB (the fast"),
        ("Channel 00/0 : 0[0] -> 1[0] [receive] via NET/Socket/0", "warn", "NET/Socket (TCP)"),
        ("Channel 00 : 1[1] -> 0[0] via SHM/direct/direct", "warn", "SHM/direct (host memory)"),
        ("NET/IB : No device found.", "ok", "nccl, on a link that no log names:"),
    ],
)
def test_the_link_is_the_one_that_nccl_names(log, verdict, link):
    line = verdicts.refit(status([], ["a:1"]), REFITS, [NCCL + log], scale=30)
    assert line.verdict == verdict and link in line.text and " 20 GB/s" in line.text
    assert "takes 3.0 s" in line.details


@pytest.mark.parametrize(
    ("before", "after", "kl", "verdict", "cause"),
    [
        (1.03, 1.04, 0.2, "ok", ""),
        (1.5, 1.5, 0.2, "FAIL", "compute different probabilities"),
        (1.03, 1.5, 0.2, "FAIL", "a refit does not reach"),
        (1.03, math.nan, 0.2, "FAIL", "a refit does not reach"),
        (1.03, 1.03, 0.001, "warn", "would pass too"),
    ],
)
def test_the_probe_tells_a_wrong_engine_from_a_wrong_refit(before, after, kl, verdict, cause):
    later = [{verdicts.ERROR: error, "kl": kl} for error in (1.0, after)]
    line = verdicts.logprobs({verdicts.ERROR: before}, later, 1.1)
    assert line.verdict == verdict and cause in line.cause


def test_a_checkpoint_is_held_against_the_grace():
    assert verdicts.checkpoint(5 << 30, 4, scale=70, grace=300).verdict == "ok"
    slow = verdicts.checkpoint(5 << 30, 5, scale=70, grace=300)
    assert slow.verdict == "warn" and "375.8 GB take 350.0 s" in slow.details


def test_the_cause_is_found_behind_the_errors_that_it_led_to(tmp_path):
    for number in range(20):
        (tmp_path / f"replica-{number}.log").write_text("error: no trainer answered at a:1\n")
    (tmp_path / "trainer.log").write_text(NCCL + "socketPollConnect: retrying after an error\n")
    assert "firewall" in causes.failure("start", "it ended", tmp_path, "unknown").cause
    cause = "n:1:2 [0] NCCL WARN Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory"
    (tmp_path / "replica-7.log").write_text("\n".join([cause, *(f"Error {n}" for n in range(50))]))
    line = causes.failure("start", "it ended", tmp_path, "unknown")
    assert "ulimit -Hl" in line.cause and line.details.startswith(f"replica-7.log: {cause}\n")
    assert line.details.count("\n") < 15
    assert causes.failure("start", "it ended", tmp_path / "none", "unknown").cause == "unknown"


def test_the_report_holds_no_secret(project, monkeypatch, capsys):
    (project.root / "token").write_text("secret-0\n")
    monkeypatch.setenv("PACELINE_TOKEN_FILE", str(project.root / "token"))
    monkeypatch.delenv("PACELINE_TOKEN", raising=False)
    for number, name in enumerate(["HF_TOKEN", "VLLM_API_KEY", "AWS_SECRET_ACCESS_KEY"], 1):
        monkeypatch.setenv(name, f"secret-{number}")
    monkeypatch.setenv("NCCL_IB_HCA", "mlx5")
    report = Report()
    own = ["rollout.engine=vllm", "rollout.engine_args={hf_token: secret-4}"]
    report.begin(load_config(project.path, own))
    quoted = "secret-0 secret-1 secret-3 https://me:secret-5@hub/x Bearer secret-6"
    report.add(Line("FAIL", "start", quoted, quoted, quoted))
    with pytest.raises(PacelineError, match="the live check failed: start"):
        report.end(project.root)
    shown = capsys.readouterr().out
    assert "secret-" not in shown and "NCCL_IB_HCA=mlx5" in shown
