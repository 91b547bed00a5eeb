"""The ceiling for KV transfers: a grpcio stream of plain 1 MiB messages, which nothing reads."""

import argparse
import asyncio
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import grpc
import uvloop

from benchmarks.lib.client import server
from kvrelay.internal.net import rpc
from kvrelay.internal.net.membership import Membership

_MESSAGE = bytes(range(256)) * 4096


@contextmanager
def bare_stream(
    host: str = "127.0.0.1", under: Sequence[str] = ()
) -> Iterator[Callable[[int], float]]:
    """Starts the sender. Yields a function that gives the seconds to fetch so many bytes."""

    async def fetch(size: int) -> float:
        started, received = time.perf_counter(), 0
        async with rpc.open_channel(sender.address) as channel:
            call: Any = channel.unary_stream("/Bare/Stream")
            async for message in call(str(size).encode()):
                received += len(message)
            return (time.perf_counter() - started) * size / received

    command = [*under, sys.executable, "-m", __name__, f"--host={host}"]
    with server(command, ready="Ready", host=host) as sender:
        yield lambda size: uvloop.run(fetch(size))


async def _serve(host: str, port: int) -> None:
    async def stream(size: bytes, context: Any) -> None:
        for _ in range(0, int(size), len(_MESSAGE)):
            await context.write(_MESSAGE)

    methods: Any = {"Stream": grpc.unary_stream_rpc_method_handler(stream)}
    handlers = [grpc.method_handlers_generic_handler("Bare", methods)]
    async with rpc.run_server(
        host, port, {"Bare": lambda s: s.add_generic_rpc_handlers(handlers)}, Membership().keys
    ):
        print("Ready", flush=True)
        await asyncio.Future()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    uvloop.run(_serve(**vars(parser.parse_args())))
