"""Runs kvrelay's commands as real processes, and calls the mesh that they make.

Most tests want `serve`. `router` puts a router in front of nodes that are already running, and
`launch` starts any command, for tests of the processes themselves.
"""

import os
import re
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import grpc
import httpx

from kvrelay.v1.common_pb2 import TokenLogprobs
from kvrelay.v1.inference_pb2 import GenerateRequest, GenerationOptions, TokenIds
from kvrelay.v1.inference_pb2_grpc import InferenceStub
from launcher.processes.ports import reserved_port
from tests.support.waiting import wait_for

KVRELAY = (sys.executable, "-m", "launcher")
START_SECONDS = 200  # ample for nodes that load torch on a crowded machine
STATUS_SECONDS = 0.7  # a node's status reaches its router at least this often

NodeEntry = dict[str, Any]  # one of the nodes of GET /mesh


class Answer(NamedTuple):
    tokens: list[int]
    logprobs: list[TokenLogprobs]
    prefill: str  # the prefill node's address, or "local"
    cached: int  # tokens of the prompt


@dataclass(frozen=True)
class Mesh:
    """The clients of one router."""

    url: str
    grpc_address: str
    http: httpx.Client
    stub: InferenceStub

    def start(self, prompt: Sequence[int], model: str = "", **options: Any) -> Any:
        """Starts a greedy call over gRPC. Without a cache_salt, it finds nothing cached."""
        usual: dict[str, Any] = {"temperature": 0, "ignore_eos": True, "top_logprobs": 5}
        usual["cache_salt"] = uuid.uuid4().hex
        chosen = GenerationOptions(**usual | options)
        return self.stub.Generate(
            GenerateRequest(model=model, tokens=TokenIds(ids=prompt), options=chosen)
        )

    def generate(self, prompt: Sequence[int], **options: Any) -> Answer:
        call = self.start(prompt, **options)
        messages = list(call)
        return Answer(
            [token for message in messages for token in message.token_ids],
            [entry for message in messages for entry in message.logprobs],
            dict(call.initial_metadata())["x-kvrelay-prefill"],
            messages[-1].usage.cached_tokens,
        )

    def generate_together(self, prompts: Sequence[Sequence[int]], **options: Any) -> list[Answer]:
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda prompt: self.generate(prompt, **options), prompts))

    def nodes(self) -> list[NodeEntry]:
        return list(self.http.get("/mesh").json()["nodes"])

    def idle_nodes(self) -> list[NodeEntry]:
        """Waits until every node is ready and holds nothing, and returns them all."""
        time.sleep(STATUS_SECONDS)
        busy = ("running", "waiting", "kv_tokens_held", "failed_links")

        def idle() -> bool:
            nodes = self.nodes()
            return all(n["state"] == "ready" and not any(n[key] for key in busy) for n in nodes)

        wait_for(idle)
        return self.nodes()

    def settled(self) -> dict[str, NodeEntry]:
        """The idle nodes by role, for a mesh with one of each."""
        return {node["role"]: node for node in self.idle_nodes()}


@contextmanager
def launch(
    *words: object,
    program: Sequence[str | Path] = KVRELAY,
    variables: Mapping[str, str] | None = None,
    log: Path | None = None,
    **popen_options: Any,
) -> Iterator["subprocess.Popen[str]"]:
    """Starts `kvrelay WORDS`, and kills it when the block ends.

    Its stdout is a pipe. Its stderr is added to `log`, or else to the test's own.
    """
    command = [*program, *map(str, words)]
    environment = {**os.environ, **(variables or {})}
    with ExitStack() as stack:
        if log:
            popen_options["stderr"] = stack.enter_context(log.open("a"))
        process = stack.enter_context(
            subprocess.Popen(
                command, env=environment, stdout=subprocess.PIPE, text=True, **popen_options
            )
        )
        stack.callback(process.kill)
        yield process


def read_banner(process: "subprocess.Popen[str]") -> str:
    """Waits until `kvrelay serve` is ready, and returns what it has printed."""
    assert process.stdout
    banner = ""
    while "curl" not in banner:
        line = process.stdout.readline()
        assert line, process.stderr.read() if process.stderr else "It ended before it was ready."
        banner += line
    return banner


def grpc_channel(address: str) -> grpc.Channel:
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])


@contextmanager
def connect(url: str, grpc_port: int) -> Iterator[Mesh]:
    address = f"127.0.0.1:{grpc_port}"
    # The HTTP is plain, so loading the certificate store would only cost time.
    http = httpx.Client(base_url=url, trust_env=False, verify=False, timeout=120)
    with http, grpc_channel(address) as channel:
        yield Mesh(url, address, http, InferenceStub(channel))


@contextmanager
def serve(
    model: str | Path, *flags: str, variables: Mapping[str, str] | None = None
) -> Iterator[Mesh]:
    """Runs `kvrelay serve` on free ports. Afterwards it must stop cleanly."""
    ports = "--port=0", "--grpc-port=0"
    with launch("serve", model, *ports, *flags, variables=variables) as process:
        where = re.search(r"(http://\S+) \(gRPC on port (\d+)", read_banner(process))
        assert where
        with connect(where[1], int(where[2])) as mesh:
            yield mesh
        process.terminate()
        assert process.wait(60) == 0


@contextmanager
def router(
    model: str | Path,
    prefills: Sequence[str],
    decodes: Sequence[str],
    *flags: str,
    program: Sequence[str] = KVRELAY,
    watched: Sequence["subprocess.Popen[str]"] = (),
) -> Iterator[Mesh]:
    """Runs `kvrelay router` before the nodes at those addresses, and waits until all are ready.

    The wait fails at once if the router or one of the `watched` processes ends.
    """
    nodes = [f"--prefill={each}" for each in prefills] + [f"--decode={each}" for each in decodes]

    def ready() -> bool:
        for each in (process, *watched):
            assert each.poll() is None, f"It ended before the mesh was ready: {each.args!r}"
        try:
            return all(node["state"] == "ready" for node in mesh.nodes())
        except httpx.TransportError:
            return False

    with reserved_port("127.0.0.1") as port, reserved_port("127.0.0.1") as grpc_port:
        ports = f"--port={port}", f"--grpc-port={grpc_port}"
        with (
            launch("router", model, *ports, *nodes, *flags, program=program) as process,
            connect(f"http://127.0.0.1:{port}", grpc_port) as mesh,
        ):
            wait_for(ready, START_SECONDS)
            yield mesh
