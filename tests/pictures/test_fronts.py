"""Pictures through each API and its SDK, as far as a scripted node, and what is refused."""

import asyncio
import base64
from contextlib import AsyncExitStack
from pathlib import Path
from urllib.parse import quote

import anthropic
import psutil
import pytest
from PIL import Image

import kvrelay
from kvrelay.v1.inference_pb2 import ChatMessage
from router.media import pictures
from router.model.served_model import Model
from router.settings import RouterSettings
from tests.pictures.harness import load_router_model
from tests.pictures.test_router import ENCODING, RELAYING
from tests.router.conftest import HELLO, Rig, refusal
from tests.router.test_catalogue import Stage
from tests.support import serve
from tests.support.file_host import FileHost
from tests.support.media import data_url, plain_picture, png_that_claims, saved

RED = plain_picture("red", (48, 32))
BLUE = plain_picture("blue", (20, 90), "JPEG")
CALL = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def image_url(file):
    url = file if isinstance(file, str) else data_url(file)
    return {"type": "image_url", "image_url": {"url": url, "detail": "high"}}


def input_image(file):
    return {"type": "input_image", "image_url": data_url(file), "detail": "auto"}


def image(file):
    data = base64.b64encode(file).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


class PictureRig(Rig):
    async def start(self, **options):
        await self.add("prefill", **ENCODING)
        self.node = await self.add("decode", **RELAYING)
        await super().start(**options)
        claude = anthropic.AsyncAnthropic(
            base_url=self.endpoints.url, api_key="none", max_retries=0
        )
        self.claude = await self._stack.enter_async_context(claude)
        client = kvrelay.AsyncClient(self.endpoints.grpc_address)
        self.client = await self._stack.enter_async_context(client)

    def received(self):
        """The tokens and the files that the node was last given."""
        request = self.node.calls[-1].request
        return list(request.prompt_token_ids), [each.data for each in request.pictures]

    async def show(self, *files):
        return await self.chat([user(*map(image_url, files), text("What?"))])


@pytest.fixture(scope="module")
def model(tiny_smolvlm):
    return load_router_model(tiny_smolvlm)


@pytest.fixture
async def rig(model):
    async with AsyncExitStack() as stack:
        yield PictureRig(model, stack)


async def test_every_front_gives_the_same_prompt_and_counts_it(rig, tmp_path):
    await rig.start()
    chat = [user(text("Is"), image_url(RED), text("like"), text("this?"), image_url(BLUE))]
    await rig.sdk.chat.completions.create(model="", messages=chat)
    tokens, files = expected = rig.received()
    assert files == [RED, BLUE]
    words = rig.model.tokenizer.decode(tokens).split("<fake_token_around_image>")
    assert words[0].endswith("Is") and "like\nthis?" in words

    texts = [text(each, "input_text") for each in ("Is", "like", "this?")]
    items = [user(texts[0], input_image(RED), *texts[1:], input_image(BLUE))]
    turns = [user(text("Is"), image(RED), text("like"), text("this?"), image(BLUE))]
    (tmp_path / "red.png").write_bytes(RED)
    parts = [{"image": RED}, {"text": "like\nthis?"}, {"image_url": data_url(BLUE)}]
    for ask in (
        lambda: rig.sdk.responses.create(model="", input=items),
        lambda: rig.claude.messages.create(model="", max_tokens=9, messages=turns),
        lambda: rig.client.chat(chat),
        lambda: rig.client.chat([user("Is", tmp_path / "red.png", "like", "this?", BLUE)]),
        lambda: rig.client.chat([ChatMessage(role="user", content="Is", parts=parts)]),
    ):
        rig.node.calls.clear()
        await ask()
        assert rig.received() == expected
    assert (await rig.post("/tokenize", messages=chat)).json()["tokens"] == tokens
    assert list(await rig.client.tokenize(chat)) == tokens
    counted = await rig.claude.messages.count_tokens(model="", messages=turns)
    assert counted.input_tokens == len(tokens)


