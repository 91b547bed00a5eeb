"""Nodes whose every link can be cut, and a router in front of them."""

import math
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvrelay.v1.inference_pb2_grpc import InferenceStub
from launcher.processes.ports import reserved_port
from tests.support.faults.forked import launch_forked
from tests.support.faults.link import Link
from tests.support.serve import Mesh, NodeEntry, launch, router

FAULTS = ("kill", "restart", "freeze", "hang", "cut")
_PACED_KVRELAY = (sys.executable, "-m", "tests.support.faults.paced_node")


class Node:
    """One node's process, which can be slowed, harmed and mended. `stack` ends it."""

    def __init__(
        self,
        role: str,
        arguments: Sequence[str],
        folder: Path,
        stack: ExitStack,
        *,
        forked: bool = False,
    ) -> None:
        self.role = role
        self._forked = forked
        self.port = stack.enter_context(reserved_port("127.0.0.1"))
        self.link = stack.enter_context(Link(self.port))  # from the router
        self.kv_link = stack.enter_context(
            Link(self.port)
        )  # from decode nodes, and from the next link of a chain
        self.log = folder / f"{role}-{self.port}.log"
        self._pace = self.log.with_suffix(".pace")
        self._words = [str(self._pace), role, *arguments, f"--port={self.port}", "--no-pin-threads"]
        self._words += [f"--advertise-address={self.kv_link.address}"]
        self._running = stack.enter_context(ExitStack())
        self.set_pace(0)
        self._start()

    def set_pace(self, seconds: float, from_piece: int = 0) -> None:
        """Pieces count from the start of the process, as a prefill node's `progress` does."""
        draft = self._pace.with_suffix(".new")  # the node must never find the file empty
        draft.write_text(f"{seconds} {from_piece}")
        draft.replace(self._pace)

    def harm(self, fault: str) -> None:
        match fault:
            case "kill":
                self._running.close()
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
        if self._forked:
            self.process: Any = self._running.enter_context(launch_forked(self._words, self.log))
        else:
            started = launch(*self._words, program=_PACED_KVRELAY, log=self.log)
            self.process = self._running.enter_context(started)


@dataclass(frozen=True)
class Cluster:
    prefills: list[Node]
    decodes: list[Node]
    router: Mesh

    @property
    def stub(self) -> InferenceStub:
        return self.router.stub

    def entry(self, node: Node) -> NodeEntry:
        return next(each for each in self.router.nodes() if each["address"] == node.link.address)

    def settle(self) -> list[NodeEntry]:
        """Returns /mesh, once every node is ready and holds nothing."""
        return self.router.idle_nodes()


@contextmanager
def routed(
    model: str | Path, prefills: list[Node], decodes: list[Node], *flags: str
) -> Iterator[Cluster]:
    """Puts a router in front of the nodes. It sends every prompt to a prefill node."""
    addresses = [node.link.address for node in prefills], [node.link.address for node in decodes]
    watched = [node.process for node in (*prefills, *decodes)]
    flags = "--disaggregate=always", *flags
    program = (*_PACED_KVRELAY, os.devnull)  # it has no pace, but the nodes' timeouts
    with router(model, *addresses, *flags, program=program, watched=watched) as mesh:
        yield Cluster(prefills, decodes, mesh)


@contextmanager
def cluster(
    model: str,
    folder: Path,
    size: int,
    flags: Sequence[str],
    decode_flags: Sequence[str] = (),
    *,
    prefill_nodes: int = 0,
    forked: bool = False,
) -> Iterator[Cluster]:
    """`size` nodes of each kind, or else `prefill_nodes`, in float32. Their logs go to `folder`."""
    token = folder / "token"
    token.write_text(os.urandom(16).hex())
    secret, cpus = f"--mesh-token-file={token}", sorted(os.sched_getaffinity(0))
    with ExitStack() as stack:

        def start(role: str, index: int, *more: str) -> Node:
            arguments = [model, "--dtype=float32", secret, f"--cpus={cpus[index % len(cpus)]}"]
            return Node(role, [*arguments, *flags, *more], folder, stack, forked=forked)

        prefills = [start("prefill", size + index) for index in range(prefill_nodes or size)]
        decodes = [start("decode", index, *decode_flags) for index in range(size)]
        patience = "--resume-timeout=120"  # on a crowded machine, a restart outlasts the default
        yield stack.enter_context(routed(model, prefills, decodes, secret, patience))
