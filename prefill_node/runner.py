"""The prefill node's compute thread: advances the most urgent pass by one piece at a time."""

import copy
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import Tensor

from engine.full_pass import full_pass
from engine.graph.cache_layout import ZERO_STATE
from engine.kv.state_pool import StatePool
from engine.kv.static import StaticKv
from engine.kv.store.store import KvStore
from engine.loading.loaded_model import LoadedModel
from engine.picture_pass import embedded_ids, fill_decoder_inputs
from kvrelay.internal.node.snapshot import Publisher
from kvrelay.internal.pictures.processor import Pixels
from kvrelay.internal.scheduling.pictures import overlapping
from kvrelay.v1.node_pb2 import NodeCounters
from prefill_node.load import Load, take_snapshot
from prefill_node.pictures import BadPictureError, PictureEncoder, Step
from prefill_node.scheduling.scheduler import Job, Scheduler
from prefill_node.scheduling.slots import SlotPool
from prefill_node.store import SlotStore

SLOTS = 256
# Evicted slots that the store is still writing may take this much memory beyond the cache's size.
_LINGERING_BYTES = 64 << 20
_FEATURES_SHARE = 1 / 4  # the size of the cache of pictures' features, beside that of the KV cache
_FINISHED = object()


class PassReport(NamedTuple):
    """All that a call knows of its pass. The default is that of one which waits for a slot."""

    slot: int | None = None
    refused: bool = False
    failure: str = ""
    cached_tokens: int = 0
    copying: bool = False  # its cached prefix is not in its slot yet
    loading: bool = False  # its call is to load the stored prefix, after that
    foreign: bool = False  # some of its KV is from a node of another precision
    layers: int = 0  # whose KV is complete, but for what the link before has yet to send
    supplied_state: int = ZERO_STATE  # the slot for the state from the store or the link before
    last_state: int = ZERO_STATE  # the slot of the state to send
    reported_at: float = 0.0
    compute_seconds: float = 0.0


@dataclass(eq=False, kw_only=True)
class Pass(Job):
    """Only the compute thread touches it, once it has been added."""

    # Called when it begins, is refused, has copied its prefix, or has completed a layer's KV.
    on_report: Callable[[PassReport], None]
    adapter: str = ""  # the digest of its LoRA adapter
    cache_salt: bytes = b""
    layers: int = 0
    compute_seconds: float = 0.0


class Snapshot(NamedTuple):
    load: Load
    counters: NodeCounters
    piece_seconds: float  # the length of the piece that a random moment falls in
    cached_pictures: tuple[int, ...]


