"""The router prices a load from disk, a fetch from another node and computing, in seconds."""

import pytest

from kvrelay.internal.scheduling.stored_prefixes import short_key
from tests.router.mesh.test_policy import KEYS, chosen, node, route

STORED = 6400
ASKED = {"mode": "auto", "tokens": STORED + 101}  # a millisecond each to compute


def disk(token_seconds=0.0001):
    added = [short_key(key) for key in KEYS[: STORED // 32]]
    return {"store": {"added": added, "load_token_seconds": token_seconds}}


def test_a_prediction_counts_the_load_of_what_memory_lacks():
    best = route([], [node("d", held=3200, **disk())], **ASKED)
    assert best.decode.cached_tokens == STORED
    assert best.ttft_seconds == pytest.approx(3200 * 0.0001 + 101 * 0.001)


def test_memory_beats_a_disk_and_a_disk_beats_computing_unless_it_is_slower():
    decodes = [node("d", per_token=0.01)]
    assert chosen([node("a"), node("b", **disk())], decodes, **ASKED) == ("b", "d")
    assert chosen([node("a", held=STORED), node("b", **disk())], decodes, **ASKED) == ("a", "d")
    assert route([node("b", **disk(0.002))], decodes, **ASKED).prefill.cached_tokens == 0


def test_a_decode_node_with_the_files_needs_no_prefill_node():
    prefills, decodes = [node("p", **disk())], [node("d", **disk())]
    assert chosen(prefills, decodes, **ASKED) == ("local", "d")
    both_load = route(prefills, decodes, **ASKED | {"mode": "always"})
    assert both_load.ttft_seconds > 2 * STORED * 0.0001


def test_a_slow_nodes_disk_feeds_a_fast_node():
    holder = node("slow", per_token=0.1, chains=True, **disk())
    prefills, decodes = [holder, node("fast", chains=True)], [node("d", per_token=1, chains=True)]
    best = route(prefills, decodes, **ASKED, rules={"max_chain": 2})
    links = [(leg.node.address, leg.end, leg.compute_seconds > 0) for leg in best.chain]
    assert links == [("slow", STORED, False), ("fast", STORED + 100, True)]
    assert STORED * 0.0001 < best.ttft_seconds - 1 < 1  # the last token takes a second


def test_the_holder_is_found_in_a_large_mesh_and_forgotten_with_its_stream():
    holder = node("holder", backlog=1, **disk())
    prefills, decodes = [*(node(f"p{n}") for n in range(20)), holder], [node("d", per_token=0.01)]
    assert chosen(prefills, decodes, **ASKED) == ("holder", "d")
    holder.reset()
    assert holder.candidate().stored.match_prefix(KEYS) == 0
