"""Opens gRPC channels whose every call carries the credentials."""

from typing import Any

import grpc

from paceline.net.auth import Credentials
from paceline.net.patches import add_metadata

MAX_MESSAGE_BYTES = 128 << 20

LIMITS = [
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
]


def connect(address: str, credentials: Credentials | None = None) -> grpc.aio.Channel:
    """Opens an asyncio channel. The credentials default to the environment's."""
    return _open(grpc.aio, address, credentials or Credentials.from_environment())


def connect_blocking(address: str, credentials: Credentials | None = None) -> grpc.Channel:
    return _open(grpc, address, credentials or Credentials.from_environment())


def _open(api: Any, address: str, credentials: Credentials) -> Any:
    options: list[tuple[str, Any]] = [
        *LIMITS,
        # A new channel must not inherit the dead connection or the back-off of an earlier one.
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.max_reconnect_backoff_ms", 1000),
        ("grpc.enable_http_proxy", 0),
    ]
    if tls := credentials.tls:
        if tls.name:
            options.append(("grpc.ssl_target_name_override", tls.name))
        files = (path.read_bytes() for path in (tls.ca, tls.key, tls.certificate))
        channel = api.secure_channel(address, grpc.ssl_channel_credentials(*files), options)
    else:
        channel = api.insecure_channel(address, options)
    if credentials.token:
        add_metadata(channel, "authorization", credentials.authorization)
    return channel
