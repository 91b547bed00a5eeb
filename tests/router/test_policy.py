import pytest

from kvrelay.v1.common_pb2 import Fingerprint, NodeIdentity
from kvrelay.v1.node_pb2 import CostModel
from router.mesh.policy import HANDOVER_SECONDS, Candidate, Demand, choose_route


def candidate(address, *, per_token=0.001, backlog=0.0, holds=10_000, weights="w", **load):
    return Candidate(
        address=address,
        identity=NodeIdentity(fingerprint=Fingerprint(weights=weights)),
        max_model_len=holds,
        cost=CostModel(per_token_seconds=per_token),
        backlog_seconds=backlog,
        **{"requests": 0, "streaming": 0, "free_tokens": holds} | load,
    )


def chosen(prefills, decodes, mode="always", tokens=1000, **demand):
    route = choose_route(
        Demand(tokens=tokens, length=tokens + 10, **demand), prefills, decodes, mode
    )
    return route and (route.prefill_name, route.decode.node.address)


@pytest.mark.parametrize(
    ("mode", "tokens", "prefill"),
    [
        ("always", 1, "local"),
        ("always", 2, "p"),
        ("never", 5000, "local"),
        ("auto", 999, "local"),
        ("auto", 1001, "p"),
    ],
)
def test_the_mode_decides_where_to_prefill(mode, tokens, prefill):
    assert chosen([candidate("p")], [candidate("d")], mode, tokens) == (prefill, "d")


def test_auto_spares_live_streams_and_otherwise_takes_the_sooner_route():
    busy_prefill, streaming = [candidate("p", backlog=5)], [candidate("d", streaming=1)]
    assert chosen(busy_prefill, streaming, "auto", 99) == ("local", "d")
    assert chosen(busy_prefill, streaming, "auto", 101) == ("p", "d")
    assert chosen(busy_prefill, [candidate("d")], "auto", 500) == ("local", "d")
    assert chosen([candidate("p", per_token=0.0005)], [candidate("d")], "auto", 500) == ("p", "d")


def test_a_decode_node_with_room_beats_a_quieter_one_without():
    full, roomy = candidate("full", free_tokens=999), candidate("roomy", backlog=1)
    assert chosen([candidate("p")], [full, roomy]) == ("p", "roomy")
    assert chosen([candidate("p")], [full]) == ("p", "full")


def test_the_prediction_is_backlog_plus_own_work_on_both_nodes():
    prefill = candidate("p", per_token=0.01, backlog=3)
    decode = candidate("d", per_token=0.5, backlog=20)
    demand = Demand(tokens=101, length=200)
    remote = choose_route(demand, [prefill], [decode], "always")
    assert remote.ttft_seconds == pytest.approx(3 + 1 + HANDOVER_SECONDS + 20 + 0.5)
    assert choose_route(demand, [prefill], [decode], "never").ttft_seconds == 20 + 50.5


def test_a_busy_fast_node_takes_long_prompts_and_an_idle_slow_one_short_ones():
    nodes = [candidate("fast", backlog=1), candidate("slow", per_token=0.003)]
    for tokens, best in [(100, "slow"), (1000, "fast")]:
        assert chosen(nodes, [candidate("d")], tokens=tokens) == (best, "d")
        assert chosen([], nodes, tokens=tokens) == ("local", best)


def test_a_tie_goes_to_the_node_with_fewer_requests():
    nodes = [candidate("busy", requests=3), candidate("idle")]
    assert chosen(nodes, nodes) == ("idle", "idle")


def test_only_nodes_that_can_hold_the_request_are_used():
    decodes = [candidate("small", holds=1009), candidate("large", holds=1010, backlog=9)]
    assert chosen([candidate("p", holds=999)], decodes) == ("p", "large")
    assert chosen([candidate("p", holds=998)], decodes) == ("local", "large")
    assert chosen([candidate("p")], decodes[:1]) is None


def test_other_weights_are_neither_paired_nor_resumed_on():
    prefills = [candidate("p", weights="new")]
    decodes = [candidate("old"), candidate("new", weights="new", backlog=9)]
    assert chosen(prefills, decodes) == ("p", "new")
    assert chosen(prefills, decodes, fingerprint=Fingerprint(weights="w")) == ("local", "old")


def test_a_broken_link_rules_out_the_pair_but_neither_node():
    prefills = [candidate("p1"), candidate("p2", backlog=2)]
    decodes = [candidate("d1"), candidate("d2", backlog=1)]
    assert chosen(prefills, decodes, broken_links={("p1", "d1")}) == ("p1", "d2")
    assert chosen(prefills, decodes[:1], broken_links={("p1", "d1")}) == ("p2", "d1")
