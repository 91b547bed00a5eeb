"""Reads a request's body and sends its reply, with every buffered byte counted in the budget."""

import asyncio
import zlib
from collections.abc import AsyncGenerator, Coroutine, Mapping
from contextlib import aclosing
from typing import Any

from starlette.requests import Request
from starlette.types import Send

from kvrelay.internal.host import awake
from kvrelay.internal.net.http_server import ABORT_EXTENSION
from router.errors import InvalidRequest, TooLarge, TooSlow, UnsupportedEncoding
from router.requests.admission import PIECE_BYTES, Ticket

BODY_PAUSE_SECONDS = 60.0  # a body that never ends would keep its place for ever

_ZLIB_ENCODINGS = {"gzip", "x-gzip", "deflate"}
# Any other word is ignored, since some clients put their charset in Content-Encoding.
_OTHER_ENCODINGS = {"br", "zstd", "compress", "x-compress"}
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class Connection:
    """One request's exchange with its client."""

    def __init__(self, request: Request, send: Send) -> None:
        self.ticket: Ticket = request.state.ticket
        self.headers = request.headers
        self.has_started = False
        self.open_writes = 0  # one that was cut short stays open
        self._request = request
        self._send = send

    async def read_body(self, max_bytes: int) -> bytes:
        """Returns the body, decompressed. Raises ClientDisconnect if it is cut short."""
        body = bytearray()
        async with aclosing(self.body_chunks(max_bytes)) as chunks:
            async for chunk in chunks:
                self.ticket.add_body_bytes(len(chunk))
                body += chunk
        self.ticket.end_wait()
        return bytes(body)

    def body_chunks(self, max_bytes: int) -> AsyncGenerator[bytes, None]:
        """Returns the body as it comes, decompressed. The caller counts it in the budget."""
        encodings = self.headers.get("content-encoding", "").lower().replace(",", " ")
        if not _OTHER_ENCODINGS.isdisjoint(encodings.split()):
            error = UnsupportedEncoding("The Content-Encoding should be gzip, deflate or none.")
            error.headers["accept-encoding"] = "gzip, deflate"
            raise error
        if _ZLIB_ENCODINGS.isdisjoint(encodings.split()):
            return self._chunks()
        return _inflate(self._chunks(), max_bytes)

    async def until_disconnect(self, work: Coroutine[Any, Any, None]) -> None:
        """Does the work, and cancels it if the client leaves. The body must have been read."""
        async with asyncio.TaskGroup() as tasks:
            working = tasks.create_task(work)
            # The server also reports a disconnect once the response is complete.
            while (await self._request.receive())["type"] != "http.disconnect":
                pass
            working.cancel()

    async def send_json(self, content: bytes, headers: Mapping[str, str]) -> None:
        await self.send(content, "application/json", headers)

    async def send(self, content: bytes, content_type: str, headers: Mapping[str, str]) -> None:
        own = {"content-type": content_type, "content-length": str(len(content))}
        await self.start({**headers, **own})
        await self.write(content, last=True)

    async def start(self, headers: Mapping[str, str]) -> None:
        self.has_started = True
        fields = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": fields})

    async def write(self, data: bytes, *, last: bool = False) -> None:
        """Sends more of the reply. A long one goes in pieces, as the client takes them.

        Otherwise the server would buffer all of it, where nothing counts it.
        """
        self.open_writes += 1
        if len(data) <= PIECE_BYTES:
            await self._write_piece(data, last)
        else:
            with self.ticket.holding_reply(len(data)):
                for start in range(0, len(data), PIECE_BYTES):
                    await asyncio.sleep(0)
                    end = start + PIECE_BYTES
                    await self._write_piece(data[start:end], last and end >= len(data))
        self.open_writes -= 1

    def abort(self) -> None:
        """Drops the connection in mid-reply, with whatever the client has not read."""
        self._request.scope["extensions"][ABORT_EXTENSION]["abort"]()

    async def _write_piece(self, piece: bytes, last: bool) -> None:
        self.ticket.begin_wait()
        await self._send({"type": "http.response.body", "body": piece, "more_body": not last})
        self.ticket.end_wait()

    async def _chunks(self) -> AsyncGenerator[bytes, None]:
        """Yields the body as it comes."""
        self.ticket.begin_wait()
        in_piece = 0
        async with aclosing(self._request.stream()) as stream:
            while True:
                try:
                    async with awake.timeout(BODY_PAUSE_SECONDS):
                        chunk = await anext(stream)
                except TimeoutError:
                    message = f"No part of the body came for {BODY_PAUSE_SECONDS:g} s."
                    raise TooSlow(message) from None
                if not chunk:
                    return
                in_piece += len(chunk)
                if in_piece >= PIECE_BYTES:
                    self.ticket.begin_wait()
                    in_piece = 0
                yield chunk


async def _inflate(
    chunks: AsyncGenerator[bytes, None], max_bytes: int
) -> AsyncGenerator[bytes, None]:
    """Decompresses a piece at a time, since a kilobyte can stand for a megabyte."""
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    size = 0
    async with aclosing(chunks):
        async for chunk in chunks:
            size += len(chunk)
            if size > max_bytes:
                raise TooLarge(max_bytes)
            while chunk:
                if inflater.eof:  # gzip may have several members
                    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
                try:
                    piece = inflater.decompress(chunk, PIECE_BYTES)
                except zlib.error as error:
                    message = f"The body is not compressed as Content-Encoding says: {error}."
                    raise InvalidRequest(message) from error
                chunk = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                yield piece
                await asyncio.sleep(0)
    if not inflater.eof:
        raise InvalidRequest("The compressed body is cut short.")
