"""What prefill and decode nodes do alike: their identity, their status stream and their life."""

import asyncio
import contextlib
import logging
import math
import secrets
import signal
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from functools import partial
from typing import Any

import grpc
import uvloop

from kvrelay.internal import rpc
from kvrelay.internal.compute_thread import ComputeThread
from kvrelay.internal.prefix import HeldPrefixes
from kvrelay.internal.settings import NodeSettings
from kvrelay.v1 import node_pb2_grpc
from kvrelay.v1.common_pb2 import Fingerprint, NodeIdentity
from kvrelay.v1.decode_pb2 import DecodeRequest
from kvrelay.v1.node_pb2 import NODE_STATE_READY, NodeStatus, WatchRequest
from kvrelay.v1.prefill_pb2 import PrefillRequest

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]
Request = DecodeRequest | PrefillRequest

STATUS_SECONDS = (0.02, 0.5)  # the shortest and the longest gap between two statuses
_CORES_POLL_SECONDS = 0.05  # lent cores come and go unannounced, and change the node's speed


class Node(node_pb2_grpc.NodeServicer):
    """A role subclasses this, adds its own RPC, and says what its load is."""

    def __init__(
        self,
        settings: NodeSettings,
        fingerprint: Fingerprint,
        vocab_size: int,
        max_model_len: int,
        compute: ComputeThread,
        prefixes: HeldPrefixes,
    ) -> None:
        self.settings = settings
        self.identity = NodeIdentity(boot_id=secrets.token_hex(8), fingerprint=fingerprint)
        self.max_model_len = max_model_len
        self.compute = compute
        self._vocab_size = vocab_size
        self._prefixes = prefixes
        self._advertised_address = ""
        self._changed = asyncio.Event()

    def services(self) -> dict[str, Callable[[grpc.aio.Server], None]]:
        return {"kvrelay.v1.Node": partial(node_pb2_grpc.add_NodeServicer_to_server, self)}

    def load(self) -> NodeStatus:
        """The role's part of the status."""
        raise NotImplementedError

    async def Watch(self, request: WatchRequest, context: Context) -> None:  # type: ignore[override]
        await rpc.write_all(context, self._statuses())

    async def _statuses(self) -> AsyncGenerator[NodeStatus, None]:
        with self._prefixes.watch() as prefix_changes:
            while True:
                changed, cores, status = self._changed, self.compute.cores.width(), self.load()
                # After the load, so that a prefix is never between coming and held.
                status.prefixes.CopyFrom(prefix_changes())
                status.identity.CopyFrom(self.identity)
                status.state = NODE_STATE_READY
                status.protocol_version = rpc.PROTOCOL_VERSION
                status.max_model_len = self.max_model_len
                status.advertised_address = self._advertised_address
                status.caches_prefixes = self.settings.enable_prefix_caching
                yield status
                await self._news(changed, cores)

    async def _news(self, changed: asyncio.Event, cores: int) -> None:
        shortest, longest = STATUS_SECONDS
        await asyncio.sleep(shortest)
        for _ in range(round(longest / _CORES_POLL_SECONDS)):
            if changed.is_set() or self.compute.cores.width() != cores:
                return
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), _CORES_POLL_SECONDS)

    async def check_call(
        self, context: Context, request: Request, tokens: Sequence[int], positions: int
    ) -> None:
        """Aborts a call that is meant for another node, or that this one cannot take."""
        expected = request.expected
        if (expected.boot_id, expected.fingerprint) != (
            self.identity.boot_id,
            self.identity.fingerprint,
        ):
            await context.abort(
                grpc.StatusCode.FAILED_PRECONDITION, "The node has restarted, or has another model."
            )
        if not tokens or max(tokens) >= self._vocab_size:
            await context.abort(
                grpc.StatusCode.INVALID_ARGUMENT,
                f"Expected at least one token id, all below {self._vocab_size}.",
            )
        if not 0 <= request.age_seconds < math.inf:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "age_seconds must be at least 0.")
        if positions > self.max_model_len:
            await context.abort(
                grpc.StatusCode.OUT_OF_RANGE,
                f"{positions} tokens are more than this node's limit of {self.max_model_len}.",
            )

    @contextlib.asynccontextmanager
    async def serving(self, host: str, port: int) -> AsyncIterator[str]:
        """Yields the address. If the compute thread fails, the block ends with its error."""
        loop = asyncio.get_running_loop()

        def announce() -> None:
            loop.call_soon_threadsafe(self._announce)

        async with (
            rpc.run_server(host, port, self.services()) as server,
            asyncio.TaskGroup() as tasks,
        ):
            if advertised := self.settings.advertise_address:
                self._advertised_address = _with_port(advertised, server.address)
            tasks.create_task(asyncio.to_thread(self.compute.run, announce))
            try:
                await server.set_serving(True)
                yield server.address
            finally:
                self.compute.stop()

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


def _with_port(host_or_address: str, listening: str) -> str:
    has_port = ":" in host_or_address.rpartition("]")[2]
    return host_or_address if has_port else f"{host_or_address}:{listening.rpartition(':')[2]}"


def run_until_signalled(node: Node, host: str, port: int) -> None:
    async def main() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with node.serving(host, port) as address:
            log.info("Ready on %s", address)
            await stop.wait()

    # Between steps the compute thread needs the GIL, and by default would wait up to 5 ms for it.
    sys.setswitchinterval(0.0005)
    uvloop.run(main())
