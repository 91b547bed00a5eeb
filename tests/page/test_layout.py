"""Many nodes, a phone, the keyboard, a path prefix, and /docs."""

import asyncio
import re
from contextlib import asynccontextmanager, suppress

import pytest
from playwright.async_api import expect

from tests.page.conftest import answer_to, card_of
from tests.router.conftest import ANSWER

pytestmark = pytest.mark.slow

# The elements that are wider than their box, or whose text is cut.
OVERFLOWING = """() => [...document.querySelectorAll("html, .top, #mesh, #chat, .node .address")]
  .filter((each) => each.scrollWidth > each.clientWidth).map((each) => each.outerHTML.slice(0, 99))
"""


@asynccontextmanager
async def behind_prefix(port):
    """Yields the URL of a proxy that serves the port under /llm/, and answers nothing else."""

    async def relay(reader, writer, change=bytes):
        with suppress(ConnectionError):
            while data := await reader.read(1 << 20):
                writer.write(change(data))
        writer.close()

    def strip(data):
        return re.sub(rb"^(GET|POST) (/llm)?", lambda m: m[1] + (b" " if m[2] else b" /no"), data)

    async def connect(reader, writer):
        from_router, to_router = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(relay(reader, to_router, strip), relay(from_router, writer))

    server = await asyncio.start_server(connect, "127.0.0.1")
    yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/llm/"
    server.close()


async def test_64_nodes_fit_and_a_refused_one_says_why(page, rig):
    nodes = [await rig.add(role) for role in ["prefill"] * 32 + ["decode"] * 32]
    nodes[0].status.identity.fingerprint.tokenizer = "another"
    await rig.start(wait=False)
    await page.goto(rig.endpoints.url)
    await expect(page.locator(".node.ready")).to_have_count(63)
    await expect(card_of(page, nodes[0].address)).to_contain_text(re.compile("refused.*tokenizer"))
    assert (await page.locator(".stage").bounding_box())["height"] < 1000
    assert await page.evaluate(OVERFLOWING) == []

    card = card_of(page, nodes[40].address)
    await card.locator("summary").press("Enter")
    nodes[40].status.running = 7
    await expect(card.get_by_text("7 running")).to_be_visible()
    await expect(card.locator("summary")).to_be_focused()

    await page.set_viewport_size({"width": 360, "height": 700})
    assert await page.evaluate(OVERFLOWING) == []
    await page.get_by_role("button", name="Chat", exact=True).press("Enter")
    await expect(await answer_to(page, "Count.")).to_contain_text(ANSWER.strip())
    assert await page.evaluate(OVERFLOWING) == []


async def test_the_page_and_the_docs_work_behind_a_prefix(page, rig, node):
    async with behind_prefix(rig.http.base_url.port) as url:
        await page.goto(url)
        await expect(card_of(page, node.address)).to_be_visible()
        answer = await answer_to(page, "Count.")
        await answer.get_by_role("button", name="Copy as curl").click()
        assert f"{url}v1/chat/completions" in await page.evaluate("navigator.clipboard.readText()")

        await page.get_by_role("link", name="API").click()
        paths = (await rig.http.get("/openapi.json")).json()["paths"]
        await expect(page.locator(".operation > summary code")).to_have_text(list(paths))
        for path in ("/v1/responses", "/v1/messages", "/tokenize", "/mesh", "/v1/chat/completions"):
            operation = page.locator(".operation").filter(has=page.get_by_text(path, exact=True))
            await operation.locator("summary").first.click()
            await operation.get_by_role("button", name="Send").click()
            await expect(operation.locator(".result .badge")).to_have_text("200")
        await expect(operation.locator(".result")).to_contain_text(ANSWER)
        await operation.locator("summary", has_text="Message").click()
        await expect(operation.get_by_text("tool_call_id")).to_be_visible()


async def test_a_lost_router_is_shown_until_it_is_back(page, rig, node):
    await page.goto(rig.endpoints.url)
    await expect(card_of(page, node.address)).to_be_visible()
    await page.context.set_offline(True)
    await expect(page.locator("#connection")).to_contain_text("cannot be reached")
    await page.context.set_offline(False)
    await expect(page.locator("#connection")).to_be_hidden()
