"""Sends an answer over HTTP, and stops working on it when the client leaves."""

import asyncio
import json
import logging
from collections.abc import Mapping
from contextlib import aclosing

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from router.errors import ApiError
from router.http_api.bodies import StreamOptions
from router.http_api.formats import Format, Json, error_json
from router.service import Generation
from router.text.output import Delta

logger = logging.getLogger(__name__)

# How long a stream's headers wait for the first token, and the time between its comments.
HEARTBEAT_SECONDS = 15.0

# Escapes all but ASCII, since some clients split lines at U+2028 and U+0085 too.
_encode = json.JSONEncoder(separators=(",", ":")).encode
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx holds the events back
}


def error_response(error: ApiError, headers: Mapping[str, str] | None = None) -> Response:
    return JSONResponse(error_json(error), error.http_status, {**(headers or {}), **error.headers})


class Reply(Response):
    """Generates while it is being sent, so that it can choose its status late.

    Starlette's responses send their headers first, and only the streaming one sees a disconnect.
    """

    def __init__(self, generation: Generation, format: Format) -> None:
        super().__init__()
        self._generation = generation
        self._format = format

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with asyncio.TaskGroup() as tasks:
            answering = tasks.create_task(self._answer_or_fail(scope, receive, send))
            # The server also reports a disconnect once the response is complete.
            while (await receive())["type"] != "http.disconnect":
                pass
            answering.cancel()

    async def _answer_or_fail(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._answer(scope, receive, send)
        except ApiError as error:
            await self._fail(error, scope, receive, send)
        except Exception:
            fields = {"request_id": self._generation.request.arrival.id}
            logger.exception("Request %(request_id)s failed", fields)
            await self._fail(ApiError("Internal error. See the log."), scope, receive, send)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._generation.deltas()) as deltas:
            answer = Delta.join([delta async for delta in deltas])
        response = JSONResponse(self._format.whole(answer), headers=self._generation.headers)
        await response(scope, receive, send)

    async def _fail(self, error: ApiError, scope: Scope, receive: Receive, send: Send) -> None:
        await error_response(error, self._generation.headers)(scope, receive, send)


class StreamedReply(Reply):
    """Server-sent events. Headers wait for the first token, so an early failure has a status."""

    def __init__(self, generation: Generation, format: Format, options: StreamOptions) -> None:
        super().__init__(generation, format)
        self._options = options
        self._started = False

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        heartbeat = asyncio.create_task(self._beat(send))
        try:
            async with aclosing(self._generation.deltas()) as deltas:
                async for delta in deltas:
                    chunk = self._format.chunk(delta)
                    if self._options.continuous_usage_stats:
                        chunk["usage"] = self._format.usage()
                    await self._write(send, _event(chunk))
        finally:
            heartbeat.cancel()
        if self._options.include_usage:
            await self._write(send, _event(self._format.usage_chunk()))
        await self._write(send, b"data: [DONE]\n\n", last=True)

    async def _fail(self, error: ApiError, scope: Scope, receive: Receive, send: Send) -> None:
        if self._started:
            await self._write(send, _event(error_json(error)), last=True)
        else:
            await super()._fail(error, scope, receive, send)

    async def _beat(self, send: Send) -> None:
        """Clients and proxies give up on a silent connection, and a prefill can take minutes."""
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            await self._write(send, b": keep-alive\n\n")

    async def _write(self, send: Send, data: bytes, *, last: bool = False) -> None:
        if not self._started:
            self._started = True
            fields = _STREAM_HEADERS | self._generation.headers
            headers = [(name.encode(), value.encode()) for name, value in fields.items()]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": data, "more_body": not last})


def _event(content: Json) -> bytes:
    return f"data: {_encode(content)}\n\n".encode()
