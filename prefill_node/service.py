"""The Prefill RPC: queues a pass, and sends each layer as soon as its KV is there."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from functools import partial

import grpc

from engine.loader import Engine
from kvrelay.internal.compute_thread import ComputeThread
from kvrelay.internal.cost import compute_seconds
from kvrelay.internal.node import Context, Node
from kvrelay.internal.rpc import write_all
from kvrelay.v1.node_pb2 import NODE_ROLE_PREFILL, NodeStatus
from kvrelay.v1.prefill_pb2 import Commit, PrefillRequest, PrefillResponse
from kvrelay.v1.prefill_pb2_grpc import PrefillServicer, add_PrefillServicer_to_server
from prefill_node.runner import Pass, Runner
from prefill_node.sender import layer_chunks


class PrefillNode(Node, PrefillServicer):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._runner = Runner(engine)
        compute = ComputeThread(self._runner.step, engine.pool)
        super().__init__(
            engine.fingerprint, engine.config.vocab_size, engine.budget.max_model_len, compute
        )

    def services(self) -> dict[str, Callable[[grpc.aio.Server], None]]:
        own = {"kvrelay.v1.Prefill": partial(add_PrefillServicer_to_server, self)}
        return super().services() | own

    async def Prefill(self, request: PrefillRequest, context: Context) -> None:  # type: ignore[override]
        tokens = request.token_ids
        await self.check_call(context, request.expected, tokens, len(tokens))
        if request.held_tokens > len(tokens):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "held_tokens is past the prompt.")
        await write_all(context, self._responses(request))

    async def _responses(self, request: PrefillRequest) -> AsyncGenerator[PrefillResponse, None]:
        tokens = list(request.token_ids)
        runner, arrived, ready = self._runner, time.monotonic(), asyncio.Event()
        loop = asyncio.get_running_loop()

        def on_layer() -> None:
            loop.call_soon_threadsafe(ready.set)

        job = Pass(
            request_id=request.request_id,
            tokens=tokens,
            due=arrived + compute_seconds(self._engine.speed.cost, 0, len(tokens)),
            on_layer=on_layer,
        )
        self.compute.submit(lambda: runner.scheduler.add(job))
        try:
            # A slow reader delays only this loop, since the pass goes on into the cache.
            wanted = range(request.held_tokens, len(tokens))
            for layer in range(self._engine.kv_shape.layers):
                while job.slot is None or job.progress.layers <= layer:
                    await ready.wait()
                    ready.clear()
                for chunk in layer_chunks(runner.kv, job.slot, layer, wanted):
                    runner.counters.kv_bytes += len(chunk.data)
                    yield PrefillResponse(chunk=chunk)
            waited = time.monotonic() - arrived - job.compute_seconds
            yield PrefillResponse(
                commit=Commit(waited_seconds=waited, compute_seconds=job.compute_seconds)
            )
        finally:
            self.compute.submit(lambda: runner.remove(job))

    def load(self) -> NodeStatus:
        jobs, kv, cost = self._runner.scheduler.jobs, self._runner.kv, self._engine.speed.cost
        running = sum(job.slot is not None for job in jobs)
        return NodeStatus(
            role=NODE_ROLE_PREFILL,
            device="cpu",
            kernels=self._engine.backend.name,
            running=running,
            waiting=len(jobs) - running,
            request_ids=[job.request_id for job in jobs],
            kv_tokens_held=kv.held_tokens,
            kv_tokens_total=kv.total_tokens,
            backlog_seconds=sum(
                compute_seconds(cost, 0, len(job.tokens)) * (1 - job.progress.share) for job in jobs
            ),
            cost=cost,
            counters=self._runner.counters,
        )
