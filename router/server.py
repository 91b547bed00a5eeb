"""Starts and stops a router."""

import asyncio
import gc
import logging
import os
import signal
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import uvloop

from kvrelay.internal.errors import SetupError
from kvrelay.internal.host.signals import Hangups, StopSignals, let_tasks_unwind
from kvrelay.internal.net import rpc, sockets
from kvrelay.internal.net.http_server import HttpServer, serve_http
from kvrelay.internal.net.tls import Tls
from router.api.grpc.service import SERVICE_NAME, InferenceService
from router.api.http.app import create_app
from router.catalogue import check_nodes
from router.lineup import Lineup, Listing
from router.model.served_model import Model
from router.reload import ReadConfig, follow_config, follow_serve, lineup_of
from router.service import Service
from router.settings import RouterSettings
from router.work.helpers import ForkServer

logger = logging.getLogger(__name__)

_REOPEN_SECONDS = 0.01

# How long a busy thread may keep the GIL from the event loop, which needs it often for each token.
_GIL_SECONDS = 0.001
# A full collection stops every stream, for longer the more requests are open. With these, one comes
# after 2.5 million new objects, where Python's own would allow 70,000.
_GC_THRESHOLDS = (5000, 10, 50)

Follower = Callable[[Service], Coroutine[Any, Any, None]]  # gives it each new lineup


@dataclass(frozen=True)
class Running:
    http: HttpServer
    grpc: rpc.Server
    grpc_tls: Tls | None
    service: Service

    @property
    def url(self) -> str:
        return self.http.url

    @property
    def grpc_address(self) -> str:
        return self.grpc.address


def run(models: Sequence[RouterSettings], hangups: Hangups, read_again: ReadConfig) -> None:
    """Serves the models until SIGTERM or SIGINT, and then drains. SIGHUP reloads."""
    lineup = lineup_of(models)
    follow = partial(follow_config, started_with=lineup.settings, hangups=hangups, read=read_again)
    _run(lineup, follow)


def run_supervised() -> None:
    """Serves what `kvrelay serve` says, which has made stdin a socket to itself."""
    link = Connection(os.dup(sys.stdin.fileno()))
    lineup: Lineup = link.recv()
    _run(lineup, partial(follow_serve, link=link, number=lineup.number))


def _run(lineup: Lineup, follow: Follower) -> None:
    settings = lineup.settings
    if not (settings.api_key or sockets.is_loopback(settings.host)):
        logger.warning("There is no --api-key, so anyone who reaches this router can use it")
    # Each call has one text, so the library's threads add nothing, and they do not survive a fork.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    models = {listing: Model.load(listing.settings) for listing in lineup.listings}
    for listing, model in models.items():
        check_nodes(listing, model)
    fork_server = ForkServer({listing.key: model for listing, model in models.items()})
    sys.setswitchinterval(_GIL_SECONDS)
    gc.set_threshold(*_GC_THRESHOLDS)
    uvloop.run(_serve_until_signal(settings, models, fork_server, follow))


async def _serve_until_signal(
    settings: RouterSettings,
    models: dict[Listing, Model],
    fork_server: ForkServer,
    follow: Follower,
) -> None:
    signals = StopSignals()
    loop = asyncio.get_running_loop()
    lost_helpers = asyncio.Event()

    def drain_for_restart() -> None:
        loop.remove_reader(fork_server.socket.fileno())
        lost_helpers.set()
        signal.raise_signal(signal.SIGTERM)

    loop.add_reader(fork_server.socket.fileno(), drain_for_restart)
    async with serving(settings, models, fork_server) as running:
        logger.info("Listening at %s, gRPC at %s", running.url, running.grpc_address)
        models.clear()  # so that one which is removed is freed
        service = running.service
        following = asyncio.create_task(follow(service))
        await signals.wait()
        following.cancel()
        service.begin_drain()
        # A balancer moves only new connections. One that stayed would be refused to the end.
        running.http.release_connections()
        releasing = asyncio.create_task(running.grpc.release_connections())
        reopened = asyncio.create_task(_reopen_grpc(running, settings))
        await signals.let_finish(lambda: service.admission.open_requests, settings.drain_timeout)
        reopened.cancel()
    await releasing
    await let_tasks_unwind()
    if lost_helpers.is_set():
        sys.exit("The router has stopped, because the process that forks its helpers was killed.")


@asynccontextmanager
async def serving(
    settings: RouterSettings, models: Mapping[Listing, Model], fork_server: ForkServer | None = None
) -> AsyncIterator[Running]:
    """Runs a router's HTTP and gRPC fronts for the length of the block."""
    tls = settings.public_tls()
    async with AsyncExitStack() as stack:
        service = Service(settings, models, fork_server)
        try:
            serving_grpc = _serve_grpc(service, settings, settings.grpc_port, tls)
            grpc = await stack.enter_async_context(serving_grpc)
            app = create_app(service, settings.allowed_origins)
            files = settings.ssl_certfile, settings.ssl_keyfile
            serving_http = serve_http(app, settings.host, settings.port, *files)
            http = await stack.enter_async_context(serving_http)
            yield Running(http, grpc, tls, service)
        finally:
            # Before the fronts stop, so that they can still tell each open stream why it ends.
            await service.close()


async def _reopen_grpc(running: Running, settings: RouterSettings) -> None:
    """Serves a draining router's gRPC port again, so that health checks get NOT_SERVING.

    grpcio can let go of connections only by closing the port, which it does in the background.
    """
    while True:
        with suppress(SetupError):
            async with _serve_grpc(running.service, settings, running.grpc.port, running.grpc_tls):
                await asyncio.Future()
        await asyncio.sleep(_REOPEN_SECONDS)


@asynccontextmanager
async def _serve_grpc(
    service: Service, settings: RouterSettings, port: int, tls: Tls | None
) -> AsyncIterator[rpc.Server]:
    async def report_health() -> None:
        async for can_serve in service.serving_changes():
            await server.set_serving(can_serve)

    largest = service.admission.max_body_bytes
    services = {SERVICE_NAME: InferenceService(service).add_to}
    async with rpc.run_server(settings.host, port, services, service.keys, tls, largest) as server:
        reporter = asyncio.create_task(report_health())
        try:
            yield server
        finally:
            reporter.cancel()
