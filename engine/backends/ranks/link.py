"""How rank 0 talks to each of the others. Importing this does not load torch.

A link is one end of a socket pair, which has no address, so nothing else can connect to it.
"""

import json
import socket
import struct
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from kvrelay.internal.host.cpus import CpuList

_SIZES = struct.Struct("=II")  # of a message's words, which are JSON, and of its data


class RankLostError(Exception):
    """Another rank has gone."""


class Message(NamedTuple):
    words: list[Any]
    data: bytearray
    files: list[int]  # descriptors, which the receiver must close


class Link:
    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        # A finaliser may send on any thread, even one that holds this.
        self._sending = threading.RLock()

    def send(self, *words: Any, data: bytes = b"", files: Sequence[int] = ()) -> None:
        text = json.dumps(words).encode()
        message = _SIZES.pack(len(text), len(data)) + text + data
        try:
            with self._sending:
                sent = socket.send_fds(self._socket, [message], files) if files else 0
                if sent < len(message):
                    self._socket.sendall(message[sent:])
        except OSError as error:
            raise RankLostError from error

    def receive(self) -> Message:
        try:
            first, files, _, _ = socket.recv_fds(self._socket, _SIZES.size, maxfds=1)
            text_size, data_size = _SIZES.unpack(first + self._read(_SIZES.size - len(first)))
            text = self._read(text_size)
            data = self._read(data_size)
        except OSError as error:
            raise RankLostError from error
        return Message(json.loads(text), data, files)

    def fileno(self) -> int:
        return self._socket.fileno()

    def _read(self, size: int) -> bytearray:
        content = bytearray(size)
        rest = memoryview(content)
        while rest:
            count = self._socket.recv_into(rest)
            if not count:
                raise RankLostError
            rest = rest[count:]
        return content


@dataclass(frozen=True)
class Followers:
    """Ranks 1 and up, as rank 0 is given them."""

    links: Sequence[Link]
    store: int  # a file that they all have open, in which gloo's addresses are exchanged
    cpus: Sequence[CpuList]  # each rank's, from rank 0 on
    on_lost: Callable[[], NoReturn]

    def tell(self, *words: Any, data: bytes = b"", files: Sequence[int] = ()) -> None:
        """Sends one message to every follower."""
        try:
            for link in self.links:
                link.send(*words, data=data, files=files)
        except RankLostError:
            self.on_lost()

    def answers(self) -> list[list[Any]]:
        """Waits for one message from every follower, and returns their words."""
        try:
            return [link.receive().words for link in self.links]
        except RankLostError:
            self.on_lost()
