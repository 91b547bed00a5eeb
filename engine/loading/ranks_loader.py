"""From settings to ranks that are ready to run. Rank 0 decides, and then all load at once."""

import logging
from dataclasses import replace
from functools import partial
from typing import NoReturn

from engine.backends.cpu import _native
from engine.backends.cpu.packed_model import PackedModel, precision_on
from engine.backends.ranks.cuts import CutSource
from engine.backends.ranks.follower import follow
from engine.backends.ranks.group import Group
from engine.backends.ranks.leader import LeaderBackend
from engine.backends.ranks.link import Followers, Link
from engine.backends.ranks.rank import Rank
from engine.backends.ranks.shared_kv import SharedKvShape
from engine.backends.ranks.split import split_program
from engine.graph.backend import Backend
from engine.loading.kv_budget import plan_budget, size
from engine.loading.loader import (
    ON_TORCH,
    Engine,
    calibrate,
    choose_cpu_kernels,
    log_engine,
    start_backend,
    start_threads,
)
from engine.loading.opened_model import OpenedModel
from engine.settings import EngineSettings
from engine.weights.formats.precision import CODE_BITS, GROUP
from kvrelay.internal.errors import SetupError
from kvrelay.internal.host.cgroup import free_memory_bytes
from kvrelay.internal.host.cpus import CpuList

log = logging.getLogger(__name__)


def load_leader(settings: EngineSettings, followers: Followers) -> Engine:
    """The engine's pool and speed count rank 0's cores, which do an even share of every step."""
    model, ranks = OpenedModel.of(settings), settings.tensor_parallel_size
    cpus = followers.cpus[0]
    pool = start_threads(settings, cpus)
    kernels = choose_cpu_kernels(settings.kernels, model, pool)
    shares = [_Weights(model, rank, ranks, kernels) for rank in range(ranks)]
    own, packed_bytes = shares[0], sum(share.packed.bytes for share in shares)

    free = settings.free_memory_bytes or free_memory_bytes()
    limit, token_bytes = model.config.max_positions, model.kv_shape.token_bytes
    budget_beside = partial(plan_budget, settings, limit, token_bytes, free_bytes=free)
    budget = budget_beside(packed_bytes * settings.weight_copies)
    if kernels in ON_TORCH:
        plain_bytes = sum(4 * m.outputs * m.inputs for s in shares for m in s.packed.formats)
        budget = budget_beside(plain_bytes * settings.local_nodes)
    fingerprint = model.fingerprint()

    followers.tell(str(model.checkpoint.folder), fingerprint.weights, kernels)
    backend, pool, cached = own.load(kernels, fingerprint.weights, cpus, pool)
    all_cached = all([cached, *(theirs for [theirs] in followers.answers())])
    if not all_cached and kernels not in ON_TORCH:
        budget = budget_beside(packed_bytes * settings.local_nodes)
    followers.tell()  # that all have loaded
    leader = LeaderBackend(Rank(backend, own.sums, Group(followers.store, 0, ranks)), followers)

    kv_shape = SharedKvShape(**vars(model.kv_shape), followers=followers)
    speed = calibrate(leader, kv_shape, pool)
    pool.rest()
    log_engine(kernels, " | ".join(map(str, followers.cpus)), kv_shape, budget)
    return Engine(model.config, leader, pool, kv_shape, budget, speed, fingerprint, None)


def run_follower(settings: EngineSettings, rank: int, link: Link, store: int) -> NoReturn:
    """Ends in RankLostError."""
    folder, digest, kernels = link.receive().words
    model = OpenedModel.of(replace(settings, model=folder, revision=None))
    ranks, cpus = settings.tensor_parallel_size, settings.cpus
    assert cpus
    own = _Weights(model, rank, ranks, kernels)
    backend, pool, cached = own.load(kernels, digest, cpus, start_threads(settings, cpus))
    link.send(cached)
    link.receive()  # Another rank may go on packing for longer than gloo would wait for it.
    group = Group(store, rank, ranks)
    pool.pin_caller()  # after gloo's threads have started, or they would be tied to this CPU too
    follow(Rank(backend, own.sums, group), link, model.kv_shape, pool.rest)


class _Weights:
    """One rank's share. Nothing is read until `load`."""

    def __init__(self, model: OpenedModel, rank: int, ranks: int, kernels: str) -> None:
        share = split_program(model.program, rank, ranks)
        self._model, self._program, self.sums = model, share.program, share.sums
        source = CutSource(model.source, share.cuts)
        self.packed = PackedModel(share.program, source, precision_on(kernels, model.precision))
        quantized = (m for m, format in self.packed.formats.items() if format in CODE_BITS)
        for name, _ in (part for matrix in quantized for part in matrix.parts):
            if (cut := share.cuts.get(name)) and cut.inputs.start % GROUP:
                raise SetupError(
                    f"--tensor-parallel-size {ranks} does not fit this model when it is quantised: "
                    f"a rank would get {len(cut.inputs)} inputs of {cut.tensor}, "
                    f"which are rounded in groups of {GROUP}. Try a smaller size."
                )

    def load(
        self, kernels: str, digest: str, cpus: CpuList, pool: _native.Pool
    ) -> tuple[Backend, _native.Pool, bool]:
        """Also returns the pool to go on with, and whether other nodes can map these weights."""
        model, packed = self._model, self.packed
        log.info("Loading a share of the weights: %s", size(packed.bytes))
        native = kernels not in ON_TORCH
        cached = native and packed.load_cached(model.cache, digest, cpus[0])
        if native and not cached:
            packed.load_private()
        backend, pool = start_backend(kernels, self._program, packed, model.precision, cpus, pool)
        return backend, pool, cached
