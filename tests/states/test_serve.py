"""A model with recurrent layers as a user meets it: real processes, chats, restarts and kills."""

import random

import pytest

from tests.states.harness import TOLERANCE, save_hybrid
from tests.support.faults.cluster import cluster
from tests.support.models.checkpoints import add_tokenizer, load_oracle, oracle_logprobs
from tests.support.serve import serve

pytestmark = pytest.mark.slow

WORDS = ["the", "ferry", "leaves", "at", "noon", "and", "cars", "board", "first", "today"]


def text(words, seed):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


DOCUMENT = text(6000, 0)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return add_tokenizer(save_hybrid(tmp_path_factory.mktemp("hybrid"), vocab_size=49152))


def chat(mesh, *contents):
    """Returns the answer, the prompt's tokens, and how many of them the nodes really computed."""

    def computed():
        return sum(node["computed_tokens"] for node in mesh.idle_nodes())

    roles = ["system", *["user", "assistant"] * len(contents)]
    messages = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]
    body = {"messages": messages, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
    before = computed()
    reply = mesh.http.post("/v1/chat/completions", json=body | {"return_token_ids": True})
    reply = reply.raise_for_status().json()
    prompt = reply["prompt_token_ids"]
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert computed() - before == len(prompt) - cached + 7
    return reply["choices"][0]["message"]["content"], prompt, cached


def shared_length(one, other):
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(one))


def test_a_second_question_and_a_next_turn_recompute_few_old_tokens(
    model, tmp_path, record_property
):
    def recomputes(name, old_prompt, *contents):
        _, prompt, cached = chat(mesh, *contents)
        count = shared_length(old_prompt, prompt) - cached
        record_property(name, count)
        return count

    system = text(300, 1)
    flags = "--kv-cache-memory-bytes=256MiB", f"--kv-store-dir={tmp_path}"
    with serve(model, *flags) as mesh:
        asked = f"{DOCUMENT}\n\nWhen does it leave? {text(100, 2)}"
        answer, prompt, _ = chat(mesh, system, asked)
        assert len(prompt) > 6000
        assert sum(node["snapshots"] for node in mesh.nodes()) > 10
        assert recomputes("second question", prompt, system, f"{DOCUMENT}\n\nWho boards?") < 32
        assert recomputes("next turn", prompt, system, asked, answer, text(400, 3)) < 40
        assert recomputes("same system message", prompt, system, "Hello") < 40
        assert recomputes("cut document", prompt, system, DOCUMENT[:-5000]) < 512
    with serve(model, *flags) as mesh:
        assert recomputes("after a restart", prompt, system, f"{DOCUMENT}\n\nAnd why?") < 32


def test_a_stream_is_exact_through_the_kill_of_its_decode_node(model, tmp_path):
    prompt = random.Random(0).choices(range(1000, 30000), k=700)
    flags = ["--max-model-len=1024", "--kv-cache-memory-bytes=32MiB"]
    with cluster(str(model), tmp_path, 1, flags) as nodes:
        [decode] = nodes.decodes
        decode.set_pace(0.2)
        call = nodes.router.start(prompt, max_tokens=60, temperature=1, seed=3)
        entries = []
        while len(entries) < 5:
            entries += next(call).logprobs
        decode.harm("kill")
        decode.mend()
        entries += [entry for message in call for entry in message.logprobs]
        assert len(entries) == 60
        assert sum(node["computed_tokens"] for node in nodes.settle()) < len(prompt) + 60

    tokens = [entry.chosen.token_id for entry in entries]
    for entry, row in zip(
        entries, oracle_logprobs(load_oracle(model), prompt, tokens), strict=True
    ):
        ours = {each.token_id: each.logprob for each in (entry.chosen, *entry.top)}
        assert ours == pytest.approx({id_: float(row[id_]) for id_ in ours}, abs=TOLERANCE)
