"""Channels and servers, with the options that the mesh depends on."""

import asyncio
import math
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvrelay.internal.net import open_files
from kvrelay.internal.net.keys import AcceptedKeys
from kvrelay.internal.net.sockets import join_address, listen
from kvrelay.internal.net.tls import Tls

PROTOCOL_VERSION = 1

T = TypeVar("T")
_Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any] | None"

# The default of 4 MB is about a million token ids. A request may also have 256 MiB of pictures.
_MESSAGE_BYTES = 272 << 20
# For calls that have ended to reach their callers, when a server stops.
_FLUSH_SECONDS = 0.2

_SHARED_OPTIONS = [
    # Both ends ping, so that a frozen peer's streams, and the leases that they are, end.
    ("grpc.keepalive_time_ms", 3_000),
    ("grpc.keepalive_timeout_ms", 6_000),
    ("grpc.http2.ping_timeout_ms", 6_000),
    ("grpc.http2.max_pings_without_data", 0),
]
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", _MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),
    # A connection per channel, so that KV never queues ahead of control traffic.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    # Despite its name, the time that a connection gets to open. The default is 20 s.
    ("grpc.min_reconnect_backoff_ms", 5_000),
]
# A ping waits behind the data in flight. With a window that grows, a slow link would seem cut.
_BULK_OPTIONS = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1 << 20)]
_SERVER_OPTIONS = [
    # Otherwise a second process binds the same port without an error, and takes half the calls.
    ("grpc.so_reuseport", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 1_000),
    ("grpc.keepalive_permit_without_calls", 1),
]


def open_channel(
    address: str, tls: Tls | None = None, name: str = "", *, bulk: bool = False
) -> grpc.aio.Channel:
    """Opens a channel with its own connection. `bulk` is for one that carries KV.

    Under TLS, the server's certificate must have `name`.
    """
    options = _SHARED_OPTIONS + _CHANNEL_OPTIONS + (_BULK_OPTIONS if bulk else [])
    if tls is None:
        return grpc.aio.insecure_channel(address, options)
    named = [*options, ("grpc.ssl_target_name_override", name)]
    credentials = grpc.ssl_channel_credentials(tls.authority, tls.key, tls.certificate)
    return grpc.aio.secure_channel(address, credentials, named)


def headers(context: "grpc.aio.ServicerContext[Any, Any]") -> dict[str, str]:
    return {key: str(value) for key, value in context.invocation_metadata() or ()}


async def write_all(
    context: "grpc.aio.ServicerContext[Any, T]", messages: AsyncGenerator[T, None]
) -> None:
    """Streams a reply, and closes `messages` as soon as the caller has gone.

    grpcio would close a generator that is cancelled during a write only once it is collected.
    """
    async with aclosing(messages):
        async for message in messages:
            try:
                await context.write(message)
            except grpc.aio.InternalError:  # how a write that was blocked learns of a cancellation
                return


class _KeyInterceptor(grpc.aio.ServerInterceptor):
    """Refuses a call without a valid key, on every service but health."""

    def __init__(self, keys: AcceptedKeys) -> None:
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


@dataclass(frozen=True)
class Server:
    """A started gRPC server."""

    address: str
    port: int
    _server: grpc.aio.Server
    _health: health.aio.HealthServicer
    _services: tuple[str, ...]

    async def set_serving(self, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in ("", *self._services):
            await self._health.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)

    async def release_connections(self) -> None:
        """Stops listening, and tells clients to connect anew. Returns once no call is open."""
        await self._server.stop(math.inf)


@asynccontextmanager
async def run_server(
    host: str,
    port: int,
    services: Mapping[str, Callable[[grpc.aio.Server], None]],
    keys: AcceptedKeys,
    tls: Tls | None = None,
    message_bytes: int = _MESSAGE_BYTES,
) -> AsyncIterator[Server]:
    """Serves `services` (full name: the function that adds it), with health and reflection.

    Health starts as NOT_SERVING. Leaving the block cancels the calls that are still open.
    """
    listen(host, port).close()  # grpcio's own error does not say why a port cannot be had
    limit = ("grpc.max_receive_message_length", min(message_bytes, 2**31 - 1))
    server = grpc.aio.server(
        options=[*_SHARED_OPTIONS, *_SERVER_OPTIONS, limit], interceptors=[_KeyInterceptor(keys)]
    )
    for add in services.values():
        add(server)
    health_service = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    names = [*services, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)
    if tls:
        credentials = grpc.ssl_server_credentials(
            [(tls.key, tls.certificate)], tls.authority, require_client_auth=bool(tls.authority)
        )
        port = server.add_secure_port(join_address(host, port), credentials)
    else:
        port = server.add_insecure_port(join_address(host, port))
    running = Server(join_address(host, port), port, server, health_service, tuple(services))
    await running.set_serving(False)
    await server.start()
    watching = asyncio.create_task(open_files.watch())
    try:
        yield running
    finally:
        watching.cancel()
        await server.stop(_FLUSH_SECONDS)
