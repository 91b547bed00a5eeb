"""/v1/audio/transcriptions and /v1/audio/translations."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import partial

from fastapi import APIRouter, Response

from router.answers.transcription import Transcription
from router.api.http.audio.body import AudioBody
from router.api.http.audio.formats import write_reply
from router.api.http.base.format import event
from router.api.http.text_routes import Exchange
from router.api.http.transport.connection import Connection
from router.api.http.transport.error_reply import openai_error
from router.api.http.transport.form import read_form
from router.api.http.transport.replies import event_stream
from router.service import Service

_TRANSLATES = {"/v1/audio/transcriptions": False, "/v1/audio/translations": True}
FORMS = {path: [AudioBody] for path in _TRANSLATES}


class _Upload(Exchange):
    async def read_body(self) -> None:
        self.form = await read_form(self.connection)


def audio_routes(service: Service) -> APIRouter:
    routes = APIRouter()
    for path, translate in _TRANSLATES.items():
        routes.post(path, name=path.rpartition("/")[2])(_endpoint(service, translate))
    return routes


def _endpoint(service: Service, translate: bool) -> Callable[[], Awaitable[Response]]:
    async def endpoint() -> Response:
        return _Upload(service, partial(_transcribe, translate=translate))

    return endpoint


async def _transcribe(exchange: Exchange, *, translate: bool) -> None:
    assert isinstance(exchange, _Upload)
    ticket = exchange.ticket
    body = AudioBody.read(exchange.form.fields, translate=translate)
    deployment = await exchange.service.catalogue.acquire(ticket, body.model, "transcribe")
    transcription = deployment.accept_recording(ticket, body, exchange.form.recording)
    exchange.accepted = transcription
    if body.stream:
        exchange.error_event = lambda error: event(openai_error(error))
        await _send_events(exchange.connection, transcription)
        return
    segments = [segment async for segment in transcription.segments()]
    write = partial(write_reply, body, transcription, segments)
    content, content_type = await deployment.workers.replies.run(ticket.key, write)
    await exchange.connection.send(content, content_type, transcription.headers)


async def _send_events(connection: Connection, transcription: Transcription) -> None:
    texts = []
    async with (
        event_stream(connection, lambda: transcription.headers) as write,
        aclosing(transcription.segments()) as segments,
    ):
        async for segment in segments:
            texts.append(segment.text)
            await write(event({"type": "transcript.text.delta", "delta": segment.text}))
        await write(event({"type": "transcript.text.done", "text": "".join(texts)}))
    await connection.write(b"data: [DONE]\n\n", last=True)
