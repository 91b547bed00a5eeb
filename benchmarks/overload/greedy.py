"""What a greedy client sends in each row. It runs in a process of its own."""

import json
import socket
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import grpc

from kvrelay.v1.inference_pb2 import ChatRequest, DetokenizeRequest

MIB = 1 << 20
SLOTS = 8  # of the real decode node
_ASKS_TO_GO_ON = "expect: 100-continue\r\n"
_LONG_STREAM = {
    "prompt": "Once upon a time",
    "max_tokens": 2000,
    "ignore_eos": True,
    "stream": True,
}


class Client:
    """Sends requests on bare sockets, and notes what became of them."""

    def __init__(self, address: str, grpc_address: str, longest_token: int) -> None:
        self.longest_token = longest_token  # its id
        self.outcomes: Counter[str] = Counter()
        self._address = address
        self._grpc_address = grpc_address
        self._open: list[socket.socket] = []

    def post(self, path: str, body: bytes, *, missing: int = 0, more: str = "") -> socket.socket:
        """Sends a body that lacks its last `missing` bytes. `more` has further headers."""
        host, port = self._address.split(":")
        connection = socket.create_connection((host, int(port)))
        self._open.append(connection)
        head = (
            f"POST {path} HTTP/1.1\r\nhost: a\r\nauthorization: Bearer greedy\r\n{more}"
            f"content-length: {len(body) + missing}\r\n\r\n"
        )
        with suppress(ConnectionError):  # it has been refused
            connection.sendall(head.encode() + body)
        return connection

    def send_to_all(self, data: bytes, *, pause: float = 0) -> None:
        for connection in self._open:
            time.sleep(pause)
            with suppress(ConnectionError):
                connection.sendall(data)

    def leave(self, *, wait: bool, pause: float = 0) -> None:
        """Notes the status of each reply, and hangs up. With `wait`, all have begun by then."""
        for connection in self._open:
            connection.setblocking(wait)
            try:
                self.outcomes[connection.recv(12)[9:].decode() or "closed"] += 1
            except (BlockingIOError, ConnectionError):
                self.outcomes["no reply"] += 1
        for connection in self._open:
            time.sleep(pause)
            connection.close()
        self._open = []

    def call(self, method: str, message: bytes) -> None:
        options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
        with grpc.insecure_channel(self._grpc_address, options) as channel:
            call: Any = channel.unary_unary(f"/kvrelay.v1.Inference/{method}")
            try:
                call(message, metadata=[("authorization", "Bearer greedy")])
                self.outcomes["OK"] += 1
            except grpc.RpcError as error:
                self.outcomes[error.code().name] += 1


def _json(**fields: Any) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()


def many_messages(client: Client) -> None:
    """32 bodies of just under 1 MiB, each with 33,000 messages, that end together."""
    body = _json(messages=[{"role": "user", "content": "hi"}] * 33_000)
    for _ in range(32):
        client.post("/v1/chat/completions", body[:-1], missing=1)
    client.send_to_all(body[-1:])
    client.leave(wait=True)


def tool_calls(client: Client) -> None:
    """One history of 90,000 tool calls, on each front."""
    call = {"id": "a", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "tool_calls": [call] * 90_000},
    ]
    client.post("/v1/chat/completions", _json(messages=messages))
    client.leave(wait=True)
    request = ChatRequest()
    request.conversation.messages.add(role="user", content="Go")
    turn = request.conversation.messages.add(role="assistant")
    for _ in range(90_000):
        turn.tool_calls.add(id="a", name="f", arguments="{}")
    client.call("ChatWhole", request.SerializeToString())


def unknown_fields(client: Client) -> None:
    """One request with a million unknown fields."""
    fields = {f"x{index}": 1 for index in range(1_000_000)}
    client.post("/v1/completions", _json(prompt="Hello", **fields))
    client.leave(wait=True)


def abandoned_prompts(client: Client) -> None:
    """100 prompts of 600 kB, far past the context, whose clients leave."""
    body = _json(prompt="a b " * 150_000)
    for _ in range(100):
        client.post("/v1/completions", body)
    time.sleep(2)
    client.leave(wait=False)


def tokenize_spaces(client: Client) -> None:
    """/tokenize of 15 MiB of spaces: once from a client that leaves, and once to the end."""
    body = _json(prompt=" " * 15 * MIB)
    client.post("/tokenize", body)
    time.sleep(1)
    client.leave(wait=False)
    client.post("/tokenize", body)
    client.leave(wait=True)


def unread_replies(client: Client) -> None:
    """10 replies of /detokenize, each of a million of the longest token, that are never read."""
    body = _json(tokens=[client.longest_token] * 1_000_000)
    for _ in range(10):
        client.post("/detokenize", body)
    client.leave(wait=True)


def grpc_detokenize(client: Client) -> None:
    """5 million ids in one Detokenize call, and then as many of the longest token."""
    for token_id in (1000, client.longest_token):
        request = DetokenizeRequest(token_ids=[token_id] * 5_000_000)
        client.call("Detokenize", request.SerializeToString())


def trickled_places(client: Client) -> None:
    """Bodies that trickle a byte every 22 s, in every place that the router has.

    They come and go one by one, so that this measures the trickle and not a flood of connections.
    """
    started = time.monotonic()
    for _ in range(4200):
        connection = client.post("/v1/completions", b"{", missing=100, more=_ASKS_TO_GO_ON)
        with suppress(ConnectionError):
            connection.recv(1024)
    time.sleep(max(started + 22 - time.monotonic(), 0))
    client.send_to_all(b" ", pause=0.001)
    client.leave(wait=False, pause=0.001)


def trickled_bytes(client: Client) -> None:
    """Bodies that stop just short of their end, with every byte that the router has."""
    for size in [16 * MIB - 1] * 31 + [1 << power for power in range(23, 0, -1)]:
        client.post("/v1/completions", b" " * size, missing=1)
    time.sleep(4)
    client.leave(wait=False)


def many_choices(client: Client) -> None:
    """One request with n=128."""
    client.post("/v1/completions", _json(n=128, **_LONG_STREAM))
    time.sleep(6)
    client.leave(wait=False)


def unread_streams(client: Client) -> None:
    """Four times as many streams as the node has slots, which are never read."""
    for _ in range(4 * SLOTS):
        client.post("/v1/completions", _json(**_LONG_STREAM))
    time.sleep(6)
    client.leave(wait=False)


class Row(NamedTuple):
    send: Callable[[Client], None]
    needs_real_node: bool = False


ROWS = {
    "many-messages": Row(many_messages),
    "tool-calls": Row(tool_calls),
    "unknown-fields": Row(unknown_fields),
    "abandoned-prompts": Row(abandoned_prompts),
    "tokenize-spaces": Row(tokenize_spaces),
    "unread-replies": Row(unread_replies),
    "grpc-detokenize": Row(grpc_detokenize),
    "trickled-places": Row(trickled_places),
    "trickled-bytes": Row(trickled_bytes),
    "many-choices": Row(many_choices, needs_real_node=True),
    "unread-streams": Row(unread_streams, needs_real_node=True),
}


def run(name: str, address: str, grpc_address: str, longest_token: int) -> dict[str, int]:
    """Sends one row, and counts its requests by their outcome."""
    client = Client(address, grpc_address, longest_token)
    ROWS[name].send(client)
    return dict(client.outcomes)
