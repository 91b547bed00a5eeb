"""The Generate RPC: reserves pages, fetches the prompt's KV if told to, and streams tokens."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from functools import partial

import grpc
from opentelemetry.trace import Span, SpanKind, StatusCode

from decode_node.rpc.intake import Intake
from decode_node.rpc.transfer import Fetcher
from decode_node.scheduling.load import describe
from decode_node.scheduling.scheduler import Limits
from decode_node.scheduling.sequence import State
from decode_node.settings import DecodeSettings
from decode_node.step.runner import Runner
from decode_node.stream import Failure, NotFiniteError, Stream
from engine.loading.loader import Engine
from kvrelay.internal.grammar.compiler import GrammarError, Grammars
from kvrelay.internal.net.rpc import write_all
from kvrelay.internal.node.base import Context, Node, traced
from kvrelay.internal.node.compute_thread import ComputeThread
from kvrelay.internal.telemetry import traces
from kvrelay.v1.decode_pb2 import DecodeRequest, DecodeResponse, Interruption, PrefillTarget
from kvrelay.v1.decode_pb2_grpc import DecodeServicer, add_DecodeServicer_to_server
from kvrelay.v1.node_pb2 import NodeStatus

_MOVE = DecodeResponse(interruption=Interruption(cause=Interruption.CAUSE_DRAINING))


class DecodeNode(Node, DecodeServicer):
    def __init__(
        self, engine: Engine, settings: DecodeSettings, grammars: Grammars | None = None
    ) -> None:
        limits = Limits(settings.max_num_seqs, settings.max_waiting_requests, settings.step_tokens)
        self._engine = engine
        self._runner = runner = Runner(engine, limits, settings.speculative_config)
        self._intake = Intake(engine.config.vocab_size, grammars)
        self._streams: set[Stream] = set()
        super().__init__(
            settings,
            engine.fingerprint,
            engine.config.vocab_size,
            engine.budget.max_model_len,
            ComputeThread(runner.step, engine.pool, engine.progress),
            runner.scheduler.pool.prefixes,
        )
        as_int8 = settings.kv_wire_dtype == "int8"
        self._fetcher = Fetcher(runner, self.membership, as_int8=as_int8)

    def services(self) -> dict[str, Callable[[grpc.aio.Server], None]]:
        own = {"kvrelay.v1.Decode": partial(add_DecodeServicer_to_server, self)}
        return super().services() | own

    def load(self) -> NodeStatus:
        status = describe(self._runner.scheduler, self._runner.timings, time.monotonic())
        status.device, status.kernels = self._engine.device, self._engine.backend.name
        status.counters.CopyFrom(self._runner.counters)
        status.decode.failed_links.update(self._fetcher.failed_links.reasons)
        return status

    def open_calls(self) -> int:
        return len(self._streams)

    async def begin_drain(self) -> None:
        """Requests that hold nothing lose nothing by moving at once."""
        await super().begin_drain()
        for stream in self._streams:
            if stream.state is State.WAITING:
                stream.responses.put_nowait(_MOVE)

    def end_drain(self) -> None:
        for stream in self._streams:
            stream.responses.put_nowait(_MOVE)

    async def Generate(self, request: DecodeRequest, context: Context) -> None:  # type: ignore[override]
        stream = Stream.of(request, self.max_model_len, caching=self.settings.enable_prefix_caching)
        await self.check_call(context, request, stream.tokens, len(stream.tokens) + 1)
        if fault := self._intake.fault_in(request):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, fault)
        with traced("decode", context, request) as span:
            try:
                stream.editor = await self._intake.editor(request, stream.draw)
                await write_all(context, self._responses(stream, request.prefill, span))
            except GrammarError as error:
                reason = f"The grammar cannot be followed: {error}"
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, reason)
            except NotFiniteError as error:  # any other node would find the same
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

    async def _responses(
        self, stream: Stream, target: PrefillTarget, span: Span
    ) -> AsyncGenerator[DecodeResponse, None]:
        if self.draining:
            yield _MOVE
            return
        scheduler = self._runner.scheduler
        self._streams.add(stream)
        self.compute.submit(lambda: scheduler.add(stream))
        # A task of its own, so that a preemption can end it.
        transfer = asyncio.create_task(self._transfer(stream, target, span))
        try:
            while True:
                response = await stream.responses.get()
                if isinstance(response, Failure):
                    raise response
                yield response
                if response.HasField("interruption") or response.tokens.finish_reason:
                    return
        finally:
            self._streams.remove(stream)
            transfer.cancel()
            transfer.add_done_callback(
                lambda _: self.compute.submit(lambda: scheduler.release(stream))
            )

    async def _transfer(self, stream: Stream, target: PrefillTarget, parent: Span) -> None:
        await stream.reserved.wait()  # never set for a stream that needs no transfer
        with traces.span("transfer", SpanKind.CLIENT, traces.as_parent(parent)) as span:
            if failure := await self._fetcher.fetch(stream, target, span):
                span.set_status(StatusCode.ERROR, failure.detail)
                stream.responses.put_nowait(DecodeResponse(interruption=failure))
            else:
                self.compute.submit(lambda: self._runner.scheduler.received(stream))
