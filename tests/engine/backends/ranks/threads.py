"""Ranks as threads of this process, over real links and real gloo. They cost no import of torch."""

import contextlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import torch

from engine.backends.cpu.threads import start_pool
from engine.backends.ranks.cuts import CutSource
from engine.backends.ranks.follower import follow
from engine.backends.ranks.group import Group
from engine.backends.ranks.leader import LeaderBackend
from engine.backends.ranks.link import Followers, Link, RankLostError
from engine.backends.ranks.rank import Rank
from engine.backends.ranks.shared_kv import SharedCacheSpec
from engine.backends.ranks.split import split_program
from kvrelay.internal.host.cpus import CpuList
from tests.engine.harness import BUILDS, FLOAT32, make_backend

CPUS = CpuList([min(os.sched_getaffinity(0))])


@contextlib.contextmanager
def followers_that(run, ranks):
    """Each calls `run(rank, link, store)`, which is to end when its link does."""
    store, pairs = os.memfd_create("store"), [socket.socketpair() for _ in range(1, ranks)]

    def on_lost():
        if not ended:  # afterwards, caches and workspaces are still freed
            raise RankLostError

    def run_to_the_end(rank, end):
        with end, contextlib.suppress(RankLostError):
            run(rank, Link(end), store)

    ended = False
    with ThreadPoolExecutor(ranks) as threads:
        runs = [threads.submit(run_to_the_end, r, end) for r, (_, end) in enumerate(pairs, 1)]
        try:
            yield Followers([Link(end) for end, _ in pairs], store, [CPUS] * ranks, on_lost)
        finally:
            ended = True
            for end, _ in pairs:
                end.close()
            for each in runs:
                each.result()


@contextlib.contextmanager
def split_backend(program, source, ranks=2, precision=FLOAT32, build=BUILDS[0]):
    """Yields the back end, and the shape that reserves its caches."""

    def load(rank, store):
        share, pool = split_program(program, rank, ranks), start_pool(CPUS, pin=False)
        backend = make_backend(build, share.program, precision, CutSource(source, share.cuts), pool)
        return Rank(backend, share.sums, Group(store, rank, ranks))

    def run(rank, link, store):
        follow(load(rank, store), link, rest=lambda: None)

    sizes = (program.cache, program.kv_heads, program.head_dim, torch.float32)
    with followers_that(run, ranks) as followers:
        yield LeaderBackend(load(0, followers.store), followers), SharedCacheSpec(*sizes, followers)
