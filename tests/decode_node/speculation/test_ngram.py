"""What the method ngram guesses, and when a step gets no drafts."""

from functools import partial
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from decode_node.scheduling.scheduler import Scheduler, SchedulerConfig
from decode_node.speculation.config import NgramConfig
from decode_node.speculation.lookup import NgramLookup
from decode_node.step.speculator import Speculator
from decode_node.step.stream import Mailbox, Stream
from engine.graph.cache_layout import CacheLayout
from engine.kv.block_pool import BlockPool
from kvrelay.internal.scheduling.cost import Cost
from kvrelay.v1.decode_pb2 import DecodeRequest

LAYOUT = CacheLayout.full(1)


def plain_guess(tokens, shortest, longest, count):
    for length in range(longest, shortest - 1, -1):
        for end in range(len(tokens) - 1, length - 1, -1):
            if tokens[end - length : end] == tokens[-length:]:
                return (tokens[end:] * count)[:count]
    return []


@given(
    st.lists(st.sampled_from([0, 1, 0xD800, 262143]), min_size=1, max_size=40),
    st.integers(1, 3),
    st.integers(0, 3),
)
def test_the_guess_follows_the_latest_of_the_longest_matches(tokens, shortest, more):
    lookup = NgramLookup(shortest, shortest + more)
    lookup.follow(tokens)
    assert lookup.guess(6) == plain_guess(tokens, shortest, shortest + more, 6)


def test_a_quotation_keeps_to_its_source():
    lookup, tokens = NgramLookup(2, 2), [1, 2, 3, 4, 5, 6, 9, 3, 4, 7, 1, 2]
    lookup.follow(tokens)
    lookup.follow([*tokens, 3, 4])
    assert lookup.guess(2) == [5, 6]


def speculator(pages=99, **config):
    """Returns a speculator, and the scheduler behind it."""
    speed = SimpleNamespace(cost=lambda: Cost(fixed=10, linear=1, squared=0))
    scheduler = Scheduler(BlockPool(pages, LAYOUT), SchedulerConfig(16, 16, 64), speed.cost)
    return Speculator(NgramConfig(**config), SimpleNamespace(speed=speed), scheduler, 48), scheduler


def live(scheduler, tokens, max_tokens=1000, **fields):
    request = DecodeRequest(prompt_token_ids=tokens, max_tokens=max_tokens, **fields)
    stream = Stream.of(request, Mailbox(), 2000, caching=False)
    scheduler.add(stream)
    scheduler.advance(stream, len(tokens) - 1)
    scheduler.begin_output(stream)
    return stream


def draft_after(speculator, scheduler, stream, tokens):
    for token in tokens:
        scheduler.advance(stream, 1)
        stream.append(token)
        drafts = speculator.propose(scheduler.schedule().batch)
    return drafts.get(stream, [])


async def test_drafts_stop_while_guesses_are_wrong_and_grow_while_they_are_right():
    one, scheduler = speculator(prompt_lookup_min=1)
    after = partial(draft_after, one, scheduler, live(scheduler, [7, *range(100, 120)]))
    assert after([7]) == [100]
    assert after([50, 7, 51, 7, 52, 7]) == []
    assert after(range(100, 112)) == list(range(112, 119))


@pytest.mark.parametrize(
    ("length", "pages", "fields", "drafted"),
    [
        (20, 1, {}, 7),
        (29, 1, {}, 3),
        (32, 1, {}, 0),
        (32, 2, {}, 7),
        (20, 1, {"max_tokens": 13}, 2),
        (20, 1, {"max_tokens": 11}, 0),
        (20, 1, {"stop_token_ids": [3]}, 3),
    ],
)
async def test_a_draft_ends_with_the_free_pages_its_limit_or_a_stop_token(
    length, pages, fields, drafted
):
    one, scheduler = speculator(pages)
    tokens = [index % 5 for index in range(length)]
    stream = live(scheduler, tokens[:10], **fields)
    assert len(draft_after(one, scheduler, stream, tokens[10:])) == drafted


async def test_a_draft_leaves_a_page_for_each_other_stream():
    _, scheduler = speculator(pages=4)
    first, second = (live(scheduler, [1] * 30) for _ in range(2))
    assert [scheduler.reserve_lookahead(each, 7) for each in (first, second)] == [7, 2]


async def test_a_large_batch_or_one_that_owes_a_first_token_gets_no_drafts():
    def drafts(streams, *, has_output=True, **config):
        one, scheduler = speculator(**config)
        batch = [(live(scheduler, [1, 2, 3, 1, 2]), 1) for _ in range(streams)]
        batch[0][0].has_output = has_output
        return list(one.propose(batch).values())

    assert drafts(3) == [[3]] * 3
    assert not drafts(10)
    assert drafts(2, disable_by_batch_size=2)
    assert not drafts(3, disable_by_batch_size=2)
    assert not drafts(3, has_output=False)