async def test_a_tools_result_may_have_pictures(rig):
    await rig.start()
    result = {"role": "tool", "tool_call_id": "c", "content": [text("Here"), image_url(RED)]}
    chat = [*HELLO, {"role": "assistant", "tool_calls": [CALL]}, result]
    await rig.sdk.chat.completions.create(model="", messages=chat)
    expected = rig.received()
    assert expected[1] == [RED]

    call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}
    output = [text("Here", "input_text"), input_image(RED)]
    items = [*HELLO, call, {"type": "function_call_output", "call_id": "c", "output": output}]
    use = {"type": "tool_use", "id": "c", "name": "look", "input": {}}
    block = {"type": "tool_result", "tool_use_id": "c", "content": [text("Here"), image(RED)]}
    turns = [*HELLO, {"role": "assistant", "content": [use]}, user(block)]
    for ask in (
        lambda: rig.sdk.responses.create(model="", input=items),
        lambda: rig.claude.messages.create(model="", max_tokens=9, messages=turns),
        lambda: rig.client.chat(chat),
    ):
        rig.node.calls.clear()
        await ask()
        assert rig.received() == expected


async def test_pictures_in_odd_places_reach_the_model(rig):
    await rig.start()
    document = {"type": "document", "source": {"type": "content", "content": [image(RED)]}}
    failure = {"type": "tool_result", "tool_use_id": "c", "is_error": True, "content": [image(RED)]}
    screenshot = {"type": "computer_screenshot", "image_url": data_url(RED)}
    output = {"type": "computer_call_output", "call_id": "c", "output": screenshot}
    system = {"role": "developer", "content": [input_image(RED)]}
    for path, body in [
        ("/v1/chat/completions", {"messages": [user(image_url(RED)), *HELLO]}),
        ("/v1/messages", {"messages": [user(document)]}),
        ("/v1/messages", {"messages": [user(failure)]}),
        ("/v1/responses", {"input": [*HELLO, output]}),
        ("/v1/responses", {"instructions": "Be brief.", "input": [system, *HELLO]}),
    ]:
        assert (await rig.post(path, **body)).status_code == 200
        assert rig.received()[1] == [RED]


async def test_base64_is_read_as_clients_write_it(rig):
    await rig.start()
    for data in (
        base64.encodebytes(BLUE).decode(),
        base64.urlsafe_b64encode(BLUE).decode().rstrip("="),
        quote(base64.b64encode(BLUE).decode(), safe=""),
    ):
        assert (await rig.show(f"DATA:application/octet-stream;base64,{data}")).status_code == 200
        assert rig.received()[1] == [BLUE]


async def test_a_bad_picture_is_named_and_reaches_no_node(rig, monkeypatch):
    monkeypatch.setattr(pictures, "MAX_TOTAL_PIXELS", 10**8)
    await rig.start(max_picture_bytes=100_000)
    large = png_that_claims(8000, 8000)
    for files, status, words in [
        ([RED, BLUE[:-50]], 400, "messages.0.content: Picture 2 of the request is damaged"),
        ([b"%PDF-1.7"], 400, "The picture is not JPEG"),
        (["data:image/png;base64,é"], 400, "not valid base64"),
        (["data:image/png,abc"], 400, "such as data:image/png;base64,"),
        (["photo.png"], 400, "should be a data: URL"),
        ([RED] * 201, 400, "201 pictures, and the limit is 200"),
        ([BLUE[:-50], png_that_claims(9000, 9000)], 413, "Picture 2 of the request is 9000 x 9000"),
        ([large, large], 413, "more in all than the limit of 100,000,000 pixels"),
        ([RED + bytes(60_000)] * 2, 413, "--max-picture-bytes"),
    ]:
        assert words in refusal(await rig.show(*files), status)
    with pytest.raises(anthropic.BadRequestError, match="damaged"):
        await rig.claude.messages.count_tokens(model="", messages=[user(image(BLUE[:-50]))])
    with pytest.raises(kvrelay.KvrelayError, match=r"messages\.0\.parts: The picture is not"):
        await rig.client.chat([user(b"")])
    assert not rig.node.calls
    assert (await rig.show(RED)).status_code == 200


async def test_a_client_cannot_set_checked_parts(rig):
    await rig.start()
    forged = {"parts": [{"data": "x", "width": 1, "height": 1}], "unread_parts": ["x"]}
    assert (await rig.chat([HELLO[0] | forged])).status_code == 200
    forged_prompt = rig.received()
    await rig.chat()
    assert rig.received() == forged_prompt


