"""Tells how far one request's prompt is, from the statuses of the nodes that work on it."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from kvrelay.v1.node_pb2 import PassStatus
from router.mesh.nodes.ledger import Ledger
from router.mesh.routing.estimate import Route


class PromptState(NamedTuple):
    total: int  # tokens
    cached: int
    processed: int  # the cached ones, and the others times the share of their work that is done
    remaining_seconds: float


class PromptTracker:
    def __init__(self, num_tokens: int) -> None:
        self.finished = False
        self._state = PromptState(num_tokens, cached=0, processed=0, remaining_seconds=0.0)
        self._call_id = ""
        self._ledgers: Sequence[Ledger] = ()
        self._expected_at = 0.0

    @property
    def has_route(self) -> bool:
        return bool(self._call_id)

    def follow(self, call_id: str, route: Route, ledgers: Sequence[Ledger]) -> None:
        """Turns to a new attempt. `ledgers` are those of its route's nodes."""
        if not self.has_route:  # a retry finds the first attempt's work, which is no cache hit
            cached = max(leg.cached_tokens for leg in route.legs)
            self._state = self._state._replace(cached=cached)
        self._state = self._state._replace(processed=self._state.cached)
        self._call_id = call_id
        self._ledgers = ledgers
        self._expected_at = time.monotonic() + route.ttft_seconds

    def finish(self, cached_tokens: int) -> None:
        """Notes the first token."""
        total = self._state.total
        self._state = PromptState(total, cached_tokens, processed=total, remaining_seconds=0.0)
        self.finished = True

    def state(self) -> PromptState:
        """Reads the latest statuses. Until one lists the prompt, it goes by the prediction."""
        if self.finished:
            return self._state
        total, cached, processed, _ = self._state
        passes = [each for ledger in self._ledgers for each in ledger.passes_of(self._call_id)]
        computing = [each for each in passes if each.state == PassStatus.STATE_COMPUTING]
        remaining = max((each.remaining_seconds for each in passes), default=0.0)
        if computing:
            # The links of a chain go through the layers together, so the slowest one counts.
            share = min(each.share for each in computing)
            processed = max(processed, min(cached + int((total - cached) * share), total - 1))
            self._expected_at = time.monotonic() + remaining
        remaining = max(remaining, self._expected_at - time.monotonic())
        self._state = PromptState(total, cached, processed, remaining)
        return self._state
