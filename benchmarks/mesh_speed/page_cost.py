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
from benchmarks.router_cost.scripted_node import ScriptedNode, listening
from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.v1.node_pb2 import NODE_ROLE_DECODE, NODE_ROLE_PREFILL
from tests.support.browser import chromium

TURNS = 2


async def start_nodes(model: str, count: int, stack: AsyncExitStack) -> tuple[list[str], list[str]]:
    """Returns the addresses of the prefill and the decode nodes. Each has timed all its links."""
    checkpoint = Checkpoint.find(model, weights=False)
    nodes = [ScriptedNode(checkpoint) for _ in range(count)]
    addresses = [await stack.enter_async_context(listening(node)) for node in nodes]
    prefills = addresses[: count // 2]
    for node, address in zip(nodes, addresses, strict=True):
        status = node.status
        status.identity.boot_id = address
        status.role = NODE_ROLE_PREFILL if address in prefills else NODE_ROLE_DECODE
        load = status.prefill if address in prefills else status.decode
        load.link_token_seconds.update(dict.fromkeys(prefills, 1e-5))
    return prefills, addresses[count // 2 :]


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
        prefills, [decode, *others] = await start_nodes(model, count, stack)
        flags = [f"--decode={address}" for address in others] + ["--load-format=dummy"]
        starting = kvrelay_router(model, prefills, decode, *flags)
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
