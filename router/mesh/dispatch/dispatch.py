"""Gets one request's tokens from the mesh, over as many attempts as it takes.

Failover, draining and preemption are one mechanism: the request is sent again with the tokens
emitted so far.
"""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace

from opentelemetry.trace import Span, SpanKind

from kvrelay.internal.scheduling.prefix_keys import block_keys
from kvrelay.internal.telemetry import traces
from kvrelay.v1.common_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    FINISH_REASON_UNSPECIFIED,
    TokenLogprobs,
)
from kvrelay.v1.decode_pb2 import DecodeRequest, Interruption, PrefillTarget, Tokens
from router.errors import Overloaded
from router.mesh.dispatch.retries import Retries, cause_name, describe
from router.mesh.nodes.call import Interrupted
from router.mesh.nodes.node import Node
from router.mesh.nodes.recent import TtftSample
from router.mesh.nodes.registry import Registry
from router.mesh.routing.candidate import Candidate, Demand, Rules
from router.mesh.routing.estimate import Route
from router.mesh.routing.policy import choose_route
from router.requests.request import ValidRequest

logger = logging.getLogger(__name__)

_OUTGROWN = Interruption(cause=Interruption.CAUSE_PREEMPTED, detail="it outgrew the node")
_LOOK_SECONDS = 0.1  # between looks for a decode node


