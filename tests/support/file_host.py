"""A web server on loopback whose replies a test writes."""

import asyncio
from contextlib import closing


def redirect(target):
    async def reply(writer):
        writer.write(f"HTTP/1.1 302 Found\r\nlocation: {target}\r\n\r\n".encode())

    return reply


class FileHost:
    def __init__(self, tls=None):
        self.replies = {}  # by path: a file's bytes, or a function that writes the whole reply
        self.requests = []  # each one's head
        self._tls = tls

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._answer, "127.0.0.1", 0, ssl=self._tls)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()

    def url(self, path):
        return f"{'https' if self._tls else 'http'}://{self.address}{path}"

    async def _answer(self, reader, writer):
        with closing(writer):
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            self.requests.append(head)
            reply = self.replies.get(head.split()[1])
            if callable(reply):
                await reply(writer)
            elif reply is None:
                writer.write(b"HTTP/1.1 404 Not Found\r\n\r\n")
            else:
                writer.write(b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n" + reply)
