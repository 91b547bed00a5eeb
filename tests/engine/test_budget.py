"""KV caches of nodes that share a host, and know of each other only by their claims."""

import pytest

from engine.kv.budget import Host, plan_budget
from engine.settings import EngineSettings
from kvrelay.internal.errors import SetupError

GB, TOKEN_BYTES = 10**9, 1000


def kv_bytes(claimed, free=101 * GB, **settings):
    host = Host(free_bytes=101 * GB, claimed_bytes=claimed)
    budget = plan_budget(EngineSettings(model="", **settings), 4096, TOKEN_BYTES, GB, free, host)
    return budget.tokens * TOKEN_BYTES


def test_each_takes_a_third_of_what_is_left_and_all_fit():
    claims = []
    for _ in range(12):
        claims.append(kv_bytes(sum(claims)))
    assert [round(claim / GB) for claim in claims[:3]] == [27, 18, 12]
    assert sum(claims) < 80 * GB


def test_a_containers_own_limit_still_holds():
    assert kv_bytes(0, free=11 * GB) == pytest.approx(5 * GB, rel=1e-3)


def test_a_given_size_must_fit_beside_the_others():
    assert kv_bytes(60 * GB, kv_cache_memory_bytes=40 * GB) == 40 * GB
    with pytest.raises(SetupError, match=r"other nodes leave 37\.3 GiB free"):
        kv_bytes(60 * GB, kv_cache_memory_bytes=41 * GB)
