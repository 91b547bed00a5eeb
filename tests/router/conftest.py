import asyncio
import dataclasses
import json
from contextlib import AsyncExitStack

import httpx
import openai
import pytest

from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from router.lineup import Listing
from router.model.served_model import Model
from router.server import serving
from router.settings import RouterSettings
from tests.support.metrics import Scrape
from tests.support.scripted import ScriptedNode, until

ANSWER = " One, two, 🦩 three."
EOS = 2
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
HELLO = [{"role": "user", "content": "Hello"}]
HEAD = b"POST /v1/completions HTTP/1.1\r\nhost: x\r\n"


@pytest.fixture(scope="session")
def model_folder():
    return Checkpoint.find("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False).folder


@pytest.fixture(scope="session")
def served_model(model_folder):
    return Model.load(RouterSettings(model=str(model_folder), served_model_name=("smol",)))


@pytest.fixture(scope="session")
def embedder():
    return Model.load(RouterSettings(model=EMBEDDER, served_model_name=("embedder",)))


@pytest.fixture(scope="session")
def reranker():
    return Model.load(RouterSettings(model=RERANKER, served_model_name=("reranker",)))


@pytest.fixture
async def rig(served_model):
    async with AsyncExitStack() as stack:
        yield Rig(served_model, stack)


@pytest.fixture
async def node(rig):
    """The one decode node of a started router."""
    node = await rig.add("decode")
    await rig.start()
    return node


@pytest.fixture
async def send_raw(rig):
    async def send(data):
        reader, writer = await asyncio.open_connection("127.0.0.1", rig.http.base_url.port)
        writers.append(writer)
        writer.write(data)
        return reader

    writers = []
    yield send
    for writer in writers:
        writer.close()


class Rig:
    """Scripted nodes, a real router in front of them, and its clients."""

    def __init__(self, model, stack):
        self.model = model
        self.answer = [*model.encode(ANSWER), EOS]
        self.nodes = []
        self._stack = stack

    def change_model(self, **parts):
        self.model = dataclasses.replace(self.model, **parts)

    def follows(self, grammar, text):
        """Whether the grammar allows the text as a whole answer."""
        matcher = self.model.grammars.compile(grammar)
        return matcher.consume_tokens(self.model.encode(text)) and matcher.is_accepting()

    async def add(self, role, **status):
        node = ScriptedNode(role, self.model.fingerprint, self.answer, **status)
        await node.start()
        self._stack.push_async_callback(node.stop)
        self.nodes.append(node)
        return node

    async def start(self, *, wait=True, **options):
        addresses = {
            role: tuple(node.address for node in self.nodes if node.role == role)
            for role in ("prefill", "decode")
        }
        usual = {"port": 0, "grpc_port": 0, "resume_timeout": 0}
        settings = RouterSettings(model="", **usual | addresses | options)
        models = {Listing.of(settings): self.model}
        self.endpoints = await self._stack.enter_async_context(serving(settings, models))
        # Plain HTTP, so loading the certificate store would only cost time.
        plain = {"trust_env": False, "verify": False}
        client = httpx.AsyncClient(base_url=self.endpoints.url, timeout=120, **plain)
        if settings.api_key:
            client.headers["authorization"] = f"Bearer {settings.api_key[0]}"
        self.http = await self._stack.enter_async_context(client)
        self.sdk = openai.AsyncOpenAI(
            base_url=f"{self.endpoints.url}/v1", api_key="none", max_retries=0, http_client=client
        )
        for node in self.nodes if wait else ():
            await self.sees(node, state="ready")

    async def mesh_entry(self, node):
        entries = (await self.http.get("/mesh")).json()["nodes"]
        return next(entry for entry in entries if entry["address"] == node.address)

    async def scrape(self):
        return Scrape((await self.http.get("/metrics")).text)

    async def sees(self, node, **fields):
        async def shown():
            return fields.items() <= (await self.mesh_entry(node)).items()

        await until(shown)

    async def post(self, path, **body):
        # json.dumps writes NaN and lone surrogates, as some clients do and httpx will not.
        return await self.http.post(path, content=json.dumps(body))

    async def complete(self, prompt="Count for me:", **fields):
        return await self.post("/v1/completions", prompt=prompt, **fields)

    async def chat(self, messages=HELLO, **fields):
        return await self.post("/v1/chat/completions", messages=messages, **fields)


def events(reply):
    """A streamed reply's JSON events, and "[DONE]" if it is there."""
    data = [block[6:] for block in reply.text.split("\n\n") if block.startswith("data: ")]
    return [item if item == "[DONE]" else json.loads(item) for item in data]


def text_of(reply):
    """The text of a successful completion, streamed or not."""
    assert reply.status_code == 200, reply.text
    if reply.headers["content-type"] == "application/json":
        return reply.json()["choices"][0]["text"]
    *chunks, end = events(reply)
    assert end == "[DONE]"
    return "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])


def refusal(reply, status=400):
    assert reply.status_code == status, reply.text
    error = reply.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error["message"]
