"""Where ranks compute, on made-up machines, and what they cannot be combined with."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from decode_node.settings import DecodeSettings
from kvrelay.internal.errors import SetupError
from kvrelay.internal.host.cpus import CpuList
from launcher.placement.nodes import place_node
from launcher.placement.ranks import place_ranks, place_split_mesh
from launcher.placement.topology import Cpu, Topology, read_topology
from launcher.processes import roles
from tests.launcher.machines import server, with_quota


def alone(root, ranks, cpus=None):
    topology = read_topology(root)
    node = place_node(topology, cpus and CpuList.parse(cpus), ranks)
    return [str(rank.cpus) for rank in place_ranks(topology, node, ranks)]


def served(root, ranks):
    """Each node's ranks as "own+borrowed": the decode nodes, then the prefill nodes."""
    topology = read_topology(root)
    mesh = place_split_mesh(topology, None, None, None, ranks)
    return [
        " ".join(f"{rank.cpus}+{rank.borrow_cpus}" for rank in place_ranks(topology, node, ranks))
        for node in (*mesh.decode, *mesh.prefill)
    ]


def test_a_rank_gets_a_numa_node_or_a_part_of_one(tmp_path):
    root = server(tmp_path, sockets=2, cores=4)
    assert alone(root, 2) == ["0-3", "4-7"]
    assert alone(root, 4) == ["0-1", "4-5", "2-3", "6-7"]
    assert alone(root, 2, "0-3") == ["0-1", "2-3"]
    assert alone(root, 4, "3-6") == ["3", "4", "5", "6"]


def test_under_serve_each_node_has_a_rank_on_each_numa_node(tmp_path):
    root = server(tmp_path, sockets=2, cores=4)
    assert served(root, 2) == ["0-1+2-3 4-5+6-7", "2-3+0-1 6-7+4-5"]


def test_serve_starts_as_many_nodes_as_fill_the_numa_nodes(tmp_path):
    root = server(tmp_path, sockets=4, cores=2)
    assert served(root, 2) == ["0+1 2+3", "4+5 6+7", "1+0 3+2", "5+4 7+6"]


def test_under_a_quota_ranks_are_not_pinned(tmp_path):
    topology = read_topology(with_quota(server(tmp_path, sockets=1, cores=8), 4))
    [node] = place_split_mesh(topology, None, None, None, 2).decode
    assert [rank.pin_threads for rank in place_ranks(topology, node, 2)] == [False, False]


def test_under_a_quota_each_rank_still_gets_a_numa_node(tmp_path):
    root = with_quota(server(tmp_path, sockets=2, cores=8), 4)
    assert alone(root, 2) == ["0-1", "8-9"]
    assert served(root, 2) == ["0+1 8+9", "1+0 9+8"]


@given(st.lists(st.integers(0, 3), min_size=2, max_size=20), st.data())
def test_every_rank_has_cpus_and_no_two_of_a_node_share_one(numa_nodes, data):
    cpus = tuple(Cpu(number, number, numa, 1) for number, numa in enumerate(numa_nodes))
    topology, ranks = Topology(cpus, None, 0), data.draw(st.integers(2, len(cpus)))
    counts = data.draw(st.tuples(st.none() | st.integers(0, 3), st.none() | st.integers(1, 3)))
    mesh = place_split_mesh(topology, None, *counts, ranks)
    for node in (*mesh.prefill, *mesh.decode):
        placed = place_ranks(topology, node, ranks)
        used = [cpu for rank in placed for cpu in (*rank.cpus, *rank.borrow_cpus)]
        assert len(placed) == ranks and all(rank.cpus for rank in placed)
        assert len(set(used)) == len(used) and set(used) >= set(node.cpus)


def test_more_ranks_than_cpus_are_refused(tmp_path):
    with pytest.raises(SetupError, match=r"a CPU for each rank, and this node has 2 \(1-2\)"):
        alone(server(tmp_path, sockets=1, cores=4), 3, "1-2")


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"device": "cuda"}, "splits only CPU nodes"),
        ({"device": "xpu", "kernels": "torch"}, "splits only CPU nodes"),
        ({"device": "cpu", "claims_dir": "claims"}, "cannot be used with --claims-dir"),
    ],
)
def test_a_gpu_and_claims_are_refused(more, message, monkeypatch):
    monkeypatch.setattr(roles, "_prepare_node", lambda *_: None)  # it would take over the logs
    with pytest.raises(SetupError, match=message):
        roles.run_decode(DecodeSettings(model="m", tensor_parallel_size=2, **more))
