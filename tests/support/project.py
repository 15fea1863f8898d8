"""A user's folder, and real `paceline` processes started from it."""

import contextlib
import json
import pickle
import subprocess
import sys
import time

import grpc
import yaml

from paceline.config import load_config
from paceline.processes import kill_tree, tied_to_this_process
from paceline.run_folder import RunFolder
from paceline.v1 import trainer_pb2, trainer_pb2_grpc
from tests.support.models import DEVICE
from tests.support.warm import Warm

REWARD = """
import glob, time

def parity(completion_ids, **columns):
    return [0.35 + ids[0] % 2 for ids in completion_ids]

def slow(completion_ids, trainer_state, **columns):
    time.sleep(0.2)
    while any(trainer_state.global_step >= int(hold[5:]) for hold in glob.glob("hold-*")):
        time.sleep(0.02)
    return parity(completion_ids)
"""


def wait_until(condition, what, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return result


def whole_lines(text):
    return text[: text.rfind("\n") + 1]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


class Process:
    """Has the methods of `subprocess.Popen` too."""

    def __init__(self, command, log, cwd, env=None, cold=False):
        self.log = log
        # CUDA does not survive a fork.
        start = subprocess.Popen if cold or DEVICE.type == "cuda" else Warm
        with log.open("wb") as file:
            self._own = start(
                command, stdout=file, stderr=file, cwd=cwd, **tied_to_this_process(env)
            )

    def __getattr__(self, name):
        return getattr(self._own, name)

    @property
    def output(self):
        """Leaves out a line that is still being written: `print` writes each argument alone."""
        has_ended, text = self.poll() is not None, self.log.read_text(errors="replace")
        return text if has_ended else whole_lines(text)

    def finish(self, status=0, seconds=300):
        assert self.wait(seconds) == status, self.output
        return self.output

    def wait_for(self, text, count=1):
        def seen():
            has_ended = self.poll() is not None
            found = self.output.count(text) >= count
            assert found or not has_ended, f"it ended without saying {text!r}:\n{self.output}"
            return found

        wait_until(seen, text)


class Project:
    def __init__(self, root, model):
        self.root, self.folder = root, RunFolder(root / "run")
        self.path, self.processes = root / "config.yaml", []
        self.settings = {
            "model": {"name": str(model)},
            "data": {"train": "train.jsonl"},
            "reward": "reward.py:parity",
            "grpo": {"steps": 4, "prompts_per_step": 2, "group_size": 4},
            "sampling": {"max_new_tokens": 10, "temperature": 0.7},
            "trainer": {"backend": "transformers", "lr": 1e-3},
            "rollout": {"engine": "transformers"},
            "run": {"dir": "run"},
        }
        self.path.write_text(yaml.safe_dump(self.settings))
        (root / "reward.py").write_text(REWARD)
        rows = [{"prompt": f"{n}+{n * n}", "answer": n + n * n} for n in range(12)]
        write_rows(root / "train.jsonl", rows)

    def set(self, settings):
        """Changes the config file, by dotted key."""
        for key, value in settings.items():
            section, _, name = key.rpartition(".")
            (self.settings.setdefault(section, {}) if section else self.settings)[name] = value
        self.path.write_text(yaml.safe_dump(self.settings))

    def config(self):
        return load_config(self.path)

    def start(self, *arguments, module="paceline", prefix=(), env=None, cold=False):
        log = self.root / f"{len(self.processes)}-{arguments[0]}.out"
        command = [*prefix, sys.executable, "-m", module, *map(str, arguments)]
        self.processes.append(Process(command, log, self.root, env, cold or bool(prefix)))
        return self.processes[-1]

    def __getstate__(self):
        return vars(self) | {"processes": []}

    def call(self, function, *arguments, beside=list, **options):
        """Its result, from a process of its own: only one set of ranks can live in a process.

        `beside` starts other processes meanwhile, none of which may end first.
        """
        path = self.root / f"call-{len(self.processes)}.pickle"
        path.write_bytes(pickle.dumps((function, arguments)))
        all_of_them = [self.start(path.name, module="tests.support.call", **options), *beside()]
        ended = wait_until(lambda: [p for p in all_of_them if p.poll() is not None], "it", 300)
        assert ended[0] is all_of_them[0], ended[0].output
        ended[0].finish()
        return pickle.loads(path.read_bytes())

    def train(self, *overrides, **options):
        return self.start("train", self.path, *overrides, **options)

    def trainer(self, *overrides, **options):
        return self.start("trainer", self.path, *overrides, **options)

    def replica(self, *flags, **options):
        return self.start("rollout", "--trainer", self.address, *flags, **options)

    @property
    def address(self):
        path = self.folder.address
        return wait_until(lambda: path.exists() and path.read_text().strip(), "an address")

    def status(self):
        """None while no trainer answers."""
        with grpc.insecure_channel(self.address) as channel, contextlib.suppress(grpc.RpcError):
            stub = trainer_pb2_grpc.TrainerServiceStub(channel)
            return stub.GetStatus(trainer_pb2.GetStatusRequest(), timeout=2)

    def serving(self):
        status = self.status()
        return {r.name for r in status.replicas if r.HasField("version")} if status else set()

    def metrics(self):
        return self.folder.read_metrics()

    def rollouts(self):
        return [json.loads(line) for line in self.folder.rollouts.read_text().splitlines()]

    @property
    def step(self):
        rows = self.metrics()
        return rows[-1]["step"] if rows else 0

    def wait_for_steps(self, more):
        target = self.step + more
        wait_until(lambda: self.step >= target, f"step {target}")

    @contextlib.contextmanager
    def held_at(self, step):
        """Keeps a run with the `slow` reward from getting past `step`, plus its lag."""
        (hold := self.root / f"hold-{step}").touch()
        yield
        hold.unlink()

    def close(self):
        for process in self.processes:
            if process.poll() is None:
                kill_tree(process.pid)
                process.wait()
