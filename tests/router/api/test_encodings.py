"""Embeddings and scores over HTTP and gRPC, from scripted prefill nodes."""

import asyncio
import math

import grpc
import numpy as np
import pytest

import kvrelay
from tests.router.conftest import refusal
from tests.support.scripted import hangs, scripted_row, until

TEXTS = ["a b c", "hello", "a much longer text than those"]


@pytest.fixture
async def embeds(rig, embedder):
    rig.model = embedder
    node = await rig.add("prefill", max_model_len=256)
    await rig.start()
    return node


@pytest.fixture
async def scores(rig, reranker):
    rig.model = reranker
    node = await rig.add("prefill", max_model_len=512)
    await rig.start()
    return node


def unit_vectors(rig, texts, dimensions=None):
    rows = np.array([scripted_row(rig.model.encode(text)) for text in texts])[:, :dimensions]
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def score_of(tokens):
    """The scripted logit is the pair's length, less 8."""
    return pytest.approx(1 / (1 + math.exp(8 - tokens)))


async def test_openais_client_gets_unit_vectors_without_a_decode_node(rig, embeds):
    assert (await rig.http.get("/health")).status_code == 200
    for options in ({}, {"encoding_format": "float"}, {"dimensions": 2}):  # base64 by default
        reply = await rig.sdk.embeddings.create(model="embedder", input=TEXTS, **options)
        expected = unit_vectors(rig, TEXTS, options.get("dimensions"))
        np.testing.assert_allclose([each.embedding for each in reply.data], expected, rtol=1e-6)
        assert [each.index for each in reply.data] == [0, 1, 2]
        assert (reply.model, reply.usage.prompt_tokens) == ("embedder", 16)

    reply = await rig.post("/v1/embeddings", input="hello", normalize=False)
    assert reply.json()["data"][0]["embedding"] == scripted_row(rig.model.encode("hello"))
    assert reply.headers["x-kvrelay-prefill"] == embeds.address


async def test_bad_input_is_refused_before_a_node_hears_of_it(rig, embeds):
    for fields, cause in [
        ({"input": None}, "input: Field required"),
        ({"input": []}, "at least 1 item"),
        ({"input": ["a"] * 2049}, "at most 2048"),
        ({"input": [[]]}, "empty"),
        ({"input": ["a", None]}, "input.1: Input should be a valid string"),
        ({"input": [[101, -1, 102]]}, "input.0.1: Input should be greater"),
        ({"input": {"text": "a"}}, "valid string"),
        ({"output_dimension": 2}, "not supported"),
        ({"input": "word " * 300_000}, "maximum context length is 256"),
        ({"dimensions": 385}, "only 384"),
        ({"encoding_format": "int8"}, "encoding_format"),
        ({"embed_dtype": "float16"}, "not supported"),
    ]:
        assert cause in refusal(await rig.post("/v1/embeddings", **{"input": "a"} | fields))
    assert "embedder" in refusal(await rig.post("/v1/embeddings", input="a", model="x"), 404)
    assert not embeds.calls
    assert (await rig.scrape()).by("status", "kvrelay_requests_total") == {"400": 12, "404": 1}


async def test_a_request_is_counted_once_with_its_tokens(rig, embeds, caplog):
    caplog.set_level("INFO")
    await rig.post("/v1/embeddings", input=["a " * 98] * 50)
    scrape = await rig.scrape()
    assert len(embeds.calls) == 3
    assert scrape.sum("vllm:prompt_tokens_total", model_name="embedder") == 5000
    assert scrape.sum("vllm:request_success_total", finished_reason="stop") == 1
    assert scrape.sum("vllm:e2e_request_latency_seconds_count") == 1
    assert scrape.sum("vllm:num_requests_running") == scrape.sum("vllm:num_requests_waiting") == 0
    assert f"5000 tokens in 50 inputs, prefill {embeds.address}" in caplog.text


async def test_keys_guard_the_routes_and_name_the_tenant(rig, embedder):
    rig.model = embedder
    node = await rig.add("prefill")
    await rig.start(api_key=("one", "two"))
    for key, status in (("one", 200), ("two", 200), ("wrong", 401)):
        rig.http.headers["authorization"] = f"Bearer {key}"
        assert (await rig.post("/v1/embeddings", input="a", priority=3)).status_code == status
    assert len({call.request.tenant for call in node.calls}) == 2
    assert {call.request.priority for call in node.calls} == {3}


async def test_output_that_is_not_finite_is_an_error(rig, embeds, monkeypatch):
    monkeypatch.setattr("tests.support.scripted.scripted_row", lambda _: [math.nan] * 4)
    assert "not finite" in refusal(await rig.post("/v1/embeddings", input="a"), 500)


