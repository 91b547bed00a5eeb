"""The routes that take a body: those that generate, embed, score or count tokens."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from kvrelay.internal.checkpoint.task import Task
from router.answers.encoding import Encoding
from router.answers.generation import Generation
from router.answers.transcription import Transcription
from router.api.http import encodings, tokens
from router.api.http.base.bodies import Body
from router.api.http.base.format import ReplyFormat
from router.api.http.completions.body import ChatBody, CompletionBody
from router.api.http.completions.format import ChatFormat, CompletionFormat
from router.api.http.messages.body import MessagesBody
from router.api.http.messages.format import MessagesFormat
from router.api.http.responses.body import ResponsesBody
from router.api.http.responses.format import ResponsesFormat
from router.api.http.transport.connection import Connection
from router.api.http.transport.error_reply import ErrorReply
from router.api.http.transport.replies import send_stream, send_whole
from router.deployment import Deployment
from router.errors import ApiError, drop_tracebacks
from router.requests.encoding import EmbedOptions, EncodeOptions, RerankOptions, ScoreOptions
from router.requests.json_body import read_model_name
from router.requests.request import Prompt
from router.requests.schema import Schema
from router.service import Service
from router.telemetry.report import as_api_error, report_refusal


class Exchange(Response):
    """Does all of a request's work while it is being sent, and stops if the client leaves.

    Starlette's responses send their headers first, and only the streaming one sees a disconnect.
    """

    def __init__(self, service: Service, handler: "Handler") -> None:
        super().__init__()
        self.service = service
        self.raw = b""
        self.accepted: Generation | Encoding | Transcription | None = None  # it reports the end
        self.error_event: Callable[[ApiError], str] | None = None  # if the reply is a stream
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.connection = Connection(Request(scope, receive), send)
        self.ticket = self.connection.ticket
        self._asgi = (scope, receive, send)
        try:
            async with self.ticket.evictable():
                await self.read_body()
        except ClientDisconnect:
            return
        except Exception as error:
            await self._fail(error)
            return
        await self.connection.until_disconnect(self._answer())

    async def read_body(self) -> None:
        self.raw = await self.connection.read_body(self.service.admission.max_body_bytes)

    async def deployment(self, task: Task | None) -> Deployment:
        """Returns the deployment that the body names, once it is loaded."""
        return await self.service.deployment_for(self.ticket, self.raw, read_model_name, task)

    def take_body(self) -> bytes:
        """Returns the body and lets go of it, so that it is freed once it has been parsed."""
        raw = self.raw
        self.raw = b""
        return raw

    async def _answer(self) -> None:
        try:
            async with self.ticket.evictable():
                await self._handler(self)
        except Exception as error:
            await self._fail(error)

    async def _fail(self, cause: Exception) -> None:
        arrival = self.ticket.arrival
        error = as_api_error(arrival, cause)
        drop_tracebacks(cause)
        if not self.accepted:
            report_refusal(self.service.metrics, arrival, error)
        if not self.connection.has_started:
            headers = self.accepted.headers if self.accepted else arrival.headers
            await ErrorReply(error, headers)(*self._asgi)
        elif self.error_event and not self.connection.open_writes:
            await self.connection.write(self.error_event(error).encode(), last=True)
        else:
            self.connection.abort()


Handler = Callable[[Exchange], Awaitable[None]]


def _read(body_type: type[Body], raw: bytes) -> tuple[Body, Sequence[Prompt]]:
    body = body_type.read(raw)
    return body, body.to_prompts()


async def _generate(
    body_type: type[Body], format_type: type[ReplyFormat[Any]], exchange: Exchange
) -> None:
    deployment = await exchange.deployment("generate")
    size = len(exchange.raw)
    generation = await deployment.accept(
        exchange.ticket, size, partial(_read, body_type, exchange.take_body())
    )
    format = format_type(deployment.model, generation, generation.options)
    exchange.accepted = generation
    exchange.error_event = format.error_event if format.body.stream else None
    send = send_stream if format.body.stream else send_whole
    await send(exchange.connection, format, deployment.workers.replies)


async def _encode(task: Task, body_type: type[EncodeOptions], exchange: Exchange) -> None:
    deployment = await exchange.deployment(task)
    size = len(exchange.raw)
    encoding = await deployment.accept_inputs(
        exchange.ticket, size, partial(encodings.read_body, body_type, exchange.take_body())
    )
    exchange.accepted = encoding
    write = partial(encodings.write_reply, deployment.model.name)
    reply = await deployment.encode(exchange.ticket, encoding, write)
    await exchange.connection.send_json(reply, encoding.headers)


async def _compute(write: Callable[..., bytes], exchange: Exchange) -> None:
    deployment = await exchange.deployment(None)
    size = len(exchange.raw)
    job = partial(write, raw=exchange.take_body(), context_limit=deployment.context_limit())
    reply = await deployment.compute(exchange.ticket, size, job)
    await exchange.connection.send_json(reply, exchange.ticket.arrival.headers)


_RERANK = (partial(_encode, "score", RerankOptions), [RerankOptions])
_SCORE = (partial(_encode, "score", ScoreOptions), [ScoreOptions])
_ROUTES: dict[str, tuple[Handler, Sequence[type[Schema]]]] = {
    "/v1/chat/completions": (partial(_generate, ChatBody, ChatFormat), [ChatBody]),
    "/v1/completions": (partial(_generate, CompletionBody, CompletionFormat), [CompletionBody]),
    "/v1/responses": (partial(_generate, ResponsesBody, ResponsesFormat), [ResponsesBody]),
    "/v1/messages": (partial(_generate, MessagesBody, MessagesFormat), [MessagesBody]),
    "/v1/messages/count_tokens": (partial(_compute, tokens.count_tokens), [MessagesBody]),
    "/v1/embeddings": (partial(_encode, "embed", EmbedOptions), [EmbedOptions]),
    "/rerank": _RERANK,
    "/v1/rerank": _RERANK,
    "/v2/rerank": _RERANK,
    "/score": _SCORE,
    "/v1/score": _SCORE,
    "/tokenize": (partial(_compute, tokens.tokenize), [tokens.TokenizeText, tokens.TokenizeChat]),
    "/detokenize": (partial(_compute, tokens.detokenize), [tokens.DetokenizeBody]),
}
BODIES = {path: bodies for path, (_, bodies) in _ROUTES.items()}


def text_routes(service: Service) -> APIRouter:
    routes = APIRouter()
    for path, (handler, _) in _ROUTES.items():
        name = path.removeprefix("/v1").replace("/", " ").strip()
        routes.post(path, name=name)(_endpoint(service, handler))
    return routes


def _endpoint(service: Service, handler: Handler) -> Callable[[], Awaitable[Response]]:
    async def endpoint() -> Response:
        return Exchange(service, handler)

    return endpoint
