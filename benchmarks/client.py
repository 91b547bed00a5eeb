"""Starts an OpenAI-compatible server on loopback, and times streams from it."""

import json
import random
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from launcher.ports import reserved_port

Arrivals = list[tuple[float, int]]  # when each chunk came, and the tokens so far

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def random_prompt(length: int) -> list[int]:
    """New each time, so that no prefix cache can serve it."""
    return random.choices(range(1000, 30000), k=length)


@dataclass(frozen=True)
class Server:
    url: str
    pid: int

    def stream(
        self, prompt: list[int], tokens: int, into: Arrivals, stop: threading.Event | None = None
    ) -> Arrivals:
        body = {
            "prompt": prompt,
            "max_tokens": tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(
            f"{self.url}/v1/completions", json.dumps(body).encode(), headers
        )
        with _direct.open(request) as reply:
            for line in reply:
                if stop and stop.is_set():
                    return into
                if line.startswith(b"data: {") and (chunk := json.loads(line[6:]))["choices"]:
                    into.append((time.perf_counter(), chunk["usage"]["completion_tokens"]))
        if into[-1][1] != tokens:
            raise RuntimeError(f"Asked for {tokens} tokens, and got {into[-1][1]}.")
        return into

    def first_token_seconds(self, length: int) -> float:
        prompt, started = random_prompt(length), time.perf_counter()
        return self.stream(prompt, 1, [])[0][0] - started


@contextmanager
def kvrelay_server(model: str, *flags: str) -> Iterator[Server]:
    command = [sys.executable, "-m", "launcher", "serve", model, "--grpc-port=0", *flags]
    with server(command, ready="Serving ") as running:
        yield running


@contextmanager
def server(command: Sequence[str], ready: str) -> Iterator[Server]:
    """Yields once the server has printed `ready`."""
    with (
        reserved_port("127.0.0.1") as port,
        tempfile.NamedTemporaryFile("a") as log,
        subprocess.Popen([*command, f"--port={port}"], stdout=log, stderr=log) as process,
    ):
        try:
            while ready not in (output := Path(log.name).read_text()):
                if process.poll() is not None:
                    raise RuntimeError(f"The server did not start:\n{output[-3000:]}")
                time.sleep(0.05)
            yield Server(f"http://127.0.0.1:{port}", process.pid)
        finally:
            process.terminate()
