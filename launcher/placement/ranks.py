"""Decides which CPUs each rank of a node computes on. Pure functions of a topology."""

import itertools
from collections.abc import Iterable, Sequence

from kvrelay.internal.errors import SetupError
from kvrelay.internal.host.cpus import CpuList
from launcher.placement.nodes import MeshPlacement, Placement, place_mesh, place_node
from launcher.placement.topology import Topology


def place_ranks(topology: Topology, node: Placement, ranks: int) -> list[Placement]:
    """Gives each rank a NUMA node, as far as those go. A rank borrows only near its memory."""
    if len(node.cpus) < ranks:
        raise SetupError(
            f"--tensor-parallel-size {ranks} needs a CPU for each rank, and this node has "
            f"{len(node.cpus)} ({node.cpus}). Lower it, or give more with --cpus."
        )
    shares = [each.cpus for each in place_mesh(topology, node.cpus, 0, ranks).decode]
    if sum(map(len, shares)) > len(node.cpus):  # a NUMA node has more ranks than CPUs
        shares = _runs(node.cpus, ranks)
    numa_node = {cpu.number: cpu.numa_node for cpu in topology.cpus}
    lent: list[list[int]] = [[] for _ in shares]
    for numa in set(numa_node.values()):
        takers = [r for r, own in enumerate(shares) if numa in map(numa_node.get, own)]
        near = [cpu for cpu in node.borrow_cpus if numa_node.get(cpu) == numa]
        for rank, run in zip(takers, _runs(near, len(takers)), strict=True):
            lent[rank] += run
    return [
        Placement(own, CpuList(sorted(borrowed)), node.pin_threads)
        for own, borrowed in zip(shares, lent, strict=True)
    ]


def place_split_mesh(
    topology: Topology,
    given: CpuList | None,
    prefill_nodes: int | None,
    decode_nodes: int | None,
    ranks: int,
) -> MeshPlacement:
    """Cuts the machine into a part for each rank, and gives every node some of every part."""
    machine = place_node(topology, given, ranks)
    parts = [each.cpus for each in place_ranks(topology, machine, ranks)]
    smallest = min((place_mesh(topology, part) for part in parts), key=lambda mesh: mesh.pools)
    prefill_nodes = len(smallest.prefill) if prefill_nodes is None else prefill_nodes
    decode_nodes = len(smallest.decode) if decode_nodes is None else decode_nodes
    meshes = [place_mesh(topology, part, prefill_nodes, decode_nodes) for part in parts]

    def joined(shares: Sequence[Placement]) -> Placement:
        own = _union(share.cpus for share in shares)
        borrowed = _union(share.borrow_cpus for share in shares)
        return Placement(own, borrowed, machine.pin_threads)

    return MeshPlacement(
        prefill=list(map(joined, zip(*(mesh.prefill for mesh in meshes), strict=True))),
        decode=list(map(joined, zip(*(mesh.decode for mesh in meshes), strict=True))),
        pools=max(mesh.pools for mesh in meshes),
        cpu_nodes=prefill_nodes + decode_nodes,
    )


def _runs(cpus: Sequence[int], parts: int) -> list[CpuList]:
    return [
        CpuList(cpus[len(cpus) * part // parts : len(cpus) * (part + 1) // parts])
        for part in range(parts)
    ]


def _union(lists: Iterable[CpuList]) -> CpuList:
    return CpuList(sorted(itertools.chain(*lists)))