async def test_documents_come_back_best_first(rig, scores):
    documents = ["a", {"text": "a b c"}, "b", "a b"]
    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        reply = (await rig.post(path, query="q", documents=documents)).json()
        ranked = [(1, 7), (3, 6), (0, 5), (2, 5)]
        assert reply["results"] == [{"index": i, "relevance_score": score_of(n)} for i, n in ranked]
        assert reply["usage"]["total_tokens"] == 23
    assert list(scores.calls[0].request.token_type_ids[:5]) == [0, 0, 0, 1, 1]

    fields = {"query": "q", "documents": documents, "top_n": 1, "return_documents": True}
    (best,) = (await rig.post("/rerank", **fields)).json()["results"]
    assert best["document"] == {"text": "a b c"}
    assert (
        len((await rig.post("/rerank", query="q", documents=documents, top_k=2)).json()["results"])
        == 2
    )
    for change, cause in [
        ({"documents": []}, "documents"),
        ({"documents": [{"title": "a"}]}, "documents.0: Input should be a string, or an object"),
        ({"raw_scores": True}, "not supported"),
        ({"documents": ["a", "a " * 600]}, "Document 1, with the query, has at least 604"),
        ({"instruction": "Be fair"}, "no instruction"),
        ({"rank_fields": ["title"]}, "not supported"),
    ]:
        assert cause in refusal(await rig.post("/rerank", **fields | change))


async def test_a_repeated_query_counts_against_the_routers_bytes(rig, reranker):
    rig.model = reranker
    node = await rig.add("prefill", max_model_len=512)
    await rig.start(
        max_body_bytes=1000
    )  # so 32,000 bytes in all, and 8,000 for one request's tokens
    node.scripts = [hangs()] * 3
    body = {"query": "q " * 200, "documents": ["a"] * 9}  # 500 bytes, and 9,000 once tokenised
    held = [asyncio.create_task(rig.post("/rerank", **body)) for _ in range(3)]
    await until(lambda: len(node.calls) == 3)
    assert "large requests" in refusal(await rig.post("/rerank", **body), 429)
    for each in held:
        each.cancel()
    await until(lambda: all(call.cancelled for call in node.calls))
    assert (await rig.post("/rerank", **body)).status_code == 200


async def test_score_takes_one_query_or_one_for_each_document(rig, scores):
    async def values(**fields):
        return [each["score"] for each in (await rig.post("/score", **fields)).json()["data"]]

    assert await values(text_1="q", text_2=["a", "a b"]) == [score_of(5), score_of(6)]
    assert await values(queries=["q", "q r s"], documents=["a", "b"]) == [score_of(5), score_of(7)]
    assert await values(text_1="q", text_2="a", use_activation=False) == [-3]
    assert "as many" in refusal(await rig.post("/v1/score", text_1=["a", "b"], text_2="c"))


async def test_the_clients_embed_over_grpc(rig, embeds):
    inputs = [TEXTS[0], rig.model.encode(TEXTS[1])]
    async with kvrelay.AsyncClient(rig.endpoints.grpc_address) as client:
        reply = await client.embed(inputs, dimensions=3)
        bare = await client.embed([[7, 9]], add_special_tokens=False, normalize=False)
        assert bare.embeddings[0].values == scripted_row([7, 9])
        with pytest.raises(TypeError, match="list of their own"):
            await client.embed([7, 9])
        with pytest.raises(kvrelay.KvrelayError, match="maximum context") as refused:
            await client.embed("a " * 300)
    assert refused.value.code == grpc.StatusCode.INVALID_ARGUMENT
    vectors = [each.values for each in reply.embeddings]
    np.testing.assert_allclose(vectors, unit_vectors(rig, TEXTS[:2], 3), rtol=1e-6)
    with kvrelay.Client(rig.endpoints.grpc_address) as client:
        reply = await asyncio.to_thread(client.embed, "a " * 300, truncate_prompt_tokens=-1)
    assert reply.usage.prompt_tokens == 256


async def test_the_clients_rerank_over_grpc(rig, scores):
    arguments = "q", ["a", "a b c", "a b"]
    async with kvrelay.AsyncClient(rig.endpoints.grpc_address) as client:
        reply = await client.rerank(*arguments, top_n=2, return_documents=True)
        logits = await client.rerank(*arguments, max_tokens_per_doc=2, use_activation=False)
    assert [each.relevance_score for each in logits.results] == [-2, -2, -3]
    results = [(each.index, each.relevance_score, each.document) for each in reply.results]
    assert results == [(1, score_of(7), "a b c"), (2, score_of(6), "a b")]
    with kvrelay.Client(rig.endpoints.grpc_address) as client:
        reply = await asyncio.to_thread(client.rerank, *arguments)
    assert [each.index for each in reply.results] == [1, 2, 0]
    assert not any(each.document for each in reply.results)
