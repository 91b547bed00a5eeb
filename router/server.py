"""Starts and stops a router."""

import asyncio
import logging
import signal
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass

import uvicorn
import uvloop

from kvrelay.internal import rpc
from kvrelay.internal.errors import SetupError
from kvrelay.internal.settings import parse_address
from router.grpc_api import SERVICE_NAME, InferenceService
from router.http_api.app import create_app
from router.mesh.registry import Registry
from router.model import Model
from router.service import Service
from router.settings import RouterSettings

logger = logging.getLogger(__name__)

# At shutdown, how long a client that has stopped reading gets to take its error event.
_GRACE_SECONDS = 2
# Longer than clients and load balancers keep an idle connection, so that they close it first.
_KEEP_ALIVE_SECONDS = 620


@dataclass(frozen=True)
class Endpoints:
    url: str
    grpc_address: str


def run(settings: RouterSettings) -> None:
    """Serves until SIGTERM or SIGINT."""
    _check_addresses(settings)
    uvloop.run(_serve_until_signal(settings, Model.load(settings)))


async def _serve_until_signal(settings: RouterSettings, model: Model) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with serving(settings, model) as endpoints:
        logger.info("Listening at %s, gRPC at %s", endpoints.url, endpoints.grpc_address)
        await stop.wait()


@asynccontextmanager
async def serving(settings: RouterSettings, model: Model) -> AsyncIterator[Endpoints]:
    async with AsyncExitStack() as stack:
        registry = Registry(model.fingerprint, settings.prefill, settings.decode)
        service = Service(model, registry, settings)
        try:
            grpc_address = await stack.enter_async_context(_serve_grpc(service, settings))
            url = await stack.enter_async_context(_serve_http(service, settings))
            yield Endpoints(url, grpc_address)
        finally:
            # Before the fronts stop, so that they can still tell each open stream why it ends.
            await registry.close()


@asynccontextmanager
async def _serve_grpc(service: Service, settings: RouterSettings) -> AsyncIterator[str]:
    async def report_health() -> None:
        async for can_serve in service.registry.serving_changes():
            await server.set_serving(can_serve)

    services = {SERVICE_NAME: InferenceService(service).add_to}
    async with rpc.run_server(settings.host, settings.grpc_port, services) as server:
        reporter = asyncio.create_task(report_health())
        try:
            yield server.address
        finally:
            reporter.cancel()


@asynccontextmanager
async def _serve_http(service: Service, settings: RouterSettings) -> AsyncIterator[str]:
    config = uvicorn.Config(
        create_app(service),
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level=logging.WARNING,
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    server = _HttpServer(config)
    with rpc.listen(settings.host, settings.port) as listener:
        # Connections inherit this. Without it a token can wait 40 ms for the last one's ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        running = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://{rpc.join_address(settings.host, listener.getsockname()[1])}"
        finally:
            server.should_exit = True
            await running


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn's own handler would wait for every stream, then raise the signal again.
        yield


def _check_addresses(settings: RouterSettings) -> None:
    if not settings.decode:
        raise SetupError("A router needs a decode node. Give at least one --decode HOST:PORT.")
    for address in (*settings.prefill, *settings.decode):
        try:
            parse_address(address)
        except ValueError as error:
            raise SetupError(f"{address!r} is not a node's address: {error}.") from error
