"""What every registered transport must agree with. test_transports.py sends bytes over each."""

from types import SimpleNamespace
from typing import get_args, get_type_hints

import pytest
import torch

from paceline.cli.services import rollout
from paceline.config.refit import RefitConfig, Transport
from paceline.v1 import refit_pb2
from refit.plan import Plan
from refit.sender import Sender
from refit.transports.registry import TRANSPORTS


def test_the_registry_and_the_flag_have_the_configs_transports():
    assert get_type_hints(rollout)["transport"] == Transport | None
    assert {"auto", *TRANSPORTS} == set(get_args(Transport))


def test_every_route_of_the_proto_has_one_receiving_half():
    routes = [field.name for field in refit_pb2.Start.DESCRIPTOR.oneofs_by_name["route"].fields]
    halves = {(transport.route, transport.receiver) for transport in TRANSPORTS.values()}
    assert sorted(route for route, _ in halves) == sorted(routes)


@pytest.mark.parametrize(
    ("device", "setting", "replica_gpu", "chosen"),
    [
        ("cpu", "auto", "", "gloo"),
        ("cpu", "auto", "other", "gloo"),
        ("cuda", "auto", "own", "ipc"),
        ("cuda", "auto", "other", "nccl"),
        ("cuda", "auto", "", "grpc"),
        ("cuda", "gloo", "other", "gloo"),
    ],
)
def test_auto_takes_the_fastest_transport_that_reaches(device, setting, replica_gpu, chosen):
    plan = Plan.of([("weight", torch.zeros(1))], 1024)
    store = SimpleNamespace(gpu="own" if device == "cuda" else "", parts=plan.parts(1))
    sender = Sender("run", plan, torch.device(device), RefitConfig(transport=setting), store)
    assert sender.choose_transport("auto", replica_gpu) == chosen
