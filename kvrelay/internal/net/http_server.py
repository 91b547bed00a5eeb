"""Runs an HTTP app on uvicorn."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any

import httptools
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from kvrelay.internal.net import open_files, sockets

# ASGI cannot drop a connection whose client reads nothing. This extension's "abort" function does.
ABORT_EXTENSION = "kvrelay.abort"

_MAX_HEAD_BYTES = 64 << 10
# At shutdown, how long a client that has stopped reading gets to take its error event.
_GRACE_SECONDS = 2
# Longer than clients and load balancers keep an idle connection, so that they close it first.
_KEEP_ALIVE_SECONDS = 620
# A client that takes no byte for so long has gone, and must not keep its place.
_UNREAD_SECONDS = 600


@dataclass(frozen=True)
class HttpServer:
    """A started HTTP server."""

    url: str
    _server: uvicorn.Server

    def release_connections(self) -> None:
        """Closes each connection, at once or after its current reply. New ones are still taken."""
        for connection in list(self._server.server_state.connections):
            connection.shutdown()


@asynccontextmanager
async def serve_http(
    app: ASGIApp, host: str, port: int, certfile: str | None = None, keyfile: str | None = None
) -> AsyncIterator[HttpServer]:
    """Serves the app for the length of the block."""
    config = uvicorn.Config(
        app,
        http=_Protocol,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level=logging.WARNING,
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_GRACE_SECONDS,
        ssl_certfile=certfile,
        ssl_keyfile=keyfile,
    )
    server = _Server(config)
    with sockets.listen(host, port) as listener:
        # Connections inherit these. Without the first, a token can wait 40 ms for an ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _UNREAD_SECONDS)
        running = asyncio.create_task(server.serve([listener]))
        try:
            address = sockets.join_address(host, listener.getsockname()[1])
            yield HttpServer(f"{'https' if config.is_ssl else 'http'}://{address}", server)
        finally:
            server.should_exit = True
            await running


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn's own handler would wait for every stream, then raise the signal again.
        yield


class _Protocol(HttpToolsProtocol):
    """Limits the size of headers, and passes over an offer to change the protocol.

    uvicorn keeps any amount of headers, before a key has been asked for. And it loses the body of a
    request with `Upgrade: h2c`, which Java's client and `curl --http2` send.
    """

    _head_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.parser = _Parser(self)  # type: ignore[assignment]
        open_files.warn_if_at_limit()  # a burst may be over before the next regular look

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > _MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are longer than {_MAX_HEAD_BYTES} bytes.")

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        if not self.offers_upgrade():
            self.scope["extensions"] = {ABORT_EXTENSION: {"abort": self.transport.abort}}
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.offers_upgrade():
            super().on_message_complete()

    def offers_upgrade(self) -> bool:
        return self.parser.should_upgrade() and self.parser.get_method() != b"CONNECT"

    def head_without_upgrade(self) -> bytes:
        version = self.parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
        lines += [b"%s: %s" % field for field in self.headers if field[0] != b"upgrade"]
        return b"\r\n".join([*lines, b"", b""])


class _Parser:
    """httptools' parser stops after a head with an offer. This one reads it again without."""

    def __init__(self, protocol: _Protocol) -> None:
        self._protocol = protocol
        self._restart()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._parser, name)

    def feed_data(self, data: bytes) -> None:
        while True:
            try:
                return self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                if not self._protocol.offers_upgrade():
                    raise
                data = self._protocol.head_without_upgrade() + data[upgrade.args[0] :]
                self._restart()

    def _restart(self) -> None:
        self._parser = httptools.HttpRequestParser(self._protocol)
        self._parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does
