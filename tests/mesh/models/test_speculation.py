"""--speculative-config in real processes: on real weights, and across a failover."""

import json
import sys
from contextlib import ExitStack

import pytest
import torch
from transformers import AutoTokenizer

from launcher.processes.ports import reserved_port
from tests.support.faults.streams import Job, Stream, agree
from tests.support.metrics import Scrape
from tests.support.models.checkpoints import SMOLLM2, load_oracle
from tests.support.models.drafts import save_draft
from tests.support.serve import launch, router, serve
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow  # tests/decode_node speculates on tiny models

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


def test_a_draft_model_is_fetched_by_name_and_drafts_after_a_prefill_node(http, smollm2):
    """The draft is the same model in 4 bits, which reads a sixth as much."""
    flags = ["--dtype=float32", "--disaggregate=always", "--kv-cache-memory-bytes=64M"]
    expected = complete(http)["choices"][0]["text"]
    with serve(smollm2, *flags, f"--speculative-config.model={SMOLLM2}") as mesh:
        assert complete(mesh.http, max_tokens=100)["choices"][0]["text"].startswith(expected)


def test_streams_with_a_draft_model_outlive_their_node(quick_model, tmp_path):
    draft = f"--speculative-config.model={save_draft(quick_model, tmp_path, noise=0.005)}"
    jobs = [Job(seed, prompt_tokens=100, output_tokens=1500) for seed in (0, 1)]
    with ExitStack() as stack:

        def start(*flags):
            port = stack.enter_context(reserved_port("127.0.0.1"))
            words = ["decode", quick_model, "--dtype=float32", "--no-pin-threads", f"--port={port}"]
            program = (sys.executable, "-m", "tests.support.models.drafts")
            return f"127.0.0.1:{port}", stack.enter_context(launch(*words, *flags, program=program))

        plain, _ = start()
        nodes = dict(start(draft) for _ in range(2))
        with router(quick_model, [], [plain]) as mesh:
            expected = [Stream(mesh.stub, job).result() for job in jobs]
        with router(quick_model, [], list(nodes)) as mesh:
            streams = [Stream(mesh.stub, job) for job in jobs]
            wait_for(lambda: all(len(stream.tokens) > 50 for stream in streams))
            nodes[max(mesh.nodes(), key=lambda node: node["running"])["address"]].kill()
            assert all(map(agree, [stream.result() for stream in streams], expected))
            metrics = Scrape(mesh.http.get("/metrics").text)
    assert metrics.sum("vllm:spec_decode_num_accepted_tokens_total") > 1000
    assert metrics.sum("kvrelay_resumptions_total")
