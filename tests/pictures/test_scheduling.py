"""Pictures in prefix keys, in the routing policy and in a decode node's scheduler."""

from dataclasses import replace

import pytest

from decode_node.scheduling.scheduler import Scheduler
from decode_node.scheduling.sequence import Sequence, Status
from engine.graph.cache_layout import CacheLayout
from engine.kv.block_pool import BlockPool
from kvrelay.internal.scheduling.pictures import check_places, outside_pictures, rope_shift
from kvrelay.internal.scheduling.prefix_keys import block_keys
from kvrelay.v1.prefill_pb2 import PromptPicture
from tests.decode_node.test_scheduler import CONFIG, COST, make_scheduler
from tests.router.mesh.test_policy import chosen, node, route


def picture(begin, end, digest=b"a", **fields):
    positions = {"begin": begin, "end": end}
    return PromptPicture(positions=positions, digest=digest, tiles=[1000], **fields)


def test_a_picture_changes_the_keys_from_its_first_block_on():
    tokens = [7] * 128
    plain = block_keys(tokens, b"")
    variants = [picture(40, 90), picture(40, 90, b"b"), picture(41, 90)]
    keys = [block_keys(tokens, b"", pictures=[each]) for each in variants]
    assert {each[0] for each in keys} == {plain[0]}
    assert len({key for each in (plain, *keys) for key in each[1:]}) == 4 * 3
    assert block_keys(tokens, b"", keys[0][:1], variants[:1]) == keys[0]


def test_only_m_rope_shifts_later_positions():
    assert rope_shift([picture(0, 64), picture(70, 134, rope_positions=8)]) == -56


@pytest.mark.parametrize(
    "pictures",
    [
        [picture(5, 5)],
        [picture(5, 101)],
        [picture(0, 9), picture(8, 20)],
        [picture(0, 4, rope_positions=5)],
    ],
)
def test_misplaced_pictures_are_refused(pictures):
    with pytest.raises(ValueError, match="picture"):
        check_places(pictures, 100)


def tower(address, cached=(), **status):
    """A picture takes its tower 2 s."""
    prefill = {"picture_cost": {"per_token_seconds": 0.002}, "cached_pictures": cached}
    return node(address, prefill=prefill, chains=True, **status)


def showing(*pictures):
    return {"pictures": pictures, "picture_keys": range(len(pictures))}


@pytest.mark.parametrize("mode", ["auto", "always", "never"])
def test_pictures_go_to_a_prefill_node_in_any_mode(mode):
    demand = showing(picture(5, 90))
    assert chosen([tower("p", backlog=60)], [node("d")], mode, 100, **demand) == ("p", "d")
    assert chosen([], [node("d", held=64)], mode, 100, **demand) is None


def test_a_decode_node_that_has_the_pictures_kv_needs_no_prefill_node():
    nodes = [tower("p", backlog=60)], [node("d", held=96)]
    demand = showing(picture(5, 90))
    assert chosen(*nodes, "auto", 120, **demand) == ("local", "d")
    assert chosen(*nodes, "auto", 120, **demand, needs_prefill=True) == ("p", "d")


def test_the_tower_is_priced_unless_its_features_or_all_its_kv_are_cached():
    def seconds(prefill):
        return route([prefill], [node("d")], tokens=201, **showing(picture(5, 90))).prefill.seconds

    assert seconds(tower("p")) == pytest.approx(2.2)
    assert seconds(tower("p", held=64)) == pytest.approx(2.136)
    assert seconds(tower("p", held=96)) == pytest.approx(0.104)
    assert seconds(tower("p", cached=[0])) == pytest.approx(0.2)


def test_a_picture_goes_back_to_the_node_that_has_its_features():
    prefills = [tower(str(index)) for index in range(20)] + [tower("p", cached=[0], backlog=0.5)]
    assert chosen(prefills, [node("d")], tokens=100, **showing(picture(5, 90))) == ("p", "d")


@pytest.mark.parametrize("held", [0, 128])
def test_a_chain_shares_out_the_pictures_and_cuts_none(held):
    pictures = [picture(begin, begin + 98) for begin in range(3, 400, 100)]
    prefills = [tower("a", held=held), tower("b")]
    decodes = [node("d", chains=True)]
    best = route(prefills, decodes, tokens=420, rules={"max_chain": 4}, **showing(*pictures))
    [first, last] = best.chain
    assert outside_pictures(pictures, first.end) == first.end
    assert max(first.compute_seconds, last.compute_seconds) < 4.5


def add(scheduler, pictures, **fields):
    tokens = [7] * 100
    keys = block_keys(tokens, b"", pictures=pictures)
    sequence = Sequence(tokens=tokens, arrival=0, salt=b"", keys=keys, pictures=pictures, **fields)
    scheduler.add(sequence)
    return sequence


@pytest.mark.parametrize(
    ("later", "is_served"),
    [([picture(5, 90)], True), ([picture(5, 90, b"b")], False), ([picture(5, 97)], False)],
)
def test_a_decode_node_computes_no_position_of_a_picture(later, is_served):
    scheduler = make_scheduler()
    first = add(scheduler, [picture(5, 90)], remote=True)
    scheduler.commit_transfer(first)
    scheduler.free(first)
    second = add(scheduler, later)
    output = scheduler.schedule()
    assert (output.batch, output.refused) == (([(second, 4)], []) if is_served else ([], [second]))
    assert second.lacks_pictures != is_served


def test_a_recurrent_models_transfer_reaches_the_end_of_its_pictures():
    pool = BlockPool(12, replace(CacheLayout.full(1), states=((0, range(16)),)), 8)
    scheduler = Scheduler(pool, CONFIG, lambda: COST)
    sequence = add(scheduler, [picture(5, 90)], remote=True)
    assert (sequence.status, sequence.transfer.positions) == (Status.RECEIVING, range(90))
