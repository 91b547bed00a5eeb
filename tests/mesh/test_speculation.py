"""`kvrelay serve --speculative-config` on real weights, against transformers."""

import json

import pytest
import torch
from transformers import AutoTokenizer

from tests.support.checkpoints import load_oracle
from tests.support.metrics import Scrape
from tests.support.serve import serve

pytestmark = pytest.mark.slow  # tests/decode_node/sampling speculates on a tiny model

LINE = "Passengers with bicycles should board first, and lash them to the rail. "
PROMPT = 3 * LINE + "Passengers"


@pytest.fixture(scope="module")
def http(smollm2):
    flags = ["--dtype=float32", "--prefill-nodes=0", "--kv-cache-memory-bytes=64M"]
    with serve(smollm2, *flags, '--speculative-config={"method": "ngram"}') as mesh:
        yield mesh.http


def complete(http, **fields):
    def accepted():
        return Scrape(http.get("/metrics").text).sum("vllm:spec_decode_num_accepted_tokens_total")

    body, before = {"prompt": PROMPT, "max_tokens": 24, "temperature": 0} | fields, accepted()
    answer = http.post("/v1/completions", json=body).raise_for_status().json()
    assert accepted() > before
    return answer


def test_a_quotation_is_that_of_transformers_and_shows_in_the_metrics(http, smollm2):
    tokenizer = AutoTokenizer.from_pretrained(smollm2)
    prompt = torch.tensor([tokenizer.encode(PROMPT)])
    output = load_oracle(smollm2).generate(prompt, do_sample=False, max_new_tokens=24)
    assert complete(http)["choices"][0]["text"] == tokenizer.decode(output[0, prompt.shape[1] :])

    metrics = Scrape(http.get("/metrics").text)
    drafts, accepted, drafted = (
        metrics.sum(f"vllm:spec_decode_num_{name}_total")
        for name in ("drafts", "accepted_tokens", "draft_tokens")
    )
    assert 0 < drafts <= accepted <= drafted


def test_a_stop_string_ends_the_answer_inside_a_draft(http, smollm2):
    answer = complete(http, stop=[" lash"], logprobs=1)
    [choice] = answer["choices"]
    assert choice["text"] == " with bicycles should board first, and"
    count = len(AutoTokenizer.from_pretrained(smollm2).encode(choice["text"] + " lash"))
    assert (choice["finish_reason"], answer["usage"]["completion_tokens"]) == ("stop", count)


def test_a_schema_holds(http):
    schema = {"type": "array", "items": {"enum": ["north pier", "south pier"]}}
    schema |= {"minItems": 6, "maxItems": 6}
    [choice] = complete(http, max_tokens=100, guided_json=schema)["choices"]
    assert [item.split()[1] for item in json.loads(choice["text"])] == ["pier"] * 6
