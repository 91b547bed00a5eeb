"""One model under `serve`: its nodes' processes, from each load to the next unload."""

import dataclasses
import itertools
import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal, NamedTuple

from kvrelay.internal.checkpoint.task import ENCODER_TASKS
from kvrelay.internal.host.cpus import CpuList
from launcher.placement.topology import Topology
from launcher.processes.children import Child, Children
from launcher.processes.ports import reserved_port
from launcher.serve.plan import NodePlan
from launcher.serve.planner import Wanted
from router.lineup import Listing, ModelState, Usage
from router.settings import RouterSettings

log = logging.getLogger(__name__)

# A model is "closing" while its open requests finish, and "stopping" while its nodes then exit.
Phase = Literal["unloaded", "loading", "loaded", "closing", "stopping"]

_LOOPBACK = "127.0.0.1"
_RETRY_SECONDS = 10.0  # after a failed load, in which requests are refused
_EXIT_SECONDS = 8.0  # for a node, beyond its --drain-timeout
_HOLDS: dict[Phase, ModelState | None] = {
    "unloaded": "unloaded",
    "loading": "loading",
    "loaded": None,
    "closing": "unloading",
    "stopping": "unloaded",
}
_keys = map(str, itertools.count())


@dataclass(frozen=True)
class Machine:
    """What the nodes of all models share."""

    children: Children
    topology: Topology
    free_bytes: int  # before any of them began
    core_marks: int  # a descriptor
    mesh_token: str


class RunningNode(NamedTuple):
    plan: NodePlan
    child: Child
    address: str


