"""What the checks of a deployment share: their verdicts, a client, and a load of chats.

It needs only Python's standard library. The client repeats no request, so every failure shows.
"""

import http.client
import itertools
import json
import threading
import time
import urllib.error
import urllib.request
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from email.message import Message
from typing import Any

Json = dict[str, Any]

_REPLY_SECONDS = 300
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def require(holds: object, what: str) -> None:
    """Prints the verdict, and ends the check if it is a failure."""
    if not holds:
        raise SystemExit(f"FAILED: {what}")
    print(f"ok: {what}", flush=True)


def eventually(condition: Callable[[], object], what: str, seconds: float = 60) -> None:
    """Requires the condition within so many seconds. A server that is not up yet counts as no."""

    def holds() -> object:
        try:
            return condition()
        except (OSError, http.client.HTTPException):
            return False

    deadline = time.monotonic() + seconds
    while not (result := holds()) and time.monotonic() < deadline:
        time.sleep(1)
    require(result, what)


def new_document(sentences: int) -> str:
    """Returns a text that no cache has, of about 10 tokens a sentence."""
    return f"{uuid.uuid4()}. " + "Tell a long story about a lighthouse. " * sentences


def parse_cpus(text: str) -> set[int]:
    """Reads a list such as 0-3,8."""
    runs = [run.split("-") for run in text.split(",") if run]
    return {cpu for run in runs for cpu in range(int(run[0]), int(run[-1]) + 1)}


class BrokenStream(Exception):
    """A stream ended without all its tokens."""


@dataclass(frozen=True)
class Answer:
    text: str
    usage: Json
    headers: Message


@dataclass(frozen=True)
class Client:
    url: str

    def read(self, path: str) -> str:
        with _direct.open(self.url + path, timeout=30) as reply:
            return str(reply.read().decode())

    def get(self, path: str) -> Any:
        return json.loads(self.read(path))

    def post(self, path: str, body: Json) -> Any:
        with self._send(path, body) as reply:
            return json.load(reply)

    def ready_nodes(self) -> list[Json]:
        return [node for node in self.get("/mesh")["nodes"] if node["state"] == "ready"]

    def chat(
        self,
        prompt: str,
        max_tokens: int,
        midway: Callable[[Message], object] = lambda headers: None,
        **options: Any,
    ) -> Answer:
        """Streams a greedy answer of full length. `midway` is called at its third chunk."""
        body = {
            "messages": [{"role": "user", "content": prompt}],
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        events = []
        with self._send("/v1/chat/completions", body | options) as reply:
            for line in reply:
                if line.startswith(b"data: "):
                    events.append(line.removeprefix(b"data: ").strip())
                    if len(events) == 3:
                        midway(reply.headers)
        if events[-1:] != [b"[DONE]"]:
            raise BrokenStream(f"It ended with {events[-1:]}")
        *chunks, last = map(json.loads, events[:-1])
        if last["usage"]["completion_tokens"] != max_tokens:
            raise BrokenStream(f"Of {max_tokens} tokens, it had {last['usage']}")
        text = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
        return Answer(text, last["usage"], reply.headers)

    def _send(self, path: str, body: Json) -> Any:
        headers = {"content-type": "application/json"}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        return _direct.open(request, timeout=_REPLY_SECONDS)


@dataclass
class Tally:
    answers: list[Answer] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def require_no_failure(self, during: str) -> None:
        for failure in self.failures:
            print("   ", failure)
        counts = f"{len(self.answers)} streams came whole and {len(self.failures)} failed"
        require(self.answers and not self.failures, f"{counts} {during}")


@contextmanager
def under_load(client: Client, streams: int = 3, max_tokens: int = 40) -> Iterator[Tally]:
    """Keeps so many chats open for the length of the block, and then lets them finish."""
    tally = Tally()
    stop = threading.Event()

    def keep_chatting() -> None:
        for sentences in itertools.cycle((2, 8, 20)):
            try:
                tally.answers.append(client.chat(new_document(sentences), max_tokens))
            except Exception as error:  # of any kind, or this thread would end unnoticed
                tally.failures.append(f"{time.strftime('%X')} {_describe(error)}")
                time.sleep(0.5)
            if stop.is_set():
                return

    threads = [threading.Thread(target=keep_chatting, daemon=True) for _ in range(streams)]
    for thread in threads:
        thread.start()
    try:
        yield tally
    finally:
        stop.set()
    for thread in threads:
        thread.join()


def _describe(error: Exception) -> str:
    if isinstance(error, urllib.error.HTTPError):
        return f"{error}: {error.read().decode()}"
    return repr(error)
