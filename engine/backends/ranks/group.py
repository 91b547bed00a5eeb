"""Adds tensors across the ranks, with gloo on loopback."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed import FileStore  # type: ignore[attr-defined]

from engine.backends.ranks.link import RankLostError

# Up to so many bytes sent by a rank, one exchange with every other beats the rounds of gloo's ring.
_EXCHANGED_BYTES = 1 << 19


class Group:
    def __init__(self, store: int, rank: int, ranks: int) -> None:
        """Waits for the others. `store` is an open file, since a TCP store would be a server."""
        self.rank = rank
        self.ranks = ranks
        self._dense = torch.empty(0)  # rows without their padding. A new one would fault each time.
        # Not init_process_group, which is global and listens wherever the host's name points.
        gloo: Any = distributed.ProcessGroupGloo
        with _threads_that_wait_their_turn():
            options = gloo._Options()
            options._devices = [gloo.create_device(hostname="127.0.0.1")]
            options._threads = 1
            addresses = FileStore(f"/proc/self/fd/{store}", -1)
            self._gloo = gloo(addresses, rank, ranks, options)

    def sum(self, part: Tensor) -> None:
        """All-reduces in place. Every rank gets the same bits, so all choose the same experts."""
        if part.numel() > len(self._dense):
            self._dense = torch.empty(part.numel())
        dense = self._dense[: part.numel()].view_as(part).copy_(part)
        small = dense.nbytes * (self.ranks - 1) <= _EXCHANGED_BYTES
        try:
            total = self.exchange(dense) if small else self.ring(dense)
        except RuntimeError as error:
            raise RankLostError from error
        part.copy_(total)

    def ring(self, part: Tensor) -> Tensor:
        self._gloo.allreduce([part]).wait()
        return part

    def exchange(self, part: Tensor) -> Tensor:
        others = [rank for rank in range(self.ranks) if rank != self.rank]
        parts = [torch.empty_like(part) if rank in others else part for rank in range(self.ranks)]
        transfers = [self._gloo.recv([parts[rank]], rank, 0) for rank in others]
        transfers += [self._gloo.send([part], rank, 0) for rank in others]
        for transfer in transfers:
            transfer.wait()
        return sum(parts[1:], start=parts[0])


@contextlib.contextmanager
def _threads_that_wait_their_turn() -> Iterator[None]:
    """Threads that start in here do not preempt another as they wake.

    gloo's socket thread spins on a lock that a sender holds. Had it taken that sender's core, it
    would spin until the next tick, and a sum would take milliseconds.
    """
    usual = os.sched_getscheduler(0) == os.SCHED_OTHER
    with contextlib.ExitStack() as restore:
        with contextlib.suppress(OSError):  # a sandbox may refuse
            if usual:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                restore.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
