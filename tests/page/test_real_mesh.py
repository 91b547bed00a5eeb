"""The page before real processes, which are slowed and killed."""

import asyncio
import re

import pytest
from playwright.async_api import expect

from tests.page.conftest import answer_to, ask, attach, card_of
from tests.support.faults.cluster import cluster

pytestmark = pytest.mark.slow

REPORT = "".join(f"Line {number} of the report.\n" for number in range(150)).encode()


@pytest.fixture(scope="module")
def mesh(quick_model, tmp_path_factory):
    with cluster(str(quick_model), tmp_path_factory.mktemp("cluster"), 1, [], forked=True) as mesh:
        yield mesh


async def test_a_file_shows_its_progress_and_is_then_cached(page, mesh):
    [prefill], [decode] = mesh.prefills, mesh.decodes
    await page.goto(mesh.router.url)
    await page.get_by_role("button", name="Options").click()
    await page.get_by_label("Max tokens").fill("8")
    await attach(page, {"report.txt": REPORT})
    prefill.set_pace(1)
    await ask(page, "What is it about?")

    partly = re.compile(r"[1-9][\d,]* of [\d,]+ tokens.* left")
    await expect(page.locator(".progress")).to_contain_text(partly)
    assert 0 < await page.locator("progress").evaluate("bar => bar.position") < 1
    await expect(card_of(page, prefill.link.address)).to_contain_text("Computing")
    await expect(card_of(page, decode.link.address)).to_contain_text("Receiving")
    await expect(page.locator(".link.kv.active")).to_have_count(1)

    prefill.set_pace(0)
    footer = page.locator(".answer footer")
    await expect(footer).to_contain_text(f"{prefill.link.address} → {decode.link.address}")
    await expect(footer).to_contain_text(re.compile(r"TTFT.* predicted .*Cached0 of"))
    await expect(page.locator(".plot").first).to_contain_text(re.compile(r"s predicted \d"))

    again = await answer_to(page, "And its last line?")
    await expect(again).to_contain_text(re.compile(r"Cached[1-9],\d{3} of"))


@pytest.mark.parametrize("role", ["prefills", "decodes"])
async def test_a_killed_node_goes_down_and_comes_back(page, mesh, role):
    [node] = getattr(mesh, role)
    await page.goto(mesh.router.url)
    card = card_of(page, node.link.address)
    await expect(card.locator(".badge")).to_have_text("ready")

    await asyncio.to_thread(node.harm, "kill")
    await expect(card.locator(".badge")).to_have_text("down")
    await expect(card.locator(".problem")).to_contain_text("unreachable")
    await expect(page.get_by_text("1 node down")).to_be_visible()

    await asyncio.to_thread(node.mend)
    await expect(card.locator(".badge")).to_have_text("ready", timeout=120_000)
    await expect(card.locator(".problem")).to_have_count(0)
