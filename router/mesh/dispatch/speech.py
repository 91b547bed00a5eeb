"""Has a recording's pieces encoded by prefill nodes, and decoded by decode nodes.

Each of the two calls is routed and retried on its own, and the encoder's states pass through the
router. So a failure costs one call, and a decode node holds nothing for a piece that still waits
for the encoder.
"""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeVar

from opentelemetry.trace import Span

from kvrelay.internal.checkpoint.speech import PIECE_POSITIONS
from kvrelay.v1.speech_pb2 import (
    DecodePieceRequest,
    DecodePieceResponse,
    EncodePieceRequest,
    EncodePieceResponse,
    EncoderStates,
    PieceCall,
)
from router.errors import RetriesExhausted
from router.mesh.dispatch.booking import booked_response
from router.mesh.dispatch.failures import Failures
from router.mesh.dispatch.retry_loop import Attempt, run_with_retries
from router.mesh.dispatch.route_finder import RouteFinder
from router.mesh.nodes.call import UnaryCall
from router.mesh.nodes.expectation import Role
from router.mesh.nodes.node import Node
from router.mesh.routing.candidate import Candidate, Demand
from router.requests.request import Arrival

R = TypeVar("R", EncodePieceResponse, DecodePieceResponse)

_ENCODINGS_PER_NODE = 2  # so that a node has the next at hand, and other requests wait little


class _NoEncoderError(Exception):
    """No prefill node is ready."""


class SpeechDispatch:
    """One request's calls."""

    def __init__(
        self,
        arrival: Arrival,
        priority: int,
        routes: RouteFinder,
        count_resumption: Callable[[str], None],
    ) -> None:
        self.arrival = arrival
        self.routes = routes
        self.demand = Demand(
            tokens=PIECE_POSITIONS,
            length=1,
            arrival=arrival.at,
            priority=priority,
            tenant=arrival.tenant,
        )
        self.traceparent = ""  # of its attempts
        self.addresses: dict[Role, str] = {}  # of the node of each kind that answered last
        self.waited_seconds = 0.0  # on nodes, by all the calls so far
        self._count_resumption = count_resumption
        self._numbers = itertools.count()
        self._encoding = asyncio.Semaphore(_ENCODINGS_PER_NODE * self.num_nodes("prefill"))

    def num_nodes(self, role: Role) -> int:
        return max(len(self.routes.registry.candidates(role)), 1)

    async def encode(self, samples: bytes) -> EncoderStates | None:
        """Returns a piece's states, or None if a decode node must compute them itself."""
        self.routes.registry.check_expected(1)  # or no node could use them
        if self.routes.rules.disaggregate == "never":
            return None

        def call(node: Node, header: PieceCall, span: Span) -> UnaryCall[EncodePieceResponse]:
            return node.encode_piece(EncodePieceRequest(call=header, samples=samples), span)

        try:
            async with self._encoding:
                return (await self._run("prefill", call)).states
        except (_NoEncoderError, RetriesExhausted):
            return None

    async def decode(self, request: DecodePieceRequest) -> DecodePieceResponse:
        def call(node: Node, header: PieceCall, span: Span) -> UnaryCall[DecodePieceResponse]:
            request.call.CopyFrom(header)
            return node.decode_piece(request, span)

        return await self._run("decode", call)

    async def _run(self, role: Role, call: Callable[[Node, PieceCall, Span], UnaryCall[R]]) -> R:
        number = next(self._numbers)
        job = _CallJob(self, role, call, is_first=not number)
        call_id = f"{self.arrival.id}-{number}"
        results = run_with_retries(job, call_id, self.traceparent, self._count_resumption)
        async with aclosing(results):
            (response,) = [each async for each in results]
        self.waited_seconds += response.waited_seconds
        return response


@dataclass
class _CallJob(Generic[R]):
    """The retry loop's job for one call."""

    dispatch: SpeechDispatch
    role: Role
    call: Callable[[Node, PieceCall, Span], UnaryCall[R]]
    is_first: bool = field(kw_only=True)

    def plan(self, failures: Failures) -> Attempt[R] | None:
        if not self.is_first:  # or a recording would fill a short queue for itself
            failures.count_as_accepted()
        node = self.dispatch.routes.find_node(self.role, self.dispatch.demand, failures)
        return Attempt(node, [], partial(self._attempt, node)) if node else None

    def check_worth_waiting(self, failures: Failures) -> None:
        registry = self.dispatch.routes.registry
        registry.check_expected(1)
        if self.role == "prefill" and not registry.candidates("prefill"):
            raise _NoEncoderError

    async def _attempt(
        self, candidate: Candidate, call_id: str, span: Span
    ) -> AsyncGenerator[R, None]:
        demand = self.dispatch.demand
        node = self.dispatch.routes.registry.node(self.role, candidate.address)
        header = PieceCall(
            request_id=call_id,
            expected=candidate.identity,
            priority=demand.priority,
            tenant=demand.tenant,
        )
        response = await booked_response(node, self.call(node, header, span), call_id, demand)
        self.dispatch.addresses[self.role] = node.address
        yield response
