"""What a router says of its requests: in /metrics, in /mesh and in its log."""

import json
import logging

from tests.router.conftest import text_of
from tests.support.scripted import hangs, interrupts, until

TOKENS = list(range(100, 140))


async def test_a_request_is_counted_once_under_vllms_names(rig, node):
    node.cached_tokens = 32
    text_of(await rig.complete(TOKENS, max_tokens=3))
    text_of(await rig.complete(TOKENS, max_tokens=100, stream=True))
    metrics, output = await rig.scrape(), 3 + len(rig.answer)
    expected = {
        "prompt_tokens_total": 80,
        "generation_tokens_total": output,
        "prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": 64,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": output - 2,
        "e2e_request_latency_seconds_count": 2,
        "num_requests_running": 0,
        "num_requests_waiting": 0,
    }
    assert {name: metrics.sum(f"vllm:{name}", model_name="smol") for name in expected} == expected
    assert metrics.by("finished_reason", "vllm:request_success_total") == {"stop": 1, "length": 1}
    assert metrics.by("route", "kvrelay_routes_total") == {"local": 2}
    parts = [f"vllm:request_{part}_time_seconds_sum" for part in ("queue", "prefill", "decode")]
    whole = metrics.sum("vllm:e2e_request_latency_seconds_sum")
    assert abs(sum(map(metrics.sum, parts)) - whole) < 1e-9
    recent = (await rig.mesh_entry(node))["recent"]
    assert (recent["prompt_tokens"], recent["cached_tokens"]) == (40, 32)


async def test_an_open_stream_is_running_until_its_client_leaves(rig, node):
    node.scripts = [hangs(after=1)]
    body = json.dumps({"prompt": TOKENS, "stream": True})
    async with rig.http.stream("POST", "/v1/completions", content=body):
        assert (await rig.scrape()).sum("vllm:num_requests_running") == 1

    async def ended():
        return (await rig.scrape()).by("status", "kvrelay_requests_total")

    assert await until(ended) == {"499": 1}
    metrics = await rig.scrape()
    assert metrics.sum("vllm:num_requests_running") == metrics.sum("vllm:num_requests_waiting") == 0
    assert metrics.by("finished_reason", "vllm:request_success_total") == {"abort": 1}


async def test_a_resumed_request_counts_its_tokens_once(rig, node):
    node.scripts = [interrupts("CAUSE_PREEMPTED", after=2)]
    text_of(await rig.complete(TOKENS, max_tokens=5))
    metrics = await rig.scrape()
    assert metrics.by("cause", "kvrelay_resumptions_total") == {"preempted": 1}
    assert metrics.sum("vllm:num_preemptions_total") == 1
    assert metrics.sum("vllm:prompt_tokens_total") == 40
    assert metrics.sum("vllm:generation_tokens_total") == 5


async def test_refusals_are_counted_and_logged_without_the_clients_text(rig, node, caplog):
    with caplog.at_level(logging.INFO, "router"):
        replies = [await rig.complete(model="secret"), await rig.complete(top_p="secret")]
    assert (await rig.scrape()).by("status", "kvrelay_requests_total") == {"400": 1, "404": 1}
    assert all(reply.headers["x-request-id"] in caplog.text for reply in replies)
    assert "secret" not in caplog.text


async def test_nodes_are_repeated_only_on_request_and_no_key_is_needed(rig):
    node = await rig.add("decode", kv_tokens_held=25, kv_tokens_total=100)
    await rig.start()
    assert "kvrelay_kv_tokens_held" not in (await rig.scrape()).names
    await rig.start(node_metrics=True, api_key=("key",))
    del rig.http.headers["authorization"]
    metrics = await rig.scrape()
    assert metrics.sum("kvrelay_kv_tokens_held", role="decode", address=node.address) == 25
    assert metrics.sum("vllm:kv_cache_usage_perc") == 0.25
    assert metrics.by("state", "kvrelay_nodes") == {"ready": 1}
