"""One open Prefill call on the event loop: its pass, and its fetch from the link before."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from kvrelay.internal.node.compute_thread import ComputeThread
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS, Keys
from kvrelay.v1.prefill_pb2 import Commit, PrefillRequest
from prefill_node.chain import Upstream
from prefill_node.runner import Pass, Runner
from prefill_node.slots import Lease

PAUSE_SECONDS = 30.0  # for which a pass without a caller is kept


class NoRoomError(Exception):
    """A link has no slot, and waiting for one could deadlock."""


class Call:
    def __init__(
        self, request: PrefillRequest, keys: Keys, runner: Runner, compute: ComputeThread
    ) -> None:
        """Queues the pass. `close` must follow."""
        self._runner = runner
        self._submit = compute.submit
        self._arrived = time.monotonic()
        self._changed = asyncio.Event()
        self._fetch: asyncio.Task[Commit] | None = None
        self._fetched_layers = runner.kv.shape.layers  # that lack nothing from the link before
        self._fetched_end = 0  # the position that the next layer has reached
        loop = asyncio.get_running_loop()

        def on_change() -> None:
            loop.call_soon_threadsafe(self._changed.set)

        self.job = Pass(
            request_id=request.request_id,
            tokens=list(request.token_ids),
            keys=keys,
            waiting_since=self._arrived - request.age_seconds,
            priority=request.priority,
            feeds_link=request.from_link,
            upstream_end=request.chain[-1].end if request.chain else 0,
            on_change=on_change,
        )
        self._submit(partial(runner.scheduler.add, self.job))

    async def begin(self, upstream: Upstream | None) -> Lease:
        """Waits for a slot, and then calls the link before for what the slot lacks."""
        job = self.job
        await self._until(lambda: job.lease is not None or job.refused)
        if job.lease is None:
            raise NoRoomError("The KV cache is full, and part of it is held by another chain.")
        if upstream and job.fetching:
            self._fetched_layers = 0
            fetch = upstream.fetch(self._runner.kv, job.lease, self._note_chunk)
            self._fetch = asyncio.create_task(fetch)
            self._fetch.add_done_callback(self._note_end)
        return job.lease

    def ready_end(self, layer: int) -> int:
        """The position up to which the layer's KV can be sent.

        What comes from the link before is passed on at once, in whole pages, or each hop would add
        the transfer of a layer to the chain's time.
        """
        job = self.job
        assert job.lease
        if layer < min(job.layers, self._fetched_layers):
            return len(job.tokens)
        # Until its source is released, the cached prefix is still being copied.
        if not self._fetch or job.lease.source or layer > self._fetched_layers:
            return 0
        end = job.upstream_end if layer < self._fetched_layers else self._fetched_end
        return end - end % BLOCK_TOKENS

    async def wait_for(self, layer: int, position: int) -> None:
        """Returns once the layer's KV at that position can be sent, or raises LinkError."""
        await self._until(lambda: self.ready_end(layer) > position)

    def commit(self) -> Commit:
        """Sums up a pass whose last layer is complete."""
        job = self.job
        assert job.lease
        cached_upstream = self._fetch.result().cached_tokens if self._fetch else 0
        return Commit(
            compute_seconds=job.compute_seconds,
            waited_seconds=job.layer_at - self._arrived - job.compute_seconds,
            cached_tokens=max(job.lease.cached, min(cached_upstream, job.upstream_end)),
        )

    def close(self) -> None:
        """Cancels the call to the link before, and lets go of the slot."""
        scheduler = self._runner.scheduler
        if self._fetch:
            self._fetch.cancel()  # first, so that nothing is written to a slot that is free
        self._submit(partial(scheduler.remove, self.job))
        if not self.job.computed:
            expire = partial(scheduler.expire, self.job)
            asyncio.get_running_loop().call_later(PAUSE_SECONDS, self._submit, expire)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while True:
            if self._fetch and self._fetch.done():
                self._fetch.result()  # raises its error
            if condition():
                return
            await self._changed.wait()
            self._changed.clear()

    def _note_chunk(self, layers: int, end: int) -> None:
        if layers > self._fetched_layers:
            self._submit(partial(self._runner.scheduler.receive, self.job, layers))
        self._fetched_layers = layers
        self._fetched_end = end
        self._changed.set()

    def _note_end(self, fetch: asyncio.Task[Commit]) -> None:
        if not fetch.cancelled() and fetch.exception() is None:
            self._fetched_layers = self._runner.kv.shape.layers
            self._submit(partial(self._runner.scheduler.finish_fetch, self.job))
        self._changed.set()
