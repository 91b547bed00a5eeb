"""A rank other than 0. It decides nothing, and does as its link says."""

import os
import select
from collections.abc import Callable
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from engine.backends.ranks.link import Link
from engine.backends.ranks.rank import Rank, RankWorkspace
from engine.graph.backend import Capacity
from engine.graph.batch import BASE_MODEL, Batch, Entry
from engine.memory import Reservation

_IDLE_MS = 20  # longer than most pauses between two steps


def follow(rank: Rank, link: Link, rest: Callable[[], None]) -> NoReturn:
    """Ends in RankLostError. `rest` lends this rank's cores to other nodes."""
    caches: dict[int, Tensor] = {}
    workspaces: dict[int, RankWorkspace] = {}
    incoming = select.poll()
    incoming.register(link, select.POLLIN)
    while True:
        if not incoming.poll(_IDLE_MS):
            rest()
        words, data, files = link.receive()
        match words:
            case "map", name, size:
                caches[name] = Reservation(size, huge_pages=False, memfd=files[0]).bytes
                os.close(files[0])
            case "workspace", name, capacity:
                workspaces[name] = RankWorkspace(rank, Capacity(*capacity))
            case "load", name, cache, dtype, shape, table_columns, sizes:
                kv = caches[cache].view(getattr(torch, dtype)).view(shape)
                workspaces[name].load(_batch(data, sizes, table_columns), kv)
            case "run", name, *ranges:
                workspaces[name].run(*(range(*ends) for ends in ranges))
                link.send()
            case "free", name:
                caches.pop(name, None)
                workspaces.pop(name, None)


def _batch(data: bytearray, sizes: list[int], table_columns: int) -> Batch:
    """Rank 0's rows, with none to sample."""
    batch = Batch([Entry([], 0, [])], table_columns)
    arrays = np.split(np.frombuffer(data, np.int32), np.cumsum(sizes[:-1]))
    batch.tokens, batch.starts, batch.firsts, batch.rope_shifts, tables = arrays
    batch.adapters = np.full_like(batch.tokens, BASE_MODEL)  # ranks take no LoRA
    batch.tables = tables.reshape(len(batch.firsts), -1)
    return batch
