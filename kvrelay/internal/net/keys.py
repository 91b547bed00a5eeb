"""Shared secrets: how a caller presents one, and how it is checked."""

import hashlib
import hmac
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, TypeAlias

import grpc
from grpc_health.v1 import health

_Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any] | None"


def presented_key(headers: Mapping[str, str]) -> str:
    """From HTTP headers or gRPC metadata, as OpenAI's clients or Anthropic's send it."""
    scheme, _, key = headers.get("authorization", "").partition(" ")
    key = key.strip() if scheme.lower() == "bearer" else ""  # a proxy may have added its own
    return key or headers.get("x-api-key", "")


class Keys:
    """With no keys, everyone is let in."""

    def __init__(self, keys: Iterable[str], refusal: str) -> None:
        self.refusal = refusal
        self._digests = [_digest(key) for key in keys]

    def admit(self, headers: Mapping[str, str]) -> bool:
        # Digests have one length, and all are compared, so the time says nothing about any key.
        presented = _digest(presented_key(headers))
        matches = [hmac.compare_digest(presented, digest) for digest in self._digests]
        return any(matches) or not matches


class KeyInterceptor(grpc.aio.ServerInterceptor):
    """Guards every service but health."""

    def __init__(self, keys: Keys) -> None:
        self._keys = keys

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[_Handler]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> _Handler:
        call = handler_call_details
        headers = {name: str(value) for name, value in call.invocation_metadata or ()}
        if call.method.startswith(f"/{health.SERVICE_NAME}/") or self._keys.admit(headers):
            return await continuation(call)
        # This kind of handler suits any method, and runs before a message has been read.
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    async def _refuse(self, _: object, context: "grpc.aio.ServicerContext[Any, Any]") -> None:
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, self._keys.refusal)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
