"""Seeded faults against real processes. CHAOS_FAULTS and CHAOS_SEED set how many, and which.

A fault strikes after a random delay, or at a moment that `tests.support.trapped` springs.
CHAOS_RANKS=4,2 gives the trainer four ranks and each replica two, and a fault then hits any one.
"""

import os
import random
import signal
import time
from collections import Counter

import pytest

from tests.e2e.leases import LEASE, SHORT_LEASE, wait_until_evicted
from tests.support.history import check_history, check_provenance
from tests.support.project import wait_until

FAULTS = [
    ("replica", "any moment", "KILL"),
    ("replica", "receiving", "KILL"),
    ("replica", "forming", "KILL"),
    ("replica", "any moment", "STOP"),
    ("replica", "broadcasting", "STOP"),
    ("replica", "forming", "STOP"),
    ("replica", "receiving", "FLIP"),
    ("replica", "any moment", "JOIN"),
    ("trainer", "any moment", "KILL"),
    ("trainer", "broadcasting", "KILL"),
    ("trainer", "forming", "KILL"),
    ("trainer", "checkpointing", "KILL"),
]
TRAINER_RANKS, REPLICA_RANKS = map(int, os.getenv("CHAOS_RANKS", "1,1").split(","))
if TRAINER_RANKS > 1:
    FAULTS += [("trainer", "broadcasting", "STOP")]
if REPLICA_RANKS > 1:
    FAULTS += [("replica", "gathering", "KILL"), ("replica", "gathering", "STOP")]


class Chaos:
    def __init__(self, project, rng):
        self.project, self.rng, self.replicas, self.started = project, rng, {}, 0
        self.start_trainer()

    def start_trainer(self):
        self.trainer = self.project.trainer(module="tests.support.trapped")

    def add_replica(self):
        name, self.started = f"r{self.started}", self.started + 1
        self.replicas[name] = self.project.replica("--name", name, module="tests.support.trapped")

    def settle(self):
        """Every replica that should be alive serves, and training moves."""
        while len(self.replicas) < 2:
            self.add_replica()

        def all_serve():
            for process in self.trainer, *self.replicas.values():
                assert process.poll() is None, process.output
            return {name.partition("+")[0] for name in self.project.serving()} == set(self.replicas)

        wait_until(all_serve, "every replica to serve")
        self.project.wait_for_steps(2)

    def strike(self, role, moment, act):
        """Returns whether it hit a rank other than 0."""
        time.sleep(self.rng.uniform(0, 0.5))
        if act == "JOIN":
            self.add_replica()
            return False
        name = self.rng.choice(sorted(self.replicas))
        victim = self.trainer if role == "trainer" else self.replicas[name]
        pid = self.rank_of(victim, must_broadcast=moment in ("broadcasting", "forming"))
        if moment == "forming":  # A corrupt bucket on another replica makes the group form anew.
            other = next(r for r in self.replicas.values() if r is not victim)
            self.trap({pid: f"{moment} {act}", self.rank_of(other): "receiving FLIP"})
        elif moment == "any moment":
            os.kill(pid, signal.Signals[f"SIG{act}"])
        else:
            self.trap({pid: f"{moment} {act}"})
        if act == "STOP":  # It wakes before its lease is over, or after.
            leases = self.rng.uniform(0.3, 2)
            time.sleep(leases * LEASE)
            if leases > 1 and role == "replica" and pid == victim.pid:
                wait_until_evicted(self.project, name)
            os.kill(pid, signal.SIGCONT)
        elif act == "KILL":
            victim.wait(60)
            if role == "trainer":
                self.start_trainer()
            else:
                del self.replicas[name]
        return pid != victim.pid

    def rank_of(self, service, must_broadcast=False):
        """Returns the pid of one of its ranks. Some of a trainer's may have nothing to send."""
        root = self.project.root
        pids = [int(file.name.split("-")[2]) for file in sorted(root.glob(f"rank-{service.pid}-*"))]
        pids = [pid for pid in pids if not must_broadcast or (root / f"member-{pid}").exists()]
        return self.rng.choice([service.pid, *pids])

    def trap(self, traps):
        paths = [self.project.root / f"trap-{pid}" for pid in traps]
        for path, trap in zip(paths, traps.values(), strict=True):
            path.write_text(trap)
        wait_until(lambda: not any(path.exists() for path in paths), f"the traps {traps}")

    def trim(self):
        while len(self.replicas) > 3:
            leaving = self.replicas.pop(min(self.replicas))
            leaving.terminate()
            leaving.finish()


@pytest.mark.slow
@pytest.mark.timeout(int(os.getenv("CHAOS_FAULTS", len(FAULTS))) * 60)
def test_no_fault_hangs_a_run_or_spoils_its_history(project):
    rng = random.Random(int(os.getenv("CHAOS_SEED", "0")))
    count, struck = int(os.getenv("CHAOS_FAULTS", len(FAULTS))), []
    on_followers = 0
    project.set(
        {
            "reward": "reward.py:slow",
            "scoring.workers": 1,
            "grpo": {"steps": 1_000_000, "prompts_per_step": 5, "group_size": 2, "max_lag": 2},
            "trainer.lr": 3e-4,
            "refit.bucket_mib": 1,
            **SHORT_LEASE,
            "run": {
                "dir": "run",
                "resume": True,
                "checkpoint_every": 1,
                "keep_checkpoints": 99_999,
            },
        }
    )
    project.set({"trainer.ranks": TRAINER_RANKS})
    if REPLICA_RANKS > 1:
        project.set({"rollout.engine": "megatron", "rollout.tensor_parallel": REPLICA_RANKS})
    chaos = Chaos(project, rng)
    while len(struck) < count:
        for fault in rng.sample(FAULTS, len(FAULTS))[: count - len(struck)]:
            chaos.settle()
            chaos.trim()
            print(len(struck) + 1, *fault, flush=True)
            on_followers += chaos.strike(*fault)
            struck.append(fault)
    chaos.settle()

    chaos.trainer.kill()
    chaos.trainer.wait()
    project.set({"grpo.steps": project.step + 6})  # Enough to train all that was under way.
    project.trainer().finish()
    check_history(project)
    check_provenance(project)
    print(f"\n{len(struck)} faults over {project.step} steps:", dict(Counter(struck)))
    print(f"{on_followers} of them hit a rank other than 0")
