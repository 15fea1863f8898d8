"""Channels whose every call carries the credentials."""

import functools
from typing import Any

import grpc

from paceline.net.auth import Credentials

MAX_MESSAGE_BYTES = 128 << 20

LIMITS = [
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
]
_KINDS_OF_CALL = "unary_unary", "unary_stream", "stream_unary", "stream_stream"


def connect(address: str, credentials: Credentials | None = None) -> grpc.aio.Channel:
    """The credentials default to the environment's."""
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
        options += [("grpc.ssl_target_name_override", tls.name)] if tls.name else []
        files = (path.read_bytes() for path in (tls.ca, tls.key, tls.certificate))
        channel = api.secure_channel(address, grpc.ssl_channel_credentials(*files), options)
    else:
        channel = api.insecure_channel(address, options)
    if credentials.token:
        # gRPC's call credentials need TLS, and its interceptors change how a stream is cancelled.
        metadata = (("authorization", credentials.authorization),)
        for kind in _KINDS_OF_CALL:
            setattr(channel, kind, functools.partial(_method, getattr(channel, kind), metadata))
    return channel


def _method(make: Any, metadata: Any, *arguments: Any, **options: Any) -> Any:
    return functools.partial(make(*arguments, **options), metadata=metadata)
