"""The errors that a client is told about, each with its status on both fronts."""

import grpc


class ApiError(Exception):
    """The message is shown to the client as it is. `param` names the field at fault."""

    http_status = 500
    grpc_status = grpc.StatusCode.INTERNAL

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class InvalidRequest(ApiError):
    http_status = 400
    grpc_status = grpc.StatusCode.INVALID_ARGUMENT


class NotFound(ApiError):
    http_status = 404
    grpc_status = grpc.StatusCode.NOT_FOUND


class Unavailable(ApiError):
    http_status = 503
    grpc_status = grpc.StatusCode.UNAVAILABLE
