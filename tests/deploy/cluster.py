"""A real Slurm cluster on this machine: a login host and three nodes. Needs root.

Each host has its own network, name, /dev/shm and processes, so nothing outside reaches the daemons.
As on Debian, a host knows its own name as 127.0.1.1, and its default route leads nowhere useful.
Each node declares four GPUs, which are only names: Slurm hands them out, and torch finds none.
"""

import contextlib
import os
import subprocess

import psutil

from paceline.processes import kill_tree
from tests.deploy.support import poll

HOSTS = {"login": "192.0.2.10", "n1": "192.0.2.1", "n2": "192.0.2.2", "n3": "192.0.2.3"}

SLURM_CONF = """
ClusterName=test
SlurmctldHost=login(192.0.2.10)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool-%n
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=120
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=n[1-3] CPUs=4 RealMemory=8192 Gres=gpu:4
PartitionName=main Nodes=ALL Default=YES
PartitionName=gentle Nodes=ALL GraceTime=600
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def ip(*words):
    subprocess.run(["ip", *words], check=True, timeout=30)


class Cluster(contextlib.ExitStack):
    def __init__(self, root):
        super().__init__()
        self.root, self._hosts = root, {}
        self._env = os.environ | {"SLURM_CONF": str(root / "slurm.conf")}
        del self._env["GLOO_SOCKET_IFNAME"]  # As for a user, Paceline must find the interface.

    def start(self):
        (self.root / "slurm.conf").write_text(SLURM_CONF.format(root=self.root))
        for number in range(4):
            os.mknod(self.root / f"gpu{number}", 0o20666, os.makedev(1, 3))  # Like /dev/null.
        (self.root / "gres.conf").write_text(f"Name=gpu File={self.root}/gpu[0-3]\n")
        # No cgroup is used. Named, the plugin does not look for a hierarchy.
        (self.root / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        for name in HOSTS:
            (self.root / f"spool-{name}").mkdir()
            self._connect(name)
        for name in HOSTS:
            self.boot(name)
        self.wait_until_idle()

    def _connect(self, name):
        own, login = self._network(name), self._network("login")
        ip("netns", "add", own)
        self.callback(ip, "netns", "delete", own)
        if name == "login":
            ip("-n", own, "link", "add", "name", "link", "type", "bridge")
        else:
            peer = "peer", "name", name, "netns", login
            ip("-n", own, "link", "add", "name", "link", "type", "veth", *peer)
            ip("-n", login, "link", "set", "dev", name, "master", "link", "up")
        ip("-n", own, "link", "add", "name", "decoy", "type", "veth", "peer", "name", "void")
        ip("-n", own, "address", "add", f"{HOSTS[name]}/24", "dev", "link")
        ip("-n", own, "address", "add", "198.51.100.1/24", "dev", "decoy")
        for device in "lo", "link", "decoy", "void":
            ip("-n", own, "link", "set", "dev", device, "up")
        ip("-n", own, "route", "add", "default", "dev", "decoy")

    def _network(self, name):
        return f"paceline-{os.getpid()}-{name}"

    def boot(self, name):
        hosts = self.root / f"hosts-{name}"
        known = HOSTS | {name: "127.0.1.1", "localhost": "127.0.0.1"}
        hosts.write_text("".join(f"{address} {host}\n" for host, address in known.items()))
        daemon = "slurmctld" if name == "login" else "slurmd"
        # vLLM takes ranks that see the same shared memory for one machine's.
        mounts = 'mount --bind "$0" /etc/hosts && mount -t tmpfs shm /dev/shm'
        script = f"hostname {name} && {mounts} && {daemon} -D; exit"
        alone = ["unshare", "--uts", "--pid", "--mount-proc", "--kill-child"]
        with (self.root / f"{name}.log").open("ab") as log:
            self._hosts[name] = subprocess.Popen(
                ["ip", "netns", "exec", self._network(name), *alone, "bash", "-c", script, hosts],
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.callback(self.power_off, name)

    def power_off(self, name):
        if self._hosts[name].poll() is None:
            kill_tree(self._hosts[name].pid)
            self._hosts[name].wait(30)

    @contextlib.contextmanager
    def failed(self, node):
        self.power_off(node)
        try:
            self.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")
            yield
        finally:
            self.boot(node)
            self.run("scontrol", "update", f"NodeName={node}", "State=RESUME", status=None)

    def run(self, *command, env=None, status=0, **options):
        """On the login host. Returns what it printed."""
        result = subprocess.run(
            ["ip", "netns", "exec", self._network("login"), *command],
            env=self._env | (env or {}),
            capture_output=True,
            text=True,
            timeout=120,
            **options,
        )
        assert status is None or result.returncode == status, result.stdout + result.stderr
        return result.stdout.strip()

    def job(self, job, field):
        return self.run("squeue", "-h", "--states=all", f"--jobs={job}", f"--Format={field}:500")

    def wait_until_idle(self):
        poll(lambda: self.run("sinfo", "-ho", "%T", status=None) == "idle", "idle nodes")

    def processes(self, *words):
        """Those of Paceline with these words on their command line, each with its node."""
        found = []
        for name, host in self._hosts.items():
            for process in psutil.Process(host.pid).children(True) if host.poll() is None else ():
                with contextlib.suppress(psutil.Error):
                    if {"-m", "paceline", *words} <= set(process.cmdline()):
                        found.append((name, process))
        return found
