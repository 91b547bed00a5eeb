"""Keeps a port free for a child that will listen on it later."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

from kvrelay.internal.net import sockets


@contextmanager
def reserved_port(host: str, port: int = 0) -> Iterator[int]:
    """Yields `port`, or a free one for 0. Raises SetupError if it cannot be had.

    While a socket is bound to a port, Linux gives it to no one who asks for any free port. As long
    as that socket does not listen, a server that names the port can still have it.
    """
    with sockets.listen(host, port) as probe:
        family, address = probe.family, probe.getsockname()
    with socket.socket(family) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(address)
        yield address[1]
