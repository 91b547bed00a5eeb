"""The routes that take a body: those that generate, and those that count tokens."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect

from router.api.http.bodies import Body, ChatBody, CompletionBody
from router.api.http.completions import ChatFormat, CompletionFormat
from router.api.http.error_reply import ErrorReply
from router.api.http.format import ReplyFormat
from router.api.http.messages.body import MessagesBody
from router.api.http.messages.format import MessagesFormat
from router.api.http.replies import Reply, StreamedReply
from router.api.http.responses.body import ResponsesBody
from router.api.http.responses.format import ResponsesFormat
from router.api.http.tokens import DetokenizeBody, TokenizeBody, TokenizeChat, TokenizeText
from router.errors import InvalidRequest
from router.requests.json_body import read_json
from router.requests.request import Arrival
from router.requests.schema import Schema
from router.service import Service
from router.telemetry.report import as_api_error, report_refusal

Handler = Callable[[Service, Arrival, bytes], Awaitable[Response]]


async def _generate(
    body_type: type[Body],
    format_type: type[ReplyFormat[Any]],
    service: Service,
    arrival: Arrival,
    raw: bytes,
) -> Response:
    body = body_type.read(raw)
    generation = await service.accept(arrival, body.to_prompts(), body)
    reply_format = format_type(service.model, generation, body)
    return StreamedReply(reply_format) if body.stream else Reply(reply_format)


async def _count_tokens(service: Service, arrival: Arrival, raw: bytes) -> Response:
    body = MessagesBody.read(raw)
    token_ids = await service.tokenize(body.model, body.to_prompts()[0])
    return JSONResponse({"input_tokens": len(token_ids)}, headers=arrival.headers)


async def _tokenize(service: Service, arrival: Arrival, raw: bytes) -> Response:
    body, prompt = TokenizeBody.read(raw)
    token_ids = await service.tokenize(body.model, prompt, body.add_special_tokens)
    spellings = map(service.model.tokenizer.spelling, token_ids)
    reply = {
        "count": len(token_ids),
        "max_model_len": service.context_limit(),
        "tokens": token_ids,
        "token_strs": await asyncio.to_thread(list, spellings) if body.return_token_strs else None,
    }
    return JSONResponse(reply, headers=arrival.headers)


async def _detokenize(service: Service, arrival: Arrival, raw: bytes) -> Response:
    body = DetokenizeBody.parse(read_json(raw))
    text = await service.detokenize(body.model, body.tokens)
    return JSONResponse({"prompt": text}, headers=arrival.headers)


_ROUTES: dict[str, tuple[Handler, Sequence[type[Schema]]]] = {
    "/v1/chat/completions": (partial(_generate, ChatBody, ChatFormat), [ChatBody]),
    "/v1/completions": (partial(_generate, CompletionBody, CompletionFormat), [CompletionBody]),
    "/v1/responses": (partial(_generate, ResponsesBody, ResponsesFormat), [ResponsesBody]),
    "/v1/messages": (partial(_generate, MessagesBody, MessagesFormat), [MessagesBody]),
    "/v1/messages/count_tokens": (_count_tokens, [MessagesBody]),
    "/tokenize": (_tokenize, [TokenizeText, TokenizeChat]),
    "/detokenize": (_detokenize, [DetokenizeBody]),
}
BODIES = {path: bodies for path, (_, bodies) in _ROUTES.items()}


def text_routes(service: Service) -> APIRouter:
    routes = APIRouter()
    for path, (handler, _) in _ROUTES.items():
        name = path.removeprefix("/v1").replace("/", " ").strip()
        routes.post(path, name=name)(_endpoint(service, handler))
    return routes


def _endpoint(service: Service, handler: Handler) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        arrival = Arrival.with_headers(request.headers)
        try:
            raw = await request.body()
            async with service.admission.parsing_turn(len(raw)):
                return await handler(service, arrival, raw)
        except ClientDisconnect:
            return ErrorReply(InvalidRequest("The body was cut short."))
        except Exception as cause:
            error = as_api_error(arrival, cause)
            report_refusal(service.metrics, arrival, error)
            return ErrorReply(error, arrival.headers)

    return endpoint
