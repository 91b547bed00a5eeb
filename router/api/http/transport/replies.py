"""Sends an answer over HTTP, whole or as server-sent events."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any

from kvrelay.v1.inference_pb2 import PromptProgress
from router.api.http.base.format import ReplyFormat, encode, encode_long
from router.api.http.transport.connection import Connection
from router.api.progress import stream_items
from router.requests.schema import Json
from router.work.workers import Lane

# How long a stream's headers wait for the first token, and the time between its comments.
HEARTBEAT_SECONDS = 15.0

_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx holds the events back
}


async def send_whole(connection: Connection, format: ReplyFormat[Any], lane: Lane) -> None:
    generation = format.generation
    answers = await generation.answers()
    body = format.body
    if body.top_logprobs is None and not (body.echo or body.return_token_ids):
        content = encode(format.whole(answers))
    else:  # logprobs, or a long prompt in each choice, can come to many megabytes
        content = await lane.run(connection.ticket.key, lambda: encode_long(format.whole(answers)))
    answers.clear()  # the client may take long to read
    await connection.send_json(content, generation.headers)


async def send_stream(connection: Connection, format: ReplyFormat[Any], lane: Lane) -> None:
    generation = format.generation
    async with (
        event_stream(connection, lambda: generation.headers) as write,
        aclosing(stream_items(generation)) as items,
    ):
        async for item in items:
            if isinstance(item, PromptProgress):
                events = format.progress_events(_progress_fields(item))
            elif item.echo:  # a long prompt's logprobs take long to write
                events = await lane.run(connection.ticket.key, partial(format.events, item))
            else:
                events = format.events(item)
            await write(events)
    await connection.write(format.last_events().encode(), last=True)


@asynccontextmanager
async def event_stream(
    connection: Connection, headers: Callable[[], dict[str, str]]
) -> AsyncIterator[Callable[[str], Awaitable[None]]]:
    """Yields a function that sends events. The caller ends the reply after the block.

    Headers wait for the first event, so an early failure has a status.
    """

    async def write(text: str) -> None:
        if not connection.has_started:
            await connection.start(_STREAM_HEADERS | headers())
        await connection.write(text.encode())

    async def send_heartbeats() -> None:
        """Clients and proxies give up on a silent connection, and a prefill can take minutes."""
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            if not connection.open_writes:
                await write(": keep-alive\n\n")

    heartbeat = asyncio.create_task(send_heartbeats())
    try:
        yield write
    finally:
        heartbeat.cancel()


def _progress_fields(progress: PromptProgress) -> Json:
    names = PromptProgress.DESCRIPTOR.fields_by_name
    return {"prompt_progress": {name: getattr(progress, name) for name in names}}
