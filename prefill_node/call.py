"""One open Prefill call on the event loop: its pass, its load, and its fetch from a link."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from kvrelay.internal.host import awake
from kvrelay.internal.node.compute_thread import ComputeThread
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS, Keys
from kvrelay.v1.node_pb2 import NodeCounters
from kvrelay.v1.prefill_pb2 import Commit, PrefillRequest
from prefill_node.chain import Upstream
from prefill_node.pictures import BadPictureError
from prefill_node.runner import Pass, PassReport, PassRunner

PAUSE_SECONDS = 30.0  # for which a pass without a caller is kept


class NoRoomError(Exception):
    """A link has no slot, and waiting for one could deadlock."""


class Call:
    """It sends its pass commands, and knows of it only what the compute thread reports."""

    def __init__(
        self,
        request: PrefillRequest,
        keys: Keys,
        stored_end: int,
        runner: PassRunner,
        compute: ComputeThread,
    ) -> None:
        """Queues the pass. `close` must follow. The store has the first `stored_end` tokens."""
        self._runner = runner
        self._keys = keys
        self._stored_end = stored_end
        self._loaded_tokens = 0
        self._kv = runner.kv
        self._scheduler = runner.scheduler
        self._submit = compute.submit
        self._arrived = time.monotonic()
        self._num_layers = runner.kv.spec.layers
        self._num_tokens = len(request.token_ids)
        self._upstream_end = request.chain[-1].end if request.chain else 0
        self._report = PassReport()
        self._changed = asyncio.Event()
        self._fetch: asyncio.Task[Commit] | None = None
        self._fetched_layers = self._num_layers  # that lack nothing from the link before
        self._fetched_end = 0  # the position that the next layer has reached
        loop = asyncio.get_running_loop()

        def on_report(report: PassReport) -> None:
            loop.call_soon_threadsafe(self._note_report, report)

        self._on_report = on_report
        # From here on only commands touch it, since a paused pass may take its place.
        self._job = Pass(
            request_id=request.request_id,
            tokens=list(request.token_ids),
            keys=keys,
            waiting_since=self._arrived - request.age_seconds,
            priority=request.priority,
            tenant=request.tenant,
            fork_points=list(request.fork_points),
            feeds_link=request.from_link,
            upstream_end=self._upstream_end,
            stored_end=stored_end,
            on_report=on_report,
            adapter=request.adapter,
            pictures=request.pictures,
            cache_salt=request.cache_salt,
        )
        self._submit(partial(self._add, runner))

    @property
    def has_slot(self) -> bool:
        return self._report.slot is not None

    @property
    def last_state(self) -> int:
        """The slot of the recurrent state to send. A layer's is complete when its KV would be."""
        return self._report.last_state

    async def begin(self, upstream: Upstream | None) -> int:
        """Waits for a slot and returns it. The store and the link before send what it lacks."""
        await self._until(lambda: self.has_slot or self._report.refused)
        slot = self._report.slot
        if slot is None:
            raise NoRoomError("The KV cache is full, and part of it is held by another chain.")
        if self._report.loading:
            await self._load(slot)
        cached = self._report.cached_tokens
        if upstream and cached < self._upstream_end:
            self._fetched_layers = 0
            state_slot = self._report.supplied_state
            fetch = upstream.fetch(self._kv, slot, state_slot, cached, self._note_chunk)
            self._fetch = asyncio.create_task(fetch)
            self._fetch.add_done_callback(self._note_fetch_end)
        return slot

    def ready_end(self, layer: int) -> int:
        """Returns the position up to which the layer's KV can be sent.

        What comes from the link before is passed on at once, in whole pages, or each hop would add
        the transfer of a layer to the chain's time.
        """
        if layer < min(self._report.layers, self._fetched_layers):
            return self._num_tokens
        if not self._fetch or self._report.copying or layer > self._fetched_layers:
            return 0
        end = self._upstream_end if layer < self._fetched_layers else self._fetched_end
        return end - end % BLOCK_TOKENS

    async def wait_for(self, layer: int, position: int) -> None:
        """Returns once the layer's KV at that position can be sent, or raises LinkError."""
        await self._until(lambda: self.ready_end(layer) > position)

    async def commit(self) -> Commit:
        """Waits for the end of the pass, and sums it up."""
        await self.wait_for(self._num_layers - 1, self._num_tokens - 1)
        report = self._report
        cached_upstream = self._fetch.result().cached_tokens if self._fetch else 0
        return Commit(
            compute_seconds=report.compute_seconds,
            waited_seconds=report.reported_at - self._arrived - report.compute_seconds,
            cached_tokens=max(report.cached_tokens, min(cached_upstream, self._upstream_end)),
            precision="" if report.foreign else self._runner.precision,
        )

    def count_hits(self, commit: Commit, counters: NodeCounters) -> None:
        """Adds the commit's cached tokens to the counters of the tiers that had them."""
        counters.memory_hit_tokens += self._report.cached_tokens - self._loaded_tokens
        counters.disk_hit_tokens += self._loaded_tokens
        counters.peer_hit_tokens += commit.cached_tokens - self._report.cached_tokens

    def close(self) -> None:
        """Cancels the call to the link before, and lets go of the slot."""
        if self._fetch:
            self._fetch.cancel()  # first, so that nothing is written to a slot that is free
        self._submit(lambda: self._scheduler.remove(self._job))
        if self._report.layers < self._num_layers:
            awake.Timer(PAUSE_SECONDS, partial(self._submit, self._expire))

    async def _load(self, slot: int) -> None:
        assert self._runner.store
        await self._until(lambda: not self._report.copying)
        wanted = range(self._report.cached_tokens, self._stored_end)
        started = time.monotonic()
        end = await self._runner.store.load(slot, self._report.supplied_state, self._keys, wanted)
        seconds = time.monotonic() - started
        self._loaded_tokens = end - wanted.start
        self._submit(lambda: self._runner.finish_load(self._job, end, seconds))
        await self._until(lambda: not self._report.loading)

    def _add(self, runner: PassRunner) -> None:
        self._job = runner.add(self._job)

    def _expire(self) -> None:
        if self._job.on_report is self._on_report:  # or else a later call has taken it up
            self._scheduler.expire(self._job)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while True:
            if self._fetch and self._fetch.done():
                self._fetch.result()  # raises its error
            if self._report.failure:
                raise BadPictureError(self._report.failure)
            if condition():
                return
            await self._changed.wait()
            self._changed.clear()

    def _note_report(self, report: PassReport) -> None:
        self._report = report
        self._changed.set()

    def _note_chunk(self, layers: int, end: int) -> None:
        if layers > self._fetched_layers:
            self._submit(lambda: self._scheduler.receive(self._job, layers))
        self._fetched_layers = layers
        self._fetched_end = end
        self._changed.set()

    def _note_fetch_end(self, fetch: asyncio.Task[Commit]) -> None:
        if not fetch.cancelled() and fetch.exception() is None:
            self._fetched_layers = self._num_layers
            precision = fetch.result().precision
            self._submit(lambda: self._runner.finish_fetch(self._job, precision))
        self._changed.set()
