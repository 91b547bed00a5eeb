"""Nodes that speak the real protocol over real gRPC, and do as a test says."""

import asyncio
import itertools
import uuid
from contextlib import AsyncExitStack
from functools import partial

import grpc
import numpy as np

from kvrelay.internal.net import rpc
from kvrelay.internal.net.membership import Membership
from kvrelay.v1 import decode_pb2_grpc, node_pb2, node_pb2_grpc
from kvrelay.v1.common_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    Logprob,
    TokenLogprobs,
)
from kvrelay.v1.decode_pb2 import DecodeResponse, Interruption, Tokens
from kvrelay.v1.prefill_pb2 import EncodeRequest, EncodeResponse


async def until(condition):
    """Waits for a plain or async function to give something true, and returns it."""
    async with asyncio.timeout(60):
        while True:
            result = condition()
            if result := (await result if asyncio.iscoroutine(result) else result):
                return result
            await asyncio.sleep(0.01)


class Call:
    """One Decode.Generate call. A script is an async function that takes one."""

    def __init__(self, request, context, node):
        self.request = request
        self.context = context
        self.cancelled = False
        self._node = node
        self._index = len(request.emitted_token_ids)

    async def emit(self, count):
        """Sends the answer's next tokens in one message. Returns whether that ended it."""
        request = self.request
        room = self._node.status.max_model_len - len(request.prompt_token_ids)
        tokens = Tokens(index=self._index, cached_tokens=self._node.cached_tokens)
        while len(tokens.token_ids) < count and not tokens.finish_reason:
            token_id = self._node.answer[self._index % len(self._node.answer)]
            self._index += 1
            tokens.token_ids.append(token_id)
            if request.HasField("top_logprobs"):
                tokens.logprobs.append(_logprobs(token_id, request.top_logprobs))
            if token_id in request.stop_token_ids:
                tokens.finish_reason = FINISH_REASON_STOP
            elif self._index == min(request.max_tokens, room):
                tokens.finish_reason = FINISH_REASON_LENGTH
        await self.context.write(DecodeResponse(tokens=tokens))
        return bool(tokens.finish_reason)

    async def finish(self, per_message=1):
        while not await self.emit(per_message):
            pass

    async def refuse(self, reason):
        await self.context.abort(grpc.StatusCode.INVALID_ARGUMENT, reason)

    async def interrupt(self, cause):
        await self.context.write(DecodeResponse(interruption=Interruption(cause=cause)))


class EncodeCall:
    """One Prefill.Encode call. Its script runs first, and the reply follows if that returns."""

    def __init__(self, request, context):
        self.request = request
        self.context = context
        self.cancelled = False

    def response(self, scores):
        token_ids = iter(self.request.token_ids)
        inputs = [list(itertools.islice(token_ids, length)) for length in self.request.lengths]
        rows = np.array(
            [[len(each) - 8] if scores else scripted_row(each) for each in inputs], "<f4"
        )
        return EncodeResponse(values=rows.tobytes(), width=rows.shape[1])


def scripted_row(token_ids):
    """The embedding that a scripted node gives."""
    return [len(token_ids), token_ids[0], max(token_ids), -sum(token_ids)]


def _logprobs(token_id, count):
    """The chosen token is the likeliest, and every other one is impossible."""
    chosen = Logprob(token_id=token_id, logprob=-0.5)
    others = [Logprob(token_id=1000 + i, logprob=float("-inf")) for i in range(count)]
    return TokenLogprobs(chosen=chosen, top=[chosen, *others][:count])


def interrupts(cause, after=0):
    async def script(call):
        for _ in range(after):
            await call.emit(1)
        await call.interrupt(cause)

    return script


def hangs(after=0):
    async def script(call):
        for _ in range(after):
            await call.emit(1)
        await asyncio.Event().wait()

    return script


class ScriptedNode:
    """Runs one of `scripts` for each call, and when none is left, gives the whole answer."""

    def __init__(
        self, role, fingerprint, answer, *, weights="weights", backlog_seconds=0, **status
    ):
        self.role = role
        self.answer = answer
        self.scripts = []
        self.calls = []
        self.cached_tokens = 0
        self.silent = False
        self.address = "127.0.0.1:0"
        defaults = {
            "role": f"NODE_ROLE_{role.upper()}",
            "state": node_pb2.NODE_STATE_READY,
            "protocol_version": rpc.PROTOCOL_VERSION,
            "max_model_len": 1000,
            "cost": {"per_token_seconds": 0.01},
            "decode": {"room_tokens": 10_000, "room_requests": 100},
        }
        self.status = node_pb2.NodeStatus(**defaults | status)
        self.status.identity.fingerprint.CopyFrom(fingerprint)
        self.status.identity.fingerprint.weights = weights
        self.set_backlog(backlog_seconds)
        self._running = AsyncExitStack()

    def set_backlog(self, seconds):
        """Work that nothing overtakes."""
        del self.status.queue[:]
        if seconds:
            self.status.queue.add(priority=-100, seconds=seconds)

    async def start(self):
        """A later start is a restart at the same address."""
        self.status.identity.boot_id = uuid.uuid4().hex
        services = {
            "kvrelay.v1.Node": partial(node_pb2_grpc.add_NodeServicer_to_server, self),
            "kvrelay.v1.Decode": partial(decode_pb2_grpc.add_DecodeServicer_to_server, self),
            "kvrelay.v1.Prefill": self._add_encode,
        }
        host, _, port = self.address.partition(":")
        server = await self._running.enter_async_context(
            rpc.run_server(host, int(port), services, Membership().keys)
        )
        self.address = server.address

    async def stop(self):
        await self._running.aclose()

    async def Watch(self, request, context):
        while True:
            if not self.silent:
                await context.write(self.status)
            await asyncio.sleep(0.02)

    async def Generate(self, request, context):
        await self._run_script(Call(request, context, self), Call.finish)

    async def Encode(self, request, context):
        call = EncodeCall(request, context)
        await self._run_script(call, lambda _: asyncio.sleep(0))
        return call.response(self.status.identity.fingerprint.encoder.startswith("score"))

    async def _run_script(self, call, default):
        self.calls.append(call)
        try:
            await (self.scripts.pop(0) if self.scripts else default)(call)
        except asyncio.CancelledError:
            call.cancelled = True
            raise

    def _add_encode(self, server):
        handler = grpc.unary_unary_rpc_method_handler(
            self.Encode, EncodeRequest.FromString, EncodeResponse.SerializeToString
        )
        service = grpc.method_handlers_generic_handler("kvrelay.v1.Prefill", {"Encode": handler})
        server.add_generic_rpc_handlers([service])
