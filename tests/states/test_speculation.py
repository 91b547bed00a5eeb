"""A rejected draft leaves no trace in a recurrent state."""

import json

import pytest

from decode_node.server import load_models
from decode_node.speculation import draft_model
from decode_node.speculation.draft_runner import DraftRunner
from decode_node.speculation.ngram import NgramDrafter
from tests.states.harness import (
    OTHER,
)
from tests.states.nodes import ask, decoder
from tests.support.models.drafts import cheap_prices


async def test_drafts_that_are_partly_right_change_no_bit(engine, decode, check, monkeypatch):
    plain = await ask(decode, OTHER, max_tokens=100)
    whole = OTHER + plain.tokens

    def propose(self, limits):
        """Gets from none to all of a draft's tokens right."""
        drafts = {}
        for stream, limit in limits.items():
            length = len(stream.tokens)
            right = whole[length : length + length % 11]
            drafts[stream] = (right + [9] * limit)[:limit]
        return drafts

    monkeypatch.setattr(NgramDrafter, "propose", propose)
    config = '{"method": "ngram", "num_speculative_tokens": 10}'
    async with decoder(engine(1), speculative_config=config) as other:
        answer = await ask(other, OTHER, max_tokens=100)
        following = await ask(other, whole + OTHER)
    assert answer.logprobs == plain.logprobs
    counts = [message.speculation for message in answer.messages]
    assert 50 < sum(c.accepted_tokens for c in counts) < sum(c.draft_tokens for c in counts)
    assert following.messages[0].cached_tokens == 160
    check(following, whole + OTHER)


@pytest.mark.slow
async def test_a_recurrent_draft_model_goes_back_to_its_last_right_guess(
    folder, settings, decode, monkeypatch
):
    def guess(self, contexts, edits, guess=DraftRunner.guess):
        """The draft model is the target, so its guesses are right but for those spoilt here."""
        (right,) = guess(self, contexts, edits)
        spoilt.append(len(contexts[0].tokens) % 5 == 0)
        if contexts[0].tokens == whole[: len(contexts[0].tokens)]:
            assert right.token == whole[len(contexts[0].tokens)]
        return [right._replace(token=9) if spoilt[-1] else right]

    whole = OTHER + (await ask(decode, OTHER, max_tokens=60)).tokens
    spoilt = []
    monkeypatch.setattr(draft_model, "Prices", cheap_prices)
    monkeypatch.setattr(DraftRunner, "guess", guess)
    config = json.dumps({"model": str(folder), "quantization": "none"})
    loaded = load_models(settings(speculative_config=config))
    async with decoder(loaded, speculative_config=config) as other:
        answer = await ask(other, OTHER, max_tokens=60)
    assert OTHER + answer.tokens == whole
    assert sum(spoilt) > 3
    assert sum(message.speculation.accepted_tokens for message in answer.messages) > 10
