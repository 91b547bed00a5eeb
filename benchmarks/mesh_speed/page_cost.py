"""What an open page costs a router: its CPU time with Chromium on the page, less that without.

The nodes are scripted, so that there can be many. Two requests a second fill the page's plots.
"""

import argparse
import asyncio
import time
from contextlib import AsyncExitStack
from typing import Any

import httpx
import psutil
from playwright.async_api import Browser

from benchmarks.lib import report
from benchmarks.lib.client import Server, kvrelay_router, random_prompt
from router.model.served_model import Model
from router.settings import RouterSettings
from tests.support.browser import chromium
from tests.support.scripted import ScriptedNode

TURNS = 2


class Node(ScriptedNode):
    async def Watch(self, request: object, context: Any) -> None:
        """Reports as often as a real node does."""
        while True:
            await context.write(self.status)
            await asyncio.sleep(0.5)


async def start_nodes(model: str, count: int, stack: AsyncExitStack) -> list[Node]:
    """Starts prefill nodes and then as many decode nodes. Each has timed its links."""
    fingerprint = Model.load(RouterSettings(model=model, load_format="dummy")).fingerprint
    roles = ["prefill"] * (count // 2) + ["decode"] * (count - count // 2)
    nodes = [Node(role, fingerprint, [1000], weights="dummy") for role in roles]
    for node in nodes:
        await node.start()
        stack.push_async_callback(node.stop)
    links = {node.address: 1e-5 for node in nodes if node.role == "prefill"}
    for node in nodes:
        getattr(node.status, node.role).link_token_seconds.update(links)
    return nodes


async def send_requests(http: httpx.AsyncClient) -> None:
    while True:
        await http.post("/v1/completions", json={"prompt": random_prompt(100), "max_tokens": 8})
        await asyncio.sleep(0.5)


async def busy_percent(router: Server, seconds: float) -> float:
    process = psutil.Process(router.pid)
    began = time.perf_counter()
    used = sum(process.cpu_times()[:2])
    await asyncio.sleep(seconds)
    return 100 * (sum(process.cpu_times()[:2]) - used) / (time.perf_counter() - began)


async def measure(browser: Browser, model: str, count: int, seconds: float) -> dict[str, Any]:
    async with AsyncExitStack() as stack:
        nodes = await start_nodes(model, count, stack)
        flags = [f"--{node.role}={node.address}" for node in nodes[:-1]] + ["--load-format=dummy"]
        starting = kvrelay_router(model, [], nodes[-1].address, *flags)
        router = await asyncio.to_thread(stack.enter_context, starting)
        url = f"http://{router.address}"
        http = await stack.enter_async_context(httpx.AsyncClient(base_url=url, trust_env=False))
        stack.callback(asyncio.create_task(send_requests(http)).cancel)

        closed = opened = 0.0
        for _ in range(TURNS):
            page = await browser.new_page()
            await page.goto(url)
            await page.locator(".node.ready").nth(count - 1).wait_for()
            opened += await busy_percent(router, seconds) / TURNS
            await page.close()
            closed += await busy_percent(router, seconds) / TURNS
        return {
            "nodes": count,
            "mesh_bytes": len((await http.get("/mesh")).content),
            "closed_percent": closed,
            "open_percent": opened,
            "page_percent": opened - closed,
        }


async def measure_all(model: str, nodes: list[int], seconds: float) -> list[dict[str, Any]]:
    async with chromium() as browser:
        return [report.show(await measure(browser, model, count, seconds)) for count in nodes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=report.SMOLLM2)
    parser.add_argument("--nodes", type=int, nargs="+", default=[2, 64])
    parser.add_argument("--seconds", type=float, default=15, help="of each of four turns")
    report.save("page_cost", asyncio.run(measure_all(**vars(parser.parse_args()))))


if __name__ == "__main__":
    main()
