"""The Prefill RPC: queues a pass, and sends each layer as soon as its KV is there."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from functools import partial

import grpc
from opentelemetry.trace import Span

from engine.loader import Engine
from kvrelay.internal.compute_thread import ComputeThread
from kvrelay.internal.kv_wire import payload_bytes
from kvrelay.internal.node import Context, Node, traced
from kvrelay.internal.prefix import block_keys
from kvrelay.internal.rpc import write_all
from kvrelay.v1.node_pb2 import NodeStatus
from kvrelay.v1.prefill_pb2 import KV_DTYPE_INT8, Commit, PrefillRequest, PrefillResponse
from kvrelay.v1.prefill_pb2_grpc import PrefillServicer, add_PrefillServicer_to_server
from prefill_node.load import describe
from prefill_node.runner import Pass, Runner
from prefill_node.sender import layer_chunks
from prefill_node.settings import PrefillSettings

PAUSE_SECONDS = 30.0  # for which a pass without a caller is kept


class PrefillNode(Node, PrefillServicer):
    def __init__(self, engine: Engine, settings: PrefillSettings) -> None:
        self._engine = engine
        self._runner = Runner(engine)
        self._calls: set[Pass] = set()
        super().__init__(
            settings,
            engine.fingerprint,
            engine.config.vocab_size,
            engine.budget.max_model_len,
            ComputeThread(self._runner.step, engine.pool, engine.progress),
            self._runner.scheduler.slots.prefixes,
        )

    def services(self) -> dict[str, Callable[[grpc.aio.Server], None]]:
        own = {"kvrelay.v1.Prefill": partial(add_PrefillServicer_to_server, self)}
        return super().services() | own

    def load(self) -> NodeStatus:
        status = describe(self._runner.scheduler, time.monotonic())
        status.device, status.kernels = "cpu", self._engine.backend.name
        status.counters.CopyFrom(self._runner.counters)
        return status

    def open_calls(self) -> int:
        return len(self._calls)

    async def Prefill(self, request: PrefillRequest, context: Context) -> None:  # type: ignore[override]
        tokens = request.token_ids
        await self.check_call(context, request, tokens, len(tokens))
        if request.held_tokens > len(tokens):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "held_tokens is past the prompt.")
        if self.draining:
            await context.abort(grpc.StatusCode.ABORTED, "The node is draining.")
        if sum(not job.lease for job in self._calls) >= self.settings.max_waiting_requests:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "The queue is full.")
        with traced("prefill", context, request) as span:
            await write_all(context, self._responses(request, span))

    async def _responses(
        self, request: PrefillRequest, span: Span
    ) -> AsyncGenerator[PrefillResponse, None]:
        runner, arrived, ready = self._runner, time.monotonic(), asyncio.Event()
        wanted = range(request.held_tokens, len(request.token_ids))
        if not wanted:
            yield PrefillResponse(commit=Commit())
            return
        as_int8 = request.dtype == KV_DTYPE_INT8 or self.settings.kv_wire_dtype == "int8"
        job = self._enqueue(request, ready)
        try:
            # A slow reader delays only this loop, since the pass goes on into the cache.
            back_to_back = False
            for layer in range(self._engine.kv_shape.layers):
                while job.lease is None or job.layers <= layer:
                    await ready.wait()
                    ready.clear()
                    back_to_back = False
                kv = runner.kv.read(job.lease.slot.index, layer, wanted)
                for response in layer_chunks(kv, layer, wanted.start, as_int8=as_int8):
                    response.chunk.back_to_back, back_to_back = back_to_back, True
                    runner.counters.kv_bytes += payload_bytes(response.chunk, kv.shape[3])
                    yield response
            commit = Commit(
                compute_seconds=job.compute_seconds,
                waited_seconds=job.layer_at - arrived - job.compute_seconds,
                cached_tokens=job.begin,
            )
            runner.counters.waited_seconds += max(commit.waited_seconds, 0)
            span.set_attributes({f"kvrelay.{f.name}": value for f, value in commit.ListFields()})
            yield PrefillResponse(commit=commit)
        finally:
            self._let_go(job)

    def _enqueue(self, request: PrefillRequest, ready: asyncio.Event) -> Pass:
        tokens, loop = list(request.token_ids), asyncio.get_running_loop()

        def on_layer() -> None:
            loop.call_soon_threadsafe(ready.set)

        caching = self.settings.enable_prefix_caching
        job = Pass(
            request_id=request.request_id,
            tokens=tokens,
            keys=block_keys(tokens, request.cache_salt) if caching else (),
            waiting_since=time.monotonic() - request.age_seconds,
            priority=request.priority,
            on_layer=on_layer,
        )
        self._calls.add(job)
        self.compute.submit(lambda: self._runner.scheduler.add(job))
        return job

    def _let_go(self, job: Pass) -> None:
        scheduler, submit = self._runner.scheduler, self.compute.submit
        self._calls.remove(job)
        submit(lambda: scheduler.remove(job))
        if not job.computed:
            expire = partial(scheduler.expire, job)
            asyncio.get_running_loop().call_later(PAUSE_SECONDS, submit, expire)
