"""The errors that a client is told about, each with its status on both fronts."""

import math
from typing import Any

import grpc


class ApiError(Exception):
    """An error whose message is shown to the client as it is. `param` names the field at fault."""

    http_status = 500
    grpc_status = grpc.StatusCode.INTERNAL

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
        self.headers: dict[str, str] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Lets a helper process return it. The default would call a subclass's own `__init__`."""
        return _blank, (type(self), *self.args), self.__dict__


def _blank(kind: type[ApiError], message: str) -> ApiError:
    return kind.__new__(kind, message)


class Internal(ApiError):
    """Stands for an exception whose own text is not for the client."""

    def __init__(self) -> None:
        super().__init__("Internal error. See the log.", code="internal_error")


class InvalidRequest(ApiError):
    http_status = 400
    grpc_status = grpc.StatusCode.INVALID_ARGUMENT


class Unauthorized(ApiError):
    http_status = 401
    grpc_status = grpc.StatusCode.UNAUTHENTICATED

    def __init__(self, message: str) -> None:
        super().__init__(message, code="invalid_api_key")
        self.headers["www-authenticate"] = "Bearer"


class TooSlow(InvalidRequest):
    http_status = 408


class TooLarge(InvalidRequest):
    http_status = 413

    def __init__(self, limit: int) -> None:
        message = f"The body is larger than this server's limit of {limit} bytes."
        super().__init__(message, code="body_too_large")


class InvalidMedia(InvalidRequest):
    """A picture or a recording that cannot be fetched or decoded."""

    def __init__(self, message: str, *, param: str | None = None) -> None:
        super().__init__(message, param=param, code="invalid_media")


class PicturesNotTaken(InvalidRequest):
    def __init__(self, message: str, *, param: str | None) -> None:
        super().__init__(message, param=param, code="model_not_supported")


class MediaTooLarge(InvalidRequest):
    http_status = 413

    def __init__(self, message: str, *, param: str | None = None) -> None:
        super().__init__(message, param=param, code="media_too_large")


class UnsupportedEncoding(InvalidRequest):
    http_status = 415


class ContextExceeded(InvalidRequest):
    def __init__(self, limit: int, detail: str, *, needed: tuple[int, int] | None = None) -> None:
        """`needed` is the tokens of prompt and of output, if the prompt has been counted."""
        # Clients match on the first sentence, to know that they should shorten the history.
        message = f"This model's maximum context length is {limit} tokens. {detail}"
        param = "max_tokens" if needed and needed[0] < limit else None
        super().__init__(message, param=param, code="context_length_exceeded")
        self.limit = limit
        self.needed = needed

    def mention_own_limit(self, own_limit: int | None) -> None:
        """Says so if the server's limit is below the model's own, and which flags raise it."""
        if own_limit and own_limit > self.limit:
            cause = "the server's --max-model-len or its --kv-cache-memory-bytes allows no more"
            self.args = (f"{self} The model could take {own_limit}, but {cause}.",)


class NotFound(ApiError):
    http_status = 404
    grpc_status = grpc.StatusCode.NOT_FOUND


class Overloaded(ApiError):
    http_status = 429
    grpc_status = grpc.StatusCode.RESOURCE_EXHAUSTED

    def __init__(self, message: str, *, code: str, retry_seconds: float) -> None:
        super().__init__(message, code=code)
        self.headers["retry-after"] = str(max(1, math.ceil(retry_seconds)))


class Unavailable(ApiError):
    http_status = 503
    grpc_status = grpc.StatusCode.UNAVAILABLE


class ShuttingDown(Unavailable):
    def __init__(self) -> None:
        super().__init__("The router is shutting down.")


class RetriesExhausted(Unavailable):
    """Too many nodes failed on the request. It may be the cause, so clients must not repeat it."""

    def __init__(self, message: str) -> None:
        super().__init__(message, code="retries_exhausted")
        self.headers["x-should-retry"] = "false"  # which OpenAI's clients obey


def drop_tracebacks(error: BaseException | None) -> None:
    """Frees the bodies and replies in a handled error's frames.

    An error is often in a cycle with its frames, and the collector counts objects and not bytes.
    """
    while error:
        error.__traceback__ = None
        error = error.__context__
