"""A decode node's pages, and the scheduler that suits where they are."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from decode_node.scheduling.scheduler import Limits, Scheduler
from decode_node.scheduling.staging import StagingScheduler
from decode_node.stream import Stream
from engine.kv.block_pool import BlockPool
from engine.kv.on_device import DeviceKv, StagingKv
from engine.kv.paged import PagedKv
from engine.loading.gpu_loader import GpuEngine
from engine.loading.loader import Engine
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS

_POLL_SECONDS = 0.0002


class Pages(NamedTuple):
    tensor: Tensor  # what steps read and write
    landing: PagedKv  # what transfers write
    scheduler: Scheduler[Stream]
    # For when there is no step to run. True if there may be one soon, without any new command.
    await_uploads: Callable[[], bool] = lambda: False


def lay_out(engine: Engine, limits: Limits) -> Pages:
    pool = BlockPool(engine.budget.tokens // BLOCK_TOKENS)
    if not isinstance(engine, GpuEngine):
        kv = PagedKv(engine.kv_shape, pool.size)
        return Pages(kv.tensor, kv, Scheduler(pool, limits, engine.speed.cost))

    on_device = DeviceKv(engine.pool_shape, pool.size, engine.backend.device)
    staging = StagingKv(engine.kv_shape, engine.staging_blocks, engine.backend.device)
    upload = partial(on_device.upload, staging)
    scheduler = StagingScheduler[Stream](
        pool, limits, engine.speed.cost, BlockPool(staging.blocks), upload
    )

    def await_uploads() -> bool:
        if scheduler.uploads:
            time.sleep(_POLL_SECONDS)  # leaves the GIL to the transfers
        return bool(scheduler.uploads)

    return Pages(on_device.tensor, staging, scheduler, await_uploads)
