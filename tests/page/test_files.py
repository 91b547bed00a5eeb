"""Attachments: as the command line would send them, or refused for a named cause."""

import asyncio
import base64
import io

import pytest
from PIL import Image
from playwright.async_api import expect

from tests.page.conftest import answer_to, ask, attach
from tests.support.serve import KVRELAY

pytestmark = pytest.mark.slow

DOCUMENTS = {
    "plain.md": "  # Notes 🦩\r\n\r\nOne\rtwo\n\n".encode(),
    "marked.txt": "Grüße".encode("utf-8-sig"),
    "wide.txt": "Wide\r\ntext".encode("utf-16"),
    "old.txt": "Café – 5 €".encode("cp1252"),  # noqa: RUF001
}


async def run_kvrelay(*words, typed=b""):
    process = await asyncio.create_subprocess_exec(*KVRELAY, *words, stdin=asyncio.subprocess.PIPE)
    await process.communicate(typed)
    assert process.returncode == 0


async def test_documents_give_the_prompt_of_chat_and_of_warm(page, rig, node, tmp_path):
    for name, data in DOCUMENTS.items():
        (tmp_path / name).write_bytes(data)
    url = rig.endpoints.url
    await page.goto(url)
    await page.get_by_role("button", name="Options").click()
    await page.get_by_label("System prompt").fill("Be brief.")
    await attach(page, DOCUMENTS)
    await answer_to(page, "What is in them?")

    lines = [f"/file {tmp_path / name}" for name in DOCUMENTS] + ["What is in them?"]
    await run_kvrelay("chat", url, "--system=Be brief.", typed="\n".join(lines).encode())
    await run_kvrelay("warm", url, "--system=Be brief.", f"--file={tmp_path / 'plain.md'}")
    by_page, by_chat, by_warm = (
        rig.model.tokenizer.decode(call.request.prompt_token_ids) for call in node.calls
    )
    assert by_page == by_chat
    assert by_page.startswith(by_warm[: by_warm.index("two") + len("two\n\n")])
    assert len({call.request.cache_salt for call in node.calls}) == 1


async def test_a_file_that_is_not_unicode_or_not_text_says_so(page, rig, node):
    await page.goto(rig.endpoints.url)
    causes = {
        "a.pdf": (b"%PDF-1.7 ...", "a.pdf is a PDF"),
        "b.docx": (b"PK\3\4...", "b.docx is a ZIP archive or an office document"),
        "c.bin": (b"\1\0\2", "c.bin is not plain text"),
        "d.txt": (b" \n", "d.txt is empty"),
    }
    files = {name: data for name, (data, _) in causes.items()}
    await attach(page, files | {"e.txt": "Привет".encode("cp1251")})
    await expect(page.locator("#problems p")).to_contain_text([why for _, why in causes.values()])
    await page.get_by_label("It is not Unicode").select_option("windows-1251")
    await expect(page.locator(".attachment")).to_contain_text("Привет")
    await answer_to(page, "Translate.")
    assert "Привет" in rig.model.tokenizer.decode(node.calls[0].request.prompt_token_ids)


async def test_a_picture_goes_as_a_data_url(page, rig, node):
    picture = io.BytesIO()
    Image.new("RGB", (40, 30), "red").save(picture, "PNG")
    await page.goto(rig.endpoints.url)
    await attach(page, {"red": picture.getvalue()})
    await expect(page.locator(".attachment img")).to_have_js_property("naturalWidth", 40)
    async with page.expect_response("**/completions") as caught:
        await ask(page, "Which colour?")

    reply = await caught.value
    url = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
    assert reply.request.post_data_json["messages"][0]["content"] == [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "Which colour?"},
    ]
    refusal = (await reply.json())["error"]["message"]  # this model reads only text
    await expect(page.locator("#problems")).to_have_text(refusal)
