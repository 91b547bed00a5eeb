"""Sends an answer over HTTP, and stops working on it when the client leaves."""

import asyncio
from contextlib import aclosing
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from router.api.http.error_reply import ErrorReply
from router.api.http.format import ReplyFormat, encode
from router.errors import ApiError
from router.telemetry.report import as_api_error

# How long a stream's headers wait for the first token, and the time between its comments.
HEARTBEAT_SECONDS = 15.0

_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx holds the events back
}


class Reply(Response):
    """Generates while it is being sent, so that it can choose its status late.

    Starlette's responses send their headers first, and only the streaming one sees a disconnect.
    """

    def __init__(self, format: ReplyFormat[Any]) -> None:
        super().__init__()
        self._generation = format.generation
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
        except Exception as error:
            await self._fail(as_api_error(self._generation.arrival, error), scope, receive, send)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        answers = await self._generation.answers()

        def render() -> Response:
            content = encode(self._format.whole(answers))
            return Response(content, 200, self._generation.headers, "application/json")

        # Logprobs, those of a long prompt above all, can come to many megabytes.
        small = self._generation.options.top_logprobs is None
        response = render() if small else await asyncio.to_thread(render)
        await response(scope, receive, send)

    async def _fail(self, error: ApiError, scope: Scope, receive: Receive, send: Send) -> None:
        await ErrorReply(error, self._generation.headers)(scope, receive, send)


class StreamedReply(Reply):
    """Server-sent events. Headers wait for the first token, so an early failure has a status."""

    _started = False

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        heartbeat = asyncio.create_task(self._send_heartbeats(send))
        try:
            async with aclosing(self._generation.deltas()) as deltas:
                async for delta in deltas:
                    if delta.echo:  # a long prompt's logprobs take long to write
                        events = await asyncio.to_thread(self._format.events, delta)
                    else:
                        events = self._format.events(delta)
                    await self._write(send, events)
        finally:
            heartbeat.cancel()
        await self._write(send, self._format.last_events(), last=True)

    async def _fail(self, error: ApiError, scope: Scope, receive: Receive, send: Send) -> None:
        if self._started:
            await self._write(send, self._format.error_event(error), last=True)
        else:
            await super()._fail(error, scope, receive, send)

    async def _send_heartbeats(self, send: Send) -> None:
        """Sends a comment now and then.

        Clients and proxies give up on a silent connection, and a prefill can take minutes.
        """
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            await self._write(send, ": keep-alive\n\n")

    async def _write(self, send: Send, text: str, *, last: bool = False) -> None:
        if not self._started:
            self._started = True
            fields = _STREAM_HEADERS | self._generation.headers
            headers = [(name.encode(), value.encode()) for name, value in fields.items()]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": text.encode(), "more_body": not last})
