"""Decides which CPUs each node computes on. Pure functions of a topology."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from kvrelay.internal.errors import SetupError
from kvrelay.internal.host.cpus import CpuList
from launcher.placement.topology import Cpu, Topology

T = TypeVar("T")


@dataclass(frozen=True)
class Placement:
    cpus: CpuList  # one compute thread each
    borrow_cpus: CpuList  # and one each while their owners idle
    pin_threads: bool


@dataclass(frozen=True)
class MeshPlacement:
    prefill: list[Placement]
    decode: list[Placement]
    pools: int  # groups of nodes that share cores, and a copy of the weights
    cpu_nodes: int  # those that keep their KV in the host's memory


class Tenant(NamedTuple):
    """A node that shares a host with others, and knows of them only through their claims."""

    role: str
    pool: tuple[int, ...]  # the CPUs that it has threads for, with the fastest first


def place_node(topology: Topology, given: CpuList | None = None, ranks: int = 1) -> Placement:
    """Places a node that has the machine to itself."""
    cpus = itertools.chain(*_choose_cpus(topology, given, ranks))
    return Placement(_numbers(cpus), CpuList(), _can_pin(topology, given))


def place_mesh(
    topology: Topology,
    given: CpuList | None = None,
    prefill_nodes: int | None = None,
    decode_nodes: int | None = None,
) -> MeshPlacement:
    """Divides the machine among nodes. A role without a count gets one node per NUMA node."""
    numa_nodes = _choose_cpus(topology, given)
    decode_nodes = len(numa_nodes) if decode_nodes is None else decode_nodes
    prefill_nodes = len(numa_nodes) if prefill_nodes is None else prefill_nodes
    total = decode_nodes + prefill_nodes

    # Nodes are dealt out to pools of cores. A pool is one NUMA node, or several if that would
    # leave one unused. Decode nodes are numbered first, so they get a pool's fastest cores.
    pools = min(len(numa_nodes), total)
    placed: dict[int, Placement] = {}
    for pool in range(pools):
        cpus = list(itertools.chain(*numa_nodes[pool::pools]))
        nodes = range(pool, total, pools)
        for node, own in zip(nodes, _divide(cpus, len(nodes)), strict=True):
            others = (cpu for cpu in cpus if cpu not in own)
            placed[node] = Placement(_numbers(own), _numbers(others), _can_pin(topology, given))
    in_order = [placed[node] for node in range(total)]
    return MeshPlacement(
        prefill=in_order[decode_nodes:],
        decode=in_order[:decode_nodes],
        pools=pools,
        cpu_nodes=total,
    )


def place_beside_gpu(
    topology: Topology,
    given: CpuList | None = None,
    prefill_nodes: int | None = None,
    decode_nodes: int | None = None,
) -> MeshPlacement:
    """Places nodes where GPUs decode. Each decode node keeps one core from the prefill nodes.

    It needs that core to launch its steps. It is not pinned there, and its other threads use
    whatever is idle.
    """
    decode_nodes = decode_nodes or 1
    cpus = [cpu.number for cpu in itertools.chain(*_choose_cpus(topology, given))]
    decode = [Placement(given or _numbers(topology.cpus), CpuList(), False)]
    if prefill_nodes == 0:
        return MeshPlacement([], decode * decode_nodes, pools=1, cpu_nodes=0)
    rest = CpuList(sorted(cpus[decode_nodes:] or cpus))
    mesh = place_mesh(topology, rest, prefill_nodes, decode_nodes=0)
    pin = _can_pin(topology, given)
    prefill = [dataclasses.replace(each, pin_threads=pin) for each in mesh.prefill]
    return MeshPlacement(prefill, decode * decode_nodes, mesh.pools, len(prefill))


def choose_pool(
    topology: Topology, given: CpuList | None, role: str, others: Sequence[Tenant]
) -> tuple[int, ...]:
    """Picks `given`, or else the least crowded NUMA node. It is for life: memory cannot move."""
    pools = [tuple(cpu.number for cpu in cpus) for cpus in _choose_cpus(topology, given)]
    if given:
        return tuple(itertools.chain(*pools))

    def crowding(pool: tuple[int, ...]) -> tuple[float, int]:
        roles = [other.role for other in others if set(other.pool) & set(pool)]
        return (len(roles) + 1) / len(pool), roles.count(role)

    return min(pools, key=crowding)


def divide_host(tenants: Sequence[Tenant]) -> list[CpuList]:
    """Returns each tenant's own CPUs. A pool's tenants divide what smaller pools have left."""
    shares: dict[int, CpuList] = {}
    taken: set[int] = set()
    for pool in sorted(dict.fromkeys(tenant.pool for tenant in tenants), key=len):
        nodes = [node for node, tenant in enumerate(tenants) if tenant.pool == pool]
        nodes.sort(key=lambda node: tenants[node].role != "decode")
        cpus = [cpu for cpu in pool if cpu not in taken] or list(pool)
        decodes = sum(tenants[node].role == "decode" for node in nodes)
        for node, own in zip(nodes, _divide_by_role(cpus, decodes, len(nodes)), strict=True):
            shares[node] = CpuList(sorted(own))
        taken.update(cpus)
    return [shares[node] for node in range(len(tenants))]


def share_among_models(tenants: Sequence[Tenant]) -> list[CpuList]:
    """Returns the own CPUs of each node, when those of several models are loaded.

    The decode nodes get half of every pool, and all other nodes the rest. So however few the cores,
    and however many the models, a prompt or a batch of embeddings never holds a live stream's.
    """
    pools: dict[tuple[int, ...], list[int]] = {}  # by the nodes that have threads there
    for cpu in dict.fromkeys(itertools.chain(*(tenant.pool for tenant in tenants))):
        users = tuple(node for node, tenant in enumerate(tenants) if cpu in tenant.pool)
        pools.setdefault(users, []).append(cpu)
    shares: list[list[int]] = [[] for _ in tenants]
    for users, cpus in pools.items():
        decodes = [node for node in users if tenants[node].role == "decode"]
        others = [node for node in users if node not in decodes]
        sides = [side for side in (decodes, others) if side]
        for side, half in zip(sides, _divide(cpus, len(sides)), strict=True):
            for node, own in zip(side, _divide(half, len(side)), strict=True):
                shares[node] += own
    return [CpuList(sorted(own)) for own in shares]


def fastest_first(topology: Topology, placement: Placement) -> tuple[int, ...]:
    """Returns the CPUs that a node has threads for, as a Tenant's pool."""
    used = {*placement.cpus, *placement.borrow_cpus}
    numa_nodes = _by_numa_node(cpu for cpu in topology.cpus if cpu.number in used)
    return tuple(cpu.number for cpu in itertools.chain(*numa_nodes))


