"""Nodes whose every link can be cut, and a router in front of them."""

import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from benchmarks.lib.client import Server, kvrelay_router
from kvrelay.v1.inference_pb2_grpc import InferenceStub
from launcher.processes.ports import reserved_port
from tests.support.faults.link import Link

FAULTS = ("kill", "restart", "freeze", "hang", "cut")


class Node:
    def __init__(self, role: str, arguments: Sequence[str], folder: Path, stack: ExitStack) -> None:
        self.role = role
        self.port = stack.enter_context(reserved_port("127.0.0.1"))
        self.link = stack.enter_context(Link(self.port))  # from the router
        self.kv_link = stack.enter_context(Link(self.port))  # from decode nodes
        self.log = folder / f"{role}-{self.port}.log"
        self._pace = self.log.with_suffix(".pace")
        self._command = [
            sys.executable,
            "-m",
            "tests.support.faults.paced_node",
            str(self._pace),
            role,
        ]
        self._command += [*arguments, f"--port={self.port}", "--no-pin-threads"]
        self._command += [f"--advertise-address={self.kv_link.address}"]
        self.set_pace(0)
        self._start()
        stack.callback(self._kill)

    def set_pace(self, seconds: float, from_piece: int = 0) -> None:
        """Pieces count from the start of the process, as a prefill node's `progress` does."""
        draft = self._pace.with_suffix(".new")  # the node must never find the file empty
        draft.write_text(f"{seconds} {from_piece}")
        draft.replace(self._pace)

    def harm(self, fault: str) -> None:
        match fault:
            case "kill":
                self._kill()
            case "restart":
                self.process.terminate()
                if status := self.process.wait():
                    raise RuntimeError(f"A drained node exited with {status}. See {self.log}.")
            case "freeze":
                self.process.send_signal(signal.SIGSTOP)
            case "hang":
                self.set_pace(math.inf)
            case "cut":  # only the KV's way from a prefill node, which a router cannot see
                (self.kv_link if self.role == "prefill" else self.link).cut = True

    def mend(self) -> None:
        self.link.cut = self.kv_link.cut = False
        self.kv_link.most_bytes = math.inf
        self.set_pace(0)
        self.process.send_signal(signal.SIGCONT)
        if self.process.poll() is not None:
            self._start()

    def _start(self) -> None:
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log)

    def _kill(self) -> None:
        self.process.kill()
        self.process.wait()


@dataclass(frozen=True)
class Cluster:
    prefills: list[Node]
    decodes: list[Node]
    router: Server
    stub: InferenceStub

    def entry(self, node: Node) -> dict[str, Any]:
        return next(each for each in self.router.nodes() if each["address"] == node.link.address)

    def settle(self) -> list[dict[str, Any]]:
        """Returns /mesh, once every node is ready and holds nothing."""
        time.sleep(0.7)  # a status comes at least this often
        busy = ("running", "waiting", "kv_tokens_held", "failed_links")

        def idle() -> bool:
            nodes = self.router.nodes()
            return all(n["state"] == "ready" and not any(n[key] for key in busy) for n in nodes)

        wait_for(idle)
        return self.router.nodes()


def wait_for(condition: Callable[[], object], seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition.__qualname__} did not come true in {seconds} s.")
        time.sleep(0.02)


@contextmanager
def cluster(
    model: str, folder: Path, size: int, flags: Sequence[str], decode_flags: Sequence[str] = ()
) -> Iterator[Cluster]:
    """`size` nodes of each kind, in float32. Their logs go to `folder`."""
    token = folder / "token"
    token.write_text(os.urandom(16).hex())
    secret, cpus = f"--mesh-token-file={token}", sorted(os.sched_getaffinity(0))
    with ExitStack() as stack:

        def start(role: str, index: int, *more: str) -> Node:
            arguments = [model, "--dtype=float32", secret, f"--cpus={cpus[index % len(cpus)]}"]
            return Node(role, [*arguments, *flags, *more], folder, stack)

        prefills = [start("prefill", size + index) for index in range(size)]
        decodes = [start("decode", index, *decode_flags) for index in range(size)]
        first, *others = [node.link.address for node in decodes]
        port = stack.enter_context(reserved_port("127.0.0.1"))
        routing = [secret, f"--grpc-port={port}", "--disaggregate=always"]
        routing += [f"--decode={address}" for address in others]
        sources = [node.link.address for node in prefills]
        router = stack.enter_context(kvrelay_router(model, sources, first, *routing))
        channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
        yield Cluster(prefills, decodes, router, InferenceStub(stack.enter_context(channel)))
