"""What simulated nodes share. They run the real schedulers, and report the real status."""

import math
from contextlib import ExitStack

from benchmarks.simulator.clock import Alarm, Clock
from kvrelay.internal.node.base import STATUS_SECONDS
from kvrelay.internal.scheduling.prefix_cache import CachedKeys
from kvrelay.v1.node_pb2 import NodeStatus
from router.mesh.nodes.ledger import Ledger

KV_TOKENS = 1 << 18


class Node:
    def __init__(
        self, clock: Clock, cached_keys: CachedKeys, cached_window_keys: CachedKeys
    ) -> None:
        self.ledgers: list[Ledger] = []  # one in each router
        self.clock = clock
        self._watching = ExitStack()
        self._prefix_changes = self._watching.enter_context(cached_keys.watch())
        self._window_changes = self._watching.enter_context(cached_window_keys.watch())
        self._sent_at = -math.inf
        self._status_alarm = Alarm(clock, self._send_status)
        self.announce()

    def load(self) -> NodeStatus:
        raise NotImplementedError

    def announce(self) -> None:
        self._status_alarm.set(self._sent_at + STATUS_SECONDS[0])

    def _send_status(self) -> None:
        status, self._sent_at = self.load(), self.clock.now
        status.prefixes.CopyFrom(self._prefix_changes())
        status.window_prefixes.MergeFrom(self._window_changes())
        status.max_model_len, status.caches_prefixes = KV_TOKENS, True
        status.chains = True
        for ledger in self.ledgers:
            ledger.update(status, self._sent_at)
        if status.request_ids:  # an idle node would only repeat itself
            self._status_alarm.set(self._sent_at + STATUS_SECONDS[1])
