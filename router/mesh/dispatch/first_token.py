"""Measures how a request reached its first token, for its headers, usage and metrics."""

from kvrelay.v1.decode_pb2 import Tokens
from router.mesh.nodes.node import Node
from router.mesh.nodes.recent import TtftSample
from router.mesh.routing.estimate import Route
from router.requests.request import ValidRequest


class FirstToken:
    def __init__(self, request: ValidRequest) -> None:
        self.route: Route | None = None  # gave the first token, or is being tried for it
        self.predicted_seconds = 0.0  # on that route, from the request's arrival
        self.queue_seconds = 0.0  # the part of the real time that was no work on that route
        self.cached_tokens = 0
        self._arrival = request.arrival
        self._prompt_tokens = len(request.prompt_token_ids)
        self._max_cached_tokens: int | None = None

    def expect_on(self, route: Route) -> None:
        """Notes the route of an attempt that may give the first token."""
        if self.route and self._max_cached_tokens is None:
            # A retry finds the first attempt's work, which is no cache hit.
            self._max_cached_tokens = max(leg.cached_tokens for leg in self.route.legs)
        self.route = route
        self.queue_seconds = self._arrival.age_seconds
        self.predicted_seconds = self.queue_seconds + route.ttft_seconds

    def record(self, tokens: Tokens, nodes: list[Node]) -> None:
        """Takes the first message with a token, and adds a sample to the route's nodes."""
        limit = self._prompt_tokens if self._max_cached_tokens is None else self._max_cached_tokens
        self.cached_tokens = min(tokens.cached_tokens, limit)
        self.queue_seconds += max(0, tokens.waited_seconds)
        sample = TtftSample(
            ttft_seconds=self._arrival.age_seconds,
            predicted_ttft_seconds=self.predicted_seconds,
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self.cached_tokens,
        )
        for node in nodes:
            node.recent.add(sample)
