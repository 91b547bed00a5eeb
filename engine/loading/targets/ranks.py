"""Loads a model over several ranks. Rank 0 decides, and then all load their shards at once."""

import logging
from dataclasses import replace
from typing import NoReturn

from engine.backends.ranks.cuts import CutSource
from engine.backends.ranks.follower import follow
from engine.backends.ranks.group import Group
from engine.backends.ranks.leader import LeaderBackend
from engine.backends.ranks.link import Followers, Link
from engine.backends.ranks.rank import Rank
from engine.backends.ranks.shared_kv import SharedCacheSpec
from engine.backends.ranks.split import split_program
from engine.graph.backend import Backend
from engine.loading.host import Host
from engine.loading.opened_model import OpenedModel
from engine.loading.targets.calibration import time_layers
from engine.loading.targets.cpu import CpuWeights, choose_cpu_kernels, log_choices
from engine.loading.targets.protocol import CachePlan
from engine.settings import EngineSettings
from engine.speed import Speedometer
from engine.weights.disk_cache import DiskCache
from engine.weights.formats.precision import GROUP
from kvrelay.internal.errors import SetupError
from kvrelay.internal.units import format_size

log = logging.getLogger(__name__)


class RanksTarget:
    """Rank 0's side. Its host and speed count its own cores, which do an even share of a step."""

    def __init__(self, settings: EngineSettings, followers: Followers) -> None:
        self._settings = settings
        self._followers = followers
        self.model = OpenedModel.of(settings)
        self.host = Host(settings, followers.cpus[0])
        self._kernels = choose_cpu_kernels(settings.kernels, self.model, self.host)
        ranks = settings.tensor_parallel_size
        self._shards = [_ShardWeights(self._kernels, self.model, r, ranks) for r in range(ranks)]
        self._cache_spec = SharedCacheSpec(**vars(self.model.cache_spec), followers=followers)

    def check_fit(self) -> None:
        packed_bytes = sum(shard.packed.bytes for shard in self._shards)
        self._budget = self.host.claim_memory(
            self.model, packed_bytes * self._settings.weight_copies
        )
        if self._shards[0].in_torch:
            self._claim_private_copies()

    def load_weights(self) -> Backend:
        """Tells the followers what to load, loads rank 0's shard, and waits for theirs."""
        followers = self._followers
        digest = self.model.fingerprint.weights
        followers.tell(str(self.model.checkpoint.folder), digest, self._kernels)
        own = self._shards[0]
        is_mapped = own.map_cached(self.model.cache, digest, self.host)
        backend = own.start_backend(self.host, self.model.cache)
        others_are_mapped = [theirs for [theirs] in followers.answers()]
        if not (is_mapped and all(others_are_mapped)):
            self._claim_private_copies()
        followers.tell()  # that all have loaded
        group = Group(followers.store, 0, len(self._shards))
        return LeaderBackend(Rank(backend, own.sums, group), followers)

    def calibrate(self, backend: Backend) -> Speedometer:
        step_tokens = self._settings.paged_chunk_tokens
        return time_layers(backend, self._cache_spec, self.host.pool, step_tokens)

    def plan_cache(self) -> CachePlan:
        cpus = " | ".join(map(str, self._followers.cpus))
        log_choices(self._kernels, cpus, self._cache_spec, self._budget)
        return CachePlan(self._cache_spec, self._budget)

    def _claim_private_copies(self) -> None:
        """Sizes the KV cache again, for when each local node holds weights of its own."""
        copy_bytes = sum(shard.private_bytes for shard in self._shards)
        self._budget = self.host.claim_memory(self.model, copy_bytes * self._settings.local_nodes)


def run_follower(settings: EngineSettings, rank: int, link: Link, store: int) -> NoReturn:
    """Loads what rank 0 names, and then does as rank 0 says. It ends in RankLostError."""
    folder, digest, kernels = link.receive().words
    model = OpenedModel.of(replace(settings, model=folder, revision=None))
    host = Host(settings)
    own = _ShardWeights(kernels, model, rank, settings.tensor_parallel_size)
    is_mapped = own.map_cached(model.cache, digest, host)
    backend = own.start_backend(host, model.cache)
    link.send(is_mapped)
    link.receive()  # Another rank may go on packing for longer than gloo would wait for it.
    group = Group(store, rank, settings.tensor_parallel_size)
    host.pool.pin_caller()  # after gloo's threads have started, or they would be tied here too
    follow(Rank(backend, own.sums, group), link, host.pool.rest)


class _ShardWeights(CpuWeights):
    """One rank's part of the weights."""

    def __init__(self, kernels: str, model: OpenedModel, rank: int, ranks: int) -> None:
        shard = split_program(model.program, rank, ranks)
        source = CutSource(model.source, shard.cuts)
        super().__init__(kernels, shard.program, source, model.precision)
        self.sums = shard.sums
        formats = self.packed.formats.items()
        grouped = (m for m, format in formats if format.is_quantized and not format.is_rotated)
        for name, _ in (part for matrix in grouped for part in matrix.parts):
            cut = shard.cuts.get(name)
            if cut and cut.inputs.start % GROUP:
                raise SetupError(
                    f"--tensor-parallel-size {ranks} does not fit this model when it is quantised: "
                    f"a rank would get {len(cut.inputs)} inputs of {cut.tensor}, "
                    f"which are rounded in groups of {GROUP}. Try a smaller size."
                )

    def map_cached(self, cache: DiskCache, digest: str, host: Host) -> bool:
        log.info("Loading a share of the weights: %s", format_size(self.packed.bytes))
        return super().map_cached(cache, digest, host)