def process_affinity(topology: Topology, placement: Placement) -> CpuList:
    """Returns where a node's threads may run, and so where the memory that they touch is put."""
    used = {*placement.cpus, *placement.borrow_cpus}
    if placement.pin_threads:
        return CpuList(sorted(used))
    numa_nodes = {cpu.numa_node for cpu in topology.cpus if cpu.number in used}
    return _numbers(cpu for cpu in topology.cpus if cpu.numa_node in numa_nodes)


def _choose_cpus(topology: Topology, given: CpuList | None, ranks: int = 1) -> list[list[Cpu]]:
    """Returns the CPUs to compute on: a list for each NUMA node, with the fastest first."""
    if given:
        allowed = _numbers(topology.cpus)
        if outside := CpuList(number for number in given if number not in allowed):
            raise SetupError(f"--cpus names {outside}, but this process may only use {allowed}.")
        return _by_numa_node(cpu for cpu in topology.cpus if cpu.number in given)

    # The threads of one core share its vector units, so a second one adds nothing.
    cores = {cpu.core: cpu for cpu in reversed(topology.cpus)}
    numa_nodes = _by_numa_node(cores.values())
    if topology.quota is None or topology.quota >= len(cores):
        return numa_nodes
    # Rounded down: once a quota is spent, every thread stands still until the period ends.
    return _fit(numa_nodes, max(int(topology.quota), 1), topology.home_numa_node, ranks)


def _fit(numa_nodes: list[list[Cpu]], count: int, home: int, ranks: int) -> list[list[Cpu]]:
    """Takes `count` cores, evenly from as few NUMA nodes as will do, but one for each rank."""
    # Home comes first. Otherwise every container on the host would crowd onto NUMA node 0.
    in_order = sorted(numa_nodes, key=lambda cpus: cpus[0].numa_node != home)
    needed = in_order[:ranks]
    while sum(map(len, needed)) < count:
        needed.append(in_order[len(needed)])
    in_turns = [cpu for turn in itertools.zip_longest(*needed) for cpu in turn if cpu]
    return _by_numa_node(in_turns[:count])


def _can_pin(topology: Topology, given: CpuList | None) -> bool:
    """Whether to pin threads. Under a quota, other containers would pick the same CPUs."""
    return bool(given) or topology.quota is None or topology.quota >= len(topology.cpus)


def _divide(cpus: Sequence[T], parts: int) -> list[Sequence[T]]:
    """Cuts the CPUs into even runs.

    The last, a prefill node's, is never the shorter, since it needs arithmetic most.
    """
    if len(cpus) < parts:
        return [[cpus[part % len(cpus)]] for part in range(parts)]
    edges = [len(cpus) * part // parts for part in range(parts + 1)]
    return [cpus[begin:end] for begin, end in itertools.pairwise(edges)]


def _divide_by_role(cpus: Sequence[int], decodes: int, nodes: int) -> list[Sequence[int]]:
    """Cuts the CPUs for nodes of which the first decode. Too few are shared only within a role."""
    others = nodes - decodes
    if not (decodes and others and 1 < len(cpus) < nodes):
        return _divide(cpus, nodes)
    edge = min(max(len(cpus) // 2, len(cpus) - others), decodes)
    return _divide(cpus[:edge], decodes) + _divide(cpus[edge:], others)


def _by_numa_node(cpus: Iterable[Cpu]) -> list[list[Cpu]]:
    in_order = sorted(cpus, key=lambda cpu: (cpu.numa_node, -cpu.speed, cpu.core, cpu.number))
    return [list(group) for _, group in itertools.groupby(in_order, lambda cpu: cpu.numa_node)]


def _numbers(cpus: Iterable[Cpu]) -> CpuList:
    return CpuList(sorted(cpu.number for cpu in cpus))
