"""SmolLM2 through router, prefill node, wire and decode node, against transformers."""

from pydoc_data.topics import topics

import openai
import pytest
import torch
from tokenizers import Tokenizer

from engine.full_pass import TILE_ROWS
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS
from tests.support.models.checkpoints import SMOLLM2, load_oracle, oracle_logprobs
from tests.support.serve import serve

NEW_TOKENS = 6
# A page, a tile of queries, a block of keys, a split of decode attention, and a tile of rows. The
# prefill node gets one token fewer than the prompt has, so each edge is met on both nodes.
EDGES = [BLOCK_TOKENS, 64, 96, 128, TILE_ROWS]
LENGTHS = [1, 2, 3, *(edge + offset for edge in EDGES for offset in (-1, 0, 1, 2)), 2051]

# In the quick tier, test_speculation.py serves these weights, and test_mesh.py checks the wire.
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def prompts(smollm2):
    text = Tokenizer.from_file(str(smollm2 / "tokenizer.json")).encode(topics["specialnames"]).ids
    return [text[50 * i : 50 * i + length] for i, length in enumerate(LENGTHS)]


@pytest.fixture(scope="module")
def oracle(smollm2):
    return load_oracle(smollm2)


def errors_of(answer, expected):
    """Of the top five logprobs at every position."""
    ids = torch.tensor([[top.token_id for top in entry.top] for entry in answer.logprobs])
    values = torch.tensor([[top.logprob for top in entry.top] for entry in answer.logprobs])
    return ids, (values - expected.gather(1, ids)).abs()


def test_float32_equals_transformers_alone_and_batched(smollm2, prompts, oracle):
    with serve(smollm2, "--disaggregate=always", "--dtype=float32") as mesh:
        alone = [mesh.generate(prompt, max_tokens=NEW_TOKENS) for prompt in prompts]
        batched = mesh.generate_together(prompts, max_tokens=NEW_TOKENS)

    for prompt, *answers in zip(prompts, alone, batched, strict=True):
        expected = oracle_logprobs(oracle, prompt, answers[0].tokens)
        for answer in answers:
            assert (answer.prefill == "local") == (len(prompt) == 1)
            assert answer.tokens == expected.argmax(1).tolist(), len(prompt)
            assert errors_of(answer, expected)[1].max() < 0.005, len(prompt)


@pytest.fixture(scope="module")
def default_mesh():
    with serve(SMOLLM2, "--disaggregate=always", "--served-model-name=smol") as mesh:
        yield mesh


def test_default_precision_is_no_worse_than_transformers_bfloat16(
    smollm2, default_mesh, prompts, oracle
):
    bfloat16, ours, theirs = load_oracle(smollm2, "bfloat16"), [], []
    for prompt in prompts[1:-1:4]:
        answer = default_mesh.generate(prompt, max_tokens=16)
        expected = oracle_logprobs(oracle, prompt, answer.tokens)
        ids, errors = errors_of(answer, expected)
        ours.append(errors)
        rounded = oracle_logprobs(bfloat16, prompt, answer.tokens)
        theirs.append((rounded - expected).gather(1, ids).abs())
    ours, theirs = torch.cat(ours), torch.cat(theirs)
    print(f"mean {ours.mean()} and {theirs.mean()}, max {ours.max()} and {theirs.max()}")
    assert ours.mean() <= theirs.mean()
    assert ours.max() <= theirs.max()


def test_a_real_client_streams_a_chat(default_mesh):
    url, direct = f"{default_mesh.url}/v1", openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=url, api_key="unused", http_client=direct) as client:
        assert client.models.list().data[0].root == SMOLLM2
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        chunks = list(
            client.chat.completions.create(
                model="smol", messages=messages, temperature=0, stream=True
            )
        )
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert chunks[-1].choices[0].finish_reason == "stop"
