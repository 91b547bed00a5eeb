"""KV caches of nodes that share a host, and know of each other only by their claims."""

from functools import partial

import pytest
import torch

from decode_node.settings import DecodeSettings
from engine.graph.cache_layout import CacheLayout, Full, Window
from engine.kv.spec import CacheSpec
from engine.loading import memory_claim
from engine.loading.kv_budget import HostMemory, plan_budget
from engine.settings import EngineSettings
from kvrelay.internal.errors import SetupError
from kvrelay.internal.host.claims import Claims
from tests.support.kv import spec_of_size

GB, TOKEN_BYTES = 10**9, 1000


def kv_bytes(claimed, free=101 * GB, **settings):
    host = HostMemory(free_bytes=101 * GB, claimed_bytes=claimed)
    budget = plan_budget(
        EngineSettings(model="", **settings), 4096, spec_of_size(TOKEN_BYTES), GB, free, host
    )
    return budget.tokens * TOKEN_BYTES


def test_each_takes_a_third_of_what_is_left_and_all_fit():
    claims = []
    for _ in range(12):
        claims.append(kv_bytes(sum(claims)))
    assert [round(claim / GB) for claim in claims[:3]] == [27, 18, 12]
    assert sum(claims) < 80 * GB


def test_a_late_node_takes_more_if_one_sequence_needs_it():
    claimed = 80 * GB - 5_000_000
    assert kv_bytes(claimed) < 4096 * TOKEN_BYTES <= kv_bytes(claimed, max_model_len=4096) < 5e6


def test_each_copy_of_the_weights_counts_once(tmp_path, monkeypatch):
    def free_for(copy):
        held.append(Claims(tmp_path, "memory"))
        memory_claim.claim_budget(held[-1], plan, TOKEN_BYTES, 10 * GB, copy)
        return hosts[-1].free_bytes // GB

    def plan(host):
        hosts.append(host)
        return real(host)

    monkeypatch.setattr(memory_claim, "host_free_bytes", lambda: 100 * GB)
    settings = EngineSettings(model="", kv_cache_memory_bytes=GB)
    real = partial(plan_budget, settings, 4096, spec_of_size(TOKEN_BYTES), 10 * GB, 100 * GB)
    held, hosts = [], []
    copies = ["socket 0", "socket 0", "socket 1", "socket 0", None, None]
    assert [free_for(copy) for copy in copies] == [100, 100, 90, 90, 80, 70]


def test_a_containers_own_limit_still_holds():
    assert kv_bytes(0, free=11 * GB) == pytest.approx(5 * GB, rel=1e-3)


def test_a_given_size_must_fit_beside_the_others():
    assert kv_bytes(60 * GB, kv_cache_memory_bytes=40 * GB) == 40 * GB
    with pytest.raises(SetupError, match=r"other nodes leave 37\.3 GiB free"):
        kv_bytes(60 * GB, kv_cache_memory_bytes=41 * GB)


def test_windows_let_a_decode_node_take_a_longer_sequence_than_a_prefill_node():
    def longest(kind, **flags):
        settings = kind(model="", kv_cache_memory_bytes=2048 * spec.full_token_bytes, **flags)
        return plan_budget(settings, 100_000, spec, GB, 10 * GB).max_model_len

    spec = CacheSpec(CacheLayout.of([Window(128)] * 5 + [Full()]), 1, 16, torch.bfloat16)
    assert longest(EngineSettings) == 2048
    # Of 384 pages, five layers take 11 each for a window and a step of 192 tokens.
    assert longest(DecodeSettings) == (384 - 5 * 11) * 32
    with pytest.raises(SetupError, match="holds 10,528 tokens"):
        longest(DecodeSettings, max_model_len=10_529)
