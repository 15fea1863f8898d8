"""What crosses between two ranks."""

import socket
from dataclasses import dataclass

import numpy as np
import pytest

from paceline.distributed.socket_channel import SocketChannel, make_sendable
from paceline.images import Image


@dataclass
class Parcel:
    ids: frozenset
    values: np.ndarray
    data: bytes


make_sendable(Parcel)


@pytest.fixture
def channels():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        near = socket.create_connection(listener.getsockname())
        with near, listener.accept()[0] as far:
            yield SocketChannel(near), SocketChannel(far)


@pytest.mark.parametrize("values", [np.array([0.35, -0.0], np.float32), np.empty(0, np.int32)])
def test_a_sendable_class_arrives_with_its_types(channels, values):
    near, far = channels
    near.send([b"first", Parcel(frozenset({2, 9}), values, b"last")])
    first, parcel = far.receive()
    assert (first, parcel.ids, parcel.data) == (b"first", frozenset({2, 9}), b"last")
    assert parcel.values.dtype == values.dtype and parcel.values.tobytes() == values.tobytes()


def test_an_image_arrives_with_its_pixels(channels):
    channels[0].send(Image.raw(1, 2, b"abcdef"))
    image = channels[1].receive()
    assert (image.height, image.width, image.rgb) == (1, 2, b"abcdef")


def test_any_other_class_is_refused_by_the_sender(channels):
    with pytest.raises(TypeError):
        channels[0].send(object())


def test_a_closed_channel_ends_the_wait(channels):
    channels[0].close()
    with pytest.raises(ConnectionError):
        channels[1].receive()
