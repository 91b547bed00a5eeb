"""Cores of nodes that share a host, and know of each other only by their claims."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.internal.host.cpus import CpuList
from launcher.placement.nodes import Tenant, choose_pool, divide_host, share_among_models
from launcher.placement.topology import read_topology
from tests.launcher.machines import intel_hybrid, server


def arrive(root, *nodes):
    """Each node is a role, or "role:cpus". Returns their shares once all have come."""
    tenants = []
    for role, _, cpus in (node.partition(":") for node in nodes):
        given = CpuList.parse(cpus) if cpus else None
        tenants.append(Tenant(role, choose_pool(read_topology(root), given, role, tenants)))
    return [str(share) for share in divide_host(tenants)]


def test_shares_shrink_as_nodes_come(tmp_path):
    root = server(tmp_path, sockets=1, cores=10)
    assert arrive(root, "prefill") == ["0-9"]
    assert arrive(root, "prefill", "decode") == ["5-9", "0-4"]
    scaled = arrive(root, "prefill", "decode", "prefill", "decode", "decode")
    assert scaled == ["6-7", "0-1", "8-9", "2-3", "4-5"]


def test_sockets_fill_evenly_and_each_gets_both_roles(tmp_path):
    root = server(tmp_path, sockets=2, cores=8)
    assert arrive(root, "prefill", "decode") == ["0-7", "8-15"]
    assert arrive(root, "prefill", "decode", "prefill", "decode") == ["4-7", "8-11", "12-15", "0-3"]


def test_decode_gets_the_fast_cores_whoever_came_first(tmp_path):
    assert arrive(intel_hybrid(tmp_path), "prefill", "decode") == ["8-11", "0,2,4,6"]


def test_named_cpus_are_kept_from_a_node_that_could_use_any(tmp_path):
    root = server(tmp_path, sockets=1, cores=8)
    assert arrive(root, "prefill", "decode:0-1") == ["2-7", "0-1"]


@given(st.lists(st.sampled_from(["prefill", "decode"]), min_size=1, max_size=9), st.integers(1, 9))
def test_shares_are_disjoint_while_cores_last_and_none_is_idle(roles, cores):
    shares = divide_host([Tenant(role, tuple(range(cores))) for role in roles])
    used = sorted(itertools.chain(*shares))
    assert all(shares)
    assert set(used) == set(range(cores))
    assert len(used) == max(cores, len(roles))


def test_a_chat_keeps_half_of_the_cores_beside_any_number_of_encoders():
    def shares(cores):
        roles = ["prefill", "decode", "prefill", "prefill"]
        return list(map(str, share_among_models([Tenant(r, tuple(range(cores))) for r in roles])))

    assert shares(2) == ["1", "0", "1", "1"]
    assert shares(12) == ["6-7", "0-5", "8-9", "10-11"]


@pytest.mark.parametrize("divide", [divide_host, share_among_models])
@given(st.lists(st.sampled_from(["prefill", "decode"]), min_size=1, max_size=9), st.integers(2, 9))
def test_no_core_is_both_a_decode_nodes_and_another_roles(divide, roles, cores):
    owned = {"prefill": set(), "decode": set()}
    shares = divide([Tenant(role, tuple(range(cores))) for role in roles])
    for role, share in zip(roles, shares, strict=True):
        owned[role].update(share)
    assert all(shares)
    assert owned["prefill"] ^ owned["decode"] == set(range(cores))
