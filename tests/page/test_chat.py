"""The chat, before a real router whose nodes say what a test wants."""

import asyncio
import json
import os
import re

import pytest
from playwright.async_api import expect

from kvrelay.v1.decode_pb2 import Interruption
from router.model.dialect import Dialect
from tests.page.conftest import answer_to, ask, attach, card_of, will_say
from tests.router.conftest import ANSWER
from tests.support.scripted import hangs, interrupts, until

pytestmark = pytest.mark.slow

MARKUP = '<script>window.ran = 1</script><img src="x" onerror="window.ran = 1">'
RENDERED = {
    "# A *b*\ntext\nmore": "<h3>A <em>b</em></h3><p>text\nmore</p>",
    "**a *b* c** ~~d~~ ***e***": (
        "<p><strong>a <em>b</em> c</strong> <del>d</del> <strong><em>e</em></strong></p>"
    ),
    "**a** and **b *c***": "<p><strong>a</strong> and <strong>b <em>c</em></strong></p>",
    r"snake_case_name, 2 * 3 * 4, \*a\*": "<p>snake_case_name, 2 * 3 * 4, *a*</p>",
    "`<b>*a*` ``a`b``": "<p><code>&lt;b&gt;*a*</code> <code>a`b</code></p>",
    "3. a\n   - b\n\n4. c\n\nd": (
        '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol><p>d</p>'
    ),
    "> a\n> > b\n\n---": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote><hr>",
    "a|b\n-|-:\n1|`x\\|y`": (
        '<div class="table"><table><thead><tr><th>a</th><th class="right">b</th></tr></thead>'
        '<tbody><tr><td>1</td><td class="right"><code>x|y</code></td></tr></tbody></table></div>'
    ),
    "[a](javascript:alert(1))": "<p>[a](javascript:alert(1))</p>",
}
RENDER = """async (text) => {
  const { markdown } = await import("./static/chat/markdown.js");
  const box = document.createElement("div");
  box.append(...markdown(text));
  return box.innerHTML;
}"""


async def test_an_answer_can_be_stopped_and_the_chat_goes_on(page, rig, node):
    node.scripts = [hangs(after=3), hangs()]
    await page.goto(rig.endpoints.url)
    await ask(page, "Count.")
    await expect(page.locator(".answer")).to_have_text("One, two")
    await page.get_by_role("button", name="Stop").click()
    await expect(page.locator(".answer")).to_contain_text(re.compile("One, twoStopped.*TTFT"))
    await until(lambda: node.calls[0].cancelled)

    await ask(page, "A question that is taken back.")
    await expect(page.locator("progress")).to_be_visible()
    await page.keyboard.press("Escape")
    await expect(page.get_by_label("Question")).to_have_value("A question that is taken back.")
    await until(lambda: node.calls[1].cancelled)

    await expect(await answer_to(page, "Again.")).to_contain_text(ANSWER.strip())
    prompt = rig.model.tokenizer.decode(node.calls[2].request.prompt_token_ids)
    assert re.search("Count.*One, two.*Again", prompt, re.DOTALL) and "taken" not in prompt


async def test_text_from_a_model_a_file_or_a_node_stays_text(page, rig):
    node = await rig.add("decode", kernels=MARKUP)
    node.status.decode.failed_links["peer"] = MARKUP
    await rig.start()
    will_say(rig, node, f"{MARKUP}\n\n![a chart](http://127.0.0.1:1/chart.png)\n\n```\n{MARKUP}")
    await page.goto(rig.endpoints.url)
    await attach(page, {"<img src=x onerror=alert(1)>.txt": MARKUP.encode()})
    answer = await answer_to(page, MARKUP)

    for place in (".question p", ".answer .text > p >> nth=0", ".answer pre", ".problem"):
        await expect(page.locator(place)).to_contain_text(MARKUP)
    await expect(card_of(page, node.address).locator(".body")).to_contain_text(MARKUP)
    await expect(page.locator(".question li")).to_contain_text("<img src=x")
    await expect(answer.get_by_role("link")).to_have_text("a chart")
    await expect(page.locator("#transcript, #mesh").locator("script, img")).to_have_count(0)
    assert await page.evaluate("window.ran") is None