class PassRunner:
    def __init__(
        self, engine: LoadedModel, precision: str, store: KvStore | None, *, caching: bool = True
    ) -> None:
        self.precision = precision
        self._engine = engine
        self._num_layers = engine.cache_spec.layers
        budget = engine.budget
        self.kv = StaticKv(engine.cache_spec, budget.max_model_len, SLOTS, budget.state_slots)
        self.states = StatePool(budget.state_slots) if budget.state_slots else None
        self.store = store and SlotStore(store, self.kv, self.states)
        slots = SlotPool(SLOTS, budget.tokens, self.kv.truncate, self.states)
        self.scheduler = Scheduler[Pass](slots, engine.speed.cost)
        self._counters = NodeCounters()
        self._piece_seconds = 0.0
        self._pieces: dict[Pass, Iterator[Step]] = {}  # these own the activations
        self._pictures = None
        if engine.tower:
            kv_bytes = budget.tokens * engine.cache_spec.full_token_bytes
            cache_bytes = int(kv_bytes * _FEATURES_SHARE) if caching else 0
            self._pictures = PictureEncoder(engine.tower, cache_bytes, engine.host.pool.width)
        # Has a command run between two steps, from any thread. Whoever runs the steps sets it.
        self.submit: Callable[[Callable[[], None]], None] = lambda command: command()
        self.snapshots = Publisher(self._take_snapshot, lambda: self.scheduler.version)

    def publish(self) -> None:
        self.snapshots.publish()

    def add(self, job: Pass) -> Pass:
        """Queues the job and returns it, or else the paused pass that does the same work."""
        paused = self.scheduler.take_up(job)
        if paused is None:
            if self._pictures:
                job.picture_seconds = self._pictures.predict(job.cache_salt, job.pictures)
            self.scheduler.add(job)
            return job
        paused.on_report = job.on_report
        paused.compute_seconds = 0.0
        self._report(paused)
        return paused

    def finish_load(self, job: Pass, end: int, seconds: float) -> None:
        self.scheduler.finish_load(job, end)
        job.compute_seconds += seconds  # or it would count as waiting
        self._report(job)

    def finish_fetch(self, job: Pass, precision: str) -> None:
        """Notes that the link before has committed KV of that precision."""
        self.scheduler.finish_fetch(job)
        if job.lease and precision != self.precision:
            slot = job.lease.slot
            slot.foreign_from = min(slot.foreign_from, job.lease.cached)

    def step(self) -> bool:
        """Runs one piece of one pass. Returns False if none can run."""
        scheduler = self.scheduler
        job = scheduler.next_job()
        for gone in self._pieces.keys() - {*scheduler.jobs, *scheduler.paused}:
            del self._pieces[gone]
        self._end_lingering()
        if job is None:
            settled = scheduler.break_deadlocks()
            for link in settled:
                self._report(link)
            return bool(settled)
        if job not in self._pieces:
            self._pieces[job] = self._run(job)
            self._report(job)
        self.snapshots.publish_if_stale()

        started = time.monotonic()
        try:
            step = next(self._pieces[job], _FINISHED)
        except BadPictureError as error:
            del self._pieces[job]
            scheduler.fail(job, str(error))
            self._report(job)
            return True
        self._charge(job, time.monotonic() - started)
        if isinstance(step, Future):
            self._await_pixels(job, step)
        elif step is _FINISHED:
            del self._pieces[job]
            self._finish(job)
            self._complete_layers(job, self._num_layers)
        return True

    def _run(self, job: Pass) -> Iterator[Step]:
        """Copies the job's cached prefix and computes the rest. It yields after each piece."""
        engine = self._engine
        lease = job.lease
        assert lease
        if lease.source:
            for group in self.kv.spec.layout.groups:
                for layer in group.layers:
                    self.kv.copy(lease.source.index, lease.slot.index, layer, range(lease.cached))
                    yield None
            self.scheduler.slots.free_source(lease)
            self._report(job)
        if job.loading:
            job.awaits_load = True
            yield None
        tokens = embedded_ids(engine.config.decoder, job.tokens, job.pictures)[job.begin :]
        if not tokens:
            return

        features = yield from self._encode_pictures(job)
        encoded_share = job.tower_share(engine.speed.cost())
        program = engine.backend.program
        prompt = job.tokens, job.begin, job.pictures, features
        job.needed_layers = engine.backend.plan.stages[0].needs
        if job.blocked:
            yield None
        core_seconds = 0.0
        started = time.monotonic()
        for progress in full_pass(
            engine.backend,
            tokens,
            job.begin,
            self.kv.tensor,
            lease.slot.index,
            engine.host.pool.width(),
            engine.adapter_number(job.adapter),
            states=self.kv.states,
            state_slots=lease.states.slots if lease.states else None,
            fill_inputs=partial(fill_decoder_inputs, engine.config.decoder, program, *prompt),
        ):
            core_seconds += (time.monotonic() - started) * engine.host.pool.width()
            job.progress = encoded_share + (1 - encoded_share) * progress.share
            job.needed_layers = progress.needs
            if progress.layers < self._num_layers:  # the last waits until the prefix is cached
                self._complete_layers(job, progress.layers)
                yield None
            started = time.monotonic()
        engine.speed.observe([(job.begin, len(job.tokens))], core_seconds)
        self._counters.computed_tokens += len(tokens)
        while job.fetching:  # nothing is cached before the link before has committed
            yield None

    def _encode_pictures(self, job: Pass) -> Generator[Step, None, list[Tensor]]:
        """Returns the features of the pictures that reach into the pass."""
        features = []
        job.encoding = True
        for picture in overlapping(job.pictures, job.begin, len(job.tokens)):
            assert self._pictures
            features.append((yield from self._pictures.features(job.cache_salt, picture)))
        job.encoding = False
        return features

    def _await_pixels(self, job: Pass, pixels: Future[Pixels]) -> None:
        """Gives the job's turn to others until its picture has been decoded."""

        def resume() -> None:
            job.awaits_pixels = False

        job.awaits_pixels = True
        pixels.add_done_callback(lambda _: self.submit(resume))

    def _finish(self, job: Pass) -> None:
        """Caches a pass's prefix, and then has the store write it, snapshots included."""
        assert job.lease
        # Before the slot may be let go, which for a paused pass is at once.
        unsaved = self.scheduler.slots.begin_save(job.lease, len(job.keys)) if self.store else None
        self.scheduler.finish(job)
        if self.store and unsaved is not None:
            self.store.save(job.keys, unsaved)

    def _end_lingering(self) -> None:
        scheduler = self.scheduler
        if scheduler.slots.lingering:
            unwritten = sum(j.tokens_left for j in scheduler.jobs if j.lease and not j.computed)
            spare = _LINGERING_BYTES // self.kv.spec.full_token_bytes
            scheduler.slots.end_lingering(unwritten + spare)

    def _charge(self, job: Pass, seconds: float) -> None:
        job.compute_seconds += seconds
        self.scheduler.charge(job, seconds, time.monotonic())
        weight = min(seconds / (4 * self._piece_seconds), 1) if self._piece_seconds else 1
        self._piece_seconds += (seconds - self._piece_seconds) * weight
        self._counters.progress += 1
        self._counters.busy_seconds += seconds
        self._counters.prompt_seconds += seconds

    def _complete_layers(self, job: Pass, layers: int) -> None:
        if layers > job.layers:
            job.layers = layers
            self._report(job)

    def _report(self, job: Pass) -> None:
        """Tells the job's call how far it is, once the node's status says the same."""
        self.snapshots.publish_if_stale()
        lease = job.lease
        states = lease.states if lease else None
        report = PassReport(
            slot=lease.slot.index if lease else None,
            refused=job.refused,
            failure=job.failure,
            cached_tokens=lease.cached if lease else 0,
            copying=bool(lease and lease.source),
            loading=job.loading,
            foreign=bool(lease and lease.slot.foreign_from < len(job.tokens)),
            layers=job.layers,
            supplied_state=states.supplied_slot if states else ZERO_STATE,
            last_state=states.last_slot if states else ZERO_STATE,
            reported_at=time.monotonic(),
            compute_seconds=job.compute_seconds,
        )
        job.on_report(report)

    def _take_snapshot(self) -> Snapshot:
        counters = copy.copy(self._counters)
        counters.encoded_pictures = self._pictures.num_encoded if self._pictures else 0
        cached = self._pictures.cached if self._pictures else ()
        return Snapshot(take_snapshot(self.scheduler), counters, self._piece_seconds, cached)
