"""Pictures through real processes, against transformers."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.mesh.tiny import TOKEN_BYTES, flags
from tests.pictures.harness import ask, encoded_pictures, noise, request_body, user
from tests.support import gpu_stand_in
from tests.support.faults.cluster import cluster
from tests.support.serve import STATUS_SECONDS, serve
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

FIRST, SECOND = noise(200, 100), noise(200, 100, seed=1)
QUESTION = [user(FIRST, "What is it?")]


def cached_tokens(reply):
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture(scope="module")
def mesh(tiny_smolvlm):
    """It has room for a few pictures' KV, and drafts from the prompt."""
    drafts = '--speculative-config={"method": "ngram", "num_speculative_tokens": 3}'
    with serve(tiny_smolvlm, *flags(1024), drafts) as running:
        yield running


def test_pictures_under_the_same_words_get_their_own_answers(mesh, oracle):
    for picture in (FIRST, SECOND, FIRST):
        messages = [user(picture, "What is it?")]
        oracle.check_reply(messages, ask(mesh, messages, cache_salt="same", n=2))


def test_later_questions_encode_nothing_again(mesh, oracle):
    def answer(messages):
        reply = ask(mesh, messages, cache_salt="later")
        oracle.check_reply(messages, reply)
        time.sleep(STATUS_SECONDS)
        return reply

    before = encoded_pictures(mesh)
    long_question = [user(FIRST, "What is it? " * 10)]
    assert cached_tokens(answer(long_question)) == 0
    assert cached_tokens(answer([user(FIRST, "Is it red?")])) == 128
    answer([user("Other words first.", FIRST)])
    next_turn = answer([*long_question, user("Noise.", role="assistant"), user("Sure?")])
    assert next_turn.headers["x-kvrelay-prefill"] == "local"
    assert encoded_pictures(mesh) == before + 1


def test_preempted_streams_get_their_pictures_back(mesh, oracle):
    chats = [[user(noise(60, 190, seed), "Go on.")] for seed in range(6)]
    preemptions = mesh.settled()["decode"]["preemptions"]
    before = encoded_pictures(mesh)
    with ThreadPoolExecutor(len(chats)) as pool:
        replies = list(pool.map(lambda chat: ask(mesh, chat, max_tokens=400), chats))
    assert mesh.settled()["decode"]["preemptions"] > preemptions
    assert encoded_pictures(mesh) == before + len(chats)
    for chat, reply in zip(chats, replies, strict=True):
        oracle.check_reply(chat, reply)


def test_a_mesh_without_a_prefill_node_says_so_and_serves_text(tiny_smolvlm, oracle):
    with serve(tiny_smolvlm, *flags(1024), "--prefill-nodes=0") as alone:
        refusal = alone.http.post("/v1/chat/completions", json=request_body(QUESTION))
        assert refusal.status_code == 400
        assert "encoded on prefill nodes, and it has none" in refusal.text
        oracle.check_reply([user("Hello")], ask(alone, [user("Hello")]))


def test_a_stored_picture_outlives_the_nodes_and_serves_no_other(tiny_smolvlm, oracle, tmp_path):
    words = "What is it? " * 40
    config = json.dumps({"model": str(tiny_smolvlm), "num_speculative_tokens": 3})
    more = *flags(2048), f"--kv-store-dir={tmp_path}/store", f"--speculative-config={config}"
    with serve(tiny_smolvlm, *more) as first:
        ask(first, [user(FIRST, words)], cache_salt="")
    with serve(tiny_smolvlm, *more) as second:
        for picture, encoded in ((FIRST, 0), (SECOND, 1)):
            messages = [user(picture, words)]
            oracle.check_reply(messages, ask(second, messages, cache_salt=""))
            assert encoded_pictures(second) == encoded


def test_a_gpu_decodes_what_a_prefill_node_has_seen(tiny_smolvlm, oracle):
    on_gpu = "--device=cuda", "--kernels=torch", f"--kv-staging-bytes={192 * TOKEN_BYTES}"
    variables = gpu_stand_in.environment()
    with serve(tiny_smolvlm, *flags(1024), *on_gpu, variables=variables) as beside:
        messages = [user(FIRST, "What is it? " * 30)]  # whose text is fetched only in part
        oracle.check_reply(messages, ask(beside, messages))
        refusal = beside.http.post("/v1/chat/completions", json=request_body([user(FIRST, SECOND)]))
        assert refusal.status_code == 400
        assert "--kv-staging-bytes" in refusal.text


@pytest.fixture(scope="module")
def nodes(tiny_smolvlm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with cluster(str(tiny_smolvlm), folder, 2, flags(2048), prefill_nodes=1) as running:
        yield running


def test_a_stream_outlives_a_killed_decode_node(nodes, oracle):
    for node in nodes.decodes:
        node.set_pace(0.05)
    usage = {"include_usage": True}
    body = request_body(QUESTION, max_tokens=150, stream=True, stream_options=usage)
    entries = []
    killed = None
    with nodes.router.http.stream("POST", "/v1/chat/completions", json=body) as reply:
        for line in filter(lambda line: line.startswith("data: {"), reply.iter_lines()):
            chunk = json.loads(line.removeprefix("data: "))
            for choice in chunk["choices"]:
                entries += (choice.get("logprobs") or {}).get("content") or []
            if entries and not killed:
                address = reply.headers["x-kvrelay-decode"]
                [killed] = (node for node in nodes.decodes if node.link.address == address)
                killed.harm("kill")
                for node in nodes.decodes:
                    node.set_pace(0)
    assert len(entries) == 150
    oracle.check(QUESTION, chunk["usage"], entries)
    assert 'kvrelay_resumptions_total{cause="failed"' in nodes.router.http.get("/metrics").text
    assert nodes.entry(nodes.prefills[0])["encoded_pictures"] == 1


def test_a_picture_waits_for_the_only_prefill_node_to_come_back(nodes, oracle):
    [prefill] = nodes.prefills
    prefill.set_pace(0.2)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(ask, nodes.router, QUESTION)
        wait_for(lambda: nodes.entry(prefill)["passes"])
        prefill.harm("kill")
        prefill.mend()
        oracle.check_reply(QUESTION, reply.result())
