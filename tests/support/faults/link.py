"""A TCP relay on loopback that can be cut. A cut link is silent: it neither carries nor resets."""

import contextlib
import math
import socket
import threading
import time
from collections.abc import Callable
from typing import Self


class Link:
    def __init__(self, port: int) -> None:
        self.cut = False
        self.most_bytes = math.inf  # that each connection carries back, until this is raised
        self._port = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self) -> Self:
        _in_thread(self._accept)
        return self

    def __exit__(self, *_: object) -> None:
        self.cut, self.most_bytes = False, math.inf
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                _in_thread(self._relay, self._listener.accept()[0])

    def _relay(self, near: socket.socket) -> None:
        self._wait_for_passage(0)
        target = ("127.0.0.1", self._port)
        with near, contextlib.suppress(OSError), socket.create_connection(target) as far:
            forth = _in_thread(self._carry, near, far, False)
            self._carry(far, near, True)
            forth.join()

    def _carry(self, source: socket.socket, sink: socket.socket, counted: bool) -> None:
        carried = 0
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                self._wait_for_passage(carried)
                sink.sendall(data)
                carried += len(data) if counted else 0
        self._wait_for_passage(0)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def _wait_for_passage(self, carried: int) -> None:
        while self.cut or carried > self.most_bytes:
            time.sleep(0.01)


def _in_thread(function: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
