"""Loads the models that are asked for, unloads others to make room, and shares out the cores."""

import logging
import math
import time
from collections.abc import Sequence

from kvrelay.internal.host.cpus import CpuList
from launcher.placement.nodes import Tenant, fastest_first, share_among_models
from launcher.processes.children import Child
from launcher.serve.managed_model import Machine, ManagedModel
from launcher.serve.planner import Budget
from launcher.serve.residency import Memory, Occupant, choose_victims, fits

log = logging.getLogger(__name__)

_BUSY_SECONDS = 1.0  # a client that sends one request after another is not idle between them


class Loader:
    def __init__(self, machine: Machine, budget: Budget) -> None:
        self.machine = machine
        self.budget = budget
        self.models: list[ManagedModel] = []
        self._sharing: list[Child] = []  # the nodes among which the cores were last shared

    def step(self) -> None:
        """Acts on each model's usage. The router must have reported on the latest lineup.

        So a model that was closing in that lineup, and has no open request, can get no new one.
        """
        now = time.monotonic()
        for model in self.models:
            model.watch()
        leaving = self._load_in_turn(now)
        for model in self.models:
            if self._has_idled(model, now):
                leaving.setdefault(model.key, "it has idled")
            self._close_or_reopen(model, leaving.get(model.key))
        self.models = [model for model in self.models if model.nodes or not model.is_removed]
        self._share_cores()

    def _load_in_turn(self, now: float) -> dict[str, str]:
        """Loads models in the order in which they were asked for, until one does not fit.

        Returns the keys of those that must go for that one, each with the reason.
        """
        wanted = [model for model in self.models if _is_wanted(model)]
        for model in sorted(wanted, key=_asked_at):
            needed = self.budget.least(model.plan)
            resident = [other for other in self.models if other.nodes]
            # A model that would be alone is always tried. Its nodes say if it is too large.
            if not resident or fits([needed, *map(self._taken, resident)], self.budget.total):
                self._load(model, resident)
            elif fits([needed, *map(self._taken, filter(_is_pinned, resident))], self.budget.total):
                victims = self._victims(needed, resident, now)
                return dict.fromkeys(victims, f"{model.name} needs its memory")
            else:
                model.fail("The pinned models leave too little memory. A restart divides it anew.")
        return {}

    def _victims(self, needed: Memory, resident: Sequence[ManagedModel], now: float) -> list[str]:
        staying = []
        occupants = []
        for model in resident:
            if model.phase == "stopping" or model.is_removed:
                continue
            if _is_pinned(model) or model.phase == "loading" or _has_its_turn(model, now):
                staying.append(self._taken(model))
                continue
            occupant = Occupant(
                model.key,
                self._taken(model),
                is_closing=model.phase == "closing",
                is_busy=_is_busy(model, now),
                is_replaced=model.is_replaced,
                last_used=_last_used(model),
            )
            occupants.append(occupant)
        return choose_victims(needed, self.budget.total, staying, occupants) or []

    def _has_idled(self, model: ManagedModel, now: float) -> bool:
        limit = model.wanted.idle_unload
        in_demand = model.usage.open_requests or model.usage.waiting_since is not None
        if not limit or in_demand or model.wanted.pinned or model.is_staged:
            return False
        return now - _last_used(model) > limit

    def _close_or_reopen(self, model: ManagedModel, reason: str | None) -> None:
        """Takes a model that has a reason to leave one step further. Without one, it stays."""
        if model.is_removed or model.phase not in ("loaded", "closing"):
            return
        if not reason:
            model.phase = "loaded"
        elif model.phase == "loaded":
            model.phase = "closing"
        elif not model.usage.open_requests:
            log.info("Unloading %(model)s, since %(why)s", {"model": model.name, "why": reason})
            model.stop()

    def _load(self, model: ManagedModel, resident: Sequence[ManagedModel]) -> None:
        model.extra_bytes = self.budget.extra_bytes.get(model.plan.version)
        kv_bytes: list[int | None] = [None] * len(model.plan.nodes)
        if model.extra_bytes is not None:
            # A model that is on its way out is not counted: the new cache fills only later.
            staying = [each for each in resident if not (each.is_replaced or each.is_removed)]
            size = self.budget.size_of(model.plan)
            taken = size.least_bytes + sum(self._taken(each).host_bytes for each in staying)
            model.extra_bytes = min(model.extra_bytes, self.budget.total.host_bytes - taken)
            flexible = [node.has_flexible_kv for node in model.plan.nodes]
            for index, least in enumerate(size.least_kv_bytes):
                if flexible[index] and least:
                    kv_bytes[index] = least + model.extra_bytes // sum(flexible)
        model.load(self._core_shares([*resident, model])[-1], kv_bytes)

    def _taken(self, model: ManagedModel) -> Memory:
        return self.budget.taken(model.plan, model.extra_bytes)

    def _share_cores(self) -> None:
        resident = [model for model in self.models if model.nodes and model.phase != "stopping"]
        children = [node.child for model in resident for node in model.nodes]
        if children == self._sharing:
            return
        self._sharing = children
        for model, shares in zip(resident, self._core_shares(resident), strict=True):
            for node, own in zip(model.nodes, shares, strict=True):
                if node.plan.can_move:
                    node.child.tell(own)

    def _core_shares(self, models: Sequence[ManagedModel]) -> list[list[CpuList]]:
        """Returns the own CPUs of each node of each model. A lone model has them as planned."""
        if len(models) == 1 and models[0].plan.is_placed_as_one:
            return [[node.placement.cpus for node in models[0].plan.nodes]]
        movable = [node for model in models for node in model.plan.nodes if node.can_move]
        topology = self.machine.topology
        tenants = [Tenant(node.role, fastest_first(topology, node.placement)) for node in movable]
        shares = iter(share_among_models(tenants))
        return [
            [next(shares) if node.can_move else node.placement.cpus for node in model.plan.nodes]
            for model in models
        ]


def _is_pinned(model: ManagedModel) -> bool:
    return model.wanted.pinned and not (model.is_replaced or model.is_removed)


def _is_wanted(model: ManagedModel) -> bool:
    if model.phase != "unloaded" or model.failure or model.is_removed:
        return False
    is_awaited = model.usage.waiting_since is not None and not model.is_staged
    return model.must_load or _is_pinned(model) or is_awaited


def _asked_at(model: ManagedModel) -> tuple[bool, float]:
    return not _is_pinned(model), model.usage.waiting_since or -math.inf


def _last_used(model: ManagedModel) -> float:
    return max(model.usage.last_used, model.loaded_at)


def _is_busy(model: ManagedModel, now: float) -> bool:
    return bool(model.usage.open_requests) or now - model.usage.last_used < _BUSY_SECONDS


def _has_its_turn(model: ManagedModel, now: float) -> bool:
    """Whether a model stays for now, though another waits for its memory.

    It first takes the requests that have waited for it. If more keep coming, it serves for as long
    as it took to load. So two models that take turns spend at most half of the time loading.
    """
    if model.phase != "loaded" or model.is_staged:
        return False
    is_new = now - model.loaded_at < model.load_seconds
    return model.usage.waiting_since is not None or (is_new and _is_busy(model, now))
