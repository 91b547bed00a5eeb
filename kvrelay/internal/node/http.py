"""A node's optional HTTP port, for Prometheus and for probes that have no certificate."""

import socket
from contextlib import AbstractAsyncContextManager

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from kvrelay.internal.net.http_server import HttpServer, serve_http
from kvrelay.internal.net.sockets import is_loopback, join_address
from kvrelay.internal.node.base import Node
from kvrelay.internal.telemetry.metrics import NodeCollector, metrics_response, process_registry
from kvrelay.v1.node_pb2 import NODE_STATE_READY, NodeState


def serve_node_http(
    node: Node, grpc_port: int, port: int
) -> AbstractAsyncContextManager[HttpServer]:
    async def metrics(request: Request) -> Response:
        scraped_at, _ = request.scope["server"]
        host = _host_label(node.settings.host, scraped_at)
        address = node.advertised_address or join_address(host, grpc_port)
        registry = process_registry()
        registry.register(NodeCollector(lambda: {address: node.load()}))
        return metrics_response(registry)

    async def health(request: Request) -> Response:
        state = NodeState.Name(node.state).removeprefix("NODE_STATE_").lower()
        return JSONResponse({"status": state}, 200 if node.state == NODE_STATE_READY else 503)

    async def live(request: Request) -> Response:
        return JSONResponse({"status": "live"})

    routes = [Route("/metrics", metrics), Route("/health", health), Route("/live", live)]
    return serve_http(Starlette(routes=routes), node.settings.host, port)


def _host_label(listens_on: str, scraped_at: str) -> str:
    """Returns the node's host as routers know it, so that their metrics can be joined with its own.

    A scrape over loopback, as by a sidecar, would give every container the same one.
    """
    is_ambiguous = is_loopback(scraped_at) and not is_loopback(listens_on)
    return socket.gethostname() if is_ambiguous else scraped_at
