"""Edited logits, against transformers' processors and against the formulas."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import generation as hf

from engine.sampling.edits import apply_edits
from engine.sampling.params import LogitsParams
from engine.sampling.processor import LogitsProcessor
from engine.sampling.top_k import fast_topk

VOCABULARY = 3001
tokens = st.sampled_from([0, 1, 2, 3, 5, 8, 1500, VOCABULARY - 1])
all_rules = st.builds(
    LogitsParams,
    top_k=st.sampled_from([0, 1, 5, 400, VOCABULARY + 1]),
    min_p=st.sampled_from([0, 0.05, 1]),
    presence_penalty=st.sampled_from([0, -1.5, 0.5]),
    frequency_penalty=st.sampled_from([0, 0.25]),
    repetition_penalty=st.sampled_from([1, 0.5, 1.3]),
    logit_bias=st.dictionaries(tokens, st.integers(-9, 9), max_size=3),
    min_tokens=st.integers(0, 6),
    stop_tokens=st.frozensets(tokens, max_size=2),
)
sequences = st.tuples(all_rules, st.lists(tokens, min_size=1), st.lists(tokens))


def random_logits(*shape):
    return 3 * torch.randn(shape, generator=torch.Generator().manual_seed(0))


def by_transformers(logits, params, temperature, prompt, output):
    ids, x = torch.tensor([prompt + output]), logits[None].clone()
    if bias := {(token,): float(term) for token, term in params.logit_bias.items()}:
        x = hf.SequenceBiasLogitsProcessor(bias)(ids, x)
    x = hf.RepetitionPenaltyLogitsProcessor(float(params.repetition_penalty))(ids, x)
    for token, count in Counter(output).items():  # OpenAI's formula: transformers has none
        x[0, token] -= count * params.frequency_penalty + params.presence_penalty
    if params.min_tokens and (stops := list(params.stop_tokens)):
        x = hf.MinNewTokensLengthLogitsProcessor(len(prompt), params.min_tokens, stops)(ids, x)
    x = hf.MinPLogitsWarper(params.min_p)(ids, x / temperature)
    return (hf.TopKLogitsWarper(params.top_k)(ids, x) if params.top_k else x)[0]


@given(st.lists(st.none() | sequences, min_size=1, max_size=4), st.sampled_from([0.5, 2.0]))
def test_each_row_of_a_batch_is_edited_as_transformers_would(rows, temperature):
    original = random_logits(len(rows), VOCABULARY)
    logits = torch.zeros(len(rows) + 1, VOCABULARY + 7)[:, :VOCABULARY]  # as in a workspace
    logits[:-1] = original
    edits = [
        row and LogitsProcessor(row[0], temperature, VOCABULARY, *row[1:]).edits()[0]
        for row in rows
    ]
    apply_edits(logits, edits)
    assert not logits[-1].any()
    for row, before, after in zip(rows, original, logits, strict=False):
        if row is None:
            assert torch.equal(before, after)
        else:
            expected = by_transformers(before, row[0], temperature, *row[1:]).softmax(0)
            actual = (after / temperature).softmax(0)
            torch.testing.assert_close(actual, expected, atol=0, rtol=1e-4)


@given(sequences)
def test_an_editor_is_the_same_whether_it_advanced_drafted_or_was_rebuilt(sequence):
    def edited(edit):
        apply_edits(logits := random_logits(1, VOCABULARY), [edit])
        return logits

    params, prompt, output = sequence
    processor = LogitsProcessor(params, 1, VOCABULARY, prompt, [])
    drafted = processor.edits(output)[-1]
    for token in output:
        processor.advance(token)
    rebuilt = edited(LogitsProcessor(params, 1, VOCABULARY, prompt, output).edits()[0])
    assert torch.equal(edited(processor.edits()[0]), rebuilt)
    assert torch.equal(edited(drafted), rebuilt)


@pytest.mark.parametrize("repetition", [1e-45, 1, 3e38])
@pytest.mark.parametrize("term", [-1e6, 0, 1e6])
def test_the_most_extreme_rules_leave_a_token_to_draw(repetition, term):
    everything = list(range(8))
    params = LogitsParams(
        top_k=3,
        min_p=1,
        presence_penalty=term,
        frequency_penalty=term,
        repetition_penalty=repetition,
        logit_bias=dict.fromkeys(everything, term),
        min_tokens=100,
        stop_tokens=frozenset(everything),
    )
    assert params.fault(8) is None
    logits = torch.tensor([[0, 0, 1e6, -1e6, 50, -50, 1, -1]])
    apply_edits(logits, LogitsProcessor(params, 1e-5, 8, everything, everything * 9).edits())
    assert math.isfinite(logits.max() / 1e-5)  # the maximum is NaN if any logit is


@pytest.mark.parametrize("vocabulary", [5, 64 * 80, 64 * 80 + 63])
@pytest.mark.parametrize("k", [0, 1, 5])
def test_likeliest_is_topk(vocabulary, k):
    logits = random_logits(3, vocabulary)
    logits[1, -3:] += 20
    logits[2, :4] += 20
    for actual, expected in zip(fast_topk(logits, k), logits.topk(k), strict=True):
        assert torch.equal(actual, expected)


def test_edits_read_nothing_back_from_the_device():
    """A meta tensor has no values, so any op that would wait for a GPU raises."""
    edits = [
        LogitsProcessor(params, 1, VOCABULARY, [1], [2])
        .edits()[0]
        ._replace(allowed=np.ones(VOCABULARY, bool))
        for params in (
            LogitsParams(top_k=5, min_p=0.1, repetition_penalty=2),
            LogitsParams(min_p=0.1),
        )
    ]
    apply_edits(torch.empty(2, VOCABULARY, device="meta"), edits)


def test_an_editor_with_nothing_to_do_says_so():
    assert LogitsProcessor(LogitsParams(top_k=5, min_p=0.5), 0, VOCABULARY, [1], []).idle  # greedy
    processor = LogitsProcessor(
        LogitsParams(min_tokens=1, stop_tokens=frozenset([2])), 1, VOCABULARY, [1], []
    )
    assert not processor.idle
    processor.advance(7)
    assert processor.idle