async def test_markdown_and_reasoning_are_laid_out(page, rig):
    model = rig.model
    rig.change_model(dialect=Dialect.detect(model.template.source, model.tokenizer, None, "qwen3"))
    node = await rig.add("decode")
    await rig.start()
    will_say(rig, node, "<think>A loop.</think>Use **this**:\n```py\nfor a in b:\n    c()\n```")
    await page.goto(rig.endpoints.url)
    answer = await answer_to(page, "How?")
    await expect(answer.locator(".reasoning .prose")).to_have_text("A loop.")
    await expect(answer.locator(".text strong")).to_have_text("this")
    await answer.locator(".code button").click()
    assert await page.evaluate("navigator.clipboard.readText()") == "for a in b:\n    c()"

    assert {text: await page.evaluate(RENDER, text) for text in RENDERED} == RENDERED
    for endless in (">", "- ", "*a ", "[", "`a``", "_a ", "|-"):  # as a model in a loop writes
        assert await page.evaluate(RENDER, endless * 20_000)


async def test_a_refused_question_comes_back_and_a_broken_answer_says_why(page, rig, node):
    await page.goto(rig.endpoints.url)
    await attach(page, {"long.txt": b"word " * 2000})
    await ask(page, "Sum it up.")
    await expect(page.locator("#problems")).to_contain_text("1000")
    await expect(page.get_by_label("Question")).to_have_value("Sum it up.")
    await page.get_by_label("Remove long.txt").click()
    await expect(await answer_to(page, "Count.")).to_contain_text(ANSWER.strip())

    cause = Interruption.CAUSE_UNSPECIFIED
    node.scripts = [interrupts(cause, after=3), *[interrupts(cause)] * 20]
    broken = await answer_to(page, "Again.")
    await expect(broken.locator(".text")).to_have_text("One, two")
    await expect(broken.locator(".notice")).to_be_visible()


async def test_a_key_is_asked_for_and_curl_repeats_the_request(page, rig):
    node = await rig.add("decode", max_model_len=8000)
    await rig.start(api_key=("sesame",))
    await page.goto(rig.endpoints.url)
    await page.get_by_label("API key").fill("wrong")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("dialog")).to_contain_text("refused that key")
    await expect(page.locator(".node")).to_have_count(0)
    await page.keyboard.press("Escape")
    await page.get_by_role("button", name="Enter it").click()
    await page.get_by_label("API key").fill(" sesame ")
    await page.keyboard.press("Enter")
    await expect(card_of(page, node.address)).to_be_visible()

    await page.reload()
    await expect(card_of(page, node.address)).to_be_visible()
    await attach(page, {"wide.txt": b"a" + b" " * 140_000 + b"b"})  # too long for an argument
    answer = await answer_to(page, "It's $HOME, `id` and \\.\nEOF\n🦩")
    await answer.get_by_role("button", name="Copy as curl").click()
    command = await page.evaluate("navigator.clipboard.readText()")
    assert "sesame" not in command

    variables = os.environ | {"KVRELAY_API_KEY": "sesame", "no_proxy": "*"}
    pipe = asyncio.subprocess.PIPE
    shell = await asyncio.create_subprocess_exec("sh", stdin=pipe, stdout=pipe, env=variables)
    output, _ = await shell.communicate(command.encode())
    assert json.loads(output.splitlines()[0][6:])["choices"][0]["delta"]["content"] == " One"
    by_page, by_curl = (call.request for call in node.calls)
    assert by_page.prompt_token_ids == by_curl.prompt_token_ids
    assert by_page.cache_salt == by_curl.cache_salt
