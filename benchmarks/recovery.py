"""Kills one of two vLLM replicas in the middle of a broadcast, and lets a third join.

Reports how long after the kill the survivor serves the new version, and training goes on.
"""

import signal
import subprocess
import time

import grpc

from benchmarks import harness, workload
from paceline.launch.child import Tail
from paceline.processes import kill_tree, tied_to_this_process
from paceline.v1 import trainer_pb2, trainer_pb2_grpc

SETTINGS = [
    "grpo.steps=100000",
    "grpo.max_lag=1",
    f"grpo.prompts_per_step={min(4, workload.PROMPTS)}",
    f"sampling.max_new_tokens={min(64, workload.MAX_NEW_TOKENS)}",
    "trainer.micro_batch_tokens=2048",
    "rollout.kv_cache_gib=1",
    "rollout.max_running=64",
    "refit.delta=never",  # A whole version, so that there is a middle to hit.
]


class Run:
    def __init__(self, config):
        self.folder, self.processes = harness.fresh_folder(config, "recovery"), {}
        self.folder.create()
        self.start("trainer", "trainer", config, f"run.dir={self.folder.root}", *SETTINGS)
        self.wait(self.folder.address.exists)
        self.address = self.folder.address.read_text().strip()
        self.stub = trainer_pb2_grpc.TrainerServiceStub(grpc.insecure_channel(self.address))

    def start(self, name, *arguments):
        with self.folder.log(name).open("ab") as log:
            options = {"stdout": log, "stderr": log, **tied_to_this_process()}
            self.processes[name] = subprocess.Popen([*harness.PACELINE, *arguments], **options)

    def add_replica(self, name):
        self.start(name, "rollout", "--trainer", self.address, "--name", name)

    def status(self):
        return self.stub.GetStatus(trainer_pb2.GetStatusRequest(), timeout=30)

    def version_of(self, name):
        return next((r.version for r in self.status().replicas if r.name == name), 0)

    def wait(self, condition, seconds=300):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, f"timed out: see {self.folder.root}"
            assert all(p.poll() is None for p in self.processes.values()), f"see {self.folder.root}"
            time.sleep(0.005)

    def wait_for_broadcast(self, name):
        log = Tail(self.folder.log(name))
        self.wait(lambda: "by collective" in log.read())


def measure(run):
    for name in "survivor", "victim":
        run.add_replica(name)
    run.wait(lambda: run.version_of("survivor") and run.version_of("victim"))
    for _ in range(3):  # By then the group has formed with both.
        run.wait_for_broadcast("victim")
    time.sleep(0.1 if workload.ON_GPU else 0)
    trainer_log, victim = Tail(run.folder.log("trainer")), run.processes.pop("victim")
    victim.send_signal(signal.SIGKILL)
    killed, version = time.monotonic(), run.status().version
    run.add_replica("joiner")

    run.wait(lambda: run.version_of("survivor") >= version)
    print(f"the survivor serves version {version} {time.monotonic() - killed:.1f} s after the kill")
    # With max_lag 1, that step can train only on tokens of the interrupted version or later.
    run.wait(lambda: run.status().version >= version + 2)
    print(f"step {version + 2} is done {time.monotonic() - killed:.1f} s after the kill")
    run.wait_for_broadcast("joiner")
    version = run.status().version
    run.wait(lambda: run.version_of("joiner") >= version + 2)
    print(f"the joiner is in the group {time.monotonic() - killed:.0f} s after it was started")
    events = [line for line in trainer_log.read().splitlines() if " Step " not in line]
    print(*events, sep="\n")
    assert any("broadcast was aborted" in line for line in events), "the kill missed the broadcast"
    errors = [row["mismatch/token_mult_prob_error"] for row in run.folder.read_metrics()]
    print(f"largest token_mult_prob_error {max(errors):.4f}, on {harness.hardware()}")


def main():
    run = Run(workload.prepare(workload.arguments(__doc__).parse_args()))
    try:
        measure(run)
    finally:
        for process in run.processes.values():
            kill_tree(process.pid)


if __name__ == "__main__":
    main()
