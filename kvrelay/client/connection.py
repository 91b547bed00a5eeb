"""What the two clients share: how they connect, and how a call fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc

# A long prompt's logprobs pass the default limit of 4 MB.
CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1)]
_WHICH_PORT = "Give HOST:PORT with the router's --grpc-port, such as localhost:8001."


class KvrelayError(Exception):
    """A call has failed. `retry_after` is the seconds that a busy server asks for."""

    def __init__(
        self,
        message: str,
        code: grpc.StatusCode,
        request_id: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message, code, request_id, retry_after)
        self.message = message
        self.code = code
        self.request_id = request_id
        self.retry_after = retry_after

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


def check_address(address: str) -> None:
    if address.lower().startswith(("http://", "https://")):
        raise ValueError(
            f"{address} is a URL, but this client speaks gRPC. {_WHICH_PORT} "
            "For TLS, add tls=True. For the HTTP port, use the openai package."
        )


def credentials(tls: bool | str | Path) -> grpc.ChannelCredentials | None:
    if not tls:
        return None
    return grpc.ssl_channel_credentials(None if tls is True else Path(tls).read_bytes())


def call_options(api_key: str | None, timeout: float | None) -> dict[str, Any]:
    metadata = (("authorization", f"Bearer {api_key}"),) if api_key else ()
    return {"metadata": metadata, "timeout": timeout}


@contextmanager
def typed_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        trailers: Any = error.trailing_metadata() or ()
        fields = dict(iter(trailers))
        retry_after = float(fields["retry-after"]) if "retry-after" in fields else None
        request_id = fields.get("x-request-id")
        message = error.details() or ""
        if message.startswith("failed to connect"):
            message = f"No gRPC server answers there. {_WHICH_PORT} gRPC says: {message}"
        raise KvrelayError(message, error.code(), request_id, retry_after) from error
