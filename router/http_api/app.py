"""The HTTP routes."""

import time
from collections.abc import Sequence

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from kvrelay.internal.metrics import metrics_response
from router.errors import ApiError, InvalidRequest
from router.http_api.bodies import Body, ChatBody, CompletionBody
from router.http_api.formats import ChatFormat, CompletionFormat, Format, Json, error_json
from router.http_api.guard import Guard
from router.http_api.mesh_json import mesh_json
from router.http_api.replies import Reply, StreamedReply, error_response
from router.report import report_refusal
from router.request import Arrival
from router.service import Service

_EXPOSED_HEADERS = [
    "retry-after",
    "x-request-id",
    "x-should-retry",
    "x-kvrelay-decode",
    "x-kvrelay-prefill",
    "x-kvrelay-predicted-ttft-ms",
]


def create_app(service: Service, allowed_origins: Sequence[str]) -> FastAPI:
    # Bodies are read by hand, to mend them first, so a generated schema would be empty.
    app = FastAPI(openapi_url=None)
    app.add_middleware(Guard, service)
    if allowed_origins:  # outside the guard, since a browser's preflight has no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=_EXPOSED_HEADERS,
        )
    started = int(time.time())

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await _generate(service, request, ChatBody, ChatFormat)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await _generate(service, request, CompletionBody, CompletionFormat)

    @app.get("/v1/models")
    async def models() -> Json:
        entry = {
            "id": service.model.name,
            "object": "model",
            "created": started,
            "owned_by": "kvrelay",
            "root": service.model.root,
            "max_model_len": service.context_limit(),
        }
        return {"object": "list", "data": [entry]}

    @app.get("/health")
    async def health() -> Json:
        service.registry.check_serving()
        return {"status": "ready"}

    @app.get("/live")
    async def live() -> Json:
        return {"status": "live"}

    @app.get("/mesh")
    async def mesh() -> Json:
        return {"nodes": mesh_json(service.registry)}

    @app.get("/metrics")
    async def metrics() -> Response:
        return metrics_response(service.metrics.registry)

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        refusal = InvalidRequest(f"{error.detail}: {request.method} {request.scope['path']}")
        return JSONResponse(error_json(refusal), error.status_code, error.headers)

    return app


async def _generate(
    service: Service, request: Request, body_type: type[Body], format_type: type[Format]
) -> Response:
    arrival = Arrival.with_headers(request.headers)
    try:
        raw = await request.body()
        async with service.admission.turn_to_read(len(raw)):
            body = body_type.read(raw)
            generation = await service.accept(arrival, body.to_prompt(), body)
    except ApiError as error:
        report_refusal(service.metrics, arrival, error)
        return error_response(error, arrival.headers)
    except ClientDisconnect:
        return error_response(InvalidRequest("The body was cut short."))
    format = format_type(service.model, generation)
    if body.stream:
        return StreamedReply(generation, format, body.stream_options)
    return Reply(generation, format)
