import pytest

from kvrelay.internal.scheduling.prefix_keys import block_keys
from kvrelay.v1.node_pb2 import NodeStatus
from router.mesh.nodes.ledger import Ledger
from router.mesh.routing.candidate import Demand, Rules
from router.mesh.routing.estimate import HANDOVER_SECONDS
from router.mesh.routing.policy import choose_route

KEYS = block_keys([1] * 8000, b"")


def node(address, *, per_token=0.001, backlog=0, holds=10_000, held=0, **status):
    """Nothing overtakes its backlog. It holds the first `held` tokens of every demand."""
    decode = {"room_tokens": holds, "room_requests": 99, "hold_seconds": 30, "kv_layers": 10}
    usual = {
        "max_model_len": holds,
        "kv_tokens_total": holds,
        "cost": {"per_token_seconds": per_token},
        "queue": [{"priority": -9, "seconds": backlog}] if backlog else [],
        "caches_prefixes": True,
        "prefixes": {"added": KEYS[: held // 32]},
        "decode": decode | status.pop("decode", {}),
    }
    ledger = Ledger(address)
    ledger.update(NodeStatus(**usual | status), now=0)
    return ledger


def demand_of(tokens, **fields):
    usual = {"tokens": tokens, "length": tokens + 10, "keys": KEYS[: (tokens - 1) // 32]}
    return Demand(**usual | fields)


def route(prefills, decodes, mode="always", tokens=1000, *, rules=None, now=0, turn=0, **demand):
    candidates = [[each.candidate() for each in nodes] for nodes in (prefills, decodes)]
    rules = Rules(mode, **rules or {})
    return choose_route(demand_of(tokens, **demand), *candidates, rules, now, turn)


def chosen(*args, **fields):
    best = route(*args, **fields)
    return best and (best.prefill_name, best.decode.node.address)


@pytest.mark.parametrize(
    ("mode", "tokens", "prefill"),
    [
        ("always", 1, "local"),
        ("always", 2, "p"),
        ("never", 5000, "local"),
        ("auto", 100, "local"),
        ("auto", 1000, "p"),
    ],
)
def test_the_mode_decides_where_to_prefill(mode, tokens, prefill):
    assert chosen([node("p")], [node("d")], mode, tokens) == (prefill, "d")


def test_auto_charges_a_local_prefill_for_the_streams_that_it_holds_up():
    def serving(streams):
        return [node("d", running=streams, decode={"streaming": streams, "step_seconds": 0.01})]

    busy = [node("p", backlog=2)]
    assert chosen(busy, serving(1), "auto", 500) == ("local", "d")
    assert chosen(busy, serving(4), "auto", 500) == ("p", "d")
    assert chosen(busy, serving(4), "auto", 50) == ("local", "d")
    assert chosen(busy, serving(1), "auto", 500, rules={"max_stall_seconds": 0.002}) == ("p", "d")


@pytest.mark.parametrize(("slowdown", "prefill"), [(1.5, "p"), (3, "local")])
def test_a_long_prompt_stays_on_an_idle_decode_node_only_if_that_is_clearly_sooner(
    slowdown, prefill
):
    assert chosen([node("p", per_token=0.001 * slowdown)], [node("d")], "auto") == (prefill, "d")


def test_a_prediction_counts_the_step_that_is_running_and_every_step_of_its_own():
    busy = {"queue": [{"rank_seconds": 5, "seconds": 5}], "prompt_step_seconds": 0.4}
    # Half of the running step, and then its own, which the long prompt fills up to the stall.
    assert route([], [node("d", **busy)], tokens=20).ttft_seconds == pytest.approx(0.2 + 0.1)
    assert route([node("p", **busy)], [node("d")], tokens=20).prefill.wait_seconds == 0.2
    stepping = node("d", cost={"fixed_seconds": 0.05}, decode={"step_tokens": 100})
    assert route([], [stepping], tokens=1000).ttft_seconds == pytest.approx(10 * 0.05)


def test_predictions_share_a_node_among_tenants():
    def wait(tenant, **status):
        best = route([], [node("d", **status)], "never", tenant=tenant)
        return best.decode.wait_seconds

    backlog = [{"rank_seconds": -50, "seconds": 10, "tenant": b"a"}] * 3
    assert wait(b"a", queue=backlog) == 30
    assert wait(b"b", queue=backlog) == 1  # as long as its own prompt takes
    assert wait(b"b", queue=[{"rank_seconds": -50, "seconds": 30}]) == 30  # it knows no tenants
    full = {"room_requests": 0, "tenants": [{"tenant": b"a", "running": 3}]}
    assert wait(b"a", running=3, decode=dict(full)) == 10
    assert wait(b"b", running=3, decode=dict(full)) == 0


def test_a_decode_node_with_room_beats_a_quieter_one_without():
    full, roomy = node("full", running=3, decode={"room_tokens": 999}), node("roomy", backlog=1)
    assert chosen([node("p")], [full, roomy]) == ("p", "roomy")
    assert chosen([node("p")], [full]) == ("p", "full")


def test_the_prediction_adds_backlog_work_link_and_step():
    prefill = [node("p", per_token=0.01, backlog=3)]
    for link, exposed in [(0.001, 0.01), (0.05, 4)]:  # hidden but for a layer, and not
        decode = [node("d", per_token=0.5, decode={"link_token_seconds": {"p": link}})]
        seconds = route(prefill, decode, tokens=101, now=1).ttft_seconds
        assert seconds == pytest.approx(2 + 1 + exposed + HANDOVER_SECONDS + 0.5)
    assert route([], [node("d", per_token=0.5, backlog=20)], tokens=101).ttft_seconds == 70.5


def test_only_the_work_that_will_run_first_is_waited_for():
    prefill = [node("p", queue=[{"rank_seconds": 5, "seconds": 5}])]
    waits = [
        route(prefill, [node("d")], tokens=tokens, priority=priority).prefill.wait_seconds
        for tokens, priority in [(1000, 0), (6000, 0), (1000, 1), (6000, -1)]
    ]
    assert waits == [0, 5, 5, 0]


def test_a_busy_fast_node_takes_long_prompts_and_an_idle_slow_one_short_ones():
    nodes = [node("fast", backlog=1), node("slow", per_token=0.003)]
    for tokens, best in [(100, "slow"), (1000, "fast")]:
        assert chosen(nodes, [node("d")], tokens=tokens) == (best, "d")
        assert chosen([], nodes, tokens=tokens) == ("local", best)


def test_a_slow_link_is_avoided():
    far = {f"far{i}": 0.01 for i in range(20)}
    decode = node("d", decode={"link_token_seconds": far})
    assert chosen([*map(node, far), node("near", backlog=1)], [decode]) == ("near", "d")


def test_a_prefix_draws_a_request_until_the_wait_outweighs_it():
    decodes = [
        node(f"d{i}", held=960 * (i == 17), decode={"default_link_token_seconds": 1e-4})
        for i in range(20)
    ]
    for backlog, best in [(0.5, "holder"), (2, "idle")]:
        prefills = [node("idle"), node("holder", held=960, backlog=backlog)]
        assert chosen(prefills, decodes) == (best, "d17")
    assert chosen(prefills, decodes, "auto") == ("local", "d17")
    assert chosen(prefills, decodes, tokens=961) == ("local", "d17")


def test_what_a_node_holds_is_forgotten_with_its_status_stream():
    ledger = node("d", held=960)
    status = NodeStatus(max_model_len=2000, prefixes={"removed": KEYS[20:30]})
    ledger.update(status, 0)
    assert route([], [ledger]).decode.cached_tokens == 640
    ledger.reset()
    ledger.update(status, 0)
    assert route([], [ledger]).decode.cached_tokens == 0


@pytest.mark.parametrize(("keys", "nodes_used"), [(KEYS[:30], 1), ((), 4)])
def test_a_burst_spreads_unless_it_shares_a_prefix(keys, nodes_used):
    ledgers = {name: node(name) for name in "abcdwxyz"}
    prefills, decodes, used = list(ledgers.values())[:4], list(ledgers.values())[4:], set()
    for request_id in "1234":
        best = route(prefills, decodes, keys=keys)
        for leg in (best.prefill, best.decode):
            ledgers[leg.node.address].book(request_id, demand_of(1000, keys=keys), best, 0)
            used.add(leg.node.address)
    assert len(used & set("abcd")) == nodes_used
    assert keys or len(used) == 8


def test_a_burst_spreads_over_decode_nodes_whose_timings_differ_by_noise():
    prefill = node("p")
    steps = {"d1": 0.0002, "d2": 0.0003}
    decodes = {name: node(name, cost={"fixed_seconds": step}) for name, step in steps.items()}
    picks = []
    for request_id in "1234":
        best = route([prefill], decodes.values(), keys=())
        picks.append(best.decode.node.address)
        decodes[picks[-1]].book(request_id, demand_of(1000, keys=()), best, 0)
    assert picks == ["d1", "d2", "d1", "d2"]


def test_a_route_within_the_slo_beats_a_cheaper_one_outside_it():
    nodes = [node("p", backlog=2)], [node("d", running=9, decode={"streaming": 9})]
    assert chosen(*nodes, "auto") == ("p", "d")
    assert chosen(*nodes, "auto", rules={"ttft_slo": 2}) == ("local", "d")


def test_the_plain_policies_go_by_turns_and_by_counts():
    nodes = [node("a", running=1), node("b", backlog=9), node("c")]
    for policy, order in [("round-robin", "abca"), ("least-requests", "bcbc")]:
        picks = [chosen(nodes, nodes, rules={"policy": policy}, turn=turn) for turn in range(4)]
        assert picks == [(name, name) for name in order]


def test_only_nodes_that_can_hold_the_request_are_used():
    decodes = [node("small", holds=1009), node("large", holds=1010, backlog=9)]
    assert chosen([node("p", holds=999)], decodes) == ("p", "large")
    assert chosen([node("p", holds=998)], decodes) == ("local", "large")
    assert chosen([node("p")], decodes[:1]) is None


def test_a_broken_link_rules_out_the_pair_but_neither_node():
    prefills, decodes = [node("p1"), node("p2", backlog=2)], [node("d1"), node("d2", backlog=1)]
    assert chosen(prefills, decodes, broken_links={("p1", "d1")}) == ("p1", "d2")
    assert chosen(prefills, decodes[:1], broken_links={("p1", "d1")}) == ("p2", "d1")
