"""From a model's settings to the nodes that `serve` would start for it."""

import dataclasses
import logging
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

from decode_node.settings import DecodeSettings
from engine.devices.choice import Probe, probe_apart
from kvrelay.internal.checkpoint.task import ENCODER_TASKS, Task
from launcher.placement import beside_gpu
from launcher.placement.nodes import MeshPlacement, Placement, place_beside_gpu, place_mesh
from launcher.placement.ranks import place_split_mesh
from launcher.placement.topology import Topology
from launcher.serve.fetch import Roles, fetch_model
from launcher.settings import ServeSettings
from prefill_node.settings import PrefillSettings
from router.lineup import version_key

log = logging.getLogger(__name__)

_probe_once = cache(probe_apart)  # by a later model's turn, an earlier one has filled the card


class NodePlan(NamedTuple):
    role: str
    settings: PrefillSettings | DecodeSettings
    placement: Placement  # if no other model is loaded
    variables: dict[str, str]

    @property
    def is_on_gpu(self) -> bool:
        return isinstance(self.settings, DecodeSettings) and self.settings.device != "cpu"

    @property
    def can_move(self) -> bool:
        """Whether it can take another share of the cores while it runs."""
        return not self.is_on_gpu and self.settings.tensor_parallel_size == 1

    @property
    def has_flexible_kv(self) -> bool:
        """Whether its KV cache is in the host's memory, and of no size that the user has set."""
        return not (self.is_on_gpu or self.settings.kv_cache_memory_bytes)


@dataclass(frozen=True)
class ModelPlan:
    version: str  # a reload swaps the model if this has changed
    settings: ServeSettings  # as the router sees them
    task: Task
    nodes: tuple[NodePlan, ...]
    card_share: float  # of each GPU's memory

    @property
    def has_two_formats(self) -> bool:
        """Whether its CPU nodes hold the weights in several forms, and so cannot share them."""
        on_cpu = [node.settings for node in self.nodes if not node.is_on_gpu]
        return len({(settings.dtype, settings.quantization) for settings in on_cpu}) > 1

    @property
    def is_placed_as_one(self) -> bool:
        """Whether its roles have the same --cpus, which they were then placed in together."""
        return len({node.settings.cpus for node in self.nodes}) == 1


def version_of(roles: Roles) -> str:
    """Returns a digest of the model's files, and of the flags that its processes are given."""
    unpinned = (dataclasses.replace(s, pinned=False, idle_unload=None) for s in roles.values())
    return version_key(*unpinned)


def settle_device(roles: Roles, topology: Topology) -> tuple[Roles, Probe]:
    """Resolves --device auto for all roles."""
    disaggregate = roles["router"].disaggregate
    decode = dataclasses.replace(roles["decode"], disaggregate=disaggregate)
    decode, probe = beside_gpu.settle_device(decode, topology, _probe_once)
    prefill = dataclasses.replace(roles["prefill"], device=decode.device)
    return {**roles, "prefill": prefill, "decode": decode}, probe


def plan_model(version: str, roles: Roles, probe: Probe, topology: Topology) -> ModelPlan:
    """Fetches the model, and places its nodes. The device must have been settled."""
    roles, task = fetch_model(roles)
    if task == "transcribe" and roles["decode"].device != "cpu":
        log.info("%s transcribes, which runs on the CPU", roles["router"].model_name)
        roles = {role: dataclasses.replace(each, device="cpu") for role, each in roles.items()}
    decode = roles["decode"]
    if task == "generate" and decode.device != "cpu":
        decode = beside_gpu.count_prefill_nodes(decode, probe)
    mesh = _place(topology, roles["prefill"], decode, task)
    if not mesh.prefill:  # no KV will come, so none needs pinned memory to wait in
        decode = dataclasses.replace(decode, kv_staging_bytes=1)

    def plan_node(role: str, index: int, placement: Placement) -> NodePlan:
        settings = decode if role == "decode" else roles["prefill"]
        decided = {
            "kernels": beside_gpu.kernels_of(role, settings),
            "local_nodes": mesh.cpu_nodes or 1,
            "weight_copies": mesh.pools,
        }
        if role == "prefill":
            return NodePlan(role, settings.for_role(PrefillSettings, **decided), placement, {})
        card = beside_gpu.card_of(index, decode.device, probe)
        return NodePlan(role, settings.for_role(DecodeSettings, **decided), placement, card)

    nodes = [plan_node("prefill", *each) for each in enumerate(mesh.prefill)]
    nodes += [plan_node("decode", *each) for each in enumerate(mesh.decode)]
    on_each_card = -(-sum(node.is_on_gpu for node in nodes) // max(probe.cards, 1))
    card_share = min(on_each_card * decode.gpu_memory_utilization, 1)
    return ModelPlan(version, roles["router"], task, tuple(nodes), card_share)


def _place(
    topology: Topology, prefill: ServeSettings, decode: ServeSettings, task: Task
) -> MeshPlacement:
    """Places both roles together, unless their sections give them other CPUs or ranks."""

    def place(settings: ServeSettings, prefills: int | None, decodes: int | None) -> MeshPlacement:
        method = place_mesh if settings.device == "cpu" else place_beside_gpu
        if settings.tensor_parallel_size > 1:
            method = partial(place_split_mesh, ranks=settings.tensor_parallel_size)
        return method(topology, settings.cpus, prefills, decodes)

    if task in ENCODER_TASKS:  # an encoder cannot do without prefill nodes
        return dataclasses.replace(place(prefill, decode.prefill_nodes or None, 0), decode=[])
    ways = {(settings.cpus, settings.tensor_parallel_size) for settings in (prefill, decode)}
    if len(ways) == 1 or decode.prefill_nodes == 0:
        return place(decode, decode.prefill_nodes, decode.decode_nodes)
    first = place(dataclasses.replace(prefill, device="cpu"), decode.prefill_nodes, 0)
    second = place(decode, 0, decode.decode_nodes)
    pools = max(first.pools, second.pools)
    return MeshPlacement(first.prefill, second.decode, pools, first.cpu_nodes + second.cpu_nodes)
