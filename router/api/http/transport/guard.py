"""What every HTTP request passes before its route: the API key, and limits on size and count."""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from router.api.http.page import routes as page
from router.api.http.transport.error_reply import ErrorReply
from router.errors import ApiError, Unauthorized
from router.requests.request import Arrival
from router.service import Service
from router.telemetry.report import report_refusal

UPLOAD_PATHS = ("/v1/audio/transcriptions", "/v1/audio/translations")
_OPEN_PATHS = {"/health", "/live", "/metrics", "/openapi.json", *page.FILES}


class Guard:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._pass_on(scope, receive, send)
        except ApiError as error:
            arrival = Arrival()
            report_refusal(self._service.metrics, arrival, error)
            await ErrorReply(error, arrival.headers)(scope, receive, send)

    async def _pass_on(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        headers = Headers(scope=scope)
        is_open = scope["path"] in _OPEN_PATHS and scope["method"] != "POST"
        if not (is_open or service.keys.admit(headers)):
            raise Unauthorized(service.keys.refusal)
        if scope["method"] != "POST":
            await self._app(scope, receive, send)
            return
        # int() refuses thousands of digits, even zeros.
        size = int(headers.get("content-length", "").lstrip("0") or 0)
        service.admission.check_size(size, upload=scope["path"] in UPLOAD_PATHS)
        with service.admit(Arrival.with_headers(headers)) as ticket:
            scope["state"]["ticket"] = ticket
            await self._app(scope, receive, send)
