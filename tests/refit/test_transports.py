"""The contract of every transport, between two real processes."""

import re

import pytest
import torch

from paceline.distributed.nccl import prepare_nccl
from tests.support.models import DEVICE
from tests.support.receivers import CPU, Rig, assert_identical, nudged

gpu = pytest.mark.gpu
WIRE_ROUTES = {"grpc": "stream", "gloo": "collective", "nccl": "collective", "ipc": "ipc"}


@pytest.mark.parametrize("stage", ["always", "never"])
@pytest.mark.parametrize(
    ("route", "home"),
    [
        ("grpc", DEVICE),
        ("gloo", DEVICE),
        pytest.param("nccl", DEVICE, marks=gpu),
        pytest.param("nccl", CPU, marks=gpu),
        pytest.param("ipc", DEVICE, marks=gpu),
    ],
    ids=["grpc", "gloo", "nccl", "nccl from pinned memory", "ipc"],
)
async def test_every_tensor_arrives_bit_for_bit(project, tmp_path, route, home, stage):
    """The receiver is set to 256 MiB buckets, and the sender's plan to 1,024 bytes."""
    receiver = project.start(".", stage, module="tests.support.receivers")
    receiver.wait_for("address")
    prepare_nccl(on_loopback=True)
    rig = Rig(DEVICE, home, transport=route)
    rig.connect("only", re.search(r"address (\S+)", receiver.output)[1], route)
    try:
        for version in range(5):
            report = await rig.refit(nudged(rig.weights, version) if version > 2 else None)
            found, used = torch.load(tmp_path / f"{version}.pt")
            assert_identical(found, rig.weights)
            # A joiner has no group yet.
            assert used == (WIRE_ROUTES[route] if version or route == "ipc" else "stream")
    finally:
        await rig.close()
    has_deltas = stage == "always" and route != "ipc" and home == DEVICE
    assert report.bytes < rig.plan.size / 30 if has_deltas else report.bytes == rig.plan.size
