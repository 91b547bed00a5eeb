"""Rank 0, which is the node's own process. To the rest of the node it is a back end like any."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from engine.backends.ranks.link import Followers, RankLostError
from engine.backends.ranks.rank import Rank, RankWorkspace
from engine.backends.ranks.shared_kv import name_of, when_freed
from engine.graph.backend import Capacity
from engine.graph.batch import Batch


class LeaderBackend:
    """Its program is rank 0's share. So a range of heads means those of each rank at once."""

    def __init__(self, rank: Rank, followers: Followers) -> None:
        own = rank.backend
        self.name = own.name
        self.plan = own.plan
        self.program = replace(own.program, layers=own.program.layers // rank.group.ranks)
        self._rank = rank
        self._followers = followers

    def workspace(self, capacity: Capacity) -> "LeaderWorkspace":
        return LeaderWorkspace(self._rank, capacity, self._followers)


class LeaderWorkspace(RankWorkspace):
    """Each follower has its counterpart, and is told to do whatever this one does."""

    def __init__(self, rank: Rank, capacity: Capacity, followers: Followers) -> None:
        super().__init__(rank, capacity)
        self._followers = followers
        self._head = rank.backend.program.first_sampled_op
        followers.tell("workspace", id(self), capacity._replace(samples=0))
        when_freed(self, followers.tell, "free", id(self))

    def load(self, batch: Batch, kv: Tensor) -> None:
        """`kv` was reserved through a SharedCacheSpec."""
        super().load(batch, kv)  # first, since it refuses a bad batch
        arrays = (batch.tokens, batch.starts, batch.firsts, batch.rope_shifts, batch.tables)
        sizes = [each.size for each in arrays]
        data = np.concatenate(arrays, axis=None).tobytes()
        cache = (name_of(kv), str(kv.dtype).removeprefix("torch."), list(kv.shape))
        self._followers.tell("load", id(self), *cache, batch.table_columns, sizes, data=data)

    def run(self, ops: range, rows: range, heads: range) -> None:
        if ops.start >= self._head:  # the logits are rank 0's alone
            super().run(ops, rows, heads)
            return
        self._followers.tell("run", id(self), *((r.start, r.stop) for r in (ops, rows, heads)))
        try:
            super().run(ops, rows, heads)
        except RankLostError:
            self._followers.on_lost()
        self._followers.answers()  # only now is their KV stored, and safe to send or to free
