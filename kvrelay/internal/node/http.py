"""A node's optional HTTP port, for Prometheus and for probes that have no certificate."""

from contextlib import AbstractAsyncContextManager

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from kvrelay.internal.net.http_server import serve_http
from kvrelay.internal.node.base import Node
from kvrelay.internal.telemetry.metrics import NodeCollector, metrics_response, process_registry
from kvrelay.v1.node_pb2 import NODE_STATE_READY, NodeState


def serve_node_http(node: Node, address: str, port: int) -> AbstractAsyncContextManager[str]:
    """`address` is the node's name in its metrics."""
    registry = process_registry()
    registry.register(NodeCollector(lambda: {address: node.load()}))

    async def metrics(request: Request) -> Response:
        return metrics_response(registry)

    async def health(request: Request) -> Response:
        state = NodeState.Name(node.state).removeprefix("NODE_STATE_").lower()
        return JSONResponse({"status": state}, 200 if node.state == NODE_STATE_READY else 503)

    async def live(request: Request) -> Response:
        return JSONResponse({"status": "live"})

    routes = [Route("/metrics", metrics), Route("/health", health), Route("/live", live)]
    return serve_http(Starlette(routes=routes), node.settings.host, port)
