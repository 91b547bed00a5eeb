"""What a router makes of a decode node's status."""

import pytest

from kvrelay.internal.node.link_timings import LinkTimings
from kvrelay.v1.node_pb2 import DecodeLoad
from router.mesh.nodes.ledger import Ledger
from tests.decode_node.test_scheduler import HYBRID, add, make_scheduler, run_to_output, status_of
from tests.router.mesh.test_policy import node, route


def seen(scheduler):
    status, ledger = status_of(scheduler), Ledger("d")
    status.max_model_len, status.identity.fingerprint.weights = 10_000, "w"
    for keys, changes in zip(
        scheduler.pool.cached_keys, (status.prefixes, status.window_prefixes), strict=False
    ):
        with keys.watch() as news:
            changes.CopyFrom(news())
    ledger.update(status, now=0)
    return [ledger]


def test_an_urgent_request_waits_only_for_the_room_that_it_needs_itself():
    scheduler = make_scheduler(blocks=100)
    for token in range(44):
        add(scheduler, [token], priority=5)
    usual, urgent = (route([], seen(scheduler), priority=p).decode.ready_seconds for p in (5, -5))
    assert usual == pytest.approx(41 * urgent)


def test_a_transfer_beyond_the_share_waits_for_one_to_end():
    scheduler = make_scheduler(blocks=90)
    add(scheduler, [7] * 1000, remote=True, expected_at=20)
    small, large = (route([node("p")], seen(scheduler), tokens=n) for n in (900, 1000))
    assert (small.ttft_seconds, large.ttft_seconds) == pytest.approx((1, 21), abs=0.2)


def test_a_router_counts_a_prefix_only_where_its_window_is_cached():
    scheduler = make_scheduler(1000, HYBRID)
    run_to_output(scheduler, add(scheduler, [1] * 650, remote=True))
    longer, shorter = (route([], seen(scheduler), tokens=n).decode for n in (700, 500))
    assert (longer.cached_tokens, shorter.cached_tokens) == (640, 0)


def test_a_router_waits_for_no_transfer_that_will_not_bring_its_window():
    scheduler = make_scheduler(1000, HYBRID)
    add(scheduler, [1] * 650, remote=True)
    same, shorter = (route([], seen(scheduler), tokens=n).decode for n in (650, 600))
    assert (same.awaits_leader, shorter.awaits_leader) == (True, False)


def test_a_router_knows_that_a_long_prompt_needs_less_room_than_its_length():
    scheduler = make_scheduler(60, HYBRID)  # 640 tokens of every layer
    add(scheduler, [7])
    assert route([], seen(scheduler), tokens=1000).decode.ready_seconds == 0
    assert route([], seen(scheduler), tokens=2000).decode.ready_seconds > 0


def test_a_link_is_not_judged_by_one_hiccup_nor_for_ever():
    def token_seconds(now):
        load = DecodeLoad()
        timings.add_to(load, now)
        return load.link_token_seconds["p"]

    timings = LinkTimings(token_bytes=1000)  # guessed at a microsecond a token
    for _ in range(100):
        timings.note("p", 0.1, 1000, now=0)
    assert token_seconds(0) == pytest.approx(1e-4)
    timings.note("p", 60, 1000, now=0)
    assert token_seconds(0) < 2e-4
    assert token_seconds(3600) == pytest.approx(1e-6, rel=0.01)
