"""Judges what the live check has measured. Nothing here does I/O."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from paceline.client import Device, Status
from paceline.config import Config
from paceline.live_check.report import Line

Row = Mapping[str, float]

ERROR = "mismatch/token_mult_prob_error"
MOVED = 0.05
"""Weights this KL apart differ by about 1.3 in that metric, far more than rounding explains."""
_LINKS = {
    "P2P": "NVLink or PCIe",
    "SHM": "host memory",
    "NET/Socket": "TCP",
    "NET": "the fast network",
}


def devices(status: Status, config: Config, wants_gpus: bool) -> Iterator[Line]:
    processes = {"trainer": status.devices} | {r.name: r.devices for r in status.replicas}
    everyone = [device for own in processes.values() for device in own]
    rows = "\n".join(row for name, own in processes.items() for row in _rows(name, own))
    uses = Counter(device.uuid for device in everyone if device.uuid)
    hosts = len({device.host for device in everyone})
    text = f"{len(everyone)} ranks, on {len(uses)} GPUs of {hosts} machine{'s' * (hosts > 1)}"
    if wants_gpus and (blind := sorted({d.host for d in everyone if not d.uuid})):
        cause = "torch is not built for CUDA, or the driver there is too old or broken"
        yield Line("FAIL", "devices", f"ranks run on the CPU on {', '.join(blind)}", cause, rows)
        return
    yield Line("ok", "devices", text, details=rows)
    if config.rollout.colocate == "auto" and (shared := sum(n > 1 for n in uses.values())):
        text = f"{shared} of the GPUs hold several ranks, so a KV cache there gets a tenth of one"
        yield Line("warn", "devices", text, "there are fewer GPUs than ranks")


def _rows(process: str, own: Sequence[Device]) -> Iterator[str]:
    for (host, gpu), group in itertools.groupby(enumerate(own), lambda r: (r[1].host, r[1].gpu)):
        ranks = ", ".join(f"{rank} ({d.uuid[:8]})" if gpu else str(rank) for rank, d in group)
        yield f"{process} on {host}, {gpu or 'CPU'}: rank {ranks}"


def refit(status: Status, rows: Sequence[Row], logs: Sequence[str], scale: float) -> Line:
    """`logs` are the replicas' since they joined. The real model is `scale` times as large."""
    best = min(rows, key=lambda row: row["time/refit"])  # The first also forms the group.
    count, seconds = int(best["refit/bytes"]), best["time/refit"]
    links = {link for log in logs for link in re.findall(r"Channel .* via (\w+/\w+)", log)}
    named = [f"{link} ({_LINKS.get(link) or _LINKS.get(link[:3])})" for link in sorted(links)]
    transports = sorted({replica.transport for replica in status.replicas})
    way = ", ".join(
        transports + (named or ["on a link that no log names"] * ("nccl" in transports))
    )
    text = (
        f"{way}: {count / 1e6:,.1f} MB in {seconds:.3g} s, {count / seconds / 1e9:.2g} GB/s, "
        f"and decoding paused for {best['time/refit_pause']:.2g} s"
    )
    details = f"At that rate, a refit of the real model takes {seconds * scale:,.1f} s"
    if "NET/Socket" in links:
        cause = (
            "NCCL found no InfiniBand, RoCE or EFA: see NCCL_IB_HCA and its network plug-in. "
            "A replica on a shared GPU uses TCP in any case"
        )
        return Line("warn", "refit", text, cause, details)
    if "SHM" in {link[:3] for link in links}:
        cause = "the GPUs cannot reach each other directly. See nvidia-smi topo -m"
        return Line("warn", "refit", text, cause, details)
    return Line("ok", "refit", text, details=details)


def logprobs(first: Row, later: Sequence[Row], limit: float) -> Line:
    """Compares the sampler's logprobs with the learner's, at version 0 and after refits."""
    before, after = error([first]), error(later)
    moved = max(row.get("kl", 0) for row in later)
    text = f"token_mult_prob_error is {before:.4f} before a refit, and {after:.4f} after"
    details = f"The limit is {limit}. Between them, the weights moved by a KL of {moved:.2g}"
    if before > limit:
        cause = (
            "the engine and the learner compute different probabilities. To tell which is wrong, "
            "try rollout.engine=transformers, trainer.backend=transformers or model.dtype=float32"
        )
        return Line("FAIL", "logprobs", text, cause, details)
    if after > limit:
        cause = "a refit does not reach all of an engine's weights. Try another rollout.engine"
        return Line("FAIL", "logprobs", text, cause, details)
    if not moved >= MOVED:
        cause = "steps hardly change the weights, so a refit that did nothing would pass too"
        return Line("warn", "logprobs", text, cause, details)
    return Line("ok", "logprobs", text, details=details)


def error(rows: Sequence[Row]) -> float:
    """Returns the largest mismatch, which is infinite if a step has none that is finite."""
    errors = [row.get(ERROR, math.nan) for row in rows]
    return max(math.inf if math.isnan(one) else one for one in errors)


def checkpoint(count: int, seconds: float, scale: float, grace: int) -> Line:
    text = f"{count / 1e6:,.1f} MB in {seconds:.3g} s, {count / seconds / 1e9:.2g} GB/s"
    needed = seconds * scale
    details = (
        f"At that rate, the real model's {count * scale / 1e9:,.1f} GB take {needed:,.1f} s. "
        f"slurm.grace is {grace} s"
    )
    if needed > grace:
        cause = "the disk of run.dir is too slow for a job's last checkpoint. Raise slurm.grace"
        return Line("warn", "checkpoint", text, cause, details)
    return Line("ok", "checkpoint", text, details=details)