async def test_pictures_add_to_the_largest_body(rig):
    await rig.start(max_body_bytes=1000, max_picture_bytes=90_000)
    file = RED + bytes(89_000)
    assert (await rig.show(file)).status_code == 200
    await rig.client.chat([user(file)])
    assert "121000 bytes" in refusal(await rig.show(file, file), 413)


async def test_a_url_is_fetched_only_from_an_allowed_host(rig, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    async with FileHost() as host, FileHost() as other:
        host.replies["/blue"] = other.replies["/blue"] = BLUE
        await rig.start(allowed_media_domains=(host.address,), api_key=("secret",))
        assert (await rig.show(host.url("/blue"), RED, host.url("/blue"))).status_code == 200
        assert rig.received()[1] == [BLUE, RED, BLUE]
        [request] = host.requests
        assert "secret" not in request
        block = {"type": "image", "source": {"type": "url", "url": host.url("/blue")}}
        assert (await rig.post("/v1/messages", messages=[user(block)])).status_code == 200
        assert rig.received()[1] == [BLUE]
        assert "--allowed-media-domains" in refusal(await rig.show(other.url("/blue")))
        assert not other.requests


async def test_by_default_no_url_is_fetched(rig):
    await rig.start()
    async with FileHost() as host:
        assert "--allowed-media-domains" in refusal(await rig.show(host.url("/a")))
        assert not host.requests


@pytest.mark.parametrize(
    ("with_other", "advice"), [(True, "Use 'seeing'."), (False, "No model here takes any.")]
)
async def test_a_text_model_says_which_model_takes_a_picture(model, with_other, advice):
    async with AsyncExitStack() as stack:
        stage = Stage(model, stack)
        models = [stage.model("plain", pictures=None), stage.model("seeing")][: 1 + with_other]
        node = await stage.node(models[0], "Hi")
        await stage.start({k: v for each in models for k, v in stage.listed(each).items()})
        for path, body in [
            ("/v1/chat/completions", {"messages": [user(image_url(RED))]}),
            ("/v1/responses", {"input": [user(input_image(RED))]}),
            ("/v1/messages/count_tokens", {"messages": [user(image(RED))]}),
        ]:
            reply = await stage.http.post(path, json=body | {"model": "plain"})
            assert reply.status_code == 400
            assert reply.json()["error"]["message"].endswith(f"by the model 'plain'. {advice}")
        earlier = {"model": "plain", "messages": [user(image_url(b"broken")), *HELLO]}
        assert (await stage.http.post("/v1/chat/completions", json=earlier)).status_code == 200
        assert "Left out" in model.tokenizer.decode(list(node.calls[0].request.prompt_token_ids))


@pytest.mark.slow
async def test_a_real_router_decodes_in_helpers_and_outlives_costly_files(tiny_smolvlm):
    model = Model.load(RouterSettings(model=str(tiny_smolvlm), load_format="dummy"))
    async with AsyncExitStack() as stack:
        rig = Rig(model, stack)
        nodes = [await rig.add("prefill", **ENCODING), await rig.add("decode", **RELAYING)]
        await asyncio.to_thread(check_real_router, tiny_smolvlm, *([n.address] for n in nodes))


def check_real_router(folder, prefills, decodes):
    def show(file):
        body = {"messages": [user(image_url(file), text("What?"))]}
        return mesh.http.post("/v1/chat/completions", json=body)

    def peak_bytes():
        status = Path(f"/proc/{router.pid}/status").read_text()
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])

    largest = saved(Image.new("1", (8900, 8900)))  # 10 kB, which become 80 MB
    before = set(psutil.Process().children())
    with serve.router(folder, prefills, decodes, "--load-format=dummy") as mesh:
        (router,) = set(psutil.Process().children()) - before
        assert show(RED).status_code == 200
        usual = peak_bytes()
        assert show(largest).status_code == 200
        assert "damaged" in refusal(show(largest[:-100]))
        assert "pixels" in refusal(show(png_that_claims(60_000, 60_000)), 413)
        assert show(RED).status_code == 200
        assert peak_bytes() - usual < 20 << 20
