"""A real browser. Every test also fails on a script's error, a breach of policy or another host."""

from urllib.parse import urlsplit

import pytest
from playwright.async_api import expect

from tests.router.conftest import EOS, model_folder, node, rig, served_model  # noqa: F401
from tests.support.browser import chromium

expect.set_options(timeout=30_000)


@pytest.fixture
async def page():
    faults = []
    urls = []

    def note_message(message):
        # The browser also reports each 4xx and 5xx, which some tests ask for.
        if message.type == "error" and "Failed to load resource" not in message.text:
            faults.append(message.text)

    async with chromium() as browser:
        context = await browser.new_context(
            viewport={"width": 1400, "height": 900},
            permissions=["clipboard-read", "clipboard-write"],
        )
        context.on("request", lambda request: urls.append(urlsplit(request.url)))
        page = await context.new_page()
        page.on("console", note_message)
        page.on("pageerror", lambda error: faults.append(error.stack))
        yield page
    assert faults == []
    assert {url.netloc for url in urls if url.scheme != "data"} == {urls[0].netloc}


async def attach(page, files):
    """Chooses files, given as bytes by their names."""
    async with page.expect_file_chooser() as chooser:
        await page.get_by_role("button", name="Attach").click()
    chosen = [{"name": name, "mimeType": "", "buffer": data} for name, data in files.items()]
    await (await chooser.value).set_files(chosen)


async def ask(page, question):
    await page.get_by_label("Question").fill(question)
    await page.keyboard.press("Enter")


async def answer_to(page, question):
    """Asks, and returns the answer's element once it has ended."""
    answer = page.locator(".answer").nth(await page.locator(".answer").count())
    await ask(page, question)
    await expect(answer.locator("footer")).to_be_visible()
    return answer


def card_of(page, address):
    return page.locator(".node").filter(has=page.get_by_title(address, exact=True))


def will_say(rig, node, text):  # noqa: F811
    node.answer = [*rig.model.encode(text), EOS]
