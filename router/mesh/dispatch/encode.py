"""Gets one request's embeddings or scores from the prefill nodes.

The inputs are cut into parts, each of which is routed and retried on its own. Only a few parts are
out at a time. So a large request spreads over the nodes as they get free, a node's queue stays
short, and a failure costs one part.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray
from opentelemetry.trace import Span

from kvrelay.v1.prefill_pb2 import EncodeRequest, EncodeResponse
from router.mesh.dispatch.booking import booked_response
from router.mesh.dispatch.failures import Failures
from router.mesh.dispatch.retry_loop import Attempt, run_with_retries
from router.mesh.dispatch.route_finder import RouteFinder
from router.mesh.nodes.expectation import Role
from router.mesh.routing.candidate import Candidate, Demand
from router.requests.encoding import Inputs
from router.requests.request import Arrival

Rows = NDArray[np.float32]  # [input, width]

MAX_PART_TOKENS = 2048  # unless one input has more
_MIN_PART_TOKENS = 256  # fewer are not worth a call to another node
_PARTS_PER_NODE = 3  # so that a node has the next one at hand


@dataclass(frozen=True)
class Part:
    """The inputs of one Prefill.Encode call."""

    inputs: slice
    tokens: slice


def cut_into_parts(lengths: list[int], num_nodes: int) -> Iterator[Part]:
    """Groups adjacent inputs. A request of a few parts' size gets about one for each node."""
    total = sum(lengths)
    size = min(max(total / num_nodes, _MIN_PART_TOKENS), MAX_PART_TOKENS)
    first = 0
    begin = 0
    end = 0
    for index, length in enumerate(lengths):
        if end > begin and (end - begin >= size or end - begin + length > MAX_PART_TOKENS):
            yield Part(slice(first, index), slice(begin, end))
            first = index
            begin = end
        end += length
    yield Part(slice(first, len(lengths)), slice(begin, total))


class EncodeDispatch:
    def __init__(
        self,
        arrival: Arrival,
        inputs: Inputs,
        priority: int,
        routes: RouteFinder,
        count_resumption: Callable[[str], None],
    ) -> None:
        self.arrival = arrival
        self.inputs = inputs
        self.priority = priority
        self.routes = routes
        self.remaining_tokens = len(inputs.token_ids)
        self.addresses: list[str] = []  # of the node that did each part, as they ended
        self.queue_seconds = 0.0  # from the request's arrival until a node began on it
        self._count_resumption = count_resumption

    async def rows(self, traceparent: str, on_part: Callable[[int], None]) -> Rows:
        """Returns a row for each input, or raises. `on_part` is told each finished part's tokens.

        Cancelling it cancels the open calls.
        """
        parts = list(cut_into_parts(self.inputs.lengths, self._num_nodes()))
        calls: list[asyncio.Task[Rows]] = []
        running: set[asyncio.Task[Rows]] = set()
        try:
            while running or len(calls) < len(parts):
                room = max(_PARTS_PER_NODE * self._num_nodes() - len(running), 0)
                for part in parts[len(calls) : len(calls) + room]:
                    call_id = f"{self.arrival.id}-{len(calls)}"
                    call = asyncio.create_task(self._encode(part, call_id, traceparent, on_part))
                    calls.append(call)
                    running.add(call)
                done, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                for call in done:
                    call.result()  # a part's error is the request's
        finally:
            for call in calls:
                call.cancel()
            await asyncio.gather(*calls, return_exceptions=True)
        return np.concatenate([call.result() for call in calls])

    def _num_nodes(self) -> int:
        return max(len(self.routes.registry.candidates("prefill")), 1)

    async def _encode(
        self, part: Part, call_id: str, traceparent: str, on_part: Callable[[int], None]
    ) -> Rows:
        job = _PartJob(self, part)
        results = run_with_retries(job, call_id, traceparent, self._count_resumption)
        async with aclosing(results):
            (response,) = [each async for each in results]
        self.remaining_tokens -= job.demand.tokens
        on_part(job.demand.tokens)
        return np.frombuffer(response.values, "<f4").reshape(len(job.lengths), response.width)


class _PartJob:
    """The retry loop's job for one part. Each attempt is one Prefill.Encode."""

    role: Role = "prefill"

    def __init__(self, dispatch: EncodeDispatch, part: Part) -> None:
        self.lengths = dispatch.inputs.lengths[part.inputs]
        self.demand = Demand(
            tokens=sum(self.lengths),
            length=max(self.lengths),
            arrival=dispatch.arrival.at,
            priority=dispatch.priority,
            tenant=dispatch.arrival.tenant,
        )
        self._dispatch = dispatch
        self._part = part

    def plan(self, failures: Failures) -> Attempt[EncodeResponse] | None:
        # Only the first part may be refused, or a request would fill a short queue for itself.
        if self._part.inputs.start or self._dispatch.addresses:
            failures.count_as_accepted()
        node = self._dispatch.routes.find_node(self.role, self.demand, failures)
        return Attempt(node, [], partial(self._call, node)) if node else None

    def check_worth_waiting(self, failures: Failures) -> None:
        self._dispatch.routes.registry.check_expected(self.demand.length)

    async def _call(
        self, candidate: Candidate, call_id: str, span: Span
    ) -> AsyncGenerator[EncodeResponse, None]:
        dispatch = self._dispatch
        node = dispatch.routes.registry.node("prefill", candidate.address)
        request = EncodeRequest(
            request_id=call_id,
            expected=candidate.identity,
            token_ids=dispatch.inputs.token_ids[self._part.tokens],
            token_type_ids=list(dispatch.inputs.token_type_ids[self._part.tokens]),
            lengths=self.lengths,
            age_seconds=dispatch.arrival.age_seconds,
            priority=dispatch.priority,
            tenant=dispatch.arrival.tenant,
            remaining_tokens=dispatch.remaining_tokens,
        )
        response = await booked_response(node, node.encode(request, span), call_id, self.demand)
        if not dispatch.addresses:
            dispatch.queue_seconds = request.age_seconds + response.waited_seconds
        dispatch.addresses.append(node.address)
        yield response
