"""The Generate RPC: reserves pages, fetches the prompt's KV if told to, and streams tokens."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable
from functools import partial

import grpc
from opentelemetry.trace import Span, SpanKind, StatusCode

from decode_node.rpc.intake import Intake
from decode_node.rpc.store import PagedStore
from decode_node.rpc.transfer import Fetcher
from decode_node.scheduling.load import describe
from decode_node.scheduling.scheduler import SchedulerConfig
from decode_node.scheduling.sequence import Transfer
from decode_node.settings import DecodeSettings
from decode_node.step.core import EngineCore
from decode_node.step.stream import Failure, Mailbox, NotFiniteError, StagingTooSmallError, Stream
from engine.kv.store.file_format import precision_name
from engine.kv.store.store import KvStore
from engine.loading.loaded_model import LoadedModel
from kvrelay.internal.grammar.compiler import GrammarError, Grammars
from kvrelay.internal.net.rpc import write_all
from kvrelay.internal.node.base import Context, Node, traced
from kvrelay.internal.node.compute_thread import ComputeThread
from kvrelay.internal.telemetry import traces
from kvrelay.v1.decode_pb2 import DecodeRequest, DecodeResponse, Interruption
from kvrelay.v1.decode_pb2_grpc import DecodeServicer, add_DecodeServicer_to_server
from kvrelay.v1.node_pb2 import NodeStatus

log = logging.getLogger(__name__)

_MOVE = DecodeResponse(interruption=Interruption(cause=Interruption.CAUSE_DRAINING))


class DecodeNode(Node, DecodeServicer):
    def __init__(
        self, engine: LoadedModel, settings: DecodeSettings, grammars: Grammars | None = None
    ) -> None:
        config = SchedulerConfig(
            settings.max_num_seqs, settings.max_waiting_requests, settings.step_tokens
        )
        self._engine = engine
        self._core = EngineCore(engine, config, settings.speculative_config)
        self._intake = Intake(engine.config.vocab_size, grammars)
        self._mailboxes: set[Mailbox] = set()  # one for each open call
        pages = self._core.pages
        pool = pages.scheduler.pool
        precision = precision_name(engine.precision, settings.kv_wire_dtype)
        store = None
        if not engine.gpu:
            store = KvStore.open(settings, engine.fingerprint, precision, pages.incoming.spec)
        elif settings.kv_store_dir:  # no error, since `serve` gives all its nodes the same flags
            log.warning("A GPU node keeps no KV store. --kv-store-dir serves prefill nodes only.")
        super().__init__(
            settings,
            engine.fingerprint,
            engine.config.vocab_size,
            engine.budget.max_model_len,
            ComputeThread(self._core, engine.host.pool, engine.progress),
            cached_keys=pool.cached_keys[0],
            cached_window_keys=pool.cached_window_keys,
            store=store,
            adapters=engine.adapters,
        )
        self._core.has_commands = self.compute.has_commands
        self._paged_store = store and PagedStore(store, self._core, self.compute, engine.speed.cost)
        as_int8 = settings.kv_wire_dtype == "int8"
        self._fetcher = Fetcher(pages.incoming, self.membership, precision, as_int8=as_int8)

    def services(self) -> dict[str, Callable[[grpc.aio.Server], None]]:
        own = {"kvrelay.v1.Decode": partial(add_DecodeServicer_to_server, self)}
        return super().services() | own

    def load(self) -> NodeStatus:
        snapshot = self._core.snapshots.latest
        now = time.monotonic()
        status = describe(snapshot.load, self._engine.speed.cost(), now)
        status.state_tokens = self._engine.cache_spec.state_tokens
        status.device = self._engine.device
        status.kernels = self._engine.backend.name
        status.counters.CopyFrom(snapshot.counters)
        self._fetcher.add_to(status, now)
        if self._paged_store:
            self._paged_store.add_to(status)
        return status

    def open_calls(self) -> int:
        return len(self._mailboxes)

    async def begin_drain(self) -> None:
        await super().begin_drain()
        self.compute.submit(self._core.evacuate_waiting)

    def end_drain(self) -> None:
        for mailbox in self._mailboxes:
            mailbox.events.put_nowait(_MOVE)

    async def Generate(self, request: DecodeRequest, context: Context) -> None:  # type: ignore[override]
        caching = self.settings.enable_prefix_caching
        stream = Stream.of(request, Mailbox(), self.max_model_len, caching=caching)
        await self.check_call(context, request, stream.tokens, len(stream.tokens) + 1)
        if fault := self._intake.fault_in(request):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, fault)
        stream.adapter = self._engine.adapter_number(request.adapter)
        with traced("decode", context, request) as span:
            try:
                stream.processor = await self._intake.logits_processor(request, stream.sampling)
                await write_all(context, self._responses(request, stream, span))
            except GrammarError as error:
                reason = f"The grammar cannot be followed: {error}"
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, reason)
            except (NotFiniteError, StagingTooSmallError) as error:  # as on any node like it
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

    async def _responses(
        self, request: DecodeRequest, stream: Stream, span: Span
    ) -> AsyncGenerator[DecodeResponse, None]:
        """Hands the stream to the compute thread, and acts on the events that come back."""
        if self.draining:
            yield _MOVE
            return
        mailbox = stream.mailbox
        arrival = stream.arrival
        self._mailboxes.add(mailbox)

        async def fetch(transfer: Transfer) -> None:
            with traces.span("transfer", SpanKind.CLIENT, traces.as_parent(span)) as child:
                result = await self._fetcher.fetch(request, arrival, transfer, child)
                if isinstance(result, Interruption):
                    child.set_status(StatusCode.ERROR, result.detail)
                    mailbox.events.put_nowait(DecodeResponse(interruption=result))
                else:
                    self.compute.submit(partial(self._core.commit_transfer, stream, result))

        def abort(_: object = None) -> None:
            self.compute.submit(partial(self._core.abort, stream))

        fetching: asyncio.Task[None] | None = None  # a task, so that a preemption can end it
        try:
            if self._paged_store:
                await self._paged_store.load_and_add(stream)
                if self.draining:  # the drain began before the stream was in the queue
                    self.compute.submit(self._core.evacuate_waiting)
            else:
                self.compute.submit(partial(self._core.add, stream))
            while True:
                event = await mailbox.events.get()
                if isinstance(event, Failure):
                    raise event
                if isinstance(event, Transfer):
                    fetching = asyncio.create_task(fetch(event))
                    continue
                yield event
                if event.HasField("interruption") or event.tokens.finish_reason:
                    return
        finally:
            self._mailboxes.remove(mailbox)
            if fetching:
                fetching.cancel()
                fetching.add_done_callback(abort)  # only then does nothing write its pages
            else:
                abort()
