"""An error as JSON, in the shape that the endpoint's clients read."""

from collections.abc import Mapping

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from router.errors import ApiError, ContextExceeded, ShuttingDown
from router.requests.schema import Json

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_OPENAI_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}


def openai_error(error: ApiError) -> Json:
    kind = _OPENAI_TYPES.get(error.http_status, "invalid_request_error")
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }


def anthropic_error(error: ApiError) -> Json:
    kind = _ANTHROPIC_TYPES.get(error.http_status, "invalid_request_error")
    message = f"{_overflow(error)}. {error}" if isinstance(error, ContextExceeded) else str(error)
    return {"type": "error", "error": {"type": kind, "message": message}}


def _overflow(error: ContextExceeded) -> str:
    """Returns the words on which Anthropic's clients lower max_tokens, or shorten the history."""
    if not error.needed:
        return "prompt is too long"
    prompt, output = error.needed
    limit = error.limit
    if prompt < limit:
        return f"input length and `max_tokens` exceed context limit: {prompt} + {output} > {limit}"
    return f"prompt is too long: {prompt} tokens > {limit - 1} maximum"


class ErrorReply(Response):
    def __init__(self, error: ApiError, headers: Mapping[str, str] | None = None) -> None:
        super().__init__()
        self._error = error
        self._fields = {**(headers or {}), **error.headers}
        if isinstance(error, ShuttingDown):  # so that a retry can reach another router
            self._fields["connection"] = "close"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        shape = anthropic_error if scope["path"].startswith("/v1/messages") else openai_error
        reply = JSONResponse(shape(self._error), self._error.http_status, self._fields)
        await reply(scope, receive, send)
