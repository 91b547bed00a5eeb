"""What the router itself costs. It has one core, and the client and a scripted node another."""

import argparse
import asyncio
import itertools
import json
import os
import random
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import psutil
import uvloop

from benchmarks.lib import report
from benchmarks.lib.client import Server, kvrelay_router, server
from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.net.rpc import open_channel
from kvrelay.v1.decode_pb2 import DecodeRequest
from kvrelay.v1.decode_pb2_grpc import DecodeStub
from router.model.tokenizer import Tokenizer

STREAMS, STREAM_TOKENS, REPEATS = 256, 200, 300


class Chat:
    """A bare connection, since an HTTP library would cost more than the router does."""

    def __init__(self, text: str, **fields: Any) -> None:
        messages = [{"role": "user", "content": text}]
        body = json.dumps({"messages": messages, "stream": True, **fields}).encode()
        head = (
            f"POST /v1/chat/completions HTTP/1.1\r\nhost: a\r\ncontent-length: {len(body)}\r\n\r\n"
        )
        self._request, self._tokens = head.encode() + body, fields["max_tokens"]

    async def arrivals(self, router: Server) -> list[float]:
        """The seconds from the request to each read that brought tokens."""
        host, port = router.address.split(":")
        reader, writer = await asyncio.open_connection(host, int(port))
        started, times, reply = time.perf_counter(), [], bytearray()
        writer.write(self._request)
        while not reply.endswith(b"0\r\n\r\n") and (data := await reader.read(1 << 16)):
            reply += data
            if b"data: {" in data:
                times.append(time.perf_counter() - started)
        writer.close()
        if reply.count(b"data: {") != self._tokens:
            raise RuntimeError(f"Tokens are missing from {reply[-300:]!r}")
        return times


def prose(tokenizer: Tokenizer, tokens: int) -> str:
    """The docs' words in a new order."""
    words = " ".join(path.read_text() for path in sorted(Path("docs").glob("*.md"))).split()
    text = " ".join(random.choices(words, k=tokens))
    return tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)[:tokens])


async def added_ttft(router: Server, node: Server, tokenizer: Tokenizer) -> dict[str, Any]:
    """Answers have a second token, since the last one waits for the request's log line."""
    through, direct, tokenising = [], [], []
    request = DecodeRequest(prompt_token_ids=range(1000, 2000), max_tokens=2, priority=5)
    async with open_channel(node.address) as channel:
        for text in [prose(tokenizer, 1000) for _ in range(REPEATS)]:
            through.append((await Chat(text, max_tokens=2, priority=5).arrivals(router))[0])
            started = time.perf_counter()
            first, _ = [time.perf_counter() async for _ in DecodeStub(channel).Generate(request)]
            direct.append(first - started)
            started = time.perf_counter()
            tokenizer.encode(text, add_special_tokens=False)
            tokenising.append(time.perf_counter() - started)
    added = statistics.quantiles([1000 * (t - statistics.median(direct)) for t in through], n=10)
    return {
        "direct_ms": 1000 * statistics.median(direct),
        "added_median_ms": added[4],
        "added_p90_ms": added[8],
        "tokenising_ms": 1000 * statistics.median(tokenising),
    }


async def relay(router: Server) -> dict[str, Any]:
    chat, process = Chat("Hello", max_tokens=STREAM_TOKENS), psutil.Process(router.pid)
    started, used = time.perf_counter(), sum(process.cpu_times()[:2])
    await asyncio.gather(*(chat.arrivals(router) for _ in range(STREAMS)))
    seconds, busy = time.perf_counter() - started, sum(process.cpu_times()[:2]) - used
    return {"tokens_per_s": STREAMS * STREAM_TOKENS / seconds, "router_busy": busy / seconds}


async def pause(router: Server, tokenizer: Tokenizer) -> dict[str, Any]:
    """A stream with a token every 10 ms, alone and while long prompts are tokenised."""
    stream = Chat("Hello", max_tokens=300, priority=10)
    documents = [Chat(prose(tokenizer, 100_000), max_tokens=1) for _ in range(5)]

    async def worst_gap_ms() -> float:
        return 1000 * max(b - a for a, b in itertools.pairwise(await stream.arrivals(router)))

    quiet, beside = await worst_gap_ms(), asyncio.create_task(worst_gap_ms())
    await asyncio.sleep(0.1)
    seconds = [(await document.arrivals(router))[0] for document in documents]
    return {
        "quiet_worst_gap_ms": quiet,
        "worst_gap_ms": await beside,
        "long_prompt_ms": 1000 * statistics.median(seconds),
    }


async def measure(router: Server, node: Server, tokenizer: Tokenizer) -> list[dict[str, Any]]:
    rows = [await added_ttft(router, node, tokenizer), await relay(router)]
    return [report.show(row) for row in (*rows, await pause(router, tokenizer))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=report.SMOLLM2)
    model = parser.parse_args().model
    own, routers = sorted(os.sched_getaffinity(0))[:2]
    tokenizer = Tokenizer.load(Checkpoint.find(model, weights=False))
    os.sched_setaffinity(0, [own])
    with server(
        [sys.executable, "-m", "benchmarks.router_cost.scripted_node", model], "Ready"
    ) as node:
        os.sched_setaffinity(0, [routers])  # for the child to inherit
        with kvrelay_router(model, [], node.address, "--load-format=dummy") as router:
            os.sched_setaffinity(0, [own])
            report.save("router_cost", uvloop.run(measure(router, node, tokenizer)))


if __name__ == "__main__":
    main()
