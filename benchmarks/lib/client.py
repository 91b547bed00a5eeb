"""Starts an OpenAI-compatible server on loopback, and times streams from it."""

import http.client
import json
import random
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from launcher.processes.ports import reserved_port

Arrivals = list[tuple[float, int]]  # when each chunk came, and the tokens so far

_KVRELAY = (sys.executable, "-m", "launcher")
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def random_prompt(length: int) -> list[int]:
    """New each time, so that no prefix cache can serve it."""
    return random.choices(range(1000, 30000), k=length)


class Answer(NamedTuple):
    seconds: float
    body: dict[str, Any]
    headers: dict[str, str]

    @property
    def predicted_seconds(self) -> float:
        return float(self.headers["x-kvrelay-predicted-ttft-ms"]) / 1000

    @property
    def cached_tokens(self) -> int:
        return int(self.body["usage"]["prompt_tokens_details"]["cached_tokens"])


@dataclass(frozen=True)
class Server:
    address: str
    pid: int

    def complete(self, prompt: list[int], **fields: Any) -> Answer:
        """Asks for one token unless told otherwise, so its time is the time to first token."""
        started = time.perf_counter()
        with self._post({"prompt": prompt, "max_tokens": 1} | fields) as reply:
            body = json.load(reply)
        return Answer(time.perf_counter() - started, body, dict(reply.headers))

    def chat(self, messages: list[Any]) -> Answer:
        """Asks for one token, so its time is the time to first token."""
        started = time.perf_counter()
        asked = {"messages": messages, "max_tokens": 1, "temperature": 0}
        with self._send("/v1/chat/completions", asked) as reply:
            body = json.load(reply)
        return Answer(time.perf_counter() - started, body, dict(reply.headers))

    def embed(self, texts: list[str]) -> Answer:
        started = time.perf_counter()
        with self._send("/v1/embeddings", {"input": texts, "encoding_format": "base64"}) as reply:
            body = json.load(reply)
        return Answer(time.perf_counter() - started, body, dict(reply.headers))

    def route_of(self, prompt: list[int]) -> dict[str, str]:
        """Returns the reply's headers, and hangs up without waiting for a token."""
        with self._post({"prompt": prompt, "stream": True, "return_progress": True}) as reply:
            return dict(reply.headers)

    def nodes(self) -> list[dict[str, Any]]:
        with _direct.open(f"http://{self.address}/mesh") as reply:
            return list(json.load(reply)["nodes"])

    def pss_mb(self) -> float:
        """Returns the memory of all its processes, with shared pages counted once."""
        parent = psutil.Process(self.pid)
        processes = (parent, *parent.children(recursive=True))
        return sum(each.memory_full_info().pss for each in processes) / 1e6

    @contextmanager
    def unread(self, prompt: list[int], tokens: int) -> Iterator[None]:
        """Sends a request, and hangs up when the block is left."""
        body = {"prompt": prompt, "max_tokens": tokens, "stream": True, "ignore_eos": True}
        with closing(http.client.HTTPConnection(self.address)) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body))
            yield

    def stream(
        self,
        prompt: list[int],
        tokens: int,
        into: Arrivals,
        stop: threading.Event | None = None,
        **fields: Any,
    ) -> Arrivals:
        body = {
            "prompt": prompt,
            "max_tokens": tokens,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
        with self._post(body | fields) as reply:
            for line in reply:
                if stop and stop.is_set():
                    return into
                if line.startswith(b"data: {") and (chunk := json.loads(line[6:]))["choices"]:
                    usage = chunk.get("usage")  # without it, a chunk is a token
                    count = usage["completion_tokens"] if usage else len(into) + 1
                    into.append((time.perf_counter(), count))
        if into[-1][1] != tokens:
            raise RuntimeError(f"Asked for {tokens} tokens, and got {into[-1][1]}.")
        return into

    def first_token_seconds(self, length: int) -> float:
        prompt, started = random_prompt(length), time.perf_counter()
        return self.stream(prompt, 1, [])[0][0] - started

    def _post(self, body: dict[str, Any]) -> Any:
        return self._send("/v1/completions", {"temperature": 0, "ignore_eos": True} | body)

    def _send(self, path: str, body: dict[str, Any]) -> Any:
        url, headers = f"http://{self.address}{path}", {"Content-Type": "application/json"}
        return _direct.open(urllib.request.Request(url, json.dumps(body).encode(), headers))


@contextmanager
def kvrelay_server(model: str, *flags: str, program: Sequence[str] = _KVRELAY) -> Iterator[Server]:
    with server([*program, "serve", model, *flags, "--grpc-port=0"], ready="Serving ") as running:
        yield running


@contextmanager
def kvrelay_node(
    role: str, model: str, *flags: str, host: str = "127.0.0.1", under: Sequence[str] = ()
) -> Iterator[str]:
    """Yields its address. `under` is a command that runs it."""
    command = [*under, *_KVRELAY, role, model, f"--host={host}", "--kv-cache-memory-bytes=2G"]
    with server([*command, *flags], ready="Ready on", host=host) as running:
        yield running.address


@contextmanager
def kvrelay_router(
    model: str, prefill: Sequence[str], decode: str, *flags: str
) -> Iterator[Server]:
    nodes = [f"--decode={decode}", *(f"--prefill={address}" for address in prefill)]
    command = [*_KVRELAY, "router", model, "--grpc-port=0", *nodes, *flags]
    with server(command, ready="Listening at") as router:
        while any(node["state"] != "ready" for node in router.nodes()):
            time.sleep(0.05)
        yield router


@contextmanager
def server(command: Sequence[str], ready: str, host: str = "127.0.0.1") -> Iterator[Server]:
    """Yields once the server has printed `ready`."""
    with (
        reserved_port("127.0.0.1") as port,
        tempfile.NamedTemporaryFile("a") as log,
        subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log) as process,
    ):
        try:
            while ready not in (output := Path(log.name).read_text()):
                if process.poll() is not None:
                    raise RuntimeError(f"The server did not start:\n{output[-3000:]}")
                time.sleep(0.05)
            yield Server(f"{host}:{port}", process.pid)
        finally:
            process.terminate()
