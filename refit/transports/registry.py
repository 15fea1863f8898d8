"""Names the transports as the config does. "auto" takes the first that reaches a replica."""

from functools import partial

from refit.transports.base import Transport
from refit.transports.collective import CollectiveReceiver, CollectiveSender
from refit.transports.ipc import IpcReceiver, IpcSender
from refit.transports.stream import StreamReceiver, StreamSender

TRANSPORTS = {
    "ipc": Transport("ipc", IpcSender, IpcReceiver),
    "nccl": Transport("collective", partial(CollectiveSender, backend="nccl"), CollectiveReceiver),
    "gloo": Transport("collective", partial(CollectiveSender, backend="gloo"), CollectiveReceiver),
    "grpc": Transport("stream", StreamSender, StreamReceiver),
}
