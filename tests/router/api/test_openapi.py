"""The OpenAPI description, and Schemathesis's requests from it."""

import asyncio
import json

import httpx
import hypothesis
import pytest
import schemathesis

import kvrelay
from router.api.http.text_routes import BODIES
from tests.router.conftest import HELLO

VALID = {"messages": HELLO, "prompt": "Hi", "input": "Hi", "tokens": [5], "max_tokens": 9}
VALID |= {"query": "Hi", "text_1": "Hi"}
ALIASES = {"/rerank", "/v2/rerank", "/v1/score"}


@pytest.mark.parametrize("path", [path for path in BODIES if path not in ALIASES])
@pytest.mark.parametrize("examples", [6, pytest.param(20, marks=pytest.mark.slow)])
async def test_no_generated_request_gets_a_5xx(rig, embedder, reranker, path, examples):
    encoders = {"embeddings": embedder, "rerank": reranker, "score": reranker}
    rig.model = encoders.get(path.rpartition("/")[2], rig.model)
    await rig.add("prefill" if rig.model.encoder else "decode")
    await rig.start()
    description = (await rig.http.get("/openapi.json")).json()
    operation = schemathesis.openapi.from_dict(description)[path]["POST"]
    positive, negative = (operation.as_strategy(mode) for mode in schemathesis.GenerationMode)
    good = {"prompt": "Hi"} if path == "/tokenize" else VALID
    if rig.model is reranker:
        good = good | {"documents": ["Ho"]}
    statuses = []

    def check(reply):
        statuses.append(reply.status_code)
        assert reply.status_code in (200, 400, 404), reply.text
        assert "internal_error" not in reply.text  # a stream's status comes before its fault

    @hypothesis.settings(max_examples=examples, suppress_health_check=list(hypothesis.HealthCheck))
    @hypothesis.given(positive | negative)
    def send(case):
        if isinstance(case.body, dict):
            case.body.pop("model", None)  # or few would get past the 404
        reply = case.call(base_url=rig.endpoints.url, proxies={"http": ""})
        check(reply)
        # Few whole bodies get past validation, so each field also goes alone into a good one.
        for name, value in case.body.items() if isinstance(case.body, dict) else ():
            check(http.post(path, content=json.dumps(good | {name: value}, default=repr)))

    with httpx.Client(base_url=rig.endpoints.url, trust_env=False, timeout=60) as http:
        await asyncio.to_thread(send)
    assert 200 in statuses and 400 in statuses


async def test_the_description_needs_no_key_and_has_the_bodies(rig):
    await rig.add("decode")
    await rig.start(api_key=("key",))
    assert (await rig.http.get("/version")).json() == {"version": kvrelay.__version__}
    del rig.http.headers["authorization"]
    schemas = (await rig.http.get("/openapi.json")).json()["components"]["schemas"]
    assert {"messages", "tools", "top_k"} <= schemas["ChatBody"]["properties"].keys()
