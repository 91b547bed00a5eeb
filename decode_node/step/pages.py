"""A decode node's pages, and a scheduler that knows where they are."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from decode_node.scheduling.scheduler import Scheduler, SchedulerConfig
from decode_node.scheduling.staging import StagedLanding
from decode_node.step.stream import Stream
from engine.backends.gpu.paged_kv import DeviceKv, StagingKv
from engine.kv.block_pool import BlockPool
from engine.kv.paged import PagedKv
from engine.loading.loaded_model import LoadedModel
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS

_POLL_SECONDS = 0.0002
_STAGED_STATES = 7  # and so the transfers at once, on a GPU node with recurrent layers
# A card shows no progress within a step, so one that took several times this would look stuck. Far
# into a long prompt, a full step's attention takes a small card many seconds.
_LONGEST_GPU_STEP_SECONDS = 1.5


class Pages(NamedTuple):
    tensor: Tensor  # what steps read and write
    states: Tensor | None  # the same for recurrent layers
    incoming: PagedKv  # what transfers write
    scheduler: Scheduler[Stream]
    # For when there is no step to run. True if there may be one soon, without any new command.
    await_uploads: Callable[[], bool] = lambda: False


def allocate_pages(engine: LoadedModel, config: SchedulerConfig) -> Pages:
    """Allocates the KV cache that the budget allows, and on a GPU the host pages beside it."""
    spec = engine.cache_spec
    layout = spec.layout
    # Half-empty pages can make a short sequence a little larger than the budget has reckoned.
    longest = layout.most_pages(engine.budget.max_model_len, config.max_num_batched_tokens)
    state_slots = engine.budget.state_slots
    pool = BlockPool(max(spec.pages_in(engine.budget.tokens), longest), layout, state_slots)
    gpu = engine.gpu
    if not gpu:
        kv = PagedKv(spec, pool.num_pages, state_slots)
        return Pages(kv.tensor, kv.states, kv, Scheduler(pool, config, engine.speed.cost))

    on_device = DeviceKv(gpu.pool_spec, pool.num_pages, gpu.device, state_slots)
    host_pages = max(spec.pages_in(gpu.staging_blocks * BLOCK_TOKENS), layout.num_columns)
    staging = StagingKv(spec, host_pages, gpu.device, _STAGED_STATES)
    upload = partial(on_device.upload, staging)
    landing = StagedLanding[Stream](pool, BlockPool(host_pages, layout, _STAGED_STATES), upload)
    config = config._replace(max_step_seconds=_LONGEST_GPU_STEP_SECONDS)
    scheduler = Scheduler(pool, config, engine.speed.cost, landing)

    def await_uploads() -> bool:
        if landing.uploads:
            time.sleep(_POLL_SECONDS)  # leaves the GIL to the transfers
        return bool(landing.uploads)

    return Pages(on_device.tensor, on_device.states, staging, scheduler, await_uploads)
