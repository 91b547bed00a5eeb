"""Which chains the policy plans. Nodes take a millisecond a token unless a test says otherwise."""

import pytest

from kvrelay.v1.node_pb2 import PassStatus
from router.mesh.routing.candidate import BrokenChain
from tests.router.mesh.test_policy import KEYS, demand_of, node, route

TOKENS = 6401


def prefill(address, links=None, **status):
    return node(address, **{"chains": True, "prefill": {"link_token_seconds": links}} | status)


def planned(prefills, decode=None, tokens=TOKENS, rules=None, **demand):
    decodes = [decode or node("d", chains=True)]
    return route(
        prefills, decodes, tokens=tokens, rules={"max_chain": 16} | (rules or {}), **demand
    )


def links(*args, **fields):
    return [(leg.node.address, leg.end) for leg in planned(*args, **fields).chain]


def names(*args, **fields):
    return "".join(address for address, _ in links(*args, **fields))


def test_equal_nodes_get_equal_times_and_so_fewer_tokens_where_attention_costs_more():
    cost = {"per_token_seconds": 0.001, "per_token_squared_seconds": 1e-6}
    nodes = [prefill(name, cost=cost) for name in "abcd"]
    alone, chained = planned(nodes[:1]), planned(nodes)
    assert [leg.end for leg in chained.chain] == [2976, 4384, 5472, 6400]
    assert chained.ttft_seconds == pytest.approx(alone.ttft_seconds / 4, rel=0.02)


def test_a_node_of_half_the_speed_gets_a_third():
    assert links([prefill("a"), prefill("b", per_token=0.002)]) == [("a", 4256), ("b", 6400)]


def test_a_busy_node_comes_last_and_gets_less():
    assert links([prefill("a", backlog=0.64), prefill("b")]) == [("b", 3520), ("a", 6400)]


@pytest.mark.parametrize(
    ("tokens", "rules", "length"),
    [
        (300, {}, 1),
        (1000, {}, 2),
        (TOKENS, {}, 5),
        (TOKENS, {"max_chain": 3}, 3),
        (TOKENS, {"max_chain": 1}, 1),
        (TOKENS, {"policy": "round-robin"}, 1),
    ],
)
def test_a_link_must_be_allowed_and_worth_its_while(tokens, rules, length):
    assert len(links([prefill(name) for name in "abcdefgh"], tokens=tokens, rules=rules)) == length


@pytest.mark.parametrize(("busy", "chained"), [(2, True), (5, False)])
def test_a_busy_mesh_makes_no_chain(busy, chained):
    nodes = [prefill(str(index), backlog=60 * (index < busy)) for index in range(8)]
    assert bool(planned(nodes).upstream) == chained


@pytest.mark.parametrize(("link", "length"), [(0.0001, 2), (0.05, 1)])
def test_a_link_too_slow_to_gain_gets_no_chain(link, length):
    assert len(links([prefill("a", {"b": link}), prefill("b", {"a": link})])) == length


def test_the_node_that_is_far_from_the_decode_node_comes_first():
    decode = node("d", chains=True, decode={"link_token_seconds": {"b": 0.0009}})
    assert names([prefill("a", {"b": 0.0009}), prefill("b", {"a": 0.0009})], decode) == "ba"


def test_the_node_with_the_prefix_comes_first_and_only_the_rest_is_shared():
    assert links([prefill("a"), prefill("b", held=3200)]) == [("b", 4800), ("a", 6400)]


def test_a_slow_node_only_sends_its_prefix():
    nodes = [prefill("a"), prefill("slow", per_token=1, held=6016)]
    assert links(nodes) == [("slow", 6016), ("a", 6400)]


def test_nodes_of_an_earlier_release_stay_outside_chains():
    nodes = [node("x"), prefill("a"), prefill("b")]
    assert names(nodes) == "ab"
    assert len(links(nodes, node("d"))) == 1
    assert len(links(nodes[:2])) == 1


def test_nodes_that_borrow_each_others_cores_count_once():
    nodes = [prefill(name, core_pool=pool) for name, pool in zip("abcd", "1122", strict=True)]
    assert names(nodes) == "ac"


def test_a_broken_link_keeps_two_nodes_apart():
    nodes = [prefill(name) for name in "abc"]
    assert names(nodes, broken_links={("b", "a")}) == "ac"
    assert names(nodes, broken_links={("c", "d")}) == "ab"
    assert names(nodes, barred_nodes={"a"}) == "bc"


@pytest.mark.parametrize(
    ("share", "spare", "expected"),
    [
        (0.9, "", [("a", 2144), ("c", 4288), ("c", 6400)]),
        (0.9, "s", [("a", 2144), ("s", 4288), ("c", 6400)]),
        (0.0, "", [("a", 3200), ("c", 6400)]),
    ],
)
def test_a_retry_keeps_the_cuts_if_the_survivors_have_come_far(share, spare, expected):
    def survivor(name, begin, end):
        paused = PassStatus(request_id="call", begin=begin, end=end, share=share)
        return prefill(name, passes=[paused], holds=20_000)

    nodes = [survivor("a", 0, 2144), survivor("c", 4288, 6400), *map(prefill, spare)]
    assert links(nodes, broken_chain=BrokenChain("call", "abc", [2144, 4288, 6400])) == expected


def test_a_chain_is_booked_on_every_link():
    ledgers = [prefill("a"), prefill("b")]
    chain = planned(ledgers)
    for ledger in ledgers:
        ledger.book("call", demand_of(TOKENS), chain, 0)
    assert [ledger.backlog_seconds for ledger in ledgers] == pytest.approx([3.2, 3.2])
    # The same prompt again waits for the last link, which will have all of it.
    again = planned(ledgers)
    assert [(leg.node.address, leg.compute_seconds) for leg in again.chain] == [("b", 0)]


@pytest.mark.parametrize("is_reported", [False, True])
def test_a_second_question_waits_for_the_chain_that_has_its_document(is_reported):
    """As a first link, "b" would not wait, and would compute the whole document again."""
    ledgers = [prefill("a"), prefill("b")]
    chain = planned(ledgers)
    for ledger in ledgers:
        ledger.book("call", demand_of(TOKENS), chain, 0)
    if is_reported:
        coming = {"keys": KEYS[:200], "tokens": 2000, "seconds": 2, "fetching": True}
        ledgers[1] = prefill("b", coming=[coming], backlog=2)
    idle = [prefill(name, per_token=0.0009) for name in "cdef"]
    assert links([*ledgers, *idle], tokens=8000) == [("b", 7999)]
