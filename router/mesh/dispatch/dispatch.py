"""Gets one request's tokens from the mesh. A retry carries the tokens so far, and goes on."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial

from opentelemetry.trace import Span

from kvrelay.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_UNSPECIFIED
from kvrelay.v1.decode_pb2 import Interruption, Tokens
from router.mesh.dispatch.booking import Booking
from router.mesh.dispatch.failures import Failures
from router.mesh.dispatch.first_token import FirstToken
from router.mesh.dispatch.progress import Progress
from router.mesh.dispatch.prompt_tracker import PromptTracker
from router.mesh.dispatch.retry_loop import Attempt, run_with_retries
from router.mesh.dispatch.route_finder import RouteFinder
from router.mesh.nodes.call import Interrupted
from router.mesh.nodes.expectation import Role
from router.mesh.nodes.node import Node
from router.mesh.routing.candidate import Demand
from router.mesh.routing.estimate import Route
from router.requests.request import ValidRequest

_OUTGROWN = Interruption(cause=Interruption.CAUSE_PREEMPTED, detail="it outgrew the node")


class Dispatch:
    """The retry loop's job for a request that generates. Each attempt is one Decode.Generate."""

    role: Role = "decode"

    def __init__(
        self, request: ValidRequest, routes: RouteFinder, count_resumption: Callable[[str], None]
    ) -> None:
        self.progress = Progress(request)
        self.first_token = FirstToken(request)
        self.prompt = PromptTracker(len(request.prompt_token_ids))
        self._arrival = request.arrival
        self._is_warming = request.options.is_warming
        self._routes = routes
        self._count_resumption = count_resumption
        self._leader: Route | None = None

    def follow(self, leader: "Dispatch") -> None:
        """Sends the first attempt to where `leader` has just computed the same prompt."""
        self._leader = leader.first_token.route

    def tokens(self, traceparent: str) -> AsyncGenerator[Tokens, None]:
        """Yields messages up to one with a finish reason, or raises. Closing it frees the nodes."""
        return run_with_retries(self, self._arrival.id, traceparent, self._count_resumption)

    def plan(self, failures: Failures) -> Attempt[Tokens] | None:
        is_retry = failures.num_attempts > 0
        demand = self.progress.demand()
        route = self._routes.find(
            demand,
            failures,
            local_only=self.progress.top_prompt_logprobs is not None,
            leader=None if is_retry else self._leader,
        )
        if route is None:
            return None
        has_begun = is_retry or self._leader  # work has been spent on the request already
        if not (has_begun or self._is_warming):
            self._routes.check_slo(self._arrival.age_seconds + route.ttft_seconds)
        sources = [leg.node for leg in route.chain]
        return Attempt(route.decode.node, sources, partial(self._generate, demand, route))

    def check_worth_waiting(self, failures: Failures) -> None:
        self._routes.check_worth_waiting(self.progress.demand(), failures)

    async def _generate(
        self, demand: Demand, route: Route, call_id: str, span: Span
    ) -> AsyncGenerator[Tokens, None]:
        progress = self.progress
        nodes = self._nodes_of(route)
        if not progress.output_token_ids:
            self.first_token.expect_on(route)
            self.prompt.follow(call_id, route, [node.ledger for node in nodes])
            progress.prompt_logprobs.clear()  # an earlier attempt may have sent some of them
        progress.note_attempt(call_id, route)
        request = progress.decode_request(call_id, route, self._routes.rules.max_stall_seconds)
        call = nodes[0].generate(request, span)

        with Booking(call, call_id, nodes, demand, route) as booking:
            async with aclosing(call.tokens()) as messages:
                async for tokens in messages:
                    progress.prompt_logprobs += tokens.prompt_logprobs
                    if not (tokens.token_ids or tokens.finish_reason):
                        continue  # a long prompt's logprobs take several messages
                    is_first = not progress.output_token_ids
                    progress.append(tokens)
                    if is_first:
                        self.first_token.record(tokens, nodes)
                        self.prompt.finish(self.first_token.cached_tokens)
                    booking.release_prefill()

                    at_limit = tokens.finish_reason == FINISH_REASON_LENGTH
                    if at_limit and progress.has_outgrown(route.decode.node.max_model_len):
                        tokens.finish_reason = FINISH_REASON_UNSPECIFIED
                        yield tokens
                        raise Interrupted(_OUTGROWN)
                    yield tokens
                    if tokens.finish_reason:
                        return

    def _nodes_of(self, route: Route) -> list[Node]:
        """Returns the route's decode node, and then each of its prefill nodes once."""
        registry = self._routes.registry
        addresses = dict.fromkeys(leg.node.address for leg in route.chain)
        prefills = [registry.node("prefill", address) for address in addresses]
        return [registry.node("decode", route.decode.node.address), *prefills]