class ManagedModel:
    def __init__(self, wanted: Wanted, machine: Machine) -> None:
        self.wanted = wanted
        self.plan = wanted.plan
        self.name = wanted.plan.settings.model_name
        self.key = next(_keys)  # of its listing
        self.phase: Phase = "unloaded"
        self.usage = Usage()
        self.nodes: list[RunningNode] = []
        self.extra_bytes: int | None = None  # of KV, as it was last loaded
        self.failure = ""  # of the last load, until it may be tried again
        self.must_load = False  # though no request waits for it
        self.is_staged = True  # the change that adds it may still be undone
        self.is_replaced = False  # a staged model has one of its names
        self.is_removed = False  # it only finishes its open requests
        self.loaded_at = 0.0
        self.load_seconds = 0.0
        self._machine = machine
        self._ports = ExitStack()
        self._since = 0.0  # when it began to load, or to stop
        self._retry_at = 0.0
        self._key_before_refusal: str | None = None

    def listing(self) -> Listing:
        nodes = [] if self.phase == "stopping" else self.nodes
        settings = self.plan.settings.for_role(
            RouterSettings,
            prefill=tuple(node.address for node in nodes if node.plan.role == "prefill"),
            decode=tuple(node.address for node in nodes if node.plan.role == "decode"),
        )
        hold = "failed" if self.failure else "starting" if self.is_staged else _HOLDS[self.phase]
        return Listing(self.key, settings, self.is_replaced, hold, self.failure)

    def load(self, shares: Sequence[CpuList], kv_bytes: Sequence[int | None]) -> None:
        """Starts the nodes, each with its own CPUs and its size of KV cache."""
        self.phase = "loading"
        self._since = time.monotonic()
        try:
            for node, own, kv in zip(self.plan.nodes, shares, kv_bytes, strict=True):
                self.nodes.append(self._start_node(node, own, kv))
        except OSError as error:
            self.fail(f"A node cannot be started: {error.strerror}.")
            return
        nodes = ", ".join(f"{node.plan.role} {node.address}" for node in self.nodes)
        log.info("Loading %(model)s: %(nodes)s", {"model": self.name, "nodes": nodes})

    def stop(self) -> None:
        """Tells the nodes to exit. They first write what their KV stores lack."""
        self.phase = "stopping"
        self._since = time.monotonic()
        for node in self.nodes:
            node.child.process.terminate()

    def fail(self, reason: str) -> None:
        self.failure = reason
        self.must_load = False
        self._retry_at = time.monotonic() + _RETRY_SECONDS
        if not self.is_staged:  # or the change's own error says it
            log.error("%(model)s cannot be loaded: %(why)s", {"model": self.name, "why": reason})
        self._kill()

    def keep_old_files(self, reason: str) -> None:
        """Goes back to the listing that the router has, since it cannot read the files anew."""
        self.key = self._key_before_refusal or self.key
        self._key_before_refusal = None
        self.fail(reason)

    def watch(self) -> None:
        """Moves on to the next phase, if the processes and the router's report say so."""
        now = time.monotonic()
        if now >= self._retry_at and not self.is_staged:
            self.failure = ""
        if self.phase == "loading":
            self._watch_load(now)
        elif self.phase == "stopping":
            patience = max((node.plan.settings.drain_timeout for node in self.nodes), default=0)
            is_late = now - self._since > patience + _EXIT_SECONDS
            if is_late or all(node.child.ending for node in self.nodes):
                self._kill()
                log.info("Unloaded %(model)s", {"model": self.name})
        elif self.nodes:
            self._keep_running()

    def _watch_load(self, now: float) -> None:
        if ending := next(filter(None, (node.child.ending for node in self.nodes)), None):
            self.fail(f"{ending}, so the rest were stopped.")
        elif refusal := self._refusal(self.nodes):
            if self.is_staged or self._key_before_refusal:
                self._key_before_refusal = None
                self.fail(f"{refusal}. Did the model's files change during the start?")
            else:
                self._start_over(refusal)
        elif self.usage.ready.issuperset(node.address for node in self.nodes):
            self.phase = "loaded"
            self.must_load = False
            self.loaded_at = now
            self.load_seconds = now - self._since
            self._key_before_refusal = None
            fields = {"model": self.name, "seconds": self.load_seconds}
            log.info("Loaded %(model)s in %(seconds).1f s", fields)

    def _keep_running(self) -> None:
        for node in self.nodes:
            node.child.keep_running(self.name)
        role = "prefill" if self.plan.task in ENCODER_TASKS else "decode"
        serving = [node for node in self.nodes if node.plan.role == role]
        if all(node.address in self.usage.refusals for node in serving) and not self.is_removed:
            self._start_over(self._refusal(serving))

    def _start_over(self, refusal: str) -> None:
        """Has the router and the nodes all read the model's files again.

        A process reads them as it starts. If they have changed since another one did, the two
        disagree for good.
        """
        log.warning("%s. Starting every process of %s again", refusal, self.name)
        self._kill()
        self._key_before_refusal = self.key
        self.key = next(_keys)
        self.usage = Usage()
        self.must_load = True

    def _refusal(self, nodes: Sequence[RunningNode]) -> str:
        """Says why the router refuses one of the nodes, if it does."""
        for node in nodes:
            if reason := self.usage.refusals.get(node.address):
                return f"The {node.plan.role} node {node.address} is {reason}"
        return ""

    def _start_node(self, node: NodePlan, own: CpuList, kv_bytes: int | None) -> RunningNode:
        machine = self._machine
        port = self._ports.enter_context(reserved_port(_LOOPBACK))
        pool = {*node.placement.cpus, *node.placement.borrow_cpus}
        settings = dataclasses.replace(
            node.settings,
            host=_LOOPBACK,
            port=port,
            mesh_token=machine.mesh_token,
            free_memory_bytes=machine.free_bytes,
            kv_cache_memory_bytes=kv_bytes or node.settings.kv_cache_memory_bytes,
            cpus=own,
            borrow_cpus=CpuList(sorted(pool - set(own))) or None,
            pin_threads=node.placement.pin_threads,
            core_marks=f"/proc/self/fd/{machine.core_marks}",
        )
        name = f"{node.role} node on port {port}"
        child = machine.children.start(
            name, node.role, settings, [machine.core_marks], node.variables
        )
        return RunningNode(node, child, f"{_LOOPBACK}:{port}")

    def _kill(self) -> None:
        for node in self.nodes:
            self._machine.children.remove(node.child)
        self.nodes = []
        self._ports.close()
        self.phase = "unloaded"
