import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.internal.errors import SetupError
from kvrelay.internal.host.cpus import CpuList
from launcher.placement.nodes import place_mesh, place_node, process_affinity
from launcher.placement.topology import Cpu, Topology, read_topology
from tests.launcher.machines import arm_big_little, intel_hybrid, server, with_quota


def alone(root, cpus=None):
    """A lone node's CPUs, whether they are pinned, and its process's affinity."""
    topology = read_topology(root)
    node = place_node(topology, cpus and CpuList.parse(cpus))
    return str(node.cpus), node.pin_threads, str(process_affinity(topology, node))


def mesh(root, cpus=None, **counts):
    """Each node as "own+borrowed": the decode nodes, then the prefill nodes."""
    placed = place_mesh(read_topology(root), cpus and CpuList.parse(cpus), **counts)
    return tuple(
        [f"{node.cpus}+{node.borrow_cpus}" for node in nodes]
        for nodes in (placed.decode, placed.prefill)
    )


def test_smt_gets_one_thread_per_core(tmp_path):
    root = server(tmp_path, sockets=1, cores=8)
    assert alone(root) == ("0-7", True, "0-7")
    assert mesh(root) == (["0-3+4-7"], ["4-7+0-3"])


def test_a_cpuset_may_hold_either_thread_of_a_core(tmp_path):
    root = server(tmp_path, sockets=1, cores=8, allowed="2-3,10-12")
    assert alone(root) == ("2-3,12", True, "2-3,12")
    assert mesh(root) == (["2+3,12"], ["3,12+2"])


def test_cpus_that_are_not_plugged_in_are_left_out(tmp_path):
    assert alone(server(tmp_path, sockets=1, cores=2, allowed="0-239"))[0] == "0-1"


def test_without_sys_every_allowed_cpu_is_a_core(tmp_path):
    root = server(tmp_path, sockets=1, cores=2)
    shutil.rmtree(root / "sys")
    assert alone(root) == ("0-3", True, "0-3")


def test_two_sockets_get_a_replica_each_and_lend_only_within_it(tmp_path):
    root = server(tmp_path, sockets=2, cores=8)
    assert mesh(root) == (["0-3+4-7", "8-11+12-15"], ["4-7+0-3", "12-15+8-11"])


def test_fewer_nodes_still_use_both_sockets(tmp_path):
    root = server(tmp_path, sockets=2, cores=8)
    assert mesh(root, prefill_nodes=1, decode_nodes=1) == (["0-7+"], ["8-15+"])
    assert mesh(root, prefill_nodes=0, decode_nodes=1) == (["0-15+"], [])
    assert mesh(root, prefill_nodes=0) == (["0-7+", "8-15+"], [])


def test_nodes_share_when_cores_run_out(tmp_path):
    assert mesh(server(tmp_path / "1", sockets=1, cores=1)) == (["0+"], ["0+"])
    two_cores = server(tmp_path / "2", sockets=1, cores=2)
    assert mesh(two_cores, decode_nodes=2) == (["0+1", "1+0"], ["0+1"])


def test_hybrid_cores_all_work_and_decode_gets_the_fast_ones(tmp_path):
    assert mesh(intel_hybrid(tmp_path / "intel")) == (["0,2,4,6+8-11"], ["8-11+0,2,4,6"])
    assert mesh(arm_big_little(tmp_path / "arm")) == (["4-7+0-3"], ["0-3+4-7"])


def test_efficiency_cores_rank_last_whatever_their_numbers(tmp_path):
    root = intel_hybrid(tmp_path)
    (root / "sys/devices/cpu_atom/cpus").write_text("0-7\n")
    assert mesh(root)[0] == ["8-11+0,2,4,6"]


def test_a_quota_goes_to_the_fast_cores(tmp_path):
    assert alone(with_quota(arm_big_little(tmp_path), 3)) == ("4-6", False, "0-7")


@pytest.mark.parametrize("version", [1, 2])
def test_16_cpus_of_quota_on_a_64_thread_host(tmp_path, version):
    root = with_quota(server(tmp_path, sockets=2, cores=16), 16, version)
    assert alone(root) == ("0-15", False, "0-15,32-47")
    assert mesh(root) == (["0-7+8-15"], ["8-15+0-7"])


def test_a_quota_is_spent_on_the_socket_that_the_scheduler_chose(tmp_path):
    root = with_quota(server(tmp_path, sockets=2, cores=16, running_on=50), 4)
    assert alone(root) == ("16-19", False, "16-31,48-63")


def test_a_quota_over_one_socket_is_spread_evenly(tmp_path):
    root = with_quota(server(tmp_path, sockets=2, cores=6), 8)
    assert mesh(root) == (["0-1+2-3", "6-7+8-9"], ["2-3+0-1", "8-9+6-7"])


@pytest.mark.parametrize(("quota", "cpus"), [(0.5, "0"), (2.9, "0-1"), (6, "0-3")])
def test_a_quota_is_rounded_down_and_adds_no_smt_threads(tmp_path, quota, cpus):
    assert alone(with_quota(server(tmp_path, sockets=1, cores=4), quota)) == (cpus, False, "0-7")


def test_a_quota_that_covers_the_cpuset_still_pins(tmp_path):
    root = with_quota(server(tmp_path, sockets=2, cores=16, allowed="4-7,36-39"), 8)
    assert alone(root) == ("4-7", True, "4-7")


def test_given_cpus_override_smt_and_the_quota(tmp_path):
    root = with_quota(server(tmp_path, sockets=1, cores=8), 1)
    assert alone(root, "0-1,8-9") == ("0-1,8-9", True, "0-1,8-9")
    assert mesh(root, "0-1,8-9") == (["0,8+1,9"], ["1,9+0,8"])


def test_given_cpus_must_be_allowed(tmp_path):
    root = server(tmp_path, sockets=1, cores=8, allowed="0-3")
    with pytest.raises(SetupError, match="names 4-5, but this process may only use 0-3"):
        alone(root, "2-5")


def test_reads_this_machine():
    assert {cpu.number for cpu in read_topology().cpus} == os.sched_getaffinity(0)


@given(
    cores=st.lists(st.tuples(st.integers(0, 3), st.sampled_from([512, 1024])), min_size=1),
    quota=st.none() | st.floats(0.1, 40),
    prefill_nodes=st.none() | st.integers(0, 5),
    decode_nodes=st.none() | st.integers(1, 5),
)
def test_a_mesh_uses_every_core_and_lends_only_what_others_own(
    cores, quota, prefill_nodes, decode_nodes
):
    cpus = tuple(Cpu(n, n, numa_node, speed) for n, (numa_node, speed) in enumerate(cores))
    topology = Topology(cpus, quota, home_numa_node=0)
    placed = place_mesh(topology, None, prefill_nodes, decode_nodes)
    nodes = placed.prefill + placed.decode

    assert prefill_nodes in (None, len(placed.prefill))
    assert decode_nodes in (None, len(placed.decode))
    owned = {cpu for node in nodes for cpu in node.cpus}
    assert len(owned) == min(len(cpus), max(int(quota or len(cpus)), 1))
    for node in nodes:
        assert node.cpus
        assert set(node.borrow_cpus) <= owned - set(node.cpus)
        sharing = [other for other in nodes if set(other.cpus) & set(node.cpus)]
        assert len(sharing) == 1 or all(len(other.cpus) == 1 for other in sharing)
