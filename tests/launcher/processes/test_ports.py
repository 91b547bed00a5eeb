import socket

import pytest

from kvrelay.internal.net import rpc
from kvrelay.internal.net.membership import Membership
from launcher.processes.ports import reserved_port


async def test_a_reserved_port_is_held_yet_open_to_the_server_that_names_it():
    with reserved_port("127.0.0.1") as port:
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(("127.0.0.1", port))
        async with rpc.run_server("127.0.0.1", port, {}, Membership().keys) as server:
            assert server.address == f"127.0.0.1:{port}"
