"""The HTTP API's sampling, scoring and formats, through real processes on a tiny model."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.mesh.tiny import TOKEN_BYTES, prompt_of
from tests.support.faults.cluster import cluster
from tests.support.models.checkpoints import load_oracle, oracle_logprobs
from tests.support.waiting import wait_for

EOS = 2


@pytest.fixture(scope="module")
def mesh(quick_model, tmp_path_factory):
    flags = [f"--kv-cache-memory-bytes={4096 * TOKEN_BYTES}"]
    with cluster(str(quick_model), tmp_path_factory.mktemp("cluster"), 2, flags) as mesh:
        yield mesh


def complete(mesh, prompt, **fields):
    body = {"prompt": prompt, "temperature": 0, "max_tokens": 8, **fields}
    reply = mesh.router.http.post("/v1/completions", json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def test_eos_ends_an_answer_unless_it_is_ignored_or_too_early(mesh):
    def ending(**fields):
        reply = complete(mesh, "Hi", logit_bias={EOS: 100}, **fields)
        return reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]

    assert ending() == ("stop", 1)
    assert ending(min_tokens=3) == ("stop", 4)
    assert ending(ignore_eos=True) == ("length", 8)


def test_seeded_choices_differ_repeat_and_share_one_prefill(mesh):
    def texts():
        reply = complete(mesh, prompt_of(400), n=3, seed=0, temperature=1, ignore_eos=True)
        return [choice["text"] for choice in reply["choices"]]

    def computed():
        return sum(node["computed_tokens"] for node in mesh.settle())

    before, first = computed(), texts()
    assert 400 < computed() - before <= 400 + 2 * 32 + 3 * 8
    assert len(set(first)) == 3 and texts() == first


def test_a_cached_prompt_is_still_scored_in_full(mesh, quick_model):
    prompt = prompt_of(200, seed=1)
    scores = oracle_logprobs(load_oracle(quick_model), prompt[:1], prompt[1:])
    expected = scores[range(199), prompt[1:]].tolist()

    absent = mesh.decodes[0]  # so that the other gets every request
    absent.harm("kill")
    complete(mesh, prompt)
    assert complete(mesh, prompt)["usage"]["prompt_tokens_details"]["cached_tokens"] > 150
    [choice] = complete(mesh, prompt, echo=True, logprobs=1, max_tokens=1)["choices"]
    absent.mend()
    unscored, *values, _ = choice["logprobs"]["token_logprobs"]
    assert unscored is None and values == pytest.approx(expected, abs=1e-3)


def test_random_weights_keep_to_a_schema(mesh):
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Tromsø", "Lima"]}},
        "required": ["city"],
        "additionalProperties": False,
    }
    format = {"type": "json_schema", "json_schema": {"schema": schema}}
    reply = complete(mesh, "Hi", response_format=format, n=4, seed=0, temperature=1, max_tokens=300)
    for choice in reply["choices"]:
        assert json.loads(choice["text"]) in ({"city": "Tromsø"}, {"city": "Lima"})


def test_a_grammar_goes_on_at_another_decode_node(mesh):
    pattern = r"\d{30}[a-f]{30}"  # a grammar that began again would give too many digits
    fields = {"structured_outputs": {"regex": pattern}, "max_tokens": 100}
    mesh.settle()
    before = {node: mesh.entry(node)["computed_tokens"] for node in mesh.decodes}

    def at_work():
        return [node for node in before if mesh.entry(node)["computed_tokens"] > before[node] + 3]

    for node in mesh.decodes:
        node.set_pace(0.2)
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(complete, mesh, "Hi", **fields)
        wait_for(at_work)
        [first] = at_work()
        [other] = set(mesh.decodes) - {first}
        first.harm("kill")
        other.set_pace(0)
        [choice] = answer.result()["choices"]
    wait_for(lambda: other in at_work())
    assert re.fullmatch(pattern, choice["text"]) and choice["finish_reason"] == "stop"
    assert complete(mesh, "Hi", **fields)["choices"] == [choice]
    first.mend()
