"""Addresses and listening sockets, for HTTP and gRPC alike."""

import ipaddress
import socket

from kvrelay.internal.errors import SetupError

_LOOPBACK_OF_WILDCARD = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def address_to_reach(host: str, port: int) -> str:
    """Returns where this machine reaches a server that listens there, perhaps on a wildcard."""
    return join_address(_LOOPBACK_OF_WILDCARD.get(host, host), port)


def is_loopback(host: str) -> bool:
    """Whether only this machine can reach a server that listens there."""
    try:
        found = socket.getaddrinfo(host, None)
    except (OSError, UnicodeError):
        return False
    return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in found)


def listen(host: str, port: int) -> socket.socket:
    """Opens a listening socket, or raises a SetupError that says why it cannot."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (while")[0]
        raise SetupError(f"Cannot listen on {join_address(host, port)}: {reason}.") from error
