"""The HTTP routes."""

import time

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from router.errors import ApiError, InvalidRequest
from router.http_api.bodies import Body, ChatBody, CompletionBody
from router.http_api.formats import ChatFormat, CompletionFormat, Format, Json, error_json
from router.http_api.mesh_json import mesh_json
from router.http_api.replies import Reply, StreamedReply, error_response
from router.request import Arrival
from router.service import Service


def create_app(service: Service) -> FastAPI:
    # Bodies are read by hand, to mend them first, so a generated schema would be empty.
    app = FastAPI(openapi_url=None)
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
        body = body_type.read(await request.body())
        generation = await service.accept(arrival, body.to_prompt(), body)
    except ApiError as error:
        return error_response(error, arrival.headers)
    except ClientDisconnect:
        return error_response(InvalidRequest("The body was cut short."))
    format = format_type(service.model, generation)
    if body.stream:
        return StreamedReply(generation, format, body.stream_options)
    return Reply(generation, format)
