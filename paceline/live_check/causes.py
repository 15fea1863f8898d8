"""Finds the likely cause of a failure in a run's logs."""

import re
from pathlib import Path

from paceline.live_check.report import Line

_CAUSES = {
    r"Duplicate GPU detected": "two processes were given one GPU. See CUDA_VISIBLE_DEVICES",
    r"busy or unavailable": "a GPU is in exclusive mode, and a second process needs it",
    r"out of memory": "a GPU's memory is taken by another process. See nvidia-smi",
    r"driver.*(too old|insufficient)|no kernel image|unsupported toolchain":
        "the driver or the GPU does not suit this torch's CUDA. See docs/install.md",
    r"ibv_(reg_mr|create_(cq|qp))": "InfiniBand cannot lock memory. Have `ulimit -Hl` raised",
    r"ibv_modify_qp|completion.* with (error|status)":
        "InfiniBand or RoCE does not connect the nodes. Set NCCL_IB_HCA or NCCL_IB_GID_INDEX",
    r"shared memory segment|Bus error|SIGBUS": "/dev/shm is too small. In Docker, set --shm-size",
    r"nvls\.cc": "NVLink SHARP fails here. Set NCCL_NVLS_ENABLE=0",
    r"socket(Poll|Start)Connect|no socket interface|connectFullMesh|Unable to find address":
        "ranks dial an interface that does not connect them. Set NCCL_SOCKET_IFNAME and "
        "GLOO_SOCKET_IFNAME",
    r"No space left|quota exceeded": "the disk of run.dir, or of the temporary folder, is full",
    r"must share run\.dir": "run.dir is on a disk that not every node sees",
    r"Too many open files": "the limit on open files is too low. Have `ulimit -Hn` raised",
    r"cannot listen on|Address already in use": "the port is taken, perhaps by a live run",
    r"UNAUTHENTICATED|cannot trust the trainer": "the nodes' credentials differ",
    r"is not installed|No module named": "a package is missing on that node",
    r"Failed to find C compiler|Python\.h|Could not find nvcc":
        "kernels are compiled at the first start, and that node lacks the compiler or its headers",
    r"SIGKILL|oom.kill": "the kernel killed it, for want of host memory",
    r"no trainer answered|no rendezvous at|did not come":
        "a firewall or a wrong interface parts the nodes. Set trainer.advertise",
}  # fmt: skip
"""Each pattern of a log, with what it means. Causes come before the errors that they lead to."""

_TROUBLE = re.compile(r"^(?!.* INFO ).*(?:error|Error|ERROR|WARN).*", re.MULTILINE)
_LOGS_SHOWN, _LINES_SHOWN = 3, 4


def read_log(path: Path) -> str:
    return path.read_text("utf-8", "replace") if path.exists() else ""


def failure(topic: str, text: str, logs: Path, default: str) -> Line:
    """Returns a failure with the last errors of a few logs. `default` is for an unknown cause."""
    trouble = {}
    for path in sorted(logs.glob("*.log"), key=lambda path: path.name.startswith("replica")):
        if lines := _TROUBLE.findall(read_log(path)):
            trouble[path.name] = lines
    everything = "\n".join([text, *(line for lines in trouble.values() for line in lines)])
    sign = next((pattern for pattern in _CAUSES if re.search(pattern, everything)), "")
    details = []
    for name, lines in sorted(trouble.items(), key=lambda log: not re.search(sign, str(log[1]))):
        telling = [line for line in lines if sign and re.search(sign, line)][:1]
        details.append([f"{name}: {one}" for one in dict.fromkeys(telling + lines[-_LINES_SHOWN:])])
    shown = "\n".join(line for lines in details[:_LOGS_SHOWN] for line in lines)
    return Line("FAIL", topic, text, _CAUSES.get(sign, default), shown)
