import subprocess
import sys

import pytest

from paceline import wire
from paceline.address import join_address, split_address
from paceline.errors import PacelineError


def test_p3_an_ipv6_address_is_bracketed_and_parsed_back():
    assert join_address("::1", 7000) == "[::1]:7000"
    assert split_address("[::1]:7000") == ("::1", 7000)


async def test_a_taken_port_is_an_error_and_never_shared():
    first = wire.Server("127.0.0.1:0")
    await first.start()
    with pytest.raises(PacelineError, match="is it taken"):
        wire.Server(first.address)
    await first.stop()


def test_the_package_the_command_and_the_stubs_load_no_torch():
    modules = "paceline, paceline.cli.launcher, paceline.rewards, paceline.v1.trainer_pb2_grpc"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
