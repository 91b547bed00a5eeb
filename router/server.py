"""Starts and stops a router."""

import asyncio
import gc
import logging
import os
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import uvloop

from kvrelay.internal.errors import SetupError
from kvrelay.internal.host.signals import StopSignals, let_tasks_unwind
from kvrelay.internal.net import rpc, sockets
from kvrelay.internal.net.http_server import serve_http
from kvrelay.internal.net.tls import Tls
from kvrelay.internal.settings import parse_address
from router.api.grpc.service import SERVICE_NAME, InferenceService
from router.api.http.app import create_app
from router.mesh.nodes.registry import Registry
from router.model.served_model import Model
from router.service import Service
from router.settings import RouterSettings
from router.work.helpers import ForkServer
from router.work.workers import Workers

logger = logging.getLogger(__name__)

# How long a busy thread may keep the GIL from the event loop, which needs it often for each token.
_GIL_SECONDS = 0.001
# A full collection stops every stream, for longer the more requests are open. With these, one comes
# after 2.5 million new objects, where Python's own would allow 70,000.
_GC_THRESHOLDS = (5000, 10, 50)


@dataclass(frozen=True)
class Running:
    url: str
    grpc_address: str
    service: Service


def run(settings: RouterSettings) -> None:
    """Serves until SIGTERM or SIGINT, and then drains."""
    _check_addresses(settings)
    if not (settings.api_key or sockets.is_loopback(settings.host)):
        logger.warning("There is no --api-key, so anyone who reaches this router can use it")
    # Each call has one text, so the library's threads add nothing, and they do not survive a fork.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    model = Model.load(settings)
    fork_server = ForkServer(model)
    sys.setswitchinterval(_GIL_SECONDS)
    gc.set_threshold(*_GC_THRESHOLDS)
    uvloop.run(_serve_until_signal(settings, model, fork_server))


async def _serve_until_signal(
    settings: RouterSettings, model: Model, fork_server: ForkServer
) -> None:
    signals = StopSignals()
    loop = asyncio.get_running_loop()
    lost_helpers = asyncio.Event()

    def drain_for_restart() -> None:
        loop.remove_reader(fork_server.socket.fileno())
        lost_helpers.set()
        signal.raise_signal(signal.SIGTERM)

    loop.add_reader(fork_server.socket.fileno(), drain_for_restart)
    async with serving(settings, model, fork_server) as running:
        logger.info("Listening at %s, gRPC at %s", running.url, running.grpc_address)
        await signals.wait()
        service = running.service
        service.registry.begin_drain()
        await signals.let_finish(lambda: service.admission.open_requests, settings.drain_timeout)
    await let_tasks_unwind()
    if lost_helpers.is_set():
        sys.exit("The router has stopped, because the process that forks its helpers was killed.")


@asynccontextmanager
async def serving(
    settings: RouterSettings, model: Model, fork_server: ForkServer | None = None
) -> AsyncIterator[Running]:
    """Runs a router's HTTP and gRPC fronts for the length of the block."""
    tls = settings.public_tls()
    async with AsyncExitStack() as stack:
        registry = Registry(model.fingerprint, settings)
        service = Service(model, registry, settings, Workers(model, fork_server))
        try:
            grpc_address = await stack.enter_async_context(_serve_grpc(service, settings, tls))
            app = create_app(service, settings.allowed_origins)
            files = settings.ssl_certfile, settings.ssl_keyfile
            http = serve_http(app, settings.host, settings.port, *files)
            url = await stack.enter_async_context(http)
            yield Running(url, grpc_address, service)
        finally:
            # Before the fronts stop, so that they can still tell each open stream why it ends.
            await registry.close()


@asynccontextmanager
async def _serve_grpc(
    service: Service, settings: RouterSettings, tls: Tls | None
) -> AsyncIterator[str]:
    async def report_health() -> None:
        async for can_serve in service.registry.serving_changes():
            await server.set_serving(can_serve)

    services = {SERVICE_NAME: InferenceService(service).add_to}
    async with rpc.run_server(
        settings.host, settings.grpc_port, services, service.keys, tls, settings.max_body_bytes
    ) as server:
        reporter = asyncio.create_task(report_health())
        try:
            yield server.address
        finally:
            reporter.cancel()


def _check_addresses(settings: RouterSettings) -> None:
    if not settings.decode:
        raise SetupError("A router needs a decode node. Give at least one --decode HOST:PORT.")
    for address in (*settings.prefill, *settings.decode):
        try:
            parse_address(address)
        except ValueError as error:
            raise SetupError(f"{address!r} is not a node's address: {error}.") from error
