"""What prefill and decode nodes do alike: their identity, their state and their status stream."""

import asyncio
import contextlib
import logging
import math
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol

import grpc
from opentelemetry.trace import Span, SpanKind

import kvrelay
from kvrelay.internal.host.cpus import CpuList
from kvrelay.internal.net import rpc
from kvrelay.internal.net.membership import Membership
from kvrelay.internal.node.compute_thread import ComputeThread
from kvrelay.internal.node.watchdog import Watchdog
from kvrelay.internal.scheduling.prefix_cache import CachedKeys
from kvrelay.internal.scheduling.stored_prefixes import StoredKeys
from kvrelay.internal.settings import NodeSettings
from kvrelay.internal.telemetry import traces
from kvrelay.v1 import node_pb2, node_pb2_grpc
from kvrelay.v1.common_pb2 import Fingerprint, NodeIdentity
from kvrelay.v1.decode_pb2 import DecodeRequest
from kvrelay.v1.node_pb2 import NodeState, NodeStatus, WatchRequest
from kvrelay.v1.prefill_pb2 import EncodeRequest, PrefillRequest
from kvrelay.v1.speech_pb2 import PieceCall

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]
Request = DecodeRequest | EncodeRequest | PrefillRequest

STATUS_SECONDS = (0.02, 0.5)  # the shortest and the longest gap between two statuses
_CORES_POLL_SECONDS = 0.05  # lent cores come and go unannounced, and change the node's speed


class Store(Protocol):
    """A node's KV on disk."""

    keys: StoredKeys

    @property
    def num_pending(self) -> int: ...
    def status(self) -> node_pb2.StoreStatus: ...
    def running(
        self, node_computes: Callable[[], bool]
    ) -> contextlib.AbstractContextManager[None]: ...


