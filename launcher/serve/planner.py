"""From a configuration to each model's plan and share of memory. It starts no server."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvrelay.internal.errors import SetupError
from kvrelay.internal.host.cgroup import free_memory_bytes
from kvrelay.internal.units import format_size
from launcher.arguments.configuration import Configuration
from launcher.placement.nodes import place_node
from launcher.placement.ranks import place_ranks
from launcher.placement.topology import Topology
from launcher.processes.ranks import check_ranks
from launcher.serve.fetch import Roles, check_router_flags
from launcher.serve.plan import ModelPlan, plan_model, settle_device, version_of
from launcher.serve.residency import Memory, spare_bytes
from launcher.serve.size import ModelSize, measure
from launcher.settings import ServeSettings
from router.lineup import check_distinct

_MODELS_SHARE = 0.9  # of the free memory, without --max-memory-bytes
_KV_SHARE = 0.5  # of what the weights leave, as a lone model's nodes reckon it
_UNMEASURED = ModelSize(0, 0, ())


class Wanted(NamedTuple):
    """A model of the configuration. The two flags can change without a swap."""

    plan: ModelPlan
    pinned: bool
    idle_unload: float | None


@dataclass(frozen=True)
class Budget:
    """The memory that the loaded models may take, and what each one does. Keys are versions."""

    total: Memory
    free_bytes: int
    sizes: dict[str, ModelSize]
    # The further KV that each model gets if there is room. A lone one's nodes decide that.
    extra_bytes: dict[str, int]

    def size_of(self, plan: ModelPlan) -> ModelSize:
        return self.sizes.get(plan.version, _UNMEASURED)

    def least(self, plan: ModelPlan) -> Memory:
        return Memory(self.size_of(plan).least_bytes, plan.card_share)

    def taken(self, plan: ModelPlan, extra_bytes: int | None) -> Memory:
        """Returns what a model takes that was loaded with so much further KV, or with its own."""
        size = self.size_of(plan)
        if extra_bytes is None:
            extra_bytes = _usual_extra(plan, size, self.free_bytes, models=1)
        return Memory(size.least_bytes + extra_bytes, plan.card_share)


class Change(NamedTuple):
    models: list[Wanted]
    budget: Budget


class Planner:
    def __init__(self, topology: Topology, max_memory_bytes: int | None) -> None:
        self.topology = topology
        self.free_bytes = free_memory_bytes()  # before any model is loaded
        self._max_bytes = max_memory_bytes
        self._sizes: dict[str, ModelSize] = {}  # by version

    def check(self, configuration: Configuration[ServeSettings]) -> None:
        """Refuses the flags that are wrong for any model, before a download."""
        check_distinct([roles["router"] for roles in configuration.models])
        for roles in configuration.models:
            check_router_flags(roles["router"])
            for settings in (roles["prefill"], roles["decode"]):
                ranks = settings.tensor_parallel_size
                node = place_node(self.topology, settings.cpus, ranks)
                if ranks > 1:
                    place_ranks(self.topology, node, ranks)

    def plan(
        self, configuration: Configuration[ServeSettings], running: Sequence[ModelPlan]
    ) -> Change:
        """Downloads and sizes the models that are not running already. It may take long."""
        known = {plan.version: plan for plan in running}
        models = []
        for roles in configuration.models:
            version = version_of(roles)
            plan = known.get(version) or self._plan_model(version, roles)
            models.append(Wanted(plan, roles["router"].pinned, roles["router"].idle_unload))
        plans = [model.plan for model in models]
        is_lone = len(plans) == 1 and not self._max_bytes and not plans[0].has_two_formats
        if not is_lone or known.keys() - {plans[0].version}:
            self._measure(plans, running)
        return Change(models, self._budget(models, is_lone=is_lone))

    def _plan_model(self, version: str, roles: Roles) -> ModelPlan:
        roles, probe = settle_device(roles, self.topology)
        check_ranks(roles["decode"])
        if roles["decode"].device == "cpu":
            check_ranks(roles["prefill"])
        return plan_model(version, roles, probe, self.topology)

    def _measure(self, plans: Sequence[ModelPlan], running: Sequence[ModelPlan]) -> None:
        def add(wanted: Sequence[ModelPlan]) -> None:
            new = [plan for plan in wanted if plan.version not in self._sizes]
            self._sizes.update(zip((plan.version for plan in new), measure(new), strict=True))

        try:
            add([*plans, *running])
        except SetupError:
            if not running:
                raise
            add(plans)  # the files of a model that is on its way out may be gone

    def _budget(self, models: Sequence[Wanted], *, is_lone: bool) -> Budget:
        total = self._max_bytes or int(_MODELS_SHARE * self.free_bytes)
        sizes = dict(self._sizes)
        if is_lone:  # it must always be tried, and its nodes say if it is too large
            least = sizes.get(models[0].plan.version, _UNMEASURED).least_bytes
            return Budget(Memory(max(total, least), 1), self.free_bytes, sizes, {})
        pinned = [sizes[each.plan.version].least_bytes for each in models if each.pinned]
        unpinned = [sizes[each.plan.version].least_bytes for each in models if not each.pinned]
        spare = spare_bytes(pinned, unpinned, total)
        if spare < 0:
            raise SetupError(self._too_large(models, total))
        _check_cards(models)
        generating = sum(each.plan.task == "generate" for each in models) or 1
        extras = {
            plan.version: min(
                _usual_extra(plan, sizes[plan.version], self.free_bytes, generating),
                spare // generating,
            )
            for plan, _, _ in models
        }
        return Budget(Memory(total, 1), self.free_bytes, sizes, extras)

    def _too_large(self, models: Sequence[Wanted], total: int) -> str:
        def least(model: Wanted) -> int:
            return self._sizes[model.plan.version].least_bytes

        largest = sorted((each for each in models if not each.pinned), key=least)[-1:]
        parts = [
            f"{'the pinned ' * each.pinned}{each.plan.settings.model_name} needs "
            + format_size(least(each))
            for each in models
            if each.pinned or each in largest
        ]
        return (
            f"The models may take {format_size(total)} of memory, but {', and '.join(parts)}. "
            "Try --quantization, a lower --max-model-len, or a higher --max-memory-bytes."
        )


def _usual_extra(plan: ModelPlan, size: ModelSize, free_bytes: int, models: int) -> int:
    """Returns the KV, beyond its least, that is a model's share among so many that generate."""
    if not any(node.has_flexible_kv for node in plan.nodes) or plan.task != "generate":
        return 0
    share = int(_KV_SHARE * (free_bytes - size.weight_bytes) / models)
    return max(share - sum(size.least_kv_bytes), 0)


def _check_cards(models: Sequence[Wanted]) -> None:
    pinned = sum(each.plan.card_share for each in models if each.pinned)
    largest = max((each.plan.card_share for each in models if not each.pinned), default=0)
    if round(pinned + largest, 6) > 1:
        raise SetupError(
            "The pinned models leave too little of the GPU for another. "
            "Lower their gpu-memory-utilization, or give one `device: cpu`."
        )
