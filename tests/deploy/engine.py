"""A Docker engine of the test's own, with its own socket, data and network. Needs root."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.conftest import ROOT
from tests.deploy.support import poll


class Engine(contextlib.ExitStack):
    def start(self):
        # Not pytest's folder: it would keep the images, and a socket's path must be short.
        self.root = root = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="docker-")))
        own = {"DOCKER_HOST": f"unix://{root}/socket", "DOCKER_CONFIG": str(root / "client")}
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("DOCKER_")} | own
        (plugins := root / "client/cli-plugins").mkdir(parents=True)
        (plugins / "docker-compose").symlink_to(shutil.which("docker-compose"))
        (root / "daemon.json").write_text("{}")
        flags = {
            "host": own["DOCKER_HOST"],
            "config-file": root / "daemon.json",
            "data-root": root / "data",
            "exec-root": root / "exec",
            "pidfile": root / "pid",
            "containerd-namespace": root.name.replace("_", "0"),
            "iptables": "false",
            "ip-masq": "false",
        }
        # Ports are published on loopback, which is down in a new network.
        script = 'ip link set lo up && exec dockerd "$@"'
        command = ["unshare", "--net", "--mount", "sh", "-c", script, "sh"]
        with (root / "log").open("wb") as log:
            daemon = subprocess.Popen(
                command + [f"--{flag}={value}" for flag, value in flags.items()],
                stdout=log,
                stderr=log,
            )
        self.callback(daemon.wait, 120)
        self.callback(daemon.terminate)

        def answers():
            assert daemon.poll() is None, (root / "log").read_text()
            return self.run("info", "--format={{.ServerVersion}}", status=None)

        poll(answers, "the Docker engine")

    def run(self, *arguments, env=None, status=0, seconds=300, **options):
        result = subprocess.run(
            ["docker", *map(str, arguments)],
            env=self.env | (env or {}),
            capture_output=True,
            text=True,
            timeout=seconds,
            **options,
        )
        assert status is None or result.returncode == status, result.stdout + result.stderr
        return result.stdout.strip()

    def import_base(self, name):
        """Debian with Python. The engine reaches no network, so it holds the wheels too."""
        files = self.root / "base"
        packages = "--variant=minbase", "--include=python3,python3-venv"
        subprocess.run(["debootstrap", *packages, "bookworm", files], check=True, timeout=900)
        download = "download", "--quiet", "--python-version=3.11", "--only-binary=:all:"
        wanted = f"--dest={files}/wheels", ROOT, "hatchling", "uv"
        subprocess.run([sys.executable, "-m", "pip", *download, *wanted], check=True, timeout=1800)
        offline = "PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels UV_OFFLINE=1 UV_FIND_LINKS=/wheels"
        path = "PATH=/usr/sbin:/usr/bin:/sbin:/bin"
        with subprocess.Popen(["tar", "-C", files, "-c", "."], stdout=subprocess.PIPE) as tar:
            change = f"--change=ENV {offline} {path}"
            self.run("import", change, "-", name, stdin=tar.stdout, seconds=900)
        shutil.rmtree(files)
