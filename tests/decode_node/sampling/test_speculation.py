"""In float32, a node that speculates answers as one that does not."""

import asyncio
import contextlib
import os

import pytest

from decode_node.speculation.ngram import NgramDrafter
from decode_node.step.model_runner import capacity_for
from engine.loading.loader import load_gpu_model
from engine.settings import DeviceSettings
from tests.decode_node.sampling.harness import EOS, PROMPT, SCHEMA, decode_node
from tests.support.gpu_stand_in.device import standing_in

CONFIG = '{"method": "ngram", "prompt_lookup_min": 1}'
# A random model repeats itself only if it is given few tokens to choose from.
FEW = {"logit_bias": {500: 30, 501: 27, 502: 26}}
WARM = {"temperature": 0.8, "seed": 3, "top_p": 0.95}
PENALISED = {"top_k": 20, "frequency_penalty": 0.05, "repetition_penalty": 1.05}
REQUESTS = {
    "greedy": {"sampling": FEW},
    "seeded": {"sampling": FEW | WARM},
    "penalised": {"sampling": FEW | WARM | PENALISED},
    "stopped": {"sampling": FEW | WARM, "stop_token_ids": [501], "min_tokens": 40},
    "regex": {"sampling": WARM, "grammar": "start: /(one two (three|four) ){9}/"},
    "schema": {"sampling": FEW | WARM, "grammar": SCHEMA, "stop_token_ids": [EOS]},
}


@pytest.fixture(autouse=True)
def eager_to_draft(monkeypatch):
    # The real threshold follows from this machine's timings.
    monkeypatch.setattr(NgramDrafter, "_break_even", lambda self, streams: 0.01)


@pytest.fixture
async def speculating(engine, grammars):
    async with decode_node(engine, grammars, speculative_config=CONFIG) as node:
        yield node


def counted(answer, name):
    return sum(getattr(message.speculation, name) for message in answer.messages)


def logprobs(answer):
    entries = answer.prompt_logprobs + answer.logprobs
    return [each.logprob for entry in entries for each in (entry.chosen, *entry.top)]


@pytest.mark.parametrize("name", REQUESTS)
async def test_output_and_logprobs_are_unchanged_even_if_resumed(node, speculating, name):
    fields = REQUESTS[name] | {"max_tokens": 75, "top_logprobs": 2}
    plain, fast = await node.generate(**fields), await speculating.generate(**fields)
    assert (fast.tokens, fast.finish) == (plain.tokens, plain.finish)
    assert logprobs(fast) == pytest.approx(logprobs(plain), abs=1e-3)
    assert 0 < counted(fast, "accepted_tokens") <= counted(fast, "draft_tokens")
    assert not counted(plain, "drafts")
    resumed = await speculating.generate(emitted_token_ids=plain.tokens[:11], **fields)
    assert resumed.tokens == plain.tokens[11:]


async def test_streams_speculate_together(node, speculating):
    alone = [await node.generate(max_tokens=60, **each) for each in REQUESTS.values()]
    calls = (speculating.generate(max_tokens=60, **each) for each in REQUESTS.values())
    assert [each.tokens for each in await asyncio.gather(*calls)] == [a.tokens for a in alone]


async def test_the_gpus_path_edits_scores_and_speculates_as_the_cpu_does(
    node, tiny_model, grammars
):
    """On the card that KVRELAY_TEST_DEVICE names. Without one the CPU stands in."""
    device = os.environ.get("KVRELAY_TEST_DEVICE", "cpu")
    settings = DeviceSettings(
        model=str(tiny_model),
        dtype="float32",
        device="cuda" if device == "cpu" else device,
        kernels="torch" if device == "cpu" else "auto",
        kv_cache_memory_bytes=1 << 20,
    )
    fields = REQUESTS["penalised"] | {"max_tokens": 40, "top_logprobs": 2, "top_prompt_logprobs": 0}
    with standing_in() if device == "cpu" else contextlib.nullcontext():
        engine = load_gpu_model(settings, capacity_for(4, 48))
    async with decode_node(engine, grammars, speculative_config=CONFIG) as gpu:
        for grammar in ("", REQUESTS["regex"]["grammar"]):
            plain, fast = [await each.generate(grammar=grammar, **fields) for each in (node, gpu)]
            assert fast.tokens == plain.tokens
            assert logprobs(fast) == pytest.approx(logprobs(plain), abs=2e-3)
            assert counted(fast, "accepted_tokens")


@pytest.mark.parametrize("sampling", [{}, WARM], ids=["greedy", "seeded"])
@pytest.mark.parametrize("wrong_every", [5, 1000])
async def test_the_cache_holds_only_accepted_tokens(
    node, speculating, monkeypatch, sampling, wrong_every
):
    """With no edits, and drafts that are known to be right or wrong."""
    plain = await node.generate(sampling, max_tokens=70)
    whole = PROMPT + plain.tokens

    def guess(self, count):
        positions = range(len(self._text), len(self._text) + count)
        return [whole[at] if at % wrong_every else 9 for at in positions]

    with monkeypatch.context() as patch:
        patch.setattr("decode_node.speculation.lookup.NgramLookup.guess", guess)
        fast = await speculating.generate(sampling, max_tokens=70)
    assert fast.tokens == plain.tokens
    accepted, drafted = counted(fast, "accepted_tokens"), counted(fast, "draft_tokens")
    assert accepted > 45
    assert (accepted == drafted) == (wrong_every == 1000)
    # Every position but the last, and the drafted ones that were thrown away.
    assert speculating.node.load().counters.computed_tokens == len(whole) - 1 + drafted - accepted

    fields = {"prompt_token_ids": whole, "max_tokens": 2, "top_logprobs": 2}
    again = await speculating.generate(**fields)
    assert again.messages[0].cached_tokens == 128
    assert logprobs(again) == pytest.approx(logprobs(await node.generate(**fields)), abs=1e-3)
