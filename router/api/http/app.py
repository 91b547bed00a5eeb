"""The HTTP application: its middleware, its errors, and the routes that only report."""

from collections.abc import Sequence
from functools import cache, partial

from fastapi import APIRouter, FastAPI, Request, Response
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

import kvrelay
from kvrelay.internal.telemetry.metrics import metrics_response
from router.api.http import openapi
from router.api.http.audio.routes import FORMS, audio_routes
from router.api.http.mesh_json import mesh_json
from router.api.http.missing_routes import explain_missing
from router.api.http.page.routes import page_routes
from router.api.http.text_routes import BODIES, text_routes
from router.api.http.transport.error_reply import ErrorReply
from router.api.http.transport.guard import Guard
from router.deployment import Deployment
from router.errors import ApiError, InvalidRequest
from router.requests.schema import Json
from router.service import Service

_EXPOSED_HEADERS = [
    "retry-after",
    "x-request-id",
    "x-should-retry",
    "x-kvrelay-decode",
    "x-kvrelay-prefill",
    "x-kvrelay-prefill-chain",
    "x-kvrelay-predicted-ttft-ms",
]


def create_app(service: Service, allowed_origins: Sequence[str]) -> FastAPI:
    app = FastAPI(title="kvrelay", version=kvrelay.__version__, docs_url=None, redoc_url=None)
    app.openapi = cache(partial(openapi.describe, app, BODIES, FORMS))  # type: ignore[method-assign]
    app.add_middleware(Guard, service)
    if allowed_origins:  # outside the guard, since a browser's preflight has no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=_EXPOSED_HEADERS,
        )
    app.include_router(text_routes(service))
    app.include_router(audio_routes(service))
    app.include_router(_status_routes(service))
    app.include_router(page_routes())

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return ErrorReply(error)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        path = request.scope["path"]
        message = f"{error.detail}: {request.method} {path}"
        if error.status_code == 404:
            message += f". {explain_missing(path, [*BODIES, *FORMS, '/v1/models'])}"
        refusal = InvalidRequest(message)
        refusal.http_status = error.status_code
        return ErrorReply(refusal, error.headers)

    return app


def _status_routes(service: Service) -> APIRouter:
    routes = APIRouter()

    def entry(name: str, deployment: Deployment) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": deployment.created,
            "owned_by": "kvrelay",
            "root": deployment.model.root_of(name),
            "parent": deployment.model.name if name in deployment.model.adapters else None,
            "max_model_len": deployment.context_limit(),
            "task": deployment.model.task,
            "state": deployment.state,
        }

    @routes.get("/v1/models")
    async def models() -> Json:
        named = service.catalogue.by_name()
        return {"object": "list", "data": [entry(*each) for each in named.items()]}

    @routes.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        return entry(name, service.catalogue.find(name, None)) if name else await models()

    @routes.get("/health")
    async def health() -> Json:
        service.check_serving()
        return {"status": "ready"}

    @routes.get("/live")
    async def live() -> Json:
        return {"status": "live"}

    @routes.get("/version")
    async def version() -> Json:
        return {"version": kvrelay.__version__}

    @routes.get("/mesh")
    async def mesh() -> Response:
        # An open page asks every second, and FastAPI's own encoder can take several times as long.
        content = to_json(mesh_json(service.pool, service.catalogue), inf_nan_mode="null")
        return Response(content, media_type="application/json")

    @routes.get("/metrics")
    async def metrics() -> Response:
        return metrics_response(service.metrics.registry)

    return routes