class Node(node_pb2_grpc.NodeServicer):
    """A role subclasses this, adds its own RPC, and says what its load is."""

    def __init__(
        self,
        settings: NodeSettings,
        fingerprint: Fingerprint,
        vocab_size: int,
        max_model_len: int,
        compute: ComputeThread,
        cached_keys: CachedKeys,
        cached_window_keys: CachedKeys | None = None,
        store: Store | None = None,
        adapters: Sequence[str] = (),
    ) -> None:
        self.settings = settings
        self.identity = NodeIdentity(boot_id=secrets.token_hex(8), fingerprint=fingerprint)
        self.max_model_len = max_model_len
        self.compute = compute
        self.membership = Membership.of(settings)
        self.watchdog = Watchdog(compute)
        self.draining = False
        self._vocab_size = vocab_size
        self._adapters = adapters
        self._cached_keys = cached_keys
        self._cached_window_keys = cached_window_keys or CachedKeys()
        self._store = store
        self.advertised_address = ""
        self._changed = asyncio.Event()
        self._server: rpc.Server | None = None

    def services(self) -> dict[str, Callable[[grpc.aio.Server], None]]:
        return {"kvrelay.v1.Node": partial(node_pb2_grpc.add_NodeServicer_to_server, self)}

    def load(self) -> NodeStatus:
        """Returns the role's part of the status, from the compute thread's latest snapshot."""
        raise NotImplementedError

    def open_calls(self) -> int:
        raise NotImplementedError

    def unfinished_work(self) -> int:
        """Counts what a drain waits for: the open calls, and the writes to the store."""
        return self.open_calls() + (self._store.num_pending if self._store else 0)

    async def begin_drain(self) -> None:
        """Turns new calls away from now on."""
        self.draining = True
        await self._report_state()

    def end_drain(self) -> None:
        """Hands over the calls that are still open, which have had their time."""

    @property
    def state(self) -> NodeState.ValueType:
        if self.watchdog.stuck:
            return node_pb2.NODE_STATE_STUCK
        return node_pb2.NODE_STATE_DRAINING if self.draining else node_pb2.NODE_STATE_READY

    async def Watch(self, request: WatchRequest, context: Context) -> None:  # type: ignore[override]
        await rpc.write_all(context, self._statuses())

    async def _statuses(self) -> AsyncGenerator[NodeStatus, None]:
        stored_keys = self._store.keys if self._store else StoredKeys()
        with (
            self._cached_keys.watch() as prefix_changes,
            self._cached_window_keys.watch() as window_changes,
            stored_keys.watch() as write_store_changes,
        ):
            while True:
                changed = self._changed
                cores = self.compute.cores.width()
                status = self.load()
                # After the load, so that a prefix is never between coming and held.
                status.prefixes.CopyFrom(prefix_changes())
                status.window_prefixes.MergeFrom(window_changes())
                has_more_keys = write_store_changes(status.store)
                status.identity.CopyFrom(self.identity)
                status.state = self.state
                status.protocol_version = rpc.PROTOCOL_VERSION
                status.model = self.settings.model_source.encode(errors="replace").decode()
                status.release = kvrelay.__version__
                status.max_model_len = self.max_model_len
                status.advertised_address = self.advertised_address
                status.caches_prefixes = self.settings.enable_prefix_caching
                status.chains = True
                status.adapters.extend(self._adapters)
                status.cpus = str(CpuList(sorted(self.compute.cores.pinned())))
                yield status
                await asyncio.sleep(STATUS_SECONDS[0])
                if not has_more_keys:
                    await self._wait_for_change(changed, cores)

    async def _wait_for_change(self, changed: asyncio.Event, cores: int) -> None:
        """Returns when the next status is due."""
        for _ in range(round(STATUS_SECONDS[1] / _CORES_POLL_SECONDS)):
            if changed.is_set() or self.compute.cores.width() != cores:
                return
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CORES_POLL_SECONDS):  # wait_for can lose a cancellation
                    await changed.wait()

    async def check_identity(self, context: Context, expected: NodeIdentity) -> None:
        """Aborts a call that is meant for another node."""
        own = self.identity
        if (expected.boot_id, expected.fingerprint) != (own.boot_id, own.fingerprint):
            await context.abort(
                grpc.StatusCode.FAILED_PRECONDITION, "The node has restarted, or has another model."
            )

    async def check_call(
        self, context: Context, request: Request, tokens: Sequence[int], positions: int
    ) -> None:
        """Aborts a call that is meant for another node, or that this one cannot take."""
        await self.check_identity(context, request.expected)
        adapter = "" if isinstance(request, EncodeRequest) else request.adapter
        if adapter and adapter not in self._adapters:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "The node lacks that adapter.")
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

        membership = self.membership
        async with (
            rpc.run_server(host, port, self.services(), membership.keys, membership.tls) as server,
            asyncio.TaskGroup() as tasks,
        ):
            self._server = server
            if advertised := self.settings.advertise_address:
                self.advertised_address = _with_port(advertised, server.address)
            tasks.create_task(asyncio.to_thread(self.compute.run, announce))
            watching = tasks.create_task(self.watchdog.run(self._report_state))
            try:
                await self._report_state()
                with self._running_store():
                    yield server.address
            finally:
                watching.cancel()
                self.compute.stop()

    def _running_store(self) -> contextlib.AbstractContextManager[None]:
        if not self._store:
            return contextlib.nullcontext()
        return self._store.running(lambda: self.compute.progress() is not None)

    async def _report_state(self) -> None:
        self._announce()
        if self._server:
            await self._server.set_serving(self.state == node_pb2.NODE_STATE_READY)

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


@contextlib.contextmanager
def traced(role: str, context: Context, request: Request | PieceCall) -> Iterator[Span]:
    """Opens the span of a node's part in a request, and logs its coming and going."""
    parent = rpc.headers(context).get(traces.HEADER, "")
    fields = {"request_id": request.request_id}
    log.debug("Request %(request_id)s has come", fields)
    try:
        with traces.span(role, SpanKind.SERVER, parent) as span:
            span.set_attribute("kvrelay.request_id", request.request_id)
            yield span
    finally:
        log.debug("Request %(request_id)s has left", fields)


def _with_port(host_or_address: str, listening: str) -> str:
    has_port = ":" in host_or_address.rpartition("]")[2]
    return host_or_address if has_port else f"{host_or_address}:{listening.rpartition(':')[2]}"
