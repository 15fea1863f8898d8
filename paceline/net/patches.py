"""Holds every change that Paceline makes to gRPC's own objects."""

import functools
from typing import Any

import grpc

KINDS_OF_CALL = "unary_unary", "unary_stream", "stream_unary", "stream_stream"


def add_metadata(channel: grpc.Channel | grpc.aio.Channel, key: str, value: str) -> None:
    """Makes every call on `channel` carry a header, by wrapping the methods that stubs call.

    Written for grpcio 1.80 to 1.86. It can go once call credentials work without TLS, or once
    client interceptors no longer change how a stream is cancelled.
    """

    def make_callable(make: Any, *arguments: Any, **options: Any) -> Any:
        return functools.partial(make(*arguments, **options), metadata=((key, value),))

    for kind in KINDS_OF_CALL:
        setattr(channel, kind, functools.partial(make_callable, getattr(channel, kind)))