class Dispatch:
    def __init__(
        self,
        request: ValidRequest,
        registry: Registry,
        rules: Rules,
        count_resumption: Callable[[str], None],
    ) -> None:
        self.first_route: Route | None = None  # gave the first token, or is being tried for it
        self.predicted_ttft_seconds = 0.0  # on that route, from the request's arrival
        self.queue_seconds = 0.0  # of the time to first token, what was no work on that route
        self.cached_tokens = 0
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.leader: Route | None = None  # another choice has just computed the prompt there
        self._request = request
        self._registry = registry
        self._rules = rules
        self._count_resumption = count_resumption
        self._retries = Retries()
        self._emitted: list[int] = []
        self._most_cached = len(request.prompt_token_ids)

    async def tokens(self, traceparent: str) -> AsyncGenerator[Tokens, None]:
        """Ends after a message with a finish reason, or raises. Closing it frees the nodes."""
        request_id = self._request.arrival.id
        for attempt in itertools.count():
            demand = self._demand()
            while (route := self._choose(demand)) is None:
                self._retries.raise_if_any_was_full()
                self._registry.check_expected(demand.length)
                if not attempt and self._rules.ttft_slo is not None:
                    self._registry.check_serving()  # rather than wait past the limit
                await asyncio.sleep(_LOOK_SECONDS)
            if not self._emitted:
                self.queue_seconds = self._request.arrival.age_seconds
                self.predicted_ttft_seconds = self.queue_seconds + route.ttft_seconds
                if not (attempt or self.leader):  # after that, work has been spent
                    _check_slo(self.predicted_ttft_seconds, self._rules.ttft_slo)
                self.first_route, self.leader, self.prompt_logprobs = route, None, []
            # A status may still list the last attempt, which must not cancel this one's booking.
            call_id = f"{request_id}.{attempt}" if attempt else request_id
            emitted_before = len(self._emitted)
            try:
                with traces.span("attempt", SpanKind.CLIENT, traceparent) as span:
                    async with aclosing(self._attempt(demand, route, call_id, span)) as messages:
                        async for tokens in messages:
                            yield tokens
                return
            except Interrupted as stop:
                _log(request_id, route, stop.interruption)
                if not attempt:  # a retry finds this attempt's work, which is no cache hit
                    self._most_cached = max(leg.cached_tokens for leg in route.legs if leg)
                progressed = len(self._emitted) > emitted_before
                pause = self._retries.record(route, stop, progressed=progressed)
                self._count_resumption(cause_name(stop.interruption))
            await asyncio.sleep(pause)

    @property
    def _length(self) -> int:
        return len(self._request.prompt_token_ids) + len(self._emitted)

    @property
    def _top_prompt_logprobs(self) -> int | None:
        """If set, the decode node must compute every position, whatever is cached."""
        return None if self._emitted else self._request.top_prompt_logprobs

    def _demand(self) -> Demand:
        request = self._request
        cacheable = [*request.prompt_token_ids, *self._emitted][:-1]
        # Few open-ended answers reach the end of the context, so a small node may begin one.
        output = len(self._emitted) + 1 if request.open_ended else request.max_tokens
        return Demand(
            tokens=self._length,
            length=len(request.prompt_token_ids) + output,
            keys=block_keys(cacheable, request.salt) if self._top_prompt_logprobs is None else (),
            arrival=request.arrival.at,
            priority=request.options.priority,
        )

    def _choose(self, demand: Demand) -> Route | None:
        registry, rules = self._registry, self._rules
        if self._retries.must_prefill_locally or self._top_prompt_logprobs is not None:
            rules = rules._replace(disaggregate="never")
        demand = replace(demand, broken_links=self._retries.broken_links | registry.broken_links())
        prefills, now, turn = registry.candidates("prefill"), time.monotonic(), next(registry.turns)
        # The node's status may not show the prompt yet, so the policy could send this elsewhere.
        if self.leader and (route := choose_route(demand, [], self._holders(), rules, now, turn)):
            return route
        for decodes in self._retries.decode_choices(registry.candidates("decode")):
            if route := choose_route(demand, prefills, decodes, rules, now, turn):
                return route
        return None

    def _holders(self) -> list[Candidate]:
        """The leader's decode node, if it still has the prompt."""
        identity = self.leader and self.leader.decode.node.identity
        return [
            node
            for node in self._registry.candidates("decode")
            if node.identity == identity
            and self._registry.node("decode", node.address).ledger.status.caches_prefixes
        ]

    async def _attempt(
        self, demand: Demand, route: Route, call_id: str, span: Span
    ) -> AsyncGenerator[Tokens, None]:
        """One Decode.Generate call. Nothing waits between the choice of route and its booking."""
        decode = self._registry.node("decode", route.decode.node.address)
        nodes = [decode]
        if route.prefill:
            nodes.append(self._registry.node("prefill", route.prefill.node.address))
        span.set_attributes({f"kvrelay.{node.role}": node.address for node in nodes})
        call = decode.generate(self._decode_request(route, call_id), span)

        def let_go(node: Node) -> None:
            node.ledger.release(call_id)
            node.calls.discard(call)

        try:
            for node in nodes:
                node.ledger.book(call_id, demand, route, time.monotonic())
                node.calls.add(call)
            async with aclosing(call.tokens()) as messages:
                async for tokens in messages:
                    self.prompt_logprobs += tokens.prompt_logprobs
                    if not (tokens.token_ids or tokens.finish_reason):
                        continue  # a long prompt's logprobs take several messages
                    self._record(tokens, nodes)
                    if len(nodes) > 1:  # the prefill node's part is over
                        let_go(nodes.pop())
                    if tokens.finish_reason == FINISH_REASON_LENGTH and self._can_outgrow(route):
                        tokens.finish_reason = FINISH_REASON_UNSPECIFIED
                        yield tokens
                        raise Interrupted(_OUTGROWN)
                    yield tokens
                    if tokens.finish_reason:
                        return
        finally:
            call.cancel()
            for node in nodes:
                let_go(node)

    def _decode_request(self, route: Route, call_id: str) -> DecodeRequest:
        request = self._request
        target = None
        if leg := route.prefill:
            target = PrefillTarget(address=leg.node.peer_address, expected=leg.node.identity)
        return DecodeRequest(
            request_id=call_id,
            expected=route.decode.node.identity,
            prompt_token_ids=request.prompt_token_ids,
            emitted_token_ids=self._emitted,
            sampling=request.sampling,
            max_tokens=request.max_tokens,
            stop_token_ids=sorted(request.stop_token_ids),
            min_tokens=request.options.min_tokens,
            grammar=request.grammar,
            top_logprobs=request.options.top_logprobs,
            top_prompt_logprobs=self._top_prompt_logprobs,
            prefill=target,
            age_seconds=request.arrival.age_seconds,
            priority=request.options.priority,
            cache_salt=request.salt,
            max_stall_seconds=self._rules.max_stall_seconds,
            expected_seconds=route.ttft_seconds,
        )

    def _record(self, tokens: Tokens, nodes: list[Node]) -> None:
        emitted = self._emitted
        if tokens.index != len(emitted):
            raise Interrupted.by_failure(f"sent token {tokens.index} in place of {len(emitted)}")
        if not emitted:
            self._record_start(tokens, nodes)
        emitted.extend(tokens.token_ids)
        # A complete answer must never be resumed, even if the node's last message is lost.
        if emitted and emitted[-1] in self._request.stop_token_ids:
            tokens.finish_reason = FINISH_REASON_STOP
        elif len(emitted) >= self._request.max_tokens:
            tokens.finish_reason = FINISH_REASON_LENGTH

    def _record_start(self, tokens: Tokens, nodes: list[Node]) -> None:
        self.cached_tokens = min(tokens.cached_tokens, self._most_cached)
        self.queue_seconds += max(0, tokens.waited_seconds)
        ttft, predicted = self._request.arrival.age_seconds, self.predicted_ttft_seconds
        for node in nodes:
            node.recent.add(TtftSample(ttft, predicted, self._length, self.cached_tokens))

    def _can_outgrow(self, route: Route) -> bool:
        """Whether the answer has only met this node's limit, and so needs a larger node."""
        unfinished = len(self._emitted) < self._request.max_tokens
        return unfinished and self._length >= route.decode.node.max_model_len


def _check_slo(predicted: float, slo: float | None) -> None:
    if slo is not None and predicted > slo:
        raise Overloaded(
            f"The first token would take about {predicted:.3g} s, and this server's limit is "
            f"{slo:g} s. Try again later, or with a shorter prompt.",
            code="ttft_slo_exceeded",
            retry_seconds=predicted - slo,
        )


def _log(request_id: str, route: Route, interruption: Interruption) -> None:
    routine = interruption.cause in (
        Interruption.CAUSE_PREEMPTED,
        Interruption.CAUSE_DRAINING,
        Interruption.CAUSE_FULL,
    )
    logger.log(
        logging.DEBUG if routine else logging.WARNING,
        "Request %(request_id)s on %(decode)s, prefill %(prefill)s: %(cause)s",
        {
            "request_id": request_id,
            "decode": route.decode.node.address,
            "prefill": route.prefill_name,
            "cause": describe(interruption),
        },
    )
