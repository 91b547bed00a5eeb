"""What a router makes of a decode node's status."""

import pytest

from decode_node.scheduling.load import describe
from decode_node.scheduling.timings import Timings
from router.mesh.nodes.ledger import Ledger
from tests.decode_node.test_scheduler import add, make_scheduler
from tests.router.mesh.test_policy import node, route


def seen(scheduler):
    status, ledger = describe(scheduler, Timings(10, 1), now=0), Ledger("d")
    status.max_model_len, status.identity.fingerprint.weights = 10_000, "w"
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


def test_a_link_is_not_judged_by_one_hiccup_nor_for_ever():
    def token_seconds(now):
        return timings.message(now).link_token_seconds["p"]

    timings = Timings(kv_layers=10, token_bytes=1000)  # guessed at a microsecond a token
    for _ in range(100):
        timings.note_link("p", 0.1, 1000, now=0)
    assert token_seconds(0) == pytest.approx(1e-4)
    timings.note_link("p", 60, 1000, now=0)
    assert token_seconds(0) < 2e-4
    assert token_seconds(3600) == pytest.approx(1e-6, rel=0.01)
