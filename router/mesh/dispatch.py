"""Gets one request's tokens from the mesh, over as many attempts as it takes.

Failover, draining and preemption are one mechanism: the request is sent again with the tokens
emitted so far.
"""

import asyncio
import itertools
import logging
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager

import grpc

from kvrelay.v1.common_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_UNSPECIFIED,
    Fingerprint,
)
from kvrelay.v1.decode_pb2 import DecodeRequest, Interruption, PrefillTarget, Tokens
from router.errors import InvalidRequest, Unavailable
from router.mesh.policy import Demand, Route, choose_route
from router.mesh.registry import Registry
from router.mesh.retries import Retries, describe
from router.request import ValidRequest
from router.settings import Disaggregate

logger = logging.getLogger(__name__)

_OUTGROWN = Interruption(cause=Interruption.CAUSE_PREEMPTED, detail="it outgrew the node")


class _Interrupted(Exception):
    """An attempt has ended before the answer did."""

    def __init__(self, interruption: Interruption) -> None:
        self.interruption = interruption

    @classmethod
    def by_failure(cls, detail: str) -> "_Interrupted":
        return cls(Interruption(detail=detail))


class Dispatch:
    def __init__(self, request: ValidRequest, registry: Registry, mode: Disaggregate) -> None:
        self.first_route: Route | None = None  # gave the first token, or is being tried for it
        self._request = request
        self._registry = registry
        self._mode = mode
        self._retries = Retries()
        self._emitted: list[int] = []
        self._fingerprint: Fingerprint | None = None

    async def tokens(self) -> AsyncGenerator[Tokens, None]:
        """Ends after a message with a finish reason, or raises. Closing it frees the nodes."""
        request_id = self._request.arrival.id
        for attempt in itertools.count():
            self._registry.check_serving()
            if (route := self._choose()) is None:
                raise Unavailable("No ready decode node can serve this request.")
            if not self._emitted:
                self.first_route = route
            # A status may still list the last attempt, which must not cancel this one's booking.
            call_id = f"{request_id}.{attempt}" if attempt else request_id
            emitted_before = len(self._emitted)
            try:
                async with aclosing(self._attempt(route, call_id)) as messages:
                    async for tokens in messages:
                        yield tokens
                return
            except _Interrupted as stop:
                _log(call_id, route, stop.interruption)
                progressed = len(self._emitted) > emitted_before
                pause = self._retries.record(route, stop.interruption, progressed=progressed)
            await asyncio.sleep(pause)

    @property
    def _length(self) -> int:
        return len(self._request.prompt_token_ids) + len(self._emitted)

    def _choose(self) -> Route | None:
        request = self._request
        # Few open-ended answers reach the end of the context, so a small node may begin one.
        output = len(self._emitted) + 1 if request.open_ended else request.max_tokens
        demand = Demand(
            tokens=self._length,
            length=len(request.prompt_token_ids) + output,
            fingerprint=self._fingerprint,
            broken_links=self._retries.broken_links,
        )
        # However many prefill nodes fail, the request gets one attempt that needs none.
        mode = "never" if self._retries.last_chance else self._mode
        prefills = self._registry.candidates("prefill")
        for decodes in self._retries.decode_choices(self._registry.candidates("decode")):
            if route := choose_route(demand, prefills, decodes, mode):
                return route
        return None

    async def _attempt(self, route: Route, call_id: str) -> AsyncGenerator[Tokens, None]:
        """One Decode.Generate call. Nothing waits between the choice of route and its booking."""
        decode = self._registry.node("decode", route.decode.node.address)
        decode.book(call_id, route.decode.work_seconds)
        prefill = None
        if route.prefill:
            prefill = self._registry.node("prefill", route.prefill.node.address)
            prefill.book(call_id, route.prefill.work_seconds)
        try:
            with _rpc_errors(), decode.generate(self._decode_request(route, call_id)) as responses:
                async for response in responses:
                    if response.HasField("interruption"):
                        raise _Interrupted(response.interruption)
                    if not response.HasField("tokens"):
                        continue
                    if prefill:  # a short pass can come and go between two statuses
                        prefill.release(call_id)
                    tokens = response.tokens
                    self._record(tokens, route)
                    if tokens.finish_reason == FINISH_REASON_LENGTH and self._can_outgrow(route):
                        tokens.finish_reason = FINISH_REASON_UNSPECIFIED
                        yield tokens
                        raise _Interrupted(_OUTGROWN)
                    yield tokens
                    if tokens.finish_reason:
                        return
            raise _Interrupted.by_failure("the stream ended early")
        finally:
            decode.release(call_id)
            if prefill:
                prefill.release(call_id)

    def _decode_request(self, route: Route, call_id: str) -> DecodeRequest:
        request = self._request
        target = None
        if leg := route.prefill:
            target = PrefillTarget(address=leg.node.address, expected=leg.node.identity)
        return DecodeRequest(
            request_id=call_id,
            expected=route.decode.node.identity,
            prompt_token_ids=request.prompt_token_ids,
            emitted_token_ids=self._emitted,
            sampling=request.sampling,
            max_tokens=request.max_tokens,
            stop_token_ids=sorted(request.stop_token_ids),
            top_logprobs=request.top_logprobs,
            prefill=target,
            age_seconds=request.arrival.age_seconds,
        )

    def _record(self, tokens: Tokens, route: Route) -> None:
        emitted = self._emitted
        if tokens.index != len(emitted):
            raise _Interrupted.by_failure(f"sent token {tokens.index} in place of {len(emitted)}")
        if not emitted:
            self._fingerprint = route.decode.node.identity.fingerprint
        emitted.extend(tokens.token_ids)
        # A complete answer must never be resumed, even if the node's last message is lost.
        if emitted and emitted[-1] in self._request.stop_token_ids:
            tokens.finish_reason = FINISH_REASON_STOP
        elif len(emitted) >= self._request.max_tokens:
            tokens.finish_reason = FINISH_REASON_LENGTH

    def _can_outgrow(self, route: Route) -> bool:
        """Whether the answer has only met this node's limit, and a larger node can go on."""
        unfinished = len(self._emitted) < self._request.max_tokens
        at_limit = self._length >= route.decode.node.max_model_len
        return unfinished and at_limit and self._choose() is not None


@contextmanager
def _rpc_errors() -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        if error.code() == grpc.StatusCode.INVALID_ARGUMENT:  # every node would say the same
            raise InvalidRequest(f"The decode node refused: {error.details()}") from error
        raise _Interrupted.by_failure(f"{error.code().name}: {error.details()}") from error


def _log(call_id: str, route: Route, interruption: Interruption) -> None:
    routine = interruption.cause in (Interruption.CAUSE_PREEMPTED, Interruption.CAUSE_DRAINING)
    logger.log(
        logging.DEBUG if routine else logging.WARNING,
        "Request %s on %s, prefill %s: %s",
        call_id,
        route.decode.node.address,
        route.prefill_name,
        describe(interruption),
    )
