"""The Encode RPC: queues a call's inputs, and answers with a vector or a score for each."""

import asyncio
import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import NoReturn

import grpc
import numpy as np

from engine.encode_pass import EncoderInput
from engine.loading.encoder import LoadedEncoder
from kvrelay.internal.node.base import Context, Node, traced
from kvrelay.internal.node.compute_thread import ComputeThread
from kvrelay.internal.scheduling.prefix_cache import CachedKeys
from kvrelay.internal.scheduling.queueing import AGEING
from kvrelay.v1.node_pb2 import NODE_ROLE_PREFILL, NodeStatus
from kvrelay.v1.prefill_pb2 import EncodeRequest, EncodeResponse
from kvrelay.v1.prefill_pb2_grpc import PrefillServicer, add_PrefillServicer_to_server
from prefill_node.encode.runner import Call, EncodeRunner
from prefill_node.links import core_pool
from prefill_node.settings import PrefillSettings


class EncodeNode(Node, PrefillServicer):
    def __init__(self, model: LoadedEncoder, settings: PrefillSettings) -> None:
        self._model = model
        self._runner = EncodeRunner(model)
        self._open_calls = 0
        self._core_pool = core_pool(settings)
        super().__init__(
            settings,
            model.fingerprint,
            model.network.vocab_size,
            model.max_model_len,
            ComputeThread(self._runner, model.host.pool, model.host.progress),
            CachedKeys(),
        )

    def services(self) -> dict[str, Callable[[grpc.aio.Server], None]]:
        own = {"kvrelay.v1.Prefill": partial(add_PrefillServicer_to_server, self)}
        return super().services() | own

    def load(self) -> NodeStatus:
        calls, counters, piece_seconds = self._runner.snapshots.latest
        running = sum(call.is_running for call in calls)
        status = NodeStatus(
            role=NODE_ROLE_PREFILL,
            device="cpu",
            kernels=self._model.backend.name,
            running=running,
            waiting=len(calls) - running,
            request_ids=[call.request_id for call in calls],
            cost=self._model.speed.cost().message(),
            counters=counters,
            prompt_step_seconds=piece_seconds,
            core_pool=self._core_pool,
        )
        now = time.monotonic()
        for call in calls:
            priority, order = call.rank
            status.queue.add(
                priority=priority,
                rank_seconds=order - AGEING * now,
                seconds=call.seconds,
                tenant=call.tenant,
            )
        return status

    def open_calls(self) -> int:
        return self._open_calls

    async def Encode(self, request: EncodeRequest, context: Context) -> EncodeResponse:
        tokens = list(request.token_ids)
        await self.check_call(context, request, tokens, max(request.lengths, default=0))
        try:
            inputs = _split_inputs(request, tokens, self._model.network.token_types)
        except ValueError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        # Nothing waits from here until the call is counted, or a burst would pass these checks.
        if self.draining:
            await context.abort(grpc.StatusCode.ABORTED, "The node is draining.")
        if self._open_calls >= self.settings.max_waiting_requests:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "The queue is full.")
        with traced("encode", context, request):
            call = await self._compute(request, inputs)
        return EncodeResponse(
            values=call.outputs.astype("<f4", copy=False).tobytes(),
            width=call.outputs.shape[1],
            waited_seconds=call.waited_seconds or 0.0,
        )

    async def _refuse_kv(self, request: object, context: Context) -> NoReturn:
        await context.abort(
            grpc.StatusCode.INVALID_ARGUMENT, "This node's model embeds or scores, and has no KV."
        )

    Prefill = TimeLink = Filler = _refuse_kv  # type: ignore[assignment]

    async def _compute(self, request: EncodeRequest, inputs: list[EncoderInput]) -> Call:
        """Returns the call with its outputs. If it is cancelled, what is left is dropped."""
        done = asyncio.Event()
        loop = asyncio.get_running_loop()

        def on_done() -> None:
            loop.call_soon_threadsafe(done.set)

        now = time.monotonic()
        call = Call(
            request_id=request.request_id,
            lengths=list(request.lengths),
            request_tokens=max(request.remaining_tokens, len(request.token_ids)),
            waiting_since=now - request.age_seconds,
            priority=request.priority,
            key_digest=request.tenant,
            inputs=inputs,
            outputs=np.empty((len(inputs), self._model.backend.program.output.width), np.float32),
            on_done=on_done,
            arrived_at=now,
        )
        scheduler = self._runner.scheduler
        self._open_calls += 1
        self.compute.submit(partial(scheduler.add, call))
        try:
            await done.wait()
            return call
        finally:
            self._open_calls -= 1
            if not done.is_set():
                self.compute.submit(partial(scheduler.remove, call))


def _split_inputs(
    request: EncodeRequest, tokens: list[int], known_types: int
) -> list[EncoderInput]:
    """Raises ValueError, with a message for the caller, if the request's lists disagree."""
    if sum(request.lengths) != len(tokens) or 0 in request.lengths:
        raise ValueError("lengths must be 1 or more, and add up to the number of token ids.")
    types = list(request.token_type_ids)
    if types and len(types) != len(tokens):
        raise ValueError("Expected a token type for each token id, or none.")
    if known_types < 2:  # it tells none apart, whatever its tokenizer gives
        types = []
    if types and max(types) >= known_types:
        raise ValueError(f"Expected token types below {known_types}.")
    bounds = itertools.pairwise(itertools.accumulate(request.lengths, initial=0))
    return [EncoderInput(tokens[start:stop], types[start:stop]) for start, stop in bounds]
