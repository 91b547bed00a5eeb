"""What a node's process has of its machine, whatever model it loads: threads and memory."""

import contextlib
import os
import time
from collections.abc import Iterator
from functools import partial

import torch

from engine.backends.cpu.threads import start_pool
from engine.loading.kv_budget import KvBudget, plan_budget
from engine.loading.memory_claim import claim_budget
from engine.loading.opened_model import OpenedModel
from engine.settings import EngineSettings
from kvrelay.internal.errors import SetupError
from kvrelay.internal.host.cgroup import free_memory_bytes
from kvrelay.internal.host.claims import Claims
from kvrelay.internal.host.cpus import CpuList
from kvrelay.internal.units import format_size


class Host:
    """Starts the native compute threads. Its claim on memory lasts as long as it does."""

    def __init__(self, settings: EngineSettings, cpus: CpuList | None = None) -> None:
        self._settings = settings
        self.cpus = cpus or settings.cpus or CpuList(sorted(os.sched_getaffinity(0)))
        self.pool = start_pool(
            self.cpus, settings.borrow_cpus or (), settings.core_marks, settings.pin_threads
        )
        torch.set_num_threads(len(self.cpus))  # it packs the weights
        self._computes_in_torch = False
        self._free_bytes = settings.free_memory_bytes or free_memory_bytes()
        self._claims = Claims(settings.claims_dir, "memory") if settings.claims_dir else None

    @contextlib.contextmanager
    def one_torch_thread(self) -> Iterator[None]:
        """Keeps torch to one thread while it takes turns with the pool, since both would spin."""
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)

    def compute_in_pool(self) -> None:
        """Leaves the CPUs to the pool, with which torch's own threads must not compete."""
        torch.set_num_threads(1)

    def compute_in_torch(self) -> None:
        """Leaves the CPUs to torch, whose threads would inherit the CPU of a pinned caller."""
        self._computes_in_torch = True
        self._shrink_pool()

    def compute_elsewhere(self) -> None:
        """Leaves the CPUs to other nodes, since a GPU computes."""
        torch.set_num_threads(1)
        self._shrink_pool()

    def progress(self) -> int:
        """Returns a count that changes all through a step on the CPU, however long that is."""
        if self._computes_in_torch:  # torch counts nothing, but does not spin for long
            return int(time.process_time())
        return self.pool.progress()

    def claim_memory(
        self, model: OpenedModel, weight_bytes: int, shared_as: str | None = None
    ) -> KvBudget:
        """Sizes the KV cache beside the weights, or raises SetupError if they do not fit.

        With --claims-dir it also records both sizes there, in place of any earlier claim. Nodes
        whose weights are `shared_as` the same name count them once.
        """
        weight_bytes += model.adapter_bytes * self._settings.local_nodes
        limit = model.config.max_positions
        spec = model.cache_spec
        plan = partial(plan_budget, self._settings, limit, spec, weight_bytes, self._free_bytes)
        if not self._claims:
            return plan()
        draft_bytes = self._settings.draft_memory_bytes
        return claim_budget(
            self._claims, plan, spec.full_token_bytes, weight_bytes, shared_as, draft_bytes
        )

    def claim_memory_without_kv(
        self, weight_bytes: int, activation_bytes: int, shared_as: str | None = None
    ) -> None:
        """Does the same for an encoder, which has only its activations beside its weights."""
        if weight_bytes + activation_bytes > self._free_bytes:
            raise SetupError(
                f"The weights take {format_size(weight_bytes)} and the longest input "
                f"{format_size(activation_bytes)}, but {format_size(self._free_bytes)} of memory "
                "is free. Try --quantization int8, or a lower --max-model-len."
            )
        if self._claims:
            no_kv = KvBudget(0, 0)
            claim_budget(
                self._claims, lambda _: no_kv, 0, weight_bytes, shared_as, activation_bytes
            )

    def _shrink_pool(self) -> None:
        """Replaces the pool by one of a single, unpinned thread."""
        self.pool = start_pool(self.cpus[:1], pin=False)
