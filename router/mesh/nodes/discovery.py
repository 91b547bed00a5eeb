"""Turns HOST:PORT into the addresses that are behind it now."""

import asyncio
import ipaddress
import socket
from functools import lru_cache

from kvrelay.internal.net.sockets import join_address

REFRESH_SECONDS = 3.0


def is_literal(name: str) -> bool:
    """Whether the host is an IP address, and so needs no resolving."""
    try:
        ipaddress.ip_address(_split(name)[0])
    except ValueError:
        return False
    return True


@lru_cache(maxsize=4096)
def is_loopback(name: str) -> bool:
    """Whether the name means another node on each host. It resolves nothing."""
    host, _ = _split(name)
    return ipaddress.ip_address(host).is_loopback if is_literal(name) else host == "localhost"


async def resolve(name: str) -> set[str]:
    """Returns the name's addresses, which may be none. Raises OSError if DNS gives no answer."""
    host, port = _split(name)
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except UnicodeError:  # a label is empty or too long
        return set()
    except socket.gaierror as error:
        if error.errno in (socket.EAI_NONAME, socket.EAI_NODATA):
            return set()
        raise
    # A node with addresses of both families is one node, and by default listens on IPv4.
    preferred = [entry for entry in found if entry[0] == socket.AF_INET] or found
    return {join_address(str(entry[4][0]), port) for entry in preferred}


def _split(name: str) -> tuple[str, int]:
    host, _, port = name.rpartition(":")
    return host.strip("[]"), int(port)
