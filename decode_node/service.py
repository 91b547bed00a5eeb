"""The Generate RPC: reserves pages, fetches the prompt's KV if told to, and streams tokens."""

import asyncio
import math
from collections.abc import AsyncGenerator, Callable
from functools import partial

import grpc

from decode_node.runner import Runner
from decode_node.scheduler import State
from decode_node.stream import Stream
from decode_node.transfer import fetch_kv
from engine.kv.shape import BLOCK_TOKENS
from engine.loader import Engine
from kvrelay.internal.compute_thread import ComputeThread
from kvrelay.internal.cost import compute_seconds
from kvrelay.internal.node import Context, Node
from kvrelay.internal.rpc import write_all
from kvrelay.v1.decode_pb2 import DecodeRequest, DecodeResponse, PrefillTarget
from kvrelay.v1.decode_pb2_grpc import DecodeServicer, add_DecodeServicer_to_server
from kvrelay.v1.node_pb2 import NODE_ROLE_DECODE, NodeStatus


class DecodeNode(Node, DecodeServicer):
    def __init__(self, engine: Engine, max_seqs: int, max_tokens: int) -> None:
        self._engine = engine
        self._runner = Runner(engine, max_seqs, max_tokens)
        compute = ComputeThread(self._runner.step, engine.pool)
        super().__init__(
            engine.fingerprint, engine.config.vocab_size, engine.budget.max_model_len, compute
        )

    def services(self) -> dict[str, Callable[[grpc.aio.Server], None]]:
        own = {"kvrelay.v1.Decode": partial(add_DecodeServicer_to_server, self)}
        return super().services() | own

    async def Generate(self, request: DecodeRequest, context: Context) -> None:  # type: ignore[override]
        stream = Stream.of(request, self.max_model_len)
        await self.check_call(context, request.expected, stream.tokens, len(stream.tokens) + 1)
        if fault := _fault_in(request):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, fault)
        await write_all(context, self._responses(stream, request.prefill))

    async def _responses(
        self, stream: Stream, target: PrefillTarget
    ) -> AsyncGenerator[DecodeResponse, None]:
        scheduler = self._runner.scheduler
        self.compute.submit(lambda: scheduler.add(stream))
        # A task of its own, so that a preemption can end it.
        transfer = asyncio.create_task(self._transfer(stream, target))
        try:
            while True:
                response = await stream.responses.get()
                yield response
                if response.HasField("interruption") or response.tokens.finish_reason:
                    return
        finally:
            transfer.cancel()
            transfer.add_done_callback(
                lambda _: self.compute.submit(lambda: scheduler.release(stream))
            )

    async def _transfer(self, stream: Stream, target: PrefillTarget) -> None:
        if not stream.remote:
            return
        runner = self._runner
        await stream.reserved.wait()
        if failure := await fetch_kv(stream, target, runner.kv, runner.counters):
            stream.responses.put_nowait(DecodeResponse(interruption=failure))
        else:
            self.compute.submit(lambda: runner.scheduler.received(stream))

    def load(self) -> NodeStatus:
        scheduler, cost = self._runner.scheduler, self._engine.speed.cost
        streams = scheduler.sequences.copy()
        waiting = sum(stream.state is State.WAITING for stream in streams)
        return NodeStatus(
            role=NODE_ROLE_DECODE,
            device="cpu",
            kernels=self._engine.backend.name,
            running=len(streams) - waiting,
            waiting=waiting,
            streaming=sum(stream.has_output for stream in streams),
            request_ids=[stream.request_id for stream in streams],
            kv_tokens_held=scheduler.pool.held * BLOCK_TOKENS,
            kv_tokens_total=scheduler.pool.size * BLOCK_TOKENS,
            backlog_seconds=sum(
                compute_seconds(cost, len(s.tokens) - 1 if s.remote else s.computed, len(s.tokens))
                for s in streams
            ),
            cost=cost,
            counters=self._runner.counters,
        )


def _fault_in(request: DecodeRequest) -> str | None:
    if request.max_tokens <= len(request.emitted_token_ids):
        return "max_tokens must be more than the tokens already emitted."
    if not (0 <= request.sampling.temperature < math.inf and 0 < request.sampling.top_p <= 1):
        return "temperature must be at least 0, and top_p above 0 and at most 1."
    if not 0 <= request.age_seconds < math.inf:
        return "age_seconds must be at least 0."
    return None
