"""How much KV a GPU holds, and how much may wait for it in host memory."""

import dataclasses
from typing import NamedTuple

from engine.kv.spec import CacheSpec
from engine.loading.kv_budget import KvBudget, plan_budget, sequence_bytes
from engine.settings import DeviceSettings
from kvrelay.internal.errors import SetupError
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS
from kvrelay.internal.units import format_size

# Left free on a card that others use too, for what libraries allocate as they go.
_SPARE_BYTES = 256 << 20
# Pinned memory cannot be swapped or reclaimed, so by default it gets little of what is free.
_STAGING_SHARE = 0.25


class GpuMemory(NamedTuple):
    free: int  # before this node has taken any
    total: int
    largest_tensor: int | None = None

    def usable(self, utilization: float) -> int:
        return min(int(self.total * utilization), self.free - _SPARE_BYTES)


def plan_gpu_budget(
    settings: DeviceSettings, model_limit: int, spec: CacheSpec, taken: int, memory: GpuMemory
) -> KvBudget:
    """`taken` is for the weights and the activations. The pool gets the rest."""
    taken += settings.draft_memory_bytes
    given = settings.kv_cache_memory_bytes
    usable = memory.usable(1 if given else settings.gpu_memory_utilization)
    needed = given or sequence_bytes(settings, spec, settings.max_model_len or BLOCK_TOKENS)
    if taken + needed > usable:
        remedies = {
            "--quantization int4": settings.quantization != "int4",
            "a lower --kv-cache-memory-bytes": given,
            "a lower --max-model-len": settings.max_model_len and taken < usable and not given,
            "--kv-cache-dtype fp8": settings.kv_cache_dtype != "fp8" and taken < usable,
            "a higher --gpu-memory-utilization": usable < memory.usable(1),
            "no draft model": settings.draft_memory_bytes,
            "a smaller model": True,
        }
        raise SetupError(
            f"The model takes {format_size(taken)} and its KV cache at least "
            f"{format_size(needed)}, but "
            f"{format_size(max(usable, 0))} of the GPU's {format_size(memory.total)} can be used "
            f"({format_size(memory.free)} is free). "
            f"Try {', or '.join(remedy for remedy, helps in remedies.items() if helps)}."
        )
    pool = given or usable - taken
    if (largest := memory.largest_tensor) and pool > largest:
        if needed > largest:
            raise SetupError(
                f"The KV cache needs {format_size(needed)}, but this card allocates at most "
                f"{format_size(largest)} at once. Lower "
                f"{'--kv-cache-memory-bytes' if given else '--max-model-len'}."
            )
        pool = largest
    alone = dataclasses.replace(
        settings, kv_cache_memory_bytes=pool, local_nodes=1, draft_memory_bytes=0
    )
    return plan_budget(alone, model_limit, spec, taken, usable)


def staging_blocks(
    settings: DeviceSettings,
    budget: KvBudget,
    token_bytes: int,
    free_host_bytes: int,
    largest_tensor: int | None = None,
) -> int:
    """Sizes the staging: by default two of the longest prompts, so that one leaves room."""
    given = settings.kv_staging_bytes
    if given and given > free_host_bytes:
        raise SetupError(
            f"--kv-staging-bytes is {format_size(given)}, "
            f"but {format_size(free_host_bytes)} of memory is free."
        )
    wanted = min(2 * budget.max_model_len, budget.tokens) * token_bytes
    allowed = given or min(2 * wanted - 1, int(free_host_bytes * _STAGING_SHARE))
    allowed = min(allowed, largest_tensor or allowed)
    pinned = 1 << allowed.bit_length() >> 1  # torch would round any other size up to such a one
    return max(pinned // (token_bytes * BLOCK_TOKENS), 1)
