"""What speculation guesses, when it backs off, and how it is configured."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from decode_node.speculation.config import SpeculativeConfig, parse_speculative_config
from decode_node.speculation.drafter import Drafter
from decode_node.speculation.lookup import NgramLookup
from decode_node.step.stream import Mailbox, Stream
from engine.graph.cache_layout import CacheLayout
from engine.kv.block_pool import BlockPool
from engine.kv.block_table import BlockTable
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


def drafter(**config):
    return Drafter(SpeculativeConfig(**config), lambda: Cost(fixed=10, linear=1, squared=0))


def live(tokens, max_tokens=1000, **fields):
    request = DecodeRequest(prompt_token_ids=tokens, max_tokens=max_tokens, **fields)
    stream = Stream.of(request, Mailbox(), 2000, caching=False)
    stream.block_table = BlockTable(LAYOUT)
    extend(stream, [])
    return stream


def extend(stream, tokens):
    stream.tokens += tokens
    stream.num_computed = len(stream.tokens) - 1
    spans = LAYOUT.blocks(stream.num_computed, len(stream.tokens), chunk=1)
    BlockPool(99, LAYOUT).allocate(stream.block_table, spans)


def draft_after(drafter, stream, tokens):
    for token in tokens:
        extend(stream, [token])
        draft = drafter.drafts([(stream, 1)])[stream]
    return draft


async def test_drafts_stop_while_guesses_are_wrong_and_grow_while_they_are_right():
    one, stream = drafter(prompt_lookup_min=1), live([7, *range(100, 120)])
    assert draft_after(one, stream, [7]) == [100]
    assert draft_after(one, stream, [50, 7, 51, 7, 52, 7]) == []
    assert draft_after(one, stream, range(100, 112)) == list(range(112, 119))


@pytest.mark.parametrize(
    ("length", "fields", "drafted"),
    [
        (20, {}, 7),
        (29, {}, 3),
        (32, {}, 0),
        (20, {"max_tokens": 13}, 2),
        (20, {"max_tokens": 11}, 0),
        (20, {"stop_token_ids": [3]}, 3),
    ],
)
async def test_a_draft_ends_with_its_page_its_limit_or_a_stop_token(length, fields, drafted):
    tokens = [index % 5 for index in range(length)]
    assert len(draft_after(drafter(), live(tokens[:10], **fields), tokens[10:])) == drafted


async def test_a_large_batch_or_one_with_a_prompt_gets_no_drafts():
    batch = [(live([1, 2, 3, 1, 2]), 1) for _ in range(10)]
    assert list(drafter().drafts(batch[:3]).values()) == [[3]] * 3
    assert not drafter().drafts(batch)
    assert drafter(disable_by_batch_size=2).drafts(batch[:2])
    assert not drafter(disable_by_batch_size=2).drafts(batch[:3])
    batch[0][0].num_computed = 0
    assert not drafter().drafts(batch[:3])


@pytest.mark.parametrize(
    ("keys", "lengths"),
    [
        ({"method": "ngram", "model": None}, (2, 5)),
        ({"model": "[ngram]", "prompt_lookup_max": 1}, (1, 1)),
        ({"method": "ngram", "prompt_lookup_min": 8}, (8, 8)),
    ],
)
def test_one_lookup_length_makes_room_for_the_other(keys, lengths):
    config = SpeculativeConfig.parse(parse_speculative_config(json.dumps(keys)))
    assert (config.prompt_lookup_min, config.prompt_lookup_max) == lengths


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("ngram", "JSON object"),
        ("[]", "JSON object"),
        ("{}", "expected a method"),
        ('{"method": "eagle3", "model": "a/b"}', "method eagle3 is not built"),
        ('{"model": "a/b"}', "model a/b is not built"),
        ('{"method": "ngram", "tokens": 1}', "tokens is unknown"),
        ('{"method": "ngram", "num_speculative_tokens": 0}', "num_speculative_tokens"),
        ('{"method": "ngram", "prompt_lookup_max": true}', "prompt_lookup_max"),
        ('{"method": "ngram", "prompt_lookup_max": 2, "prompt_lookup_min": 3}', "<="),
    ],
)
def test_a_bad_config_is_refused_by_name(text, complaint):
    with pytest.raises(ValueError, match=complaint):
        SpeculativeConfig.parse(text)
